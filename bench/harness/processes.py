"""Child processes, and what Linux's /proc says of them."""

import multiprocessing
import os
import re
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from . import BenchError

T = TypeVar("T")
CORES = (
    len(os.sched_getaffinity(0))
    if hasattr(os, "sched_getaffinity")
    else os.cpu_count() or 1
)


def in_new_process(function: Callable[..., T], *arguments: object) -> T:
    """Calls `function` where no earlier work has left threads or memory behind."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


@contextmanager
def background(
    command: Sequence[str | Path], **options: Any
) -> Iterator[subprocess.Popen[str]]:
    """Runs a server until the block ends."""
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def wait_until(
    is_ready: Callable[[], bool], process: subprocess.Popen[str], pause_s: float = 0.005
) -> None:
    deadline = time.monotonic() + 600
    while not is_ready():
        if process.poll() is not None:
            raise BenchError(f"{process.args!r} ended with status {process.returncode}")
        if time.monotonic() > deadline:
            raise BenchError(f"gave up waiting for {process.args!r}")
        time.sleep(pause_s)


def free_ports(count: int) -> list[int]:
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    return ports


def _status_mb(pid: int, field: str) -> float:
    found = re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 / 1e6 if found else 0


def resident_mb(pid: int) -> float:
    return _status_mb(pid, "VmRSS")


def peak_mb(pid: int) -> float:
    """The most that it has had resident. `getrusage` would start from the size of its parent."""
    return _status_mb(pid, "VmHWM")


def reset_peak(pid: int) -> None:
    Path(f"/proc/{pid}/clear_refs").write_text("5")


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    user, system = fields[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def run_watched(command: Sequence[str]) -> tuple[str, float]:
    """What the command writes to standard error, and its peak memory in MB."""
    peak = 0.0
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=log
        ) as process:
            while process.poll() is None:
                peak = max(peak, peak_mb(process.pid))
                time.sleep(0.005)
        log.seek(0)
        messages = log.read()
    if process.returncode:
        raise BenchError(
            f"{command[0]} failed on {command[-1]}: {messages.strip()[-500:]}"
        )
    return messages, peak

"""Runs a process until it ends, hangs or meets a deadline."""

import contextlib
import math
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import IO

POLL_SECONDS = 0.02

_lock = threading.Lock()
_running: set["subprocess.Popen[bytes]"] = set()
_stopping = threading.Event()


class Ending(Enum):
    DONE = "done"
    ERROR = "failed"
    CRASH = "crashed"
    HANG = "hung"
    CUT = "was cut short"


@dataclass(frozen=True)
class Finished:
    ending: Ending
    stdout: str = ""
    stderr: str = ""
    # Why it ended, where the process itself could not say.
    reason: str = ""

    @property
    def output(self) -> str:
        return "\n".join(
            filter(None, map(str.strip, (self.stdout, self.stderr, self.reason)))
        )


def run(
    command: Sequence[str],
    folder: Path,
    variables: Mapping[str, str],
    deadline: float,
    hang_seconds: float = math.inf,
) -> Finished:
    """A process that writes nothing to standard error for `hang_seconds` has hung."""
    # Files, since a child that outlives the process would hold a pipe open.
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        with _lock:
            if _stopping.is_set() or time.monotonic() >= deadline:
                return Finished(Ending.CUT)
            process = subprocess.Popen(
                command,
                cwd=folder,
                env={**os.environ, **variables},
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
            _running.add(process)
        try:
            ending, reason = _watch(process, stderr, deadline, hang_seconds)
        finally:
            with _lock:
                _running.discard(process)
                _kill(process)
            # A process that is stuck in a driver may not die.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
        return Finished(ending, _text(stdout), _text(stderr), reason)


def stop_all() -> None:
    """Ends the processes that `run` started, and lets it start no more."""
    with _lock:
        _stopping.set()
        for process in _running:
            _kill(process)


def _watch(
    process: "subprocess.Popen[bytes]",
    stderr: IO[bytes],
    deadline: float,
    hang_seconds: float,
) -> tuple[Ending, str]:
    size, heard = 0, time.monotonic()
    while process.poll() is None:
        now, written = time.monotonic(), os.fstat(stderr.fileno()).st_size
        if written > size:
            size, heard = written, now
        if now - heard > hang_seconds:
            return Ending.HANG, f"no progress for {hang_seconds:g} s"
        if now >= deadline:
            return Ending.CUT, f"stopped after {now - heard:.0f} s"
        time.sleep(POLL_SECONDS)
    status = process.returncode
    if _stopping.is_set():
        return Ending.CUT, "stopped"
    if status < 0:
        return Ending.CRASH, f"ended by signal {-status} ({signal.strsignal(-status)})"
    if status > 1:
        return Ending.CRASH, f"exit status {status}"
    return Ending.ERROR if status else Ending.DONE, ""


def _kill(process: "subprocess.Popen[bytes]") -> None:
    if process.poll() is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def _text(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")

"""The one way to time a statement: in the program by `--timing`, and in a library by the clock."""

import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from . import BenchError

T = TypeVar("T")
# A line of `--timing`.
TIMING = re.compile(r"^Time: ([\d.]+) ms", re.MULTILINE)


def time_call(work: Callable[[], T], runs: int) -> tuple[float, T]:
    """The best of `runs` times after one warm-up, in milliseconds, and the warm-up's result."""
    result, times = work(), []
    for _ in range(runs):
        start = time.perf_counter()
        work()
        times.append((time.perf_counter() - start) * 1000)
    return min(times), result


def create_tables(files: Mapping[str, Path], in_memory: bool) -> list[str]:
    kind = "TABLE" if in_memory else "VIEW"
    return [
        f"CREATE {kind} {name} AS SELECT * FROM '{file}'"
        for name, file in files.items()
    ]


def run_script(command: Sequence[str], script: Sequence[str]) -> str:
    """What the program prints for these statements, as CSV."""
    done = subprocess.run(
        [*command, "--format=csv"],
        input=";\n".join(script),
        text=True,
        capture_output=True,
        check=False,
    )
    if done.returncode:
        raise BenchError(f"{command[0]} failed: {done.stderr.strip()[-500:]}")
    return done.stdout


def time_script(
    command: Sequence[str],
    script: Sequence[str],
    after_statement: Callable[[int, int], None] | None = None,
) -> list[float]:
    """Each statement's milliseconds. `after_statement` gets the process id and how many have ended."""
    times: list[float] = []
    messages = ""
    with tempfile.TemporaryFile("w+") as source:
        source.write(";\n".join(script))
        source.seek(0)
        with subprocess.Popen(
            [*command, "--timing"],
            stdin=source,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        ) as process:
            for line in process.stderr or []:
                if found := TIMING.match(line):
                    times.append(float(found[1]))
                    if after_statement:
                        after_statement(process.pid, len(times))
                else:
                    messages += line
    if process.returncode or len(times) != len(script):
        raise BenchError(
            f"{command[0]} timed {len(times)} of {len(script)} statements, and ended with "
            f"status {process.returncode}: {messages.strip()[-500:]}"
        )
    return times


def time_query(
    command: Sequence[str],
    setup: Sequence[str],
    sql: str,
    runs: int,
    *,
    to_file: bool = False,
    keep_order: bool = False,
    after_statement: Callable[[int, int], None] | None = None,
) -> tuple[float, pa.Table]:
    """The best of `runs` times after one warm-up in a new process, in milliseconds, and the answer.

    The timed statement stores the result in memory or, with `to_file`, writes it as Parquet.
    """
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "answer.parquet")
        timed = (
            f"COPY ({sql}) TO '{file}'"
            if to_file
            else f"CREATE OR REPLACE TABLE answer AS {sql}"
        )
        script = [*setup, *[timed] * (1 + runs)]
        end = len(script)
        if keep_order:
            script.append("SET manylane.threads = 1")
        if not to_file:
            script.append(f"COPY answer TO '{file}'")
        times = time_script(command, script, after_statement)
        return min(times[end - runs : end]), pq.read_table(file)

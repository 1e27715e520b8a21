"""Runs batches of statements in the manylane program, and goes on after one that fails.

The program stops at its first error, and one CUDA error spoils a process in any case. So the rest of a
batch runs in a new process. Statements name their files relative to the working folder, so that no
path of the user's becomes SQL.
"""

import lzma
import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from . import CannotStart, process
from .process import Ending, Finished

XZ_MAGIC = b"\xfd7zXZ\0"

# It follows each case, and so divides standard output among them.
MARKER = "SELECT 1 AS end_of_case"
MARKER_ROW = '{"end_of_case":1}\n'

TIME_LINE = re.compile(
    r"^Time: ([\d.]+) ms \((?:kernels on ([^;)]*))?.*\n", re.MULTILINE
)


@dataclass(frozen=True)
class Case:
    """Statements that succeed or fail together."""

    name: str
    statements: Sequence[str]
    # Whether later cases depend on it, so that a new process must run it again.
    changes_session: bool = False


@dataclass(frozen=True)
class Timing:
    milliseconds: float
    # Those that ran a kernel.
    devices: tuple[str, ...]


@dataclass(frozen=True)
class Outcome:
    """What became of a case. It has a timing for each statement that ended."""

    ending: Ending
    timings: Sequence[Timing] = ()
    # As JSON, one object each.
    rows: Sequence[str] = ()
    # Warnings and errors.
    message: str = ""

    @property
    def devices(self) -> set[str]:
        return {device for timing in self.timings for device in timing.devices}


def script(statements: Sequence[str]) -> str:
    # A semicolon on the line of a comment would be part of it.
    ends = ("\n;" if "--" in sql.rpartition("\n")[2] else ";" for sql in statements)
    return "".join(f"{sql}{end}\n" for sql, end in zip(statements, ends, strict=True))


def locate(name: str, folder: Path) -> Path:
    """The program's file, unpacked into `folder` if need be."""
    path = Path(name if os.path.exists(name) else shutil.which(name) or name).absolute()
    if not path.is_file():
        raise CannotStart(
            f"there is no program {name!r}. Give the path of a manylane program, such as "
            "target/release/manylane, or of one packed with xz."
        )
    with path.open("rb") as file:
        is_packed = file.read(len(XZ_MAGIC)) == XZ_MAGIC
    if not is_packed:
        if not os.access(path, os.X_OK):
            raise CannotStart(f"{name!r} is not executable. Mend that with chmod +x.")
        return path
    unpacked = folder / "manylane"
    try:
        with lzma.open(path) as source, unpacked.open("wb") as target:
            shutil.copyfileobj(source, target, 1 << 20)
    except (lzma.LZMAError, EOFError) as error:
        raise CannotStart(f"cannot unpack {name!r}: {error}") from error
    unpacked.chmod(0o755)
    return unpacked


@dataclass
class Program:
    path: Path
    folder: Path
    hang_seconds: float = 30
    variables: dict[str, str] = field(default_factory=dict)

    def call(
        self,
        arguments: Sequence[str],
        deadline: float,
        cache: str = "shared",
        shows_progress: bool = False,
    ) -> Finished:
        """`cache` names the cache on disk. One that has not been named before is empty."""
        root = self.folder / "caches" / cache
        variables = {
            **self.variables,
            "MANYLANE_CACHE_DIR": str(root / "manylane"),
            # NVIDIA's driver keeps compiled kernels too.
            "CUDA_CACHE_PATH": str(root / "cuda"),
        }
        hang_seconds = self.hang_seconds if shows_progress else float("inf")
        return process.run(
            [str(self.path), *arguments], self.folder, variables, deadline, hang_seconds
        )

    def run(
        self,
        arguments: Sequence[str],
        setup: Sequence[str],
        cases: Sequence[Case],
        deadline: float,
        cache: str = "shared",
    ) -> list[Outcome]:
        """Each case's outcome. A failure in `setup` is charged to the case that it leads up to."""
        outcomes: list[Outcome] = []
        while len(outcomes) < len(cases):
            again = [
                sql
                for case, outcome in zip(cases, outcomes, strict=False)
                if case.changes_session and outcome.ending is Ending.DONE
                for sql in case.statements
            ]
            batch = [
                [*setup, *again],
                *(case.statements for case in cases[len(outcomes) :]),
            ]
            with tempfile.NamedTemporaryFile(
                "w", encoding="utf-8", suffix=".sql", dir=self.folder
            ) as file:
                file.write(
                    script(
                        [sql for statements in batch for sql in (*statements, MARKER)]
                    )
                )
                file.flush()
                flags = [*arguments, "--timing", "--format", "ndjson", "-f", file.name]
                finished = self.call(flags, deadline, cache, shows_progress=True)
            of_setup, *of_cases = _divide(
                finished, [len(statements) for statements in batch]
            )
            outcomes += of_cases or [Outcome(of_setup.ending, message=of_setup.message)]
            if finished.ending is Ending.CUT:
                outcomes += [Outcome(Ending.CUT)] * (len(cases) - len(outcomes))
        return outcomes


def _divide(finished: Finished, lengths: Sequence[int]) -> list[Outcome]:
    """The outcomes of cases with so many statements each, up to the one at which the process ended."""
    timings = [
        Timing(float(found[1]), tuple(found[2].split(", ")) if found[2] else ())
        for found in TIME_LINE.finditer(finished.stderr)
    ]
    # What stands before each line of timing, and after the last.
    messages = TIME_LINE.split(finished.stderr)[:: TIME_LINE.groups + 1]
    outputs = finished.stdout.split(MARKER_ROW)
    outcomes: list[Outcome] = []
    start = 0
    for index, length in enumerate(lengths):
        end = start + length + 1
        own = timings[start : end - 1]
        is_whole = end <= len(timings) and index + 1 < len(outputs)
        # A crash on the way out counts against the last case.
        is_blamed = index + 1 == len(lengths) and finished.ending not in (
            Ending.DONE,
            Ending.CUT,
        )
        if not is_whole or is_blamed:
            ending, reason = finished.ending, finished.reason
            if ending is Ending.DONE:
                ending, reason = Ending.CRASH, "exit status 0 before the last statement"
            message = "".join([*messages[start:], reason]).strip()
            return [*outcomes, Outcome(ending, own, message=message)]
        rows = outputs[index].split("\n")[:-1]
        outcomes.append(
            Outcome(Ending.DONE, own, rows, "".join(messages[start:end]).strip())
        )
        start = end
    return outcomes

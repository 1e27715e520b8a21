"""Runs the sqllogictest files on the CPU and on the card, which must print the same rows.

The Rust tests hold the CPU to the rows in the files. Of a file's expectations, only errors are used here.
"""

import re
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from . import CHECKOUT, CannotStart
from .check import TEST_ARGUMENTS, TEST_SETUP, Attempt, Check, select
from .options import Options
from .process import Ending
from .program import Case
from .results import Step

FOLDER = CHECKOUT / "crates/manylane/tests/behaviour/sql"


@dataclass(frozen=True)
class Record:
    case: Case
    # A regular expression, if it is to fail.
    error: str | None
    is_ordered: bool


@dataclass(frozen=True)
class Batch:
    """Records of one file that one process can run, since only the last may be meant to fail."""

    topic: str
    setup: list[str]
    records: list[Record]


def load(options: Options) -> list[Batch]:
    """The longest come first, since they check the most for each process that is started."""
    files = {file.stem: file for file in sorted(FOLDER.glob("*.slt"))}
    if options.wants("sql") and not files:
        raise CannotStart(
            f"there are no .slt files in {FOLDER}. This needs a whole checkout."
        )
    batches = [
        batch
        for topic in select(options, "sql", files)
        for batch in _batches(files[topic])
    ]
    return sorted(batches, key=lambda batch: -len(batch.records))


def run(batches: list[Batch], check: Check, step: Step, deadline: float) -> None:
    check.in_parallel(lambda batch: _run_batch(check, step, batch, deadline), batches)


def _records(file: Path) -> list[Record]:
    text, records = file.read_text(encoding="utf-8"), []
    for found in re.finditer(
        r"^(statement|query)\b *(.*)\n((?:.+\n?)+)", text, re.MULTILINE
    ):
        kind, header, body = found.groups()
        sql = re.split(r"^----$", body, flags=re.MULTILINE)[0].strip()
        error = (
            header.removeprefix("error").strip() if header.startswith("error") else None
        )
        line = text.count("\n", 0, found.start()) + 1
        changes_session = kind == "statement" and error is None
        case = Case(
            f"{file.name}:{line}", sql.removesuffix(";").split(";\n"), changes_session
        )
        records.append(Record(case, error, "rowsort" not in header.split()))
    return records


def _batches(file: Path) -> list[Batch]:
    setup, batches = list(TEST_SETUP), list[Batch]()
    for record in _records(file):
        if not batches or batches[-1].records[-1].error is not None:
            batches.append(Batch(file.stem, list(setup), []))
        batches[-1].records.append(record)
        if record.case.changes_session:
            setup += record.case.statements
    return batches


def _run_batch(check: Check, step: Step, batch: Batch, deadline: float) -> None:
    cases, devices = [record.case for record in batch.records], ("cpu", check.card)
    outcomes = [
        check.program.run(
            ["--device", device, *TEST_ARGUMENTS], batch.setup, cases, deadline
        )
        for device in devices
    ]
    setup = list(batch.setup)
    for index, record in enumerate(batch.records):
        cpu, card = (
            Attempt(
                step,
                f"sql:{batch.topic}",
                record.case,
                device,
                own[index],
                setup,
                TEST_ARGUMENTS,
            )
            for device, own in zip(devices, outcomes, strict=True)
        )
        if record.error is not None:
            if _failed_with(cpu, record.error) and _failed_with(card, record.error):
                card.succeed(check.card)
        elif cpu.ran_to_end() and card.ran_to_end() and card.ran_on_device(cpu.outcome):
            if difference := _difference(record, card, cpu):
                card.fail("gave a wrong answer", difference)
            else:
                card.succeed(check.card)
        if record.case.changes_session:
            setup += record.case.statements


def _failed_with(attempt: Attempt, pattern: str) -> bool:
    """If not, this records what happened instead."""
    # In a batch, a statement is not on the first line.
    pattern = re.sub(r"Line: \d+", r"Line: \\d+", pattern)
    if attempt.outcome.ending is Ending.ERROR and re.search(
        pattern, attempt.outcome.message
    ):
        return True
    if attempt.ran_to_end():
        attempt.fail("did not fail", f"Expected the error: {pattern}")
    return False


def _difference(record: Record, card: Attempt, cpu: Attempt) -> str | None:
    """The text of a float tells its bits."""
    if record.case.changes_session:
        return None
    got, want = (
        attempt.outcome.rows if record.is_ordered else sorted(attempt.outcome.rows)
        for attempt in (card, cpu)
    )
    for number, (own, expected) in enumerate(
        zip_longest(got, want, fillvalue="no row"), 1
    ):
        if own != expected:
            return f"Row {number} is\n  {own}\nand on the CPU\n  {expected}"
    return None

"""Runs random queries on the CPU and on the card, which must give the same bits."""

import re

import pyarrow.parquet as pq

from . import CannotStart, compare, edges, queries
from .check import TEST_ARGUMENTS, Attempt, Check
from .options import Options
from .process import Ending
from .program import Case
from .queries import Query
from .results import Step
from .schedule import has_passed

SETUP = (
    # Small, so that the table has several batches.
    "SET datafusion.execution.batch_size = 515",
    "CREATE TABLE t AS SELECT * FROM 'edges.parquet'",
)

# An error of the CPU's that is no fault of the query.
BROKEN = re.compile("panicked|internal error", re.IGNORECASE)


def load(options: Options) -> list[int]:
    """The numbers of the queries to run."""
    parts = options.parts("random")
    if not all(re.fullmatch("[0-9]+", part) for part in parts):
        raise CannotStart(
            "the parts of random are the numbers of its queries, as in random:17."
        )
    return sorted({int(part) for part in parts}) or list(range(options.queries))


def run(numbers: list[int], check: Check, step: Step, deadline: float) -> None:
    pq.write_table(
        edges.table(check.options.seed), check.program.folder / "edges.parquet"
    )
    # One of each kind. The last of them may be meant to fail, which then costs no further process.
    size = len(queries.KINDS)
    batches = [numbers[start : start + size] for start in range(0, len(numbers), size)]
    check.in_parallel(lambda batch: _run_batch(check, step, batch, deadline), batches)


def _answer_file(number: int, device: str) -> str:
    return f"answers/random-{number}-{device.partition(':')[0]}.parquet"


def _attempt(
    check: Check, step: Step, batch: dict[int, Query], device: str, deadline: float
) -> dict[int, Attempt]:
    cases = [
        Case(
            f"{query.kind} {number}",
            [f"COPY ({query.sql}) TO '{_answer_file(number, device)}'"],
        )
        for number, query in batch.items()
    ]
    outcomes = check.program.run(
        ["--device", device, *TEST_ARGUMENTS], SETUP, cases, deadline
    )
    return {
        number: Attempt(
            step, f"random:{number}", case, device, outcome, SETUP, TEST_ARGUMENTS
        )
        for number, case, outcome in zip(batch, cases, outcomes, strict=True)
    }


def _run_batch(check: Check, step: Step, numbers: list[int], deadline: float) -> None:
    if has_passed(deadline):
        step.cut += [f"query {number}" for number in numbers]
        return
    batch = {number: queries.query(check.options.seed, number) for number in numbers}
    on_cpu = _attempt(check, step, batch, "cpu", deadline)
    for number, cpu in on_cpu.items():
        is_refused = cpu.outcome.ending is Ending.ERROR and not BROKEN.search(
            cpu.outcome.message
        )
        if is_refused and not batch[number].may_fail:
            step.skipped.append(f"{cpu.case.name}: {cpu.outcome.message}")
            del batch[number]
        elif not is_refused and not cpu.ran_to_end():
            del batch[number]
    for number, card in _attempt(check, step, batch, check.card, deadline).items():
        _judge(check, number, batch[number], card, on_cpu[number])


def _judge(
    check: Check, number: int, query: Query, card: Attempt, cpu: Attempt
) -> None:
    if cpu.outcome.ending is Ending.ERROR:
        # A driver may have printed warnings before it.
        error = cpu.outcome.message
        if card.outcome.ending is Ending.ERROR and card.outcome.message.endswith(error):
            card.succeed(check.card)
        elif card.ran_to_end():
            card.fail("did not fail", f"The CPU gave: {error}")
    elif card.ran_to_end() and card.ran_on_device(cpu.outcome):
        got, want = (
            pq.read_table(check.program.folder / _answer_file(number, attempt.device))
            for attempt in (card, cpu)
        )
        if difference := compare.difference(got, want, query.is_ordered):
            card.fail("gave a wrong answer", difference)
        else:
            card.succeed(check.card)

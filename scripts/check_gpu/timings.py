"""Times the workloads on the CPU, the card and `auto`, one process at a time, and checks their answers."""

import json
import os
import sys
from collections.abc import Sequence

import pyarrow.parquet as pq

from . import CHECKOUT, compare, process
from .check import Attempt, Check
from .process import Ending
from .program import Case
from .results import Failure, Measurement, Step
from .schedule import share
from .workloads import SHARING, Workload

# How many workloads are explained.
SLOWEST = 3


def make_data(
    workloads: Sequence[Workload], check: Check, step: Step, deadline: float
) -> None:
    tables = sorted({table for workload in workloads for table in workload.tables})
    options, folder = check.options, check.program.folder
    command = [
        sys.executable,
        "-m",
        "check_gpu.data",
        str(options.rows),
        str(options.seed),
        *tables,
    ]
    path = os.pathsep.join([str(CHECKOUT / "scripts"), *sys.path])
    finished = process.run(command, folder, {"PYTHONPATH": path}, deadline)
    for table in tables:
        if (folder / f"{table}.parquet").exists():
            step.passed.append(table)
        elif finished.ending is Ending.CUT:
            step.cut.append(table)
    if finished.ending not in (Ending.DONE, Ending.CUT):
        step.failures.append(
            Failure("", f"making the data {finished.ending.value}", finished.output)
        )


def run(
    workloads: Sequence[Workload], check: Check, step: Step, deadline: float
) -> None:
    ready = []
    for workload in workloads:
        if all(
            (check.program.folder / f"{table}.parquet").exists()
            for table in workload.tables
        ):
            ready.append(workload)
        else:
            step.cut.append(f"{workload.name} (no data)")
    if step.name in SHARING:
        _run_batch(check, step, ready, deadline, shares_time=True)
    else:
        for workload in ready:
            _run_batch(check, step, [workload], deadline, shares_time=False)


def explain(
    workloads: Sequence[Workload], check: Check, step: Step, deadline: float
) -> None:
    """Each query runs twice first, so that its plan shows a warm run."""
    by_name = {(workload.suite, workload.name): workload for workload in workloads}
    on_card = [m for m in check.report.measurements if m.device == check.card]
    for slow in sorted(on_card, key=lambda m: -m.warm_ms)[:SLOWEST]:
        workload = by_name[slow.suite, slow.workload]
        sql, setup = f"EXPLAIN ANALYZE {workload.sql}", workload.setup()
        case = Case(workload.name, [sql])
        for device in (check.card, "auto"):
            outcomes = check.program.run(
                ["--device", device],
                setup,
                [case] * 3,
                deadline,
                workload.cache(device),
            )
            failed = (one for one in outcomes if one.ending is not Ending.DONE)
            outcome = next(failed, outcomes[-1])
            attempt = Attempt(
                step, f"{workload.part},explain", case, device, outcome, setup
            )
            if attempt.ran_to_end():
                plan = "\n".join(
                    json.loads(row)["plan"].rstrip() for row in outcome.rows
                )
                check.report.appendices.append(
                    (f"EXPLAIN ANALYZE of {attempt.title}", plan)
                )
                attempt.succeed(check.card)


def _run_batch(
    check: Check, step: Step, batch: list[Workload], deadline: float, shares_time: bool
) -> None:
    """With `shares_time`, no device may use up the time of those after it."""
    setup = list(dict.fromkeys(sql for workload in batch for sql in workload.setup()))
    on_cpu: dict[str, Attempt] = {}
    for device, fraction in (("cpu", 0.3), (check.card, 0.75), ("auto", 1)):
        if not batch:
            break
        cases = [Case(w.name, [sql for sql, _ in w.statements(device)]) for w in batch]
        until = share(deadline, fraction) if shares_time else deadline
        outcomes = check.program.run(
            ["--device", device], setup, cases, until, batch[0].cache(device)
        )
        for workload, case, outcome in zip(batch, cases, outcomes, strict=True):
            attempt = Attempt(
                step, workload.part, case, device, outcome, workload.setup()
            )
            if attempt.ran_to_end():
                cpu = on_cpu.setdefault(workload.name, attempt)
                if device != check.card or attempt.ran_on_device(cpu.outcome):
                    _judge(check, workload, attempt)
        batch = [workload for workload in batch if workload.name in on_cpu]
    # They can be as large as the tables.
    for file in (check.program.folder / "answers").glob(f"{step.name}-*.parquet"):
        file.unlink()


def _judge(check: Check, workload: Workload, attempt: Attempt) -> None:
    """The CPU's cold answer is the reference."""
    folder, device = check.program.folder, attempt.device
    reference = folder / workload.answer_file("cpu", "cold")
    difference = None
    if device != "cpu":
        want = pq.read_table(reference)
        for run in ("cold", "warm"):
            got = pq.read_table(folder / workload.answer_file(device, run))
            if difference := compare.difference(
                got, want, is_ordered=False, has_sums=workload.has_sums
            ):
                attempt.fail(f"gave a wrong answer when {run}", difference)
                break
    if not difference:
        attempt.succeed(check.card)
    timings = zip(attempt.outcome.timings, workload.statements(device), strict=True)
    cold, *warm = (timing for timing, (_, is_timed) in timings if is_timed)
    best = min(warm, key=lambda timing: timing.milliseconds)
    check.report.measurements.append(
        Measurement(
            workload.suite,
            workload.name,
            device,
            cold.milliseconds,
            best.milliseconds,
            cold.devices,
            best.devices,
            pq.read_metadata(reference).num_rows,
            is_right=not difference,
        )
    )

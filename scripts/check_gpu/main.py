"""Gives each step its turn, saves the report as it grows, and ends by the time limit whatever happens.

The steps run on a thread of their own. The main thread only waits, saves and ends the process.
"""

import os
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import NoReturn

from . import (
    CannotStart,
    hardware,
    machine,
    markdown,
    process,
    random_queries,
    sql_suite,
    timings,
    workloads,
)
from .check import Check
from .data import tpch_scale
from .options import Options, parse
from .program import Program, locate
from .results import Failure, Report, Step
from .schedule import Schedule, has_passed, share

Work = Callable[[Check, Step, float], None]

# Each step's share of the time. No card has measured what they need.
WEIGHTS = {
    "selftest": 12,
    "sql": 12,
    "random": 12,
    "data": 10,
    "profile": 3,
    "core": 16,
    "groups": 4,
    "etl": 14,
    "tpch": 14,
    "explain": 5,
}

SAVE_SECONDS = 1


def _plan(options: Options) -> dict[str, Work]:
    """The steps that were asked for, in their order."""
    suites = {suite: workloads.load(options, suite) for suite in workloads.SUITES}
    timed = [workload for suite in suites.values() for workload in suite]
    steps: dict[str, Work] = {
        "selftest": hardware.selftest,
        "sql": partial(sql_suite.run, sql_suite.load(options)),
        "data": partial(timings.make_data, timed),
        "profile": hardware.profile,
        **{name: partial(timings.run, suite) for name, suite in suites.items()},
        "explain": partial(timings.explain, timed),
        # Last, since it can use all the time that the others leave.
        "random": partial(random_queries.run, random_queries.load(options)),
    }
    return {
        name: work
        for name, work in steps.items()
        if options.wants(name) or (name == "data" and timed)
    }


def _prepare(
    options: Options, folder: Path, steps: list[str], deadline: float
) -> Check:
    program = Program(locate(options.program, folder), folder)
    # The program runs in another folder.
    if os.path.exists(nvrtc := os.environ.get("MANYLANE_NVRTC", "")):
        program.variables["MANYLANE_NVRTC"] = os.path.abspath(nvrtc)
    (folder / "answers").mkdir()
    version = machine.version(program, deadline)
    listing = machine.list_devices(program, deadline)
    card = machine.choose(listing, options.device)
    program.hang_seconds = options.hang_limit or (120 if card.is_software else 30)
    facts = {
        "Program": version,
        **machine.describe(program, card, deadline),
        "Started": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC, with a limit of {options.time_limit:g} s",
        "Data": f"{options.rows:,} rows, TPC-H at scale factor {tpch_scale(options.rows):g}, seed {options.seed}",
    }
    if options.only:
        facts["Only"] = ", ".join(options.only)
    settings = f"--device {card.name} --rows {options.rows} --seed {options.seed}"
    report = Report(
        card.name,
        card.is_software,
        facts,
        settings,
        {name: Step(name) for name in ["devices", *steps]},
    )
    report.appendices.append(("manylane devices", listing))
    return Check(options, program, report)


def _run_step(check: Check, name: str, work: Work, deadline: float) -> None:
    step, start = check.report.steps[name], time.monotonic()
    step.has_started = True
    try:
        work(check, step, deadline)
    except Exception:  # noqa: BLE001 (the later steps still get their turn)
        step.failures.append(
            Failure("", f"the step {name} broke off", traceback.format_exc())
        )
    step.seconds = time.monotonic() - start
    counts = f"{len(step.passed)} passed, {len(step.failures)} failed, {len(step.cut)} cut short"
    print(f"{name:9}{step.seconds:6.1f} s  {counts}", file=sys.stderr)


def _run_steps(check: Check, steps: dict[str, Work], deadline: float) -> None:
    _run_step(check, "devices", hardware.first_kernel, share(deadline, 1 / 3))
    waiting = dict(steps)
    schedule = Schedule(deadline, {name: WEIGHTS[name] for name in steps})
    if "selftest" in waiting and check.options.jobs > 1:
        # The self-test keeps only one core busy compiling, and the SQL suite is not timed.
        beside = waiting.keys() & {"sql"}
        until = schedule.take("selftest", *beside)
        arguments = (check, "selftest", waiting.pop("selftest"), until)
        selftest = threading.Thread(target=_run_step, args=arguments, daemon=True)
        selftest.start()
        for name in beside:
            _run_step(check, name, waiting.pop(name), until)
        selftest.join()
    for name, work in waiting.items():
        _run_step(check, name, work, schedule.take(name))


def _check(options: Options, folder: Path, start: float) -> int:
    def save() -> None:
        options.output.write_text(
            markdown.render(check.report), encoding="utf-8", errors="replace"
        )

    # Time for a step to judge what it has run, and then for saving the report and clearing up.
    margin = min(4, options.time_limit / 20)
    end = start + options.time_limit - margin
    steps = _plan(options)
    check = _prepare(options, folder, list(steps), end - margin)
    save()
    runner = threading.Thread(
        target=_run_steps, args=(check, steps, end - margin), daemon=True
    )
    runner.start()
    status = None
    try:
        while runner.is_alive() and not has_passed(end):
            runner.join(min(SAVE_SECONDS, end - time.monotonic()))
            save()
    except KeyboardInterrupt:
        status = 130
    process.stop_all()
    check.report.has_ended = True
    check.report.facts["Took"] = f"{time.monotonic() - start:.0f} s" + (
        ", and was interrupted" if status else ""
    )
    save()
    print(markdown.verdict(check.report).replace("**", "").replace("\n\n", "\n"))
    for failure in check.report.failures[: markdown.MOST_SHOWN]:
        print(f"  {failure.summary}")
    print(f"The report is in {options.output}.")
    return status or int(not check.report.has_passed)


def main() -> NoReturn:
    start, options = time.monotonic(), parse()
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    folder = options.keep or Path(tempfile.mkdtemp(prefix="check-gpu-"))
    try:
        # A folder of an earlier run would have warm caches.
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise CannotStart(f"the folder {str(folder)!r} is not empty.")
        status = _check(options, folder.absolute(), start)
    except (CannotStart, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        status = 2
    except KeyboardInterrupt:
        status = 130
    finally:
        process.stop_all()
        if not options.keep:
            shutil.rmtree(folder, ignore_errors=True)
    sys.stdout.flush()
    # An ordinary exit would wait for a step that has overrun.
    os._exit(status)

"""The steps that ask the program about the card itself."""

import re
import time

from . import machine
from .check import Attempt, Check
from .process import Ending, Finished
from .program import Case
from .results import Failure, Step


def first_kernel(check: Check, step: Step, deadline: float) -> None:
    """The first process also puts the quick self-test in the cache, so that later ones need not run it."""
    times = []
    for cache in ("an empty cache", "a warm cache"):
        case = Case(
            f"a first kernel with {cache}",
            ["SELECT sum(value * value) AS n FROM range(1000)"],
        )
        start = time.monotonic()
        (outcome,) = check.program.run(["--device", check.card], [], [case], deadline)
        attempt = Attempt(step, "", case, check.card, outcome, [])
        if not attempt.ran_to_end():
            return
        if outcome.devices != {check.card}:
            return attempt.fail("ran no kernel there")
        if list(outcome.rows) != ['{"n":332833500}']:
            return attempt.fail(
                "gave a wrong answer", f"{''.join(outcome.rows)}, and not 332833500"
            )
        attempt.succeed(check.card)
        times.append(f"{time.monotonic() - start:.2f} s with {cache}")
    check.report.facts["Starting"] = (
        f"A process that runs one kernel takes {', and '.join(times)}"
    )


def selftest(check: Check, step: Step, deadline: float) -> None:
    arguments = ["selftest", "--device", check.card]
    finished = check.program.call(arguments, deadline)
    check.report.appendices.append(("manylane selftest", finished.output))
    for line in finished.stdout.splitlines():
        verdict, _, what = line.removeprefix(f"{check.card}: ").partition(" ")
        if verdict == "declined":
            step.declined.append(what)
        elif verdict == "FAILED":
            summary = f"{what.partition(':')[0]} failed the self-test"
            step.failures.append(Failure(step.name, summary, what, " ".join(arguments)))
    if counts := re.search(
        rf"^{check.card}: (\d+) passed", finished.stdout, re.MULTILINE
    ):
        step.passed += [step.name] * int(counts[1])
        step.on_card += step.passed
    if not (finished.ending is Ending.ERROR and step.failures):
        _ended_well(step, arguments, finished)


def profile(check: Check, step: Step, deadline: float) -> None:
    """`bench` measures the link, a launch and the arithmetic, and `devices` then shows them."""
    arguments = [
        "bench",
        "--device",
        check.card,
        "--only",
        "disc",
        "--rows",
        "1000",
        "--runs",
        "1",
    ]
    if not _ended_well(step, arguments, check.program.call(arguments, deadline)):
        return
    listing = check.program.call(["devices"], deadline)
    if not _ended_well(step, ["devices"], listing):
        return
    step.passed.append(step.name)
    for card in machine.cards(listing.stdout):
        if card.name == check.card and (measured := card.detail("measured:")):
            check.report.facts["Measured"] = measured


def _ended_well(step: Step, arguments: list[str], finished: Finished) -> bool:
    command = f"manylane {arguments[0]}"
    if finished.ending is Ending.CUT:
        step.cut.append(f"{command} ({finished.reason or 'not started'})")
    elif finished.ending is not Ending.DONE:
        summary = f"{command} {finished.ending.value}"
        step.failures.append(
            Failure(step.name, summary, finished.output, " ".join(arguments))
        )
    return finished.ending is Ending.DONE

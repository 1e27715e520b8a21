"""Writes a report as Markdown, with the verdict first."""

import re
import statistics
from collections.abc import Iterable, Iterator, Sequence, Sized

from .results import Failure, Measurement, Report, Step
from .workloads import SUITES, WARM_RUNS

# A broken driver fails everything, so only so many of each step's failures and omissions are spelt out.
MOST_SHOWN = 20

ABOUT = {
    "core": "Tables are in memory. Each workload has a process and a cache of its own.",
    "groups": "A count and a sum of `points` in memory, by so many groups. The queries share a process, "
    "and may share a kernel.",
    "etl": "From Parquet to Parquet. Each workload has a process and a cache of its own.",
    "tpch": "Tables are in memory. The queries share a process, so a later one may find its columns on the "
    "card. The data is not dbgen's, and these are not TPC-H results.",
}


def verdict(report: Report) -> str:
    """The report's first lines, which are also printed at the end."""
    steps, failures = report.steps.values(), len(report.failures)
    passed, on_card, declined = (
        sum(len(getattr(step, kind)) for step in steps)
        for kind in ("passed", "on_card", "declined")
    )
    unfinished = ", ".join(step.name for step in steps if not step.is_whole)
    if failures:
        word = "FAILED"
    elif not report.has_ended:
        word = "UNFINISHED"
    elif not on_card:
        word = "NOT CHECKED"
    else:
        word = "PASSED, IN PART" if unfinished else "PASSED"
    counts = f"{failures} failed and {passed} passed, of which {on_card} ran kernels on {report.card}."
    lines = [
        f"**{word}.** {counts}"
        + (f" The card declined {declined}." if declined else "")
    ]
    if unfinished:
        lines.append(
            f"{'Cut short' if report.has_ended else 'Still to finish'}: {unfinished}."
        )
    if report.is_software:
        lines.append(
            f"**{report.card} is a software device that runs on the CPU. Its timings are not a GPU's.**"
        )
    return "\n\n".join(lines)


def render(report: Report) -> str:
    blocks = [
        f"# manylane on {report.card}",
        verdict(report),
        _table(["", ""], list(report.facts.items())),
        *_steps(report),
        *_failures(report),
        *_timings(report),
    ]
    for title, text in list(report.appendices):
        blocks += [f"## {title}", _code(text)] if text else []
    return "\n\n".join(blocks) + "\n"


def _code(text: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def _table(
    header: Sequence[str], rows: Iterable[Sequence[object]], are_numbers: bool = False
) -> str:
    rule = ["---", *["--:" if are_numbers else "---"] * (len(header) - 1)]
    return "\n".join(
        "| "
        + " | ".join(str(cell).replace("|", "\\|").replace("\n", "; ") for cell in row)
        + " |"
        for row in (header, rule, *rows)
    )


def _some(items: Sequence[str]) -> str:
    more = [f"and {len(items) - MOST_SHOWN} more"] if len(items) > MOST_SHOWN else []
    return _code("\n".join([*items[:MOST_SHOWN], *more]))


def _seconds(step: Step) -> str:
    if step.seconds is not None:
        return f"{step.seconds:.1f}"
    return "not ended" if step.has_started else "not started"


def _step_row(step: Step) -> list[object]:
    lists: list[Sized] = [
        step.passed,
        step.on_card,
        step.failures,
        step.declined,
        step.skipped,
        step.cut,
    ]
    return [step.name, *map(len, lists), _seconds(step)]


def _steps(report: Report) -> Iterator[str]:
    yield "## Steps"
    yield _table(
        [
            "Step",
            "Passed",
            "With kernels on the card",
            "Failed",
            "Declined",
            "Skipped",
            "Cut short",
            "Seconds",
        ],
        map(_step_row, report.steps.values()),
        are_numbers=True,
    )
    for step in report.steps.values():
        for why, items in (
            ("Cut short for lack of time", step.cut),
            ("Declined by the card", step.declined),
            ("Skipped, since the CPU gives an error too", step.skipped),
        ):
            if items:
                yield f"{why}, in `{step.name}`:"
                yield _some(items)


def _failure(failure: Failure) -> Iterator[str]:
    yield f"### {failure.summary}"
    if failure.details:
        yield _code(failure.details)
    only = f"Run it alone with `--only {failure.part}`. " if failure.part else ""
    if failure.arguments:
        yield f"{only}It is `manylane {failure.arguments}`" + (
            " with:" if failure.sql else "."
        )
    if failure.sql:
        yield _code(failure.sql, "sql")


def _failures(report: Report) -> Iterator[str]:
    if not report.failures:
        return
    yield "## Failures"
    yield (
        f"`scripts/check-gpu PROGRAM {report.settings} --keep DIR` leaves the same data in `DIR`, where the "
        "statements below can be run."
    )
    for step in report.steps.values():
        for failure in step.failures[:MOST_SHOWN]:
            yield from _failure(failure)
        if rest := step.failures[MOST_SHOWN:]:
            yield f"### More in {step.name}"
            yield _code("\n".join(failure.summary for failure in rest))


def _milliseconds(measurement: Measurement | None) -> list[str]:
    if measurement is None:
        return ["", ""]
    if not measurement.is_right:
        return ["wrong", "wrong"]
    return [
        f"{ms:,.{2 if ms < 10 else 1 if ms < 100 else 0}f}"
        for ms in (measurement.cold_ms, measurement.warm_ms)
    ]


def _speedup(by_device: dict[str, Measurement], device: str) -> float | None:
    own = by_device.get(device)
    return by_device["cpu"].warm_ms / own.warm_ms if own and own.is_right else None


def _timings(report: Report) -> Iterator[str]:
    card, measurements = report.card, list(report.measurements)
    if not measurements:
        return
    yield "## Timings"
    yield (
        "Milliseconds from a statement's text to its last row. *Cold* is a query's first run, in a new "
        "process with an empty cache on disk. It includes compiling, but not the opening of a card that is "
        f"named, which *Starting* above gives. *Warm* is the best of the {WARM_RUNS} runs after it. A speedup "
        "is the CPU's warm time over the device's. A blank is a run that failed, was declined or was cut short."
        + (f" **{card} is not a GPU.**" if report.is_software else "")
    )
    devices = ("cpu", card, "auto")
    header = [
        "Workload",
        "Rows out",
        *(f"{device} {run}" for device in devices for run in ("cold", "warm")),
        f"{card} speedup",
        "auto speedup",
        "auto used, cold",
        "auto used, warm",
    ]
    for suite in SUITES:
        workloads: dict[str, dict[str, Measurement]] = {}
        for measurement in measurements:
            if measurement.suite == suite:
                workloads.setdefault(measurement.workload, {})[measurement.device] = (
                    measurement
                )
        if workloads:
            yield f"### {suite}"
            yield ABOUT[suite]
            yield _table(header, _timing_rows(workloads, devices), are_numbers=True)


def _timing_rows(
    workloads: dict[str, dict[str, Measurement]], devices: Sequence[str]
) -> Iterator[list[str]]:
    speedups: dict[str, list[float]] = {device: [] for device in devices[1:]}
    for name, by_device in workloads.items():
        row = [name, f"{by_device['cpu'].answer_rows:,}"]
        row += [
            cell for device in devices for cell in _milliseconds(by_device.get(device))
        ]
        for device, known in speedups.items():
            speedup = _speedup(by_device, device)
            known += [speedup] if speedup else []
            row.append(f"{speedup:.2f}" if speedup else "")
        auto = by_device.get("auto")
        yield row + (
            [", ".join(auto.cold_devices), ", ".join(auto.warm_devices)]
            if auto
            else ["", ""]
        )
    means = (
        f"{statistics.geometric_mean(known):.2f}" if known else ""
        for known in speedups.values()
    )
    yield ["Geometric mean", *[""] * (1 + 2 * len(devices)), *means, "", ""]

"""Compares a manylane program with PostgreSQL and DuckDB on generated statements.

Prints counts, and scripts that reproduce what differs. Exits with 1 if an answer is wrong, if manylane
crashes or hangs, or if the two kinds of refusal together are 0.5% of the statements or more.
"""

import argparse
import contextlib
import os
import sys
import time

from . import postgres, report
from .engines import SetupError
from .judge import GOOD, INTOLERABLE, Judge, Verdict
from .run import Plan, Tally, Workers, choose


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/test-differential", description=__doc__
    )
    add = parser.add_argument
    add("program", help="the manylane program")
    add("--statements", type=positive, default=2000, metavar="N", help="default: 2000")
    add(
        "--at",
        type=int,
        nargs="+",
        default=[],
        metavar="N",
        help="run only the statements at these places, as a report gives them",
    )
    add("--seed", type=int, default=0, help="default: 0")
    add("--devices", default="cpu,off", metavar="LIST", help="default: cpu,off")
    add(
        "--jobs",
        type=positive,
        default=os.cpu_count() or 1,
        metavar="N",
        help="default: one for each core",
    )
    add(
        "--shrink",
        type=int,
        default=20,
        metavar="N",
        help="how many findings to shrink; default: 20",
    )
    add(
        "--only",
        action="append",
        metavar="VERDICT",
        help="shrink only findings with this verdict",
        choices=[v.name for v in Verdict if v not in (*GOOD, Verdict.NO_ORACLE)],
    )
    add(
        "--postgres",
        metavar="CONNINFO",
        help="a server with the C collation, in place of a throw-away one",
    )
    add(
        "--always-ask-duckdb",
        action="store_true",
        help="count all statements on which the oracles disagree",
    )
    return parser.parse_args()


def run(options: argparse.Namespace) -> bool:
    plan = Plan(
        options.statements,
        options.seed,
        tuple(options.devices.split(",")),
        chosen=tuple(options.at),
    )
    with contextlib.ExitStack() as stack:
        address = stack.enter_context(postgres.server(options.postgres))
        workers = Workers(
            [
                stack.enter_context(
                    Judge(options.program, address, options.always_ask_duckdb)
                )
                for _ in range(options.jobs)
            ]
        )
        tally, start = Tally(), time.monotonic()
        for part in workers.judge(plan):
            tally.add(part)
            for finding in part.findings:
                if (verdict := finding.outcome.verdict) in INTOLERABLE:
                    place = f"{verdict.name} --at {finding.index}"
                    print(place, finding.symptom(), file=sys.stderr)
            if tally.verdicts.total() % 5000 == 0:
                done, found = tally.verdicts.total(), len(tally.findings)
                print(f"{done:,} statements, {found:,} findings", file=sys.stderr)
        print(report.counts(tally))
        print(f"Seed {plan.seed}, {time.monotonic() - start:.0f} seconds\n", flush=True)
        wanted = [
            f
            for f in tally.findings
            if not options.only or f.outcome.verdict.name in options.only
        ]
        print(report.reproductions(workers.shrink(choose(wanted, options.shrink))))
    return tally.passes()


if __name__ == "__main__":
    try:
        sys.exit(0 if run(parse_options()) else 1)
    except (SetupError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)

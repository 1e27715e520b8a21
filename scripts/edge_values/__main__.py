"""Compares a manylane program with PostgreSQL on the edge values of all that the two share.

Prints what differs, and exits with 1 unless `edge_values/known.py` lists all of it.
"""

import argparse
import contextlib
import re
import sys
from collections import Counter

from differential import postgres
from differential.engines import DuckDB, Engine, Manylane, Postgres, SetupError

from . import known
from .compare import EFFORTS, Comparison
from .forms import all_forms, shared_names


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/test-edge-values", description=__doc__
    )
    add = parser.add_argument
    add("program", help="the manylane program")
    add("--effort", choices=EFFORTS, default="full", help="default: full")
    add("--seed", type=int, default=0, help="chooses the samples; default: 0")
    add("--devices", default="cpu,off", metavar="LIST", help="default: cpu,off")
    add("--only", type=re.compile, default="", metavar="REGEX", help="of the forms")
    add("--show", type=int, default=3, metavar="N", help="of each form; default: 3")
    add(
        "--postgres",
        metavar="CONNINFO",
        help="a server with the C collation, in place of a throw-away one",
    )
    return parser.parse_args()


def main(options: argparse.Namespace) -> int:
    with contextlib.ExitStack() as stack:
        address = stack.enter_context(postgres.server(options.postgres))
        oracle = stack.enter_context(Postgres(address))
        ours: dict[str, Engine] = {
            device: stack.enter_context(Manylane(options.program, device))
            for device in options.devices.split(",")
        }
        effort = EFFORTS[options.effort]
        duckdb = stack.enter_context(DuckDB())
        comparison = Comparison(oracle, duckdb, ours, effort, options.seed)
        forms = all_forms(oracle, shared_names(oracle, options.program))
        forms = [form for form in forms if options.only.search(str(form))]
        reasons: Counter[str] = Counter()
        failed = 0
        for form in forms:
            differences = comparison.differences(form)
            entries = [known.explanation(difference) for difference in differences]
            reasons.update({entry.reason for entry in entries if entry})
            new = [
                d for d, entry in zip(differences, entries, strict=True) if not entry
            ]
            failed += bool(new)
            for verdict in dict.fromkeys(difference.verdict for difference in new):
                alike = {d.sql: d for d in new if d.verdict is verdict}
                print(f"{form}: {verdict.value}, in {len(alike)} cases")
                print(*list(alike.values())[: options.show], sep="\n", flush=True)
    for reason, count in reasons.most_common():
        print(f"{count:5} forms, as listed: {reason}")
    print(
        f"{len(forms)} forms, {comparison.cases_compared} answers compared,"
        f" {failed} forms with a difference that is not listed"
    )
    return 1 if failed else 0


if __name__ == "__main__":
    try:
        sys.exit(main(parse_options()))
    except (SetupError, RuntimeError) as error:
        sys.exit(f"error: {error}")

"""The code of `scripts/check-gpu`. It knows manylane only by its command line.

`main` gives each step its turn. The steps are in `hardware`, `sql_suite`, `random_queries` and
`workloads`. They run statements through `program`, and record what they find in a `results.Report`.
"""

from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]


class CannotStart(Exception):
    """Nothing can be checked. The message says what to mend."""

"""What the benchmarks share: engines, the check of answers, processes, tables and saved results."""

import sys
from collections.abc import Callable


class BenchError(Exception):
    """A failure that needs no traceback, such as a wrong answer or a missing peer."""


def run_main(main: Callable[[], None]) -> None:
    try:
        main()
    except BenchError as error:
        sys.exit(f"error: {error}")

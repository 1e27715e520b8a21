"""Shares out the time. A deadline is a reading of `time.monotonic`."""

import time
from collections.abc import Mapping


def has_passed(deadline: float) -> bool:
    return time.monotonic() >= deadline


def share(deadline: float, fraction: float) -> float:
    """When so much of the time from now to `deadline` will be over."""
    now = time.monotonic()
    return now + (deadline - now) * fraction


class Schedule:
    """Gives each step its share of the time that is left, so later steps get what one saves."""

    def __init__(self, deadline: float, weights: Mapping[str, int]) -> None:
        self._deadline = deadline
        self._waiting = dict(weights)

    def take(self, *steps: str) -> float:
        """The deadline of `steps`, which start now."""
        total = sum(self._waiting.values()) or 1
        return share(self._deadline, sum(map(self._waiting.pop, steps)) / total)

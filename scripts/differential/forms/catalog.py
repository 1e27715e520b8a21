"""A weighted collection of forms, from which one is drawn for a result type."""

from collections import defaultdict
from collections.abc import Iterable
from random import Random

from ..tree import Form, Leeway, Type


class Catalog:
    def __init__(self) -> None:
        self._families: dict[Type, list[list[Form]]] = defaultdict(list)
        self._weights: dict[Type, list[float]] = defaultdict(list)

    def add(self, weight: float, forms: Iterable[Form]) -> None:
        """The forms that have the same result type share `weight`."""
        by_result = defaultdict(list)
        for form in forms:
            by_result[form.result].append(form)
        for result, family in by_result.items():
            self._families[result].append(family)
            self._weights[result].append(weight)

    def draw(self, random: Random, result: Type, most: Leeway) -> Form | None:
        """A form that adds no more leeway than `most`, unless a few tries find none."""
        for _ in range(8 if self._families[result] else 0):
            (family,) = random.choices(self._families[result], self._weights[result])
            form = random.choice(family)
            if form.gives <= most:
                return form
        return None

"""Tables of results, their Markdown, and the rewriting of a page between its markers."""

import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from . import BenchError

Cell = str | int | float | None
# The column in which a figure above 1 is a win for manylane.
RATIO = "Ratio"
OPENING = re.compile(r"^<!-- table: (\S+) -->$", re.MULTILINE)
BLOCK = re.compile(
    rf"{OPENING.pattern}\n(?:(?!<!-- table: ).*\n)*?<!-- end -->$", re.MULTILINE
)


@dataclass
class Table:
    """Floats keep all their digits until they are printed. `None` is an empty cell."""

    header: list[str]
    rows: list[list[Cell]]
    # Whether a row's least figure is bold, as well as its ratio.
    bold_least: bool = False

    def records(self) -> list[dict[str, Cell]]:
        return [dict(zip(self.header, row, strict=True)) for row in self.rows]

    def markdown(self) -> str:
        rule = [
            "--:"
            if any(isinstance(row[name], int | float) for row in self.records())
            else "---"
            for name in self.header
        ]
        body = map(self._format_row, self.records())
        lines = [f"| {' | '.join(row)} |" for row in [self.header, *body]]
        return "\n".join([lines[0], f"|{'|'.join(rule)}|", *lines[1:]])

    def _format_row(self, row: Mapping[str, Cell]) -> list[str]:
        figures = {
            name: cell for name, cell in row.items() if isinstance(cell, int | float)
        }
        texts = {name: format_number(figure) for name, figure in figures.items()}
        for name, figure in figures.items():
            if name == RATIO or (self.bold_least and figure == min(figures.values())):
                texts[name] = f"**{texts[name]}**"
        return [texts.get(name, str(cell or "")) for name, cell in row.items()]


def format_number(value: float) -> str:
    """Counts as they are. A measurement has three digits, or two decimals if it is below 1."""
    if isinstance(value, int) or abs(value) >= 99.95:
        return f"{value:,.0f}"
    return f"{value:.1f}" if abs(value) >= 9.995 else f"{value:.2f}"


def geometric_means(rows: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Only for keys that every row has: a mean without an engine's failures would flatter it."""
    shared = [key for key in rows[0] if all(key in row for row in rows)]
    return {key: statistics.geometric_mean(row[key] for row in rows) for key in shared}


def markers(page: str) -> list[str]:
    """The names of the blocks that run from `<!-- table: NAME -->` to `<!-- end -->`."""
    closed = {block.start() for block in BLOCK.finditer(page)}
    for opening in OPENING.finditer(page):
        if opening.start() not in closed:
            raise BenchError(f"{opening[0]} has no <!-- end -->")
    return OPENING.findall(page)


def rewrite(page: str, blocks: Mapping[str, str]) -> str:
    """The page with each block's contents replaced, and all else as it was."""
    if unknown := [name for name in markers(page) if name not in blocks]:
        raise BenchError(f"nothing makes the table {', '.join(unknown)}")
    return BLOCK.sub(
        lambda block: (
            f"<!-- table: {block[1]} -->\n\n{blocks[block[1]]}\n\n<!-- end -->"
        ),
        page,
    )

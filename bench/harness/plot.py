"""The plot at the top of docs/performance.md."""

from collections.abc import Mapping
from pathlib import Path


def draw(ratios: Mapping[str, float], file: Path) -> None:
    """A bar for each ratio, on a logarithmic scale: a win to the right of 1, and a loss to the left."""
    from matplotlib import pyplot

    names, values = list(ratios), list(ratios.values())
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "manylane"})
    figure, axes = pyplot.subplots(
        figsize=(7.5, 1 + 0.28 * len(names)), layout="constrained"
    )
    colours = ["#2a7ab0" if value >= 1 else "#c8502d" for value in values]
    bars = axes.barh(names, [value - 1 for value in values], left=1, color=colours)
    axes.bar_label(bars, [f"{value:.2f}" for value in values], padding=3)
    axes.set_xscale("log")
    axes.set_xlim(min(*values, 1) / 2, max(*values, 1) * 1.6)
    low, high = axes.get_xlim()
    ticks = [tick for tick in (0.1, 0.2, 0.5, 1, 2, 5, 10, 20) if low < tick < high]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.set_xlabel("manylane's speed over the fastest peer's")
    figure.savefig(file, metadata={"Date": None, "Creator": None})

"""The speed table, as Markdown and as a plot."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from benchmarks.rig import check_targets

PLOT = Path("speed.png")
HEADER = ("Work", "Baseline, s", "pixkiln, s", "Ratio", "Target", "Goal")


class Row(NamedTuple):
    """One comparison. The benchmark fails if the ratio is below `target`; `goal` is only shown."""

    title: str
    baseline_seconds: Sequence[float]
    pixkiln_seconds: Sequence[float]
    target: float
    goal: float

    @property
    def ratio(self):
        """Above 1, pixkiln is faster than the baseline."""
        return statistics.median(self.baseline_seconds) / statistics.median(self.pixkiln_seconds)

    def cells(self):
        return (
            self.title,
            _median_and_range(self.baseline_seconds),
            _median_and_range(self.pixkiln_seconds),
            f"{self.ratio:.3g}",
            f"{self.target:.3g}",
            f"{self.goal:.3g}",
        )


def _median_and_range(seconds):
    median = f"{statistics.median(seconds):.3g}"
    if len(seconds) == 1:
        return median
    return f"{median} ({min(seconds):.3g} to {max(seconds):.3g})"


def _markdown_row(cells):
    return f"| {' | '.join(cells)} |"


def plot(rows, path):
    titles = [row.title for row in rows]
    bar_lengths = [row.ratio - 1 for row in rows]  # Each bar starts at a ratio of 1.
    targets = [row.target for row in rows]
    goals = [row.goal for row in rows]

    figure = Figure((9, 1.2 + 0.33 * len(rows)), dpi=100, layout="constrained")
    axes = figure.subplots()
    axes.barh(titles, bar_lengths, height=0.5, left=1, color="#2b6cb0", label="measured")
    tick = {"markersize": 14, "markeredgewidth": 2}
    axes.plot(targets, titles, "|", color="#dd6b20", label="target", **tick)
    axes.plot(goals, titles, "|", color="#a0aec0", label="goal", **tick)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="the baseline's time over pixkiln's")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path)


def publish(measurements):
    """Print each row as soon as it is measured. Then save the plot, and check the targets."""
    print(_markdown_row(HEADER))
    print("|---" * len(HEADER) + "|")
    rows = []
    for row in measurements:
        rows.append(row)
        print(_markdown_row(row.cells()), flush=True)
    plot(rows, PLOT)
    print(f"The plot is {PLOT}.")
    checks = [(row.title, row.ratio >= row.target) for row in rows]
    check_targets(*checks)

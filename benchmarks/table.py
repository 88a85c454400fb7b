"""The speed table as Markdown, and as a plot."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.rig import conclude

PLOT = Path("speed.png")


class Row(NamedTuple):
    title: str
    baseline: Sequence[float]
    ours: Sequence[float]
    target: float
    goal: float

    @property
    def ratio(self):
        return statistics.median(self.baseline) / statistics.median(self.ours)

    def line(self):
        def spread(times):
            ends = f" ({min(times):.3g} to {max(times):.3g})" if times[1:] else ""
            return f"{statistics.median(times):.3g}{ends}"

        figures = (f"{figure:.3g}" for figure in (self.ratio, self.target, self.goal))
        return f"| {' | '.join((self.title, spread(self.baseline), spread(self.ours), *figures))} |"


def plot(rows, path):
    from matplotlib.figure import Figure

    figure = Figure((9, 1.2 + 0.33 * len(rows)), dpi=100, layout="constrained")
    axes, titles = figure.subplots(), [row.title for row in rows]
    ratios = [row.ratio for row in rows]
    axes.barh(
        titles, [ratio - 1 for ratio in ratios], 0.5, left=1, color="#2b6cb0", label="measured"
    )
    axes.plot(
        [row.target for row in rows], titles, "|", color="#dd6b20", ms=14, mew=2, label="target"
    )
    axes.plot([row.goal for row in rows], titles, "|", color="#a0aec0", ms=14, mew=2, label="goal")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="the baseline's time over pixkiln's")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path)


def publish(measured):
    print("| Work | Baseline, s | pixkiln, s | Ratio | Target | Goal |\n" + "|---" * 6 + "|")
    rows = []
    for row in measured:
        rows.append(row)
        print(row.line(), flush=True)
    plot(rows, PLOT)
    print(f"The plot is {PLOT}.")
    conclude(*((row.title, row.ratio >= row.target) for row in rows))

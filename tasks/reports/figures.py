"""The figures of a report, as the bytes of PNG files."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from numpy.typing import NDArray
from PIL import Image

from pixkiln.tasks.jobs.usage import Curves
from pixkiln.tasks.reports.pages import numbered_name, shorten

_STYLE: Any = {
    "text.parse_math": False,  # A class may be called $5$.
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_BLUE = "#2b6cb0"
_ORANGE = "#dd6b20"
_GREY = "#718096"
_CURVE_STYLES: dict[str, dict[str, Any]] = {
    "train": {"label": "training, augmented", "color": _BLUE},
    "val": {"label": "validation", "color": _ORANGE, "marker": "o", "markersize": 3},
}
_SLANTED: dict[str, Any] = {"rotation": 50, "ha": "right", "rotation_mode": "anchor"}

_MAX_CURVE_POINTS = 400
_MAX_WIDTH = 8.4  # In inches. Prefect scales a wider picture down, and its text with it.
_THUMBNAIL_SIZE = 96


def learning_curves(curves: Curves, epochs_per_step: float) -> bytes:
    with _new_figure(9, 2.3) as figure:
        loss_axes, accuracy_axes = figure.subplots(1, 2)
        _plot_metric(loss_axes, "loss", curves, epochs_per_step)
        _plot_metric(accuracy_axes, "accuracy", curves, epochs_per_step)
        accuracy_axes.yaxis.set_major_formatter(PercentFormatter(1))
        accuracy_axes.legend()
        return _as_png(figure)


def _plot_metric(axes: Axes, metric: str, curves: Curves, epochs_per_step: float) -> None:
    for split, style in _CURVE_STYLES.items():
        points = sorted(curves.get(f"{split}_{metric}", {}).items())
        if not points:
            continue
        # A long curve is shortened by averaging neighbouring points.
        groups = np.array_split(np.array(points), min(len(points), _MAX_CURVE_POINTS))
        steps, values = np.array([group.mean(axis=0) for group in groups]).T
        axes.plot(steps * epochs_per_step, values, **style)
    axes.set(xlabel="epoch", title=metric.capitalize(), xlim=(0, None))
    axes.grid(alpha=0.25)


def confusion_matrix(
    counts: NDArray[Any], row_names: Sequence[str], column_names: Sequence[str]
) -> bytes:
    """`counts` has a row for each label, and a column for each predicted class."""
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    longest_name = max(map(len, row_names))
    grid_side = max(3, 0.32 * len(column_names))
    names_margin = 0.5 + 0.065 * longest_name
    width = min(_MAX_WIDTH, grid_side + names_margin)
    with _new_figure(width, grid_side + 0.8 * names_margin) as figure:
        axes = figure.subplots()
        # The colour follows the square root of the share, or mistakes would be too faint to see.
        norm = PowerNorm(0.5, vmin=0, vmax=1)
        is_mistake = (counts > 0) & ~np.eye(*counts.shape, dtype=np.bool_)
        for colours, hidden in (("Blues", is_mistake), ("Oranges", ~is_mistake)):
            axes.imshow(np.ma.array(shares, mask=hidden), cmap=colours, norm=norm, aspect="auto")

        slant = _SLANTED if max(map(len, column_names)) > 2 else {}
        axes.set_xticks(range(len(column_names)), column_names, **slant)
        axes.set_yticks(range(len(row_names)), row_names)
        axes.set(xlabel="predicted", ylabel="label")
        # Lines between the cells lead the eye from a count to its names.
        axes.set_xticks(np.arange(len(column_names)) + 0.5, minor=True)
        axes.set_yticks(np.arange(len(row_names)) + 0.5, minor=True)
        axes.tick_params(which="minor", length=0)
        axes.grid(which="minor", alpha=0.25)

        for row, column in np.argwhere(counts):
            count = counts[row, column]
            colour = "white" if shares[row, column] > 0.35 else "black"
            size = 8.5 if count < 1000 else 6.5
            axes.text(column, row, count, ha="center", va="center", color=colour, fontsize=size)
        return _as_png(figure)


def tick_label(number: int, name: str) -> str:
    """A class's name on an axis. It shows the number if the name is long or the font lacks it."""
    font = font_manager.get_font(font_manager.findfont("DejaVu Sans"))
    font_has_all_characters = all(font.get_char_index(ord(character)) for character in name)
    if not font_has_all_characters:
        return f"({number})"
    return name if shorten(name) == name else numbered_name(number, name)


def calibration(bins: Sequence[tuple[float, float, int]]) -> bytes:
    """A reliability diagram, beside a histogram of the confidences.

    Each bin has its mean confidence, its accuracy and its number of images.
    """
    confidences, accuracies, counts = np.array(bins).T
    bin_centres = np.minimum(confidences // 0.1, 9) / 10 + 0.05
    with _new_figure(9, 2.6) as figure:
        diagram, histogram = figure.subplots(1, 2)
        diagram.plot([0, 1], [0, 1], "--", color=_GREY, label="calibrated")
        diagram.plot(confidences, accuracies, "o-", color=_BLUE, label="this model", clip_on=False)
        diagram.set(ylabel="accuracy", ylim=(0, 1))
        diagram.yaxis.set_major_formatter(PercentFormatter(1))
        diagram.legend()

        histogram.bar(bin_centres, counts, width=0.09, color=_BLUE)
        histogram.set(ylabel="images")
        for axes in (diagram, histogram):
            axes.set(xlabel="confidence", xlim=(0, 1))
            axes.xaxis.set_major_formatter(PercentFormatter(1))
        return _as_png(figure)


def accuracy_by_share(
    curve: Sequence[tuple[float, float]], accepted: tuple[float, float] | None, target: float | None
) -> bytes:
    """Each point is a share of the images, and their accuracy. `accepted` is the model's own."""
    with _new_figure(6, 2.6) as figure:
        axes = figure.subplots()
        axes.plot(*np.array(curve).T, color=_BLUE, label="most confident first", clip_on=False)
        if target is not None:
            axes.axhline(target, linestyle="--", color=_GREY, label="target")
        if accepted:
            axes.plot(*accepted, "o", color=_ORANGE, label="accepted", clip_on=False)
        axes.set(xlabel="share of test images accepted", ylabel="accuracy", xlim=(0, 1))
        axes.set_ylim(top=1)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.25)
        axes.legend()
        return _as_png(figure)


def misses_by_false_alarms(
    curve: NDArray[np.float64], chosen: tuple[float, float], allowed_misses: float
) -> bytes:
    """Each point is a share of false alarms and one of missed cases. `chosen` is the model's."""
    with _new_figure(6, 2.6) as figure:
        axes = figure.subplots()
        axes.plot(*curve.T, color=_BLUE, label="other thresholds")
        axes.axhline(allowed_misses, linestyle="--", color=_GREY, label="target")
        axes.plot(*chosen, "o", color=_ORANGE, label="this model", clip_on=False)
        # Only the part around the target is of use, and it is a small part of the whole.
        top = min(1, max(10 * allowed_misses, 1.5 * chosen[1]))
        axes.set(xlabel="false alarms", ylabel="missed cases", xlim=(0, 1), ylim=(0, top))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.25)
        axes.legend()
        return _as_png(figure)


def thumbnail(pixels: NDArray[np.uint8]) -> bytes:
    image = Image.fromarray(pixels).resize((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
    png = io.BytesIO()
    image.save(png, "PNG")
    return png.getvalue()


@contextmanager
def _new_figure(width: float, height: float) -> Iterator[Figure]:
    """The size is in inches. Save the figure inside the block, where the style applies."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        yield Figure((width, height), dpi=100, layout="constrained")


def _as_png(figure: Figure) -> bytes:
    png = io.BytesIO()
    figure.savefig(png, format="png")
    return png.getvalue()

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

from pixkiln.tasks._launch.usage import Curves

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

_MAX_CURVE_POINTS = 400
_MAX_CLASSES_WITH_COUNTS = 15
_MAX_NAME_LENGTH = 22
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
    counts: NDArray[Any], class_sizes: NDArray[Any], classes: Sequence[tuple[int, str]]
) -> bytes:
    """`counts` has a row per label and a column per prediction. `classes` are (number, name)."""
    class_count = len(classes)
    shares = counts / np.maximum(class_sizes, 1)[:, None]
    side = min(12, max(4.5, 2.5 + 0.25 * class_count))
    with _new_figure(side + 0.8, side) as figure:
        axes = figure.subplots()
        # The colour follows the square root of the share, or mistakes would be too faint to see.
        heatmap = axes.imshow(shares, cmap="Blues", norm=PowerNorm(0.5, vmin=0, vmax=1))

        labels = [tick_label(number, name) for number, name in classes]
        font_size = 9 if class_count <= 40 else 6.5
        rotation = 90 if max(map(len, labels)) > 2 else 0
        axes.set_xticks(range(class_count), labels, rotation=rotation, fontsize=font_size)
        axes.set_yticks(range(class_count), labels, fontsize=font_size)
        axes.set(xlabel="answer", ylabel="label")

        if class_count <= _MAX_CLASSES_WITH_COUNTS:
            for row, column in np.argwhere(counts):
                colour = "white" if shares[row, column] > 0.35 else "black"
                axes.text(column, row, counts[row, column], ha="center", va="center", color=colour)
        figure.colorbar(heatmap, shrink=0.6, format=PercentFormatter(1), ticks=[0, 0.05, 0.25, 1])
        return _as_png(figure)


def tick_label(number: int, name: str) -> str:
    """A class's name on an axis. It shows the number if the name is long or the font lacks it."""
    font = font_manager.get_font(font_manager.findfont("DejaVu Sans"))
    font_has_all_characters = all(font.get_char_index(ord(character)) for character in name)
    if not font_has_all_characters:
        return f"({number})"
    if len(name) > _MAX_NAME_LENGTH:
        return f"{name[: _MAX_NAME_LENGTH - 8]}… ({number})"
    return name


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

"""The pictures of a report, as PNG files."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from numpy.typing import NDArray
from PIL import Image

from pixkiln.tasks._launch.usage import Curves

_LOOK: Any = {
    "text.parse_math": False,  # A class may be called $5$.
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_BLUE, _ORANGE, _GREY = "#2b6cb0", "#dd6b20", "#718096"
_MOST_POINTS, _MOST_NUMBERED, _LONGEST_NAME, _THUMBNAIL = 400, 15, 22, 96


@contextmanager
def _drawing(width: float, height: float, png: io.BytesIO) -> Iterator[Figure]:
    with matplotlib.rc_context(_LOOK), warnings.catch_warnings(action="ignore"):
        yield (figure := Figure((width, height), dpi=100, layout="constrained"))
        figure.savefig(png, format="png")


def learning_curves(curves: Curves, epochs_per_step: float) -> bytes:
    with _drawing(9, 2.3, png := io.BytesIO()) as figure:
        for axes, name in zip(figure.subplots(1, 2), ("loss", "accuracy"), strict=True):
            for part, title, style in (
                ("train", "training, augmented", {"color": _BLUE}),
                ("val", "validation", {"color": _ORANGE, "marker": "o", "markersize": 3}),
            ):
                if points := sorted(curves.get(f"{part}_{name}", {}).items()):
                    parts = np.array_split(np.array(points), min(len(points), _MOST_POINTS))
                    steps, values = np.array([part.mean(0) for part in parts]).T
                    axes.plot(steps * epochs_per_step, values, label=title, **style)
            axes.set(xlabel="epoch", title=name.capitalize(), xlim=(0, None))
            axes.grid(alpha=0.25)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.legend()
    return png.getvalue()


def confusion(
    counts: NDArray[Any], totals: NDArray[Any], names: Sequence[tuple[int, str]]
) -> bytes:
    """`names` are the classes with their numbers, and `totals` their images."""
    count = len(names)
    side = min(12, max(4.5, 2.5 + 0.25 * count))
    with _drawing(side + 0.8, side, png := io.BytesIO()) as figure:
        axes, shares = figure.subplots(), counts / np.maximum(totals, 1)[:, None]
        # By the square root, or the mistakes would be too faint to see.
        shown = axes.imshow(shares, cmap="Blues", norm=matplotlib.colors.PowerNorm(0.5, 0, 1))
        labels, size = [label_of(*name) for name in names], 9 if count <= 40 else 6.5
        axes.set_xticks(
            range(count), labels, rotation=90 * (max(map(len, labels)) > 2), fontsize=size
        )
        axes.set_yticks(range(count), labels, fontsize=size)
        axes.set(xlabel="answer", ylabel="label")
        for row, column in np.argwhere(counts) if count <= _MOST_NUMBERED else ():
            colour = "white" if shares[row, column] > 0.35 else "black"
            axes.text(column, row, counts[row, column], ha="center", va="center", color=colour)
        figure.colorbar(shown, shrink=0.6, format=PercentFormatter(1), ticks=[0, 0.05, 0.25, 1])
    return png.getvalue()


def label_of(number: int, name: str) -> str:
    """With its number, where a name is too long, or the font would show only boxes."""
    font = font_manager.get_font(font_manager.findfont("DejaVu Sans"))
    if not all(font.get_char_index(ord(letter)) for letter in name):
        return f"({number})"
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 8]}… ({number})"


def calibration(bins: Sequence[tuple[float, float, int]]) -> bytes:
    """Each bin has its mean confidence, its accuracy and its number of images."""
    confidence, accuracy, images = np.array(bins).T
    with _drawing(9, 2.6, png := io.BytesIO()) as figure:
        curve, bars = figure.subplots(1, 2)
        curve.plot([0, 1], [0, 1], "--", color=_GREY, label="calibrated")
        curve.plot(confidence, accuracy, "o-", color=_BLUE, label="this model", clip_on=False)
        curve.set(ylabel="accuracy", ylim=(0, 1))
        curve.yaxis.set_major_formatter(PercentFormatter(1))
        curve.legend()
        bars.bar(np.minimum(confidence // 0.1, 9) / 10 + 0.05, images, 0.09, color=_BLUE)
        bars.set(ylabel="images")
        for axes in (curve, bars):
            axes.set(xlabel="confidence", xlim=(0, 1))
            axes.xaxis.set_major_formatter(PercentFormatter(1))
    return png.getvalue()


def thumbnail(pixels: NDArray[np.uint8]) -> bytes:
    Image.fromarray(pixels).resize((_THUMBNAIL, _THUMBNAIL)).save(png := io.BytesIO(), "PNG")
    return png.getvalue()

"""Whether two images show the same scene, by their pixels. Every function takes a batch of pairs.

A copy matches as it is. Another frame of a burst or a video matches once it has been aligned.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Pictures = NDArray[np.float32]
"""Count x side x side, in grey levels from 0 to 255."""
Warps = NDArray[np.float32]
"""Count x 2 x 3: where the point (x, y, 1) of one picture is in the other. Edges are at -1, 1."""
Values = NDArray[np.float32]

NO_WARP = np.eye(2, 3, dtype=np.float32)
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)

_MIN_GRAIN = 0.5
"""In squared grey levels. Below it, a tile holds only rounding errors."""
_MIN_GRAIN_OF_EDGES = 0.01
_MIN_TILES_WITH_GRAIN = 12
_SHARE_THAT_MAY_DIFFER = 0.2
"""Of the tiles, since something may have moved between two frames."""

# These are in grey levels, as a root mean square.
_MAX_BRIGHTNESS_CHANGE = 12.0
_TOLERANCE = 1.5
_MIN_DETAIL = 1.0

_TOLERANCE_OF_CONTRAST = 0.06
"""Resizing disturbs an image of high contrast more than `_TOLERANCE` allows."""
_MAX_PEAK_IN_TOLERANCES = 6
"""A larger difference in one place is content, such as a defect on two otherwise equal parts."""
_MIN_DETAIL_CORRELATION = 0.4
_MIN_COARSE_SIDE = 8
_MAX_COARSE_SIDE = 16
_FINE_PER_COARSE = 4


def grey(pixels: NDArray[np.uint8] | NDArray[np.float32]) -> Pictures:
    """The last axis holds the colours."""
    return pixels.astype(np.float32) @ _LUMA


def shrink(pictures: Pictures, side: int, sigma: float = 0.6) -> Pictures:
    """Resize with a Gaussian filter, whose `sigma` is in the new pixels."""
    count, old_side = pictures.shape[:2]
    weights = _gaussian_weights(old_side, side, sigma)
    return weights @ (pictures.reshape(-1, old_side) @ weights.T).reshape(count, old_side, side)


@cache
def _gaussian_weights(old_side: int, side: int, sigma: float) -> Values:
    distances = np.subtract.outer(_centres(side), _centres(old_side)) * side / 2
    weights: Values = np.exp(-0.5 * (distances / sigma) ** 2)
    weights[weights < 1e-6] = 0  # Denormal numbers are slow.
    weights /= weights.sum(1, keepdims=True)
    return weights


def _centres(side: int) -> Values:
    return np.linspace(1 / side - 1, 1 - 1 / side, side, dtype=np.float32)


def align(first: Pictures, second: Pictures, warps: Warps, steps: int) -> tuple[Warps, Values]:
    """Improve `warps` by the Lucas-Kanade method. Also returns each pair's correlation under it."""
    count, side = first.shape[:2]
    margin = side // 8  # The other picture may lack it.

    def inner(pictures: Pictures) -> Values:
        return pictures[:, margin:-margin, margin:-margin].reshape(count, -1)

    points = _points(side, margin)
    wanted, spread = _standardize(inner(first))
    slopes = np.stack([inner(np.gradient(first, 2 / side, axis=axis)) for axis in (2, 1)], 1)
    jacobian = ((slopes / spread[:, None])[:, :, None] * points).reshape(count, 6, -1)
    # No warp should make up for a change of brightness or contrast.
    jacobian -= jacobian.mean(2, keepdims=True)
    jacobian -= (jacobian @ wanted[..., None]) * wanted[:, None] / wanted.shape[1]
    hessian = jacobian @ jacobian.swapaxes(1, 2)
    damping = 1e-3 * (np.trace(hessian, axis1=1, axis2=2) + 1)
    hessian += damping[:, None, None] * np.eye(6, dtype=np.float32)
    solver = np.linalg.inv(hessian) @ jacobian

    found, _ = _standardize(_sample(second, warps @ points))
    for _ in range(steps):
        warps = warps - (solver @ found[..., None]).reshape(count, 2, 3)
        found, _ = _standardize(_sample(second, warps @ points))
    return warps, (found * wanted).mean(1)


def _points(side: int, margin: int = 0) -> Values:
    """The pixels' centres, as columns of (x, y, 1)."""
    centres = _centres(side)[margin : side - margin]
    x, y = np.meshgrid(centres, centres)
    return np.stack([x.ravel(), y.ravel(), np.ones(x.size, np.float32)])


def _sample(pictures: Pictures, positions: Values) -> Values:
    """Bilinear interpolation. SciPy's is several times slower on a batch."""
    count, side = pictures.shape[:2]
    exact = np.clip((positions + 1) * (side / 2) - 0.5, 0, side - 1.001)
    whole = exact.astype(np.int32)
    right, down = (exact - whole.astype(np.float32)).swapaxes(0, 1)
    at = whole[:, 0] + side * (whole[:, 1] + side * np.arange(count)[:, None])
    flat = pictures.ravel()
    top = flat[at] * (1 - right) + flat[at + 1] * right
    bottom = flat[at + side] * (1 - right) + flat[at + side + 1] * right
    values: Values = top * (1 - down) + bottom * down
    return values


def _standardize(values: Values) -> tuple[Values, Values]:
    centred = values - values.mean(1, keepdims=True)
    spread = np.sqrt((centred**2).mean(1, keepdims=True)) + 1e-3
    return centred / spread, spread


def grain_correlation(first: Pictures, second: Pictures, warps: Warps) -> Values:
    """The correlation of the grain that most tiles reach. It is 0 if too few tiles have grain.

    Grain is what varies along a tile's edges, rather than across them. Two parts of one design
    share their outlines and lines, but not their grain.
    """
    count, side = first.shape[:2]
    tile = round(0.85 * side**0.5)
    positions = warps @ _points(side)
    is_inside = (np.abs(positions) < 1 - 2 / side).all(1).reshape(first.shape)
    mask = _tiles(is_inside[:, 1:, 1:].astype(np.float32), tile)
    area = mask.sum(2).clip(min=1)

    def gradients(pictures: Pictures) -> NDArray[np.complex64]:
        falling = pictures[:, 1:, 1:] - pictures[:, :-1, :-1]
        rising = pictures[:, 1:, :-1] - pictures[:, :-1, 1:]
        values = (_tiles(falling, tile) + 1j * _tiles(rising, tile)) * mask
        centred: NDArray[np.complex64] = (values - (values.sum(2) / area)[..., None]) * mask
        return centred

    pair = np.stack([gradients(first), gradients(_sample(second, positions).reshape(first.shape))])
    power = (pair.real**2 + pair.imag**2).sum(3) / area
    pair[1] *= np.sqrt((power[0].sum(1) + 1e-3) / (power[1].sum(1) + 1e-3)).reshape(count, 1, 1)
    # Turn each tile's gradients so that its edges lie on the real axis.
    grain = (pair * np.exp(-0.5j * np.angle((pair**2).sum((0, 3))))[..., None]).imag
    strength = (grain**2).sum(3).mean(0) / area
    correlation = grain.prod(0).sum(2) / area / (strength + 1e-6)

    has_grain = (strength > _MIN_GRAIN) & (strength > _MIN_GRAIN_OF_EDGES * power.mean(0))
    has_grain &= 2 * area >= tile**2
    counts = has_grain.sum(1)
    in_order = np.sort(np.where(has_grain, correlation, np.inf), axis=1)
    reached = in_order[np.arange(count), (_SHARE_THAT_MAY_DIFFER * counts).astype(int)]
    return np.where(counts >= _MIN_TILES_WITH_GRAIN, reached, 0).astype(np.float32)


def _tiles(pictures: Pictures, tile: int) -> Values:
    """Count x tiles x pixels."""
    count, side = pictures.shape[:2]
    across = side // tile
    start = side % tile // 2
    kept = pictures[:, start : start + across * tile, start : start + across * tile]
    return (
        kept.reshape(count, across, tile, across, tile).swapaxes(2, 3).reshape(count, -1, tile**2)
    )


def are_copies(first: Pictures, second: Pictures, detail_side: int) -> NDArray[np.bool_]:
    """Whether they differ only as resizing, compression or a little brightening makes them."""
    coarse_side = min(max(detail_side // _FINE_PER_COARSE, _MIN_COARSE_SIDE), _MAX_COARSE_SIDE)
    coarse, details = zip(*(_layers(each, coarse_side) for each in (first, second)), strict=True)
    difference = coarse[0] - coarse[1]
    brightness_change = difference.mean(1, keepdims=True)
    tolerance = np.maximum(_TOLERANCE, _TOLERANCE_OF_CONTRAST * coarse[0].std(1))
    peak = np.abs(difference - brightness_change).max(1)
    is_alike = (difference.std(1) <= tolerance) & (peak <= _MAX_PEAK_IN_TOLERANCES * tolerance)
    is_alike &= np.abs(brightness_change[:, 0]) <= _MAX_BRIGHTNESS_CHANGE

    # Two patches of one fabric are alike from afar, but their details differ.
    strengths = np.std(details, axis=2)
    covariance = (details[0] * details[1]).mean(1)
    has_same_details = np.where(
        strengths.min(0) < _MIN_DETAIL,
        strengths.max(0) < 2 * _MIN_DETAIL,
        covariance >= _MIN_DETAIL_CORRELATION * strengths.prod(0),
    )
    copies: NDArray[np.bool_] = is_alike & has_same_details
    return copies


def _layers(pictures: Pictures, coarse_side: int) -> tuple[Values, Values]:
    """Coarse thumbnails, and the details that finer ones add to them."""
    size = (_FINE_PER_COARSE * coarse_side,) * 2
    fine = np.array([Image.fromarray(each).resize(size, Image.Resampling.BOX) for each in pictures])
    cells = _tiles(fine, _FINE_PER_COARSE)
    coarse = cells.mean(2)
    return coarse, (cells - coarse[..., None]).reshape(len(pictures), -1)

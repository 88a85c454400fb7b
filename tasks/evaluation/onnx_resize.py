"""The start of an exported ONNX graph, which resizes pixels as `predict` resizes a file.

`predict` lets the JPEG decoder halve a photo up to three times, which averages blocks of pixels,
and then applies Pillow's antialiased bilinear filter.
"""

from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

INPUT = "pixels"
OUTPUT = "resized_pixels"
_MAX_HALVINGS = 3
_TO_CHANNELS_FIRST = (0, 3, 1, 2)
_TO_CHANNELS_LAST = (0, 2, 3, 1)


class _Graph:
    """Collects nodes. An input is the name of an earlier output, or else a constant."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        output = f"resize_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output], output, **attributes))
        return output

    def _constant(self, values: Any) -> str:
        array = values if isinstance(values, np.ndarray) else np.array(values, np.float32)
        self.constants.append(numpy_helper.from_array(array, f"resize_c{len(self.constants)}"))
        return self.constants[-1].name


def resizer(
    network: onnx.ModelProto, size: int, input_size: tuple[int, int] | None, *, is_jpeg: bool
) -> onnx.ModelProto:
    """A model to put before `network`: N x height x width x 3 bytes in, and its squares out."""
    graph = _Graph()
    images = graph.add("Transpose", INPUT, perm=_TO_CHANNELS_FIRST)
    if input_size:
        images = _from_one_size(graph, images, size, input_size, is_jpeg=is_jpeg)
    else:
        images = _from_any_size(graph, images, size, is_jpeg=is_jpeg)
    graph.nodes.append(helper.make_node("Transpose", [images], [OUTPUT], perm=_TO_CHANNELS_LAST))
    # OpenCV 4 fails if a dimension other than the batch has a name.
    shapes = {INPUT: ("batch", *(input_size or (None, None)), 3), OUTPUT: ("batch", size, size, 3)}
    source, result = (
        helper.make_tensor_value_info(name, TensorProto.UINT8, shape)
        for name, shape in shapes.items()
    )
    return helper.make_model(
        helper.make_graph(graph.nodes, "resize", [source], [result], graph.constants),
        ir_version=network.ir_version,
        opset_imports=network.opset_import,
    )


def _from_any_size(graph: _Graph, images: str, size: int, *, is_jpeg: bool) -> str:
    """OpenCV 4 works shapes out when it loads a graph, and takes an unknown side as 0.

    It refuses to measure that, but not a padded copy. So it loads this graph, and never halves.
    """
    padded = graph.add("Pad", images, np.array([0, 0, 0, 0, 0, 0, 1, 1]))
    shape = graph.add("Cast", graph.add("Shape", padded), to=TensorProto.FLOAT)
    batch, height, width = (graph.add("Gather", shape, np.array([axis])) for axis in (0, 2, 3))
    if is_jpeg:
        padded_side = graph.add("Min", height, width)
        images = graph.add("Cast", images, to=TensorProto.FLOAT)
        for halving in range(1, _MAX_HALVINGS + 1):
            is_large = graph.add("Greater", padded_side, [size * 2**halving])
            images = _halved_if(graph, images, graph.add("Cast", is_large, to=TensorProto.FLOAT))
        images = graph.add("Cast", graph.add("Round", images), to=TensorProto.UINT8)
    sizes = graph.add(
        "Cast", graph.add("Concat", batch, [3, size, size], axis=0), to=TensorProto.INT64
    )
    # On bytes, ONNX Runtime rounds as Pillow does when that resizes the rows first. Pillow 13
    # begins with the columns of some upright images, and a tenth of the values then differ by one.
    return _resize(graph, images, "", sizes, antialias=1, exclude_outside=1)


def _halved_if(graph: _Graph, images: str, condition: str) -> str:
    """`condition` is 0 or 1. An odd side is rounded up, as by the JPEG decoder."""
    pads = graph.add("Concat", [0] * 6, condition, condition, axis=0)
    images = graph.add("Pad", images, graph.add("Cast", pads, to=TensorProto.INT64), mode="edge")
    scale = graph.add("Sub", [1], graph.add("Mul", condition, [0.5]))
    return _resize(graph, images, graph.add("Concat", [1, 1], scale, scale, axis=0))


def _resize(graph: _Graph, images: str, *scales_and_sizes: str, **options: int) -> str:
    bilinear = {"mode": "linear", "coordinate_transformation_mode": "half_pixel"}
    return graph.add("Resize", images, "", *scales_and_sizes, **bilinear, **options)


def _from_one_size(
    graph: _Graph, images: str, size: int, input_size: tuple[int, int], *, is_jpeg: bool
) -> str:
    """Two matrix products, which need neither shapes nor antialiasing from the runtime."""
    halvings = max(1, min(input_size) // size).bit_length() - 1 if is_jpeg else 0
    images = graph.add("Cast", images, to=TensorProto.FLOAT)
    for side in reversed(input_size):  # Pillow resizes the rows first, and rounds them.
        weights = _weights(side, 2 ** min(halvings, _MAX_HALVINGS), size)
        rows = graph.add("MatMul", images, weights)
        # Pillow rounds a half up, and the JPEG decoder has no such bias.
        rows = graph.add("Round", rows if halvings else graph.add("Add", rows, [0.001]))
        images = graph.add("Transpose", rows, perm=(0, 1, 3, 2))
    return graph.add("Cast", images, to=TensorProto.UINT8)


def _weights(side: int, block: int, size: int) -> NDArray[np.float32]:
    """What each of `side` pixels adds to each of `size`, as Pillow itself gives it."""
    rows = Image.fromarray(np.eye(side, dtype=np.float32)).reduce((block, 1))
    return np.asarray(rows.resize((size, side), Image.Resampling.BILINEAR, reducing_gap=3.0))

"""Rewriting the ONNX nodes that OpenCV 4's `dnn` misreads, as others that compute the same."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper
from onnxscript.optimizer import remove_unused_nodes


def make_portable(model: onnx.ModelProto) -> None:
    graph = _Graph(model.graph, onnx.shape_inference.infer_shapes(model, data_prop=True).graph)
    rewrites = {
        "Shape": graph.whole_shape,
        "Slice": graph.flip_by_indices,
        "Reshape": graph.constant_reshape,
        "Unsqueeze": graph.constant_reshape,
        "Squeeze": graph.constant_reshape,
        "HardSigmoid": graph.gate_with_relu,
    }
    nodes = []
    for node in model.graph.node:
        rewrite = rewrites.get(node.op_type)
        nodes += (rewrite and rewrite(node)) or [node]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    graph.unshare_vectors()
    remove_unused_nodes(model)


class _Graph:
    """Each rewrite returns the nodes that replace one, or None if it may stay."""

    def __init__(self, graph: onnx.GraphProto, with_shapes: onnx.GraphProto) -> None:
        self._graph = graph
        self._constants = {tensor.name: tensor for tensor in graph.initializer}
        self._shapes = {
            value.name: [
                dim.dim_value if dim.HasField("dim_value") else -1
                for dim in value.type.tensor_type.shape.dim
            ]
            for value in (*with_shapes.input, *with_shapes.value_info, *with_shapes.output)
        }
        """-1 stands for a side that depends on the batch size."""

    def whole_shape(self, node: NodeProto) -> list[NodeProto] | None:
        """OpenCV ignores `start` and `end`."""
        limits = {attribute.name: attribute.i for attribute in node.attribute}
        shape = self._shapes.get(node.input[0])
        if not limits or not shape:
            return None
        axes = range(len(shape))[limits.get("start") : limits.get("end")]
        whole = f"{node.output[0]}_whole"
        return [
            helper.make_node("Shape", node.input, [whole]),
            self._node("Gather", whole, axes, node),
        ]

    def flip_by_indices(self, node: NodeProto) -> list[NodeProto] | None:
        """OpenCV cannot slice backwards."""
        source, *names = node.input
        if len(names) < 4 or not self._constants.keys() >= set(names) or source not in self._shapes:
            return None
        starts, ends, axes, steps = (numpy_helper.to_array(self._constants[name]) for name in names)
        side = self._shapes[source][axes[0]]
        if len(axes) > 1 or steps[0] > 0 or side < 0:
            return None
        indices = range(side)[starts[0] : ends[0] : steps[0]]
        return [self._node("Gather", source, indices, node, axis=int(axes[0]))]

    def constant_reshape(self, node: NodeProto) -> list[NodeProto] | None:
        """OpenCV works a computed shape out once, for a batch of one."""
        shape = self._shapes.get(node.output[0], [])
        if shape.count(-1) != 1 or 0 in shape:
            return None
        return [self._node("Reshape", node.input[0], shape, node)]

    def gate_with_relu(self, node: NodeProto) -> list[NodeProto]:
        """OpenCV takes any product with a HardSigmoid for a HardSwish. A ReLU keeps them apart."""
        gate = f"{node.output[0]}_gate"
        relu = helper.make_node("Relu", [gate], node.output)
        node.output[0] = gate
        return [node, relu]

    def unshare_vectors(self) -> None:
        """OpenCV misreads a layer's weights if an addition or a product has used them before."""
        uses: Counter[str] = Counter()
        for node in self._graph.node:
            for place, name in enumerate(node.input):
                constant = self._constants.get(name)
                if constant is not None and len(constant.dims) == 1 and uses[name]:
                    copy = self._graph.initializer.add()
                    copy.CopyFrom(constant)
                    copy.name = node.input[place] = f"{name}_copy_{uses[name]}"
                uses[name] += 1

    def _node(
        self, operator: str, source: str, numbers: Sequence[int], old: NodeProto, **attributes: Any
    ) -> NodeProto:
        constant = numpy_helper.from_array(np.array(numbers, np.int64), f"{old.output[0]}_numbers")
        self._graph.initializer.append(constant)
        return helper.make_node(operator, [source, constant.name], old.output, **attributes)

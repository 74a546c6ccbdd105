"""Each tensor's axes, from those of the inputs and a rule for each kind of layer."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from tensoracle_cli.ir.graph import Graph, Node
from tensoracle_cli.ir.operators import MATMULS, Op
from tensoracle_cli.ir.products import as_einsum
from tensoracle_cli.oracle.axes.factors import (
    DYNAMIC,
    Axis,
    Factor,
    InputAxis,
    constant_axis,
    is_from_constants,
    new_axis,
    regroup,
    same_size,
    static_size,
)
from tensoracle_cli.oracle.axes.links import Links, is_input_size
from tensoracle_cli.oracle.axes.shape_values import ShapeValues, as_axis, as_number

Traced = Sequence[Axis | None]  # None is an axis that cannot be followed.

_BROADCASTING = {Op.ELEMENTWISE, Op.SELECT, Op.PARAMETRIC_RELU}
_SAME_SHAPE = {
    *(Op.UNARY, Op.ACTIVATION, Op.CAST, Op.IDENTITY, Op.SOFTMAX, Op.RAGGED_SOFTMAX, Op.NORMALIZATION, Op.SCALE, Op.LRN),
    *(Op.QUANTIZE, Op.DEQUANTIZE, Op.DYNAMIC_QUANTIZE, Op.CUMULATIVE, Op.SCATTER, Op.REVERSE_SEQUENCE),
    *(Op.ROTARY_EMBEDDING, Op.KV_CACHE_UPDATE, Op.CONDITIONAL_INPUT),
}
_WINDOWED = {Op.CONVOLUTION, Op.DECONVOLUTION, Op.POOLING, Op.RESIZE, Op.PADDING}


class Axes:
    """The axes of every tensor of a graph."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._links = Links()
        self._values = ShapeValues(graph, self.of)
        self._axes: dict[int, list[Axis]] = {}
        for name, tensor in graph.inputs.items():
            self._axes[tensor] = [
                self._input_axis(name, at, size) for at, size in enumerate(graph.tensors[tensor].shape)
            ]
        for node in graph.nodes:
            traced = () if graph.is_constant(node) else self._traced(node)
            for tensor in node.outputs:
                self._axes[tensor] = self._declared(tensor, traced)

    def of(self, tensor: int) -> list[Axis]:
        return self._axes[tensor]

    def same_shape(self, first: int, second: int) -> bool:
        """Whether two tensors have one shape at every shape of the inputs."""
        ours = self.of(first)
        theirs = self.of(second)
        return len(ours) == len(theirs) and all(map(same_size, ours, theirs))

    def are_positions_of(self, mask: int, axes: Sequence[Axis]) -> bool | None:
        """Whether these axes start with those of a mask, which is an input. None where the graph does not tell."""
        own = self.of(mask)
        if len(axes) == 1 < len(own):  # A Gemm's rows are flat.
            axes = [(factor,) for factor in axes[0]]
            own = [axis for axis in own if axis]
        answers = [self._holds_positions(axis, other) for axis, other in zip(axes, own, strict=False) if axis and other]
        return False if False in answers else None if None in answers else True

    def count_position_axes(self, mask: int, tensor: int) -> int:
        """How many leading axes of a tensor are all the positions of a mask of two axes: 2, 1 if flattened, or 0."""
        own = self.of(mask)
        axes = self.of(tensor)
        if len(axes) >= 2 and all(map(self._is_whole, axes, own)):
            return 2
        return 1 if axes and self._is_whole(axes[0], (*own[0], *own[1])) else 0

    def _is_whole(self, axis: Axis, of_mask: Axis) -> bool:
        return len(axis) == len(of_mask) and all(
            ours.size == theirs.size
            and (ours.size != DYNAMIC or is_input_size(ours))
            and self._links.group(ours.source) == self._links.group(theirs.source)
            for ours, theirs in zip(axis, of_mask, strict=True)
        )

    def _holds_positions(self, axis: Axis, of_mask: Axis) -> bool | None:
        if is_from_constants(axis):
            return False
        groups = {self._links.group(factor.source) for factor in axis}
        wanted = self._links.group(of_mask[0].source)
        if groups == {wanted}:
            return True
        # A mask that meets no other input's axis may still describe one.
        inputs = (axis for tensor in self._graph.inputs.values() for axis in self.of(tensor) if axis)
        is_linked = sum(self._links.group(axis[0].source) == wanted for axis in inputs) > 1
        if is_linked and all(isinstance(group, InputAxis) for group in groups):
            return False
        return None

    def _input_axis(self, name: str, position: int, size: int) -> Axis:
        label = self._graph.dimension_names.get((name, position)) or f"axis {position} of {name!r}"
        return () if size == 1 else (Factor(InputAxis(label), size),)

    def _declared(self, tensor: int, traced: Traced) -> list[Axis]:
        """The traced axes, made to agree with the shape that TensorRT gives the tensor."""
        shape = self._graph.tensors[tensor].shape
        if tensor in self._graph.constants:
            return [self._links.resized((), size) for size in shape]
        if len(traced) != len(shape):
            return list(map(new_axis, shape))
        axes = []
        for axis, size in zip(traced, shape, strict=True):
            if axis is None:
                axes.append(new_axis(size))
            elif size in (DYNAMIC, static_size(axis)):
                axes.append(axis)
            else:
                axes.append(self._links.resized(axis, size))
        return axes

    def _traced(self, node: Node) -> Traced:
        """The axes of a layer's result. Nothing for a layer that has no rule."""
        if node.op in _SAME_SHAPE:
            return self.of(node.reads[0])
        if node.op in _BROADCASTING:
            return [reduce(self._links.broadcast, axes) for axes in zip(*map(self.of, node.reads), strict=False)]
        if node.op in MATMULS:
            return self._product(node)
        if node.op in _WINDOWED:
            return self._window(node)
        rules = {
            Op.ATTENTION: self._attention,
            Op.CONCATENATION: self._concatenation,
            Op.FILL: self._fill,
            Op.GATHER: self._gather,
            Op.REDUCE: self._reduction,
            Op.SHUFFLE: self._shuffle,
            Op.SLICE: self._slice,
            Op.SQUEEZE: self._squeeze,
            Op.TOPK: self._top_k,
            Op.UNSQUEEZE: self._unsqueeze,
        }
        return rules[node.op](node) if node.op in rules else ()

    def _shape(self, node: Node) -> tuple[int, ...]:
        return self._graph.tensors[node.outputs[0]].shape

    def _product(self, node: Node) -> Traced:
        operands, result = as_einsum(self._graph, node)
        by_letter: dict[str, Axis] = {}
        for letters, tensor in zip(operands, node.reads, strict=True):
            for letter, axis in zip(letters, self.of(tensor), strict=False):
                by_letter[letter] = self._links.broadcast(by_letter.get(letter, ()), axis)
        return [by_letter.get(letter) for letter in result]

    def _attention(self, node: Node) -> Traced:
        if not node.is_plain_attention:
            return ()
        query, key, value = map(self.of, node.reads[:3])
        for mask in node.reads[3:]:
            for axis, other in zip(self.of(mask), (*query[:3], key[2]), strict=False):
                self._links.link(axis, other)
        for position in (0, 2):
            self._links.link(key[position], value[position])
        self._links.link(query[0], key[0])
        return [*query[:3], value[3]]

    def _window(self, node: Node) -> Traced:
        axes = self.of(node.reads[0])
        traced = [self._links.resized(axis, size) for axis, size in zip(axes, self._shape(node), strict=False)]
        if node.op in (Op.CONVOLUTION, Op.DECONVOLUTION):
            channels = len(axes) - len(node.attrs["kernel_size_nd"]) - 1
            traced[: channels + 1] = [*axes[:channels], constant_axis(node.attrs["num_output_maps"])]
        return traced

    def _concatenation(self, node: Node) -> Traced:
        traced = []
        for position, parts in enumerate(zip(*map(self.of, node.reads), strict=True)):
            joined = next((part for part in parts if not is_from_constants(part)), parts[0])
            if position == node.attrs["axis"] and len(parts) > 1:
                joined = self._links.resized(joined, self._shape(node)[position])
            for part in parts:
                self._links.link(joined, part)
            traced.append(joined)
        return traced

    def _fill(self, node: Node) -> Traced:
        return [as_axis(size) for size in self._values.setting(node, "shape", 0) or ()]

    def _gather(self, node: Node) -> Traced:
        data, indices = map(self.of, node.reads)
        batch_axes = node.attrs["num_elementwise_dims"]
        if node.attrs["mode"] == "ELEMENT":
            return indices
        if node.attrs["mode"] == "ND":
            depth = static_size(indices[-1])
            if depth == DYNAMIC:
                return ()
            return [*self._gathered_axes(node, data[batch_axes : batch_axes + depth]), *data[batch_axes + depth :]]
        position = node.attrs["axis"]
        return () if batch_axes else [*data[:position], *indices, *data[position + 1 :]]

    def _gathered_axes(self, node: Node, indexed: Sequence[Axis]) -> Traced:
        """Those of GatherND's indices. Where a constant coordinate counts along one, that is the data's axis.

        With static shapes, transformers' exports spread their masks that way.
        """
        traced = self.of(node.reads[1])[:-1]
        coordinates = self._values.constant(node.reads[1])
        if coordinates is None:
            return traced
        for at, axis in enumerate(indexed):
            for position, size in enumerate(coordinates.shape[:-1]):
                along = np.moveaxis(coordinates[..., at], position, -1)
                if size == static_size(axis) and (along == np.arange(size)).all():
                    traced[position] = axis
        return traced

    def _reduction(self, node: Node) -> Traced:
        traced = []
        for position, axis in enumerate(self.of(node.reads[0])):
            if not node.attrs["axes"] >> position & 1:
                traced.append(axis)
            elif node.attrs["keep_dims"]:
                traced.append(())
        return traced

    def _top_k(self, node: Node) -> Traced:
        pairs = enumerate(zip(self.of(node.reads[0]), self._shape(node), strict=True))
        return [self._links.resized((), size) if node.attrs["axes"] >> at & 1 else axis for at, (axis, size) in pairs]

    def _shuffle(self, node: Node) -> Traced:
        given = self.of(node.reads[0])
        axes = [given[position] for position in node.attrs["first_transpose"][: len(given)]]
        traced: Traced = axes
        if len(node.reads) > 1 or node.attrs["reshape_dims"] is not None:
            sizes = []
            for position, size in enumerate(self._values.setting(node, "reshape_dims", 1) or ()):
                is_copied = size == 0 and node.attrs["zero_is_placeholder"] and position < len(axes)
                sizes.append(axes[position] if is_copied else as_axis(size))
            traced = regroup(axes, sizes)
        order = node.attrs["second_transpose"][: len(traced)]
        return [traced[position] for position in order if position < len(traced)]

    def _slice(self, node: Node) -> Traced:
        traced = list(self.of(node.reads[0]))
        sizes = self._values.setting(node, "shape", 2)
        named = self._values.setting(node, "axes", 5) or range(len(traced))
        positions = [position for value in named if (position := as_number(value)) is not None]
        if sizes is None or len(sizes) != len(positions):
            return ()
        for position, size in zip(positions, map(as_axis, sizes), strict=True):
            whole = traced[position]
            if size is not None and same_size(size, whole):
                continue
            if size is None or is_from_constants(size):
                size = self._links.resized(whole, DYNAMIC if size is None else static_size(size))
            self._links.link(whole, size)
            traced[position] = size
        return traced

    def _squeeze(self, node: Node) -> Traced:
        axes = self.of(node.reads[0])
        if len(node.reads) == 1:
            return [axis for axis in axes if axis]
        removed = {position % len(axes) for position in self._values.numbers(node.reads[1]) or ()}
        return [axis for position, axis in enumerate(axes) if position not in removed]

    def _unsqueeze(self, node: Node) -> Traced:
        axes = list(self.of(node.reads[0]))
        rank = len(self._shape(node))
        for position in sorted(position % rank for position in self._values.numbers(node.reads[1]) or ()):
            axes.insert(position, ())
        return axes

"""Running the row-wise layers on the real tokens alone.

A region is a connected set of such layers that has a matmul. Its inputs are gathered from (batch, length, ...) to
(1, tokens, ...), and what the rest of the graph reads of it is gathered back. Padding then holds a copy of a real
token, so this is right only where no output depends on padding. `model/proofs/` sees to that.
"""

import math
from dataclasses import replace

from tensoracle_cli.dtypes import is_float
from tensoracle_cli.ir.graph import Graph, Node, TensorInfo
from tensoracle_cli.ir.operators import MATMULS, RESHAPES, Binary, Op
from tensoracle_cli.ir.products import as_einsum
from tensoracle_cli.ir.rewriter import Builder, Rewriter
from tensoracle_cli.ir.skipping import POSITIONS, ROWS, TOKENS, Skipping
from tensoracle_cli.oracle.axes.tracing import Axes
from tensoracle_cli.passes.row_wise import inputs_by_rows, is_inside_a_pair


class RowWiseLayers:
    """The layers of a graph that can skip the padding of a mask."""

    def __init__(self, graph: Graph, mask: str) -> None:
        self._graph = graph
        axes = Axes(graph)
        # For each tensor, how many of its leading axes are the mask's positions.
        self.leading = {
            tensor: 0 if tensor in graph.constants else axes.count_position_axes(graph.inputs[mask], tensor)
            for tensor in graph.tensors
        }
        self._masks = _masks_and_indices(graph, mask)
        # For each row-wise layer, the places of its inputs that have those positions.
        self.places = {node: places for node in graph.nodes if (places := self._places(node))}

    def in_regions(self) -> list[Node]:
        """The layers that are worth the gathers around them, in the graph's order."""
        chosen: set[Node] = set()
        seen: set[Node] = set()
        for node in self.places:
            if node.op in MATMULS and node not in seen:
                region = self._region(node)
                seen |= region
                if not self._parts_a_pair(region):
                    chosen |= region
        return [node for node in self.places if node in chosen]

    def is_read_outside(self, tensor: int, region: set[Node]) -> bool:
        readers = self._graph.consumers[tensor]
        return tensor in self._graph.outputs.values() or not region.issuperset(readers)

    def _region(self, first: Node) -> set[Node]:
        graph = self._graph
        region = {first}
        waiting = [first]
        while waiting:
            node = waiting.pop()
            sources = (graph.producer.get(node.reads[place]) for place in self.places[node])
            readers = (reader for tensor in node.outputs for reader in graph.consumers[tensor])
            for other in (*sources, *readers):
                if other in self.places and other not in region:
                    region.add(other)
                    waiting.append(other)
        return region

    def _parts_a_pair(self, region: set[Node]) -> bool:
        graph = self._graph
        read = (node.reads[place] for node in region for place in self.places[node])
        entering = [tensor for tensor in read if graph.producer.get(tensor) not in region]
        leaving = [tensor for node in region for tensor in node.outputs if self.is_read_outside(tensor, region)]
        return any(is_inside_a_pair(graph, tensor) for tensor in (*entering, *leaving))

    def _places(self, node: Node) -> list[int]:
        graph = self._graph
        if not node.outputs or graph.scopes[node] or not all(map(self._has_static_rows, node.outputs)):
            return []
        count = self.leading[node.outputs[0]]
        if node.op in RESHAPES:
            places = [0] if self._keeps_rows(node) else []
        else:
            places = [place for place, tensor in enumerate(node.reads) if tensor not in graph.constants]
            if any(self.leading[node.reads[place]] != count for place in places) or not self._is_alone(node, places):
                return []
        read = [node.reads[place] for place in places]
        return places if all(map(self._has_static_rows, read)) and self._masks.isdisjoint(read) else []

    def _has_static_rows(self, tensor: int) -> bool:
        count = self.leading[tensor]
        return count > 0 and all(size > 0 for size in self._graph.tensors[tensor].shape[count:])

    def _keeps_rows(self, node: Node) -> bool:
        """Whether a reshape or transpose moves values only within each position's row."""
        x = node.reads[0]
        (y,) = node.outputs
        for tensor, name in ((x, "first_transpose"), (y, "second_transpose")):
            if any(axis != at for at, axis in enumerate(node.attrs.get(name, ())[: self.leading[tensor]])):
                return False
        before, after = (math.prod(self._graph.tensors[each].shape[self.leading[each] :]) for each in (x, y))
        return before == after

    def _is_alone(self, node: Node, places: list[int]) -> bool:
        """Whether a layer treats each position alone, and all alike."""
        graph = self._graph
        count = self.leading[node.outputs[0]]
        if node.op in (Op.CONCATENATION, Op.DYNAMIC_QUANTIZE):
            return node.attrs["axis"] >= count and (node.op is Op.DYNAMIC_QUANTIZE or len(places) == len(node.reads))
        if node.op is Op.DEQUANTIZE and places == [0, 1]:  # The scales of blocks, which the engine has found.
            return True
        if node.op is Op.SOFTMAX:
            return node.attrs["axes"] >= 1 << count
        if node.op is Op.EINSUM:
            operands, result = as_einsum(graph, node)
            in_weights = {letter for at, letters in enumerate(operands) if at not in places for letter in letters}
            stays = len(places) == 1 and operands[places[0]][:count] == result[:count]
            return stays and in_weights.isdisjoint(result[:count])
        for axis in range(count):
            by_rows = inputs_by_rows(graph, node, axis)
            constants = (graph.tensors[node.reads[place]] for place in by_rows if place not in places)
            if not set(places) <= set(by_rows) or any(each.shape[axis] != 1 for each in constants):
                return False
        return True


def _masks_and_indices(graph: Graph, mask: str) -> set[int]:
    """The mask, the integer inputs, and what is computed from them alone. Their values at padding do matter."""
    found = {
        tensor for name, tensor in graph.inputs.items() if name == mask or not is_float(graph.tensors[tensor].dtype)
    }
    for node in graph.nodes:
        is_embedding = node.op is Op.GATHER and node.reads[0] in graph.constants
        is_derived = all(tensor in found or tensor in graph.constants for tensor in node.reads)
        if node.op is Op.SHAPE or (is_derived and not is_embedding):
            found.update(node.outputs)
    return found


def skip_padding(graph: Graph, skipping: Skipping) -> Graph:
    """The graph with two more inputs. Its outputs that have positions are zeros at padding."""
    layers = RowWiseLayers(graph, skipping.mask)
    rewriter = Rewriter(graph)
    mask = graph.inputs[skipping.mask]
    positions = rewriter.add_input(POSITIONS, TensorInfo("int32", (-1,)))
    rows = rewriter.add_input(ROWS, TensorInfo("int32", graph.tensors[mask].shape))
    chosen = layers.in_regions()
    inside = set(chosen)
    packed: dict[int, int] = {}
    for node in chosen:
        build = rewriter.at(node)
        inputs = list(node.inputs)
        for place in layers.places[node]:
            tensor = node.reads[place]
            if tensor not in packed:
                packed[tensor] = _packed(build, tensor, layers.leading[tensor], positions)
            inputs[place] = packed[tensor]
        packed |= zip(node.outputs, _repeated(rewriter, node, inputs, layers.leading), strict=True)
        result = node.outputs[0]
        if layers.is_read_outside(result, inside):
            unpacked = _unpacked(build, packed[result], layers.leading[result], rows)
            rewriter.give_result_of(node, unpacked)
    for name in skipping.outputs:
        output = graph.outputs[name]
        rewriter.outputs[name] = _zeroed(rewriter.at(graph.producer.get(output, graph.nodes[-1])), output, mask)
    names = {(ROWS, axis): label for (name, axis), label in graph.dimension_names.items() if name == skipping.mask}
    names = {**graph.dimension_names, **names, (POSITIONS, 0): TOKENS}
    return replace(rewriter.finish(), skipping=skipping, dimension_names=names)


def _packed_shape(shape: tuple[int, ...], leading: int) -> tuple[int, ...]:
    """The rank stays, so that a layer's axes and weights fit as before."""
    return (*(1, -1)[-leading:], *shape[leading:])


def _packed(build: Builder, x: int, leading: int, positions: int) -> int:
    rows = _rows_at(build, "tokens", x, leading, positions)
    return build.shuffle(rows, shape=_packed_shape(build.shape(x), leading))


def _unpacked(build: Builder, x: int, leading: int, rows: int) -> int:
    found = _rows_at(build, "unpacked", x, leading, rows)
    rest = build.shape(x)[leading:]
    if leading == 1:
        return build.shuffle(found, shape=(-1, *rest))
    parts = [build.shape_of(rows), *([build.constant("row_shape", rest, "int64")] if rest else [])]
    shape = build.add("shape", Op.CONCATENATION, parts, "int64", [leading + len(rest)], axis=0)
    return build.reshape(found, shape, (*build.shape(rows), *rest))


def _rows_at(build: Builder, role: str, x: int, leading: int, indices: int) -> int:
    """Some rows of x, as a matrix. TensorRT's plain gather takes four times as long as this one."""
    width = math.prod(build.shape(x)[leading:])
    inputs = [build.shuffle(x, shape=(-1, width)), build.shuffle(indices, shape=(-1, 1))]
    return build.add(role, Op.GATHER, inputs, build.dtype(x), (-1, width), axis=0, mode="ND", num_elementwise_dims=0)


def _repeated(rewriter: Rewriter, node: Node, inputs: list[int | None], leading: dict[int, int]) -> list[int]:
    """Add the layer again, on packed inputs."""
    first, *others = (
        replace(about, shape=_packed_shape(about.shape, leading[tensor]))
        for tensor in node.outputs
        for about in [rewriter.tensors[tensor]]
    )
    if node.op in RESHAPES and node.op is not Op.IDENTITY:
        orders = {name: node.attrs.get(name, tuple(range(8))) for name in ("first_transpose", "second_transpose")}
        sizes = tuple(first.shape[orders["second_transpose"].index(axis)] for axis in range(len(first.shape)))
        attrs = {**orders, "reshape_dims": sizes, "zero_is_placeholder": True}
        return [rewriter.repeat(replace(node, op=Op.SHUFFLE, attrs=attrs), inputs[:1], first.shape)]
    made = rewriter.repeat(node, inputs, first.shape)
    return [made, *(rewriter.add_output(made, about) for about in others)]


def _zeroed(build: Builder, x: int, mask: int) -> int:
    mask = build.shuffle(build.cast("mask", mask, "float32"), shape=(0, 0, *[1] * (len(build.shape(x)) - 2)))
    is_padding = build.compare("padding", Binary.EQUAL, mask, build.like("zero", 0, mask))
    return build.select("zeroed", is_padding, build.like("zero", 0, x), x)

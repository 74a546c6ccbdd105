"""Finding softmax(mask(scale * Q K^T)) V in a graph, as recipes and exporters write it."""

from dataclasses import dataclass
from typing import NamedTuple

from tensoracle_cli.ir.graph import Graph, Node
from tensoracle_cli.ir.operators import Binary, Op, Unary
from tensoracle_cli.oracle.evaluate import fold

HIDDEN = -1e4  # A score at or below this gets a softmax weight of exactly 0, beside any ordinary score.


class Chosen(NamedTuple):
    """A mask that gives some scores the value `fill`."""

    condition: int
    shows: bool  # Whether the scores that stay are those where the condition is true.
    fill: float


class Added(NamedTuple):
    """A mask, or a bias, that is added to the scores."""

    tensor: int


MaskStep = Chosen | Added


def tensor_of(step: MaskStep) -> int:
    return step.condition if isinstance(step, Chosen) else step.tensor


@dataclass
class Pattern:
    first: Node  # Q K^T
    last: Node  # weights V
    layers: list[Node]
    scale: float = 1.0
    masks: tuple[MaskStep, ...] = ()  # In the order in which they are applied, after the scale.
    guarded: bool = False  # Weights that are NaN become 0, as PyTorch exports it.


def scalar(graph: Graph, tensor: int) -> float | None:
    is_one = tensor in graph.constants and all(size == 1 for size in graph.tensors[tensor].shape)
    return fold(graph, tensor).item() if is_one else None


def scaling(graph: Graph, node: Node) -> tuple[int, float] | None:
    """The tensor and the factor, where the layer multiplies or divides by one positive number."""
    if node.operator not in (Binary.PROD, Binary.DIV):
        return None
    for data, other in ((0, 1), (1, 0)):
        value = scalar(graph, node.reads[other])
        if value is not None and 0 < value < float("inf") and (node.operator is Binary.PROD or other == 1):
            return node.reads[data], value if node.operator is Binary.PROD else 1 / value
    return None


def find_attention(graph: Graph, softmax: Node) -> Pattern | None:
    rank = len(graph.tensors[softmax.outputs[0]].shape)
    if softmax.attrs["axes"] != 1 << rank - 1 or not 3 <= rank <= 5:
        return None
    found = Pattern(softmax, softmax, [softmax])
    if not (_follow_down(graph, found) and _follow_up(graph, found, softmax.reads[0], softmax)):
        return None
    operands = (*found.first.reads, found.last.reads[1])
    return None if any(tensor in graph.constants for tensor in operands) else found


def _follow_up(graph: Graph, found: Pattern, scores: int, reader: Node) -> bool:
    """Walk from the softmax to the first matmul: through any masks, and then any scalings."""
    has_scaled = False
    while (node := graph.producer.get(scores)) and _only_for(graph, scores, reader):
        found.layers.append(node)
        if node.op is Op.MATRIX_MULTIPLY:
            found.first = node
            return node.attrs["op0"] == "NONE" and node.attrs["op1"] != "VECTOR"
        if _is_identity(graph, node):
            source = node.reads[0]
        elif scaled := scaling(graph, node):
            source, factor = scaled
            found.scale *= factor
            has_scaled = True
        elif has_scaled:
            return False
        elif node.operator is Binary.SUM:
            source, other = node.reads if _leads_to_matmul(graph, node.reads[0]) else node.reads[::-1]
            found.masks = (Added(other), *found.masks)
        elif choice := chosen_by(graph, node):
            source, chosen = choice
            found.masks = (chosen, *found.masks)
        else:
            return False
        if not _same_shape(graph, source, scores):
            return False
        scores = source
        reader = node
    return False


def chosen_by(graph: Graph, node: Node) -> tuple[int, Chosen] | None:
    """What a select layer lets through, where its other choice hides a score."""
    if node.op is not Op.SELECT:
        return None
    for kept, other in ((1, 2), (2, 1)):
        fill = scalar(graph, node.reads[other])
        if fill is not None and fill <= HIDDEN:
            return node.reads[kept], Chosen(node.reads[0], kept == 1, fill)
    return None


def _leads_to_matmul(graph: Graph, tensor: int, depth: int = 8) -> bool:
    node = graph.producer.get(tensor)
    if node is None or tensor in graph.constants or not depth:
        return False
    is_step = node.operator in (Binary.SUM, Binary.PROD, Binary.DIV, Op.SELECT) or _is_identity(graph, node)
    return node.op is Op.MATRIX_MULTIPLY or (is_step and any(_leads_to_matmul(graph, t, depth - 1) for t in node.reads))


def _follow_down(graph: Graph, found: Pattern) -> bool:
    weights = found.last.outputs[0]
    while weights not in graph.outputs.values():
        readers = [node for node in graph.consumers[weights] if node.op is not Op.SHAPE]
        node = next((node for node in readers if node.operator is not Unary.ISNAN), None)
        if node is None or not (len(readers) == 1 or _is_guard(graph, node, readers, weights)):
            return False
        found.layers.append(node)
        if node.op is Op.MATRIX_MULTIPLY:
            found.last = node
            return node.reads[0] == weights != node.reads[1] and node.attrs["op0"] == node.attrs["op1"] == "NONE"
        if len(readers) == 1 and not _is_identity(graph, node):
            return False
        found.guarded |= len(readers) > 1
        weights = node.outputs[0]
    return False


def _is_guard(graph: Graph, node: Node, readers: list[Node], weights: int) -> bool:
    """where(isnan(weights), 0, weights)"""
    test = graph.producer.get(node.reads[0])
    is_tested = test is not None and set(readers) == {test, node} and graph.sole_reader(node.reads[0]) is node
    return node.op is Op.SELECT and is_tested and node.reads[2] == weights and scalar(graph, node.reads[1]) == 0


def _only_for(graph: Graph, tensor: int, reader: Node) -> bool:
    readers = [node for node in graph.consumers[tensor] if node.op is not Op.SHAPE]
    return readers == [reader] and tensor not in graph.outputs.values()


def _same_shape(graph: Graph, a: int, b: int) -> bool:
    """A mask must not widen the scores. It may make a dynamic size known."""
    sizes = zip(graph.tensors[a].shape, graph.tensors[b].shape, strict=True)
    return all(before in (after, -1) or (after == -1 and before > 1) for before, after in sizes)


def _is_identity(graph: Graph, node: Node) -> bool:
    """The ONNX parser follows a softmax with a reshape to the shape that it has already."""
    if node.op not in (Op.SHUFFLE, Op.IDENTITY, Op.CAST):
        return False
    before = graph.tensors[node.reads[0]]
    after = graph.tensors[node.outputs[0]]
    if node.op is not Op.SHUFFLE or before != after:
        return before == after
    order = tuple(range(len(before.shape)))
    if any(node.attrs[name][: len(order)] != order for name in ("first_transpose", "second_transpose")):
        return False
    if before.shape.count(-1) <= 1:
        return True
    source = graph.producer.get(node.reads[1]) if len(node.reads) > 1 else None
    while source and source.op is Op.CAST:
        source = graph.producer.get(source.reads[0])
    softmax = graph.producer.get(node.reads[0])
    own = (node.reads[0], *(softmax.reads if softmax and softmax.op is Op.SOFTMAX else ()))
    return source is not None and source.op is Op.SHAPE and source.reads[0] in own

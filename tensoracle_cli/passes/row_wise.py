"""Which layers treat each position along an axis alone."""

from tensoracle_cli.dtypes import QUANTIZED_RANGE
from tensoracle_cli.ir.graph import Graph, Node
from tensoracle_cli.ir.operators import Op
from tensoracle_cli.oracle.evaluate import fold

_POINTWISE = frozenset({Op.ELEMENTWISE, Op.UNARY, Op.ACTIVATION, Op.SELECT, Op.CAST, Op.IDENTITY, Op.PARAMETRIC_RELU})


def inputs_by_rows(graph: Graph, node: Node, axis: int) -> list[int]:
    """The places of a layer's inputs that have the axis. Nothing where the layer mixes positions, or moves the axis."""
    attrs = node.attrs
    shapes = [graph.tensors[tensor].shape for tensor in node.reads]
    if node.op in _POINTWISE:
        return list(range(len(shapes)))
    if node.op is Op.MATRIX_MULTIPLY:
        is_shared = len(shapes[0]) == len(shapes[1]) and set(shapes[1][:-2]) <= {1}
        alone = is_shared and attrs["op0"] == "NONE" and attrs["op1"] != "VECTOR" and axis < len(shapes[0]) - 1
    elif node.op in (Op.QUANTIZE, Op.DEQUANTIZE):
        alone = set(shapes[1]) <= {1}
    elif node.op is Op.REDUCE:
        alone = attrs["keep_dims"] and not attrs["axes"] >> axis & 1
    elif node.op is Op.NORMALIZATION:
        alone = attrs["num_groups"] == 1 and attrs["axes"] == 1 << len(shapes[0]) - 1 != 1 << axis
        alone = alone and all(len(shape) == len(shapes[0]) and shape[axis] == 1 for shape in shapes[1:])
    elif node.op is Op.SLICE:
        alone = bool(cuts := slice_cuts(graph, node)) and all(cut[0] != axis for cut in cuts)
    elif node.op is Op.SHUFFLE and len(shapes) == 1:
        stays = attrs["first_transpose"][axis] == attrs["second_transpose"][axis] == axis
        sizes = attrs["reshape_dims"]
        alone = stays and (sizes is None or (attrs["zero_is_placeholder"] and sizes[: axis + 1] == (0,) * (axis + 1)))
    else:
        alone = False
    return [0] if alone else []


def slice_cuts(graph: Graph, node: Node) -> list[tuple[int, int, int, int]]:
    """A slice's axis, start, size and stride, for each axis that it names. Nothing where they are not constant."""
    if not graph.constants.issuperset(node.reads[1:]):
        return []
    given = dict(enumerate(node.inputs))
    rank = len(graph.tensors[node.reads[0]].shape)
    axes, *cuts = (
        node.attrs[name] if (tensor := given.get(position)) is None else fold(graph, tensor).tolist()
        for name, position in (("axes", 5), ("start", 1), ("shape", 2), ("stride", 3))
    )
    return list(zip((axis % rank for axis in axes or range(rank)), *cuts, strict=True))


def is_inside_a_pair(graph: Graph, tensor: int) -> bool:
    """Whether a tensor lies between a Quantize layer and its product. A gather there would undo their fusion."""
    return bool(graph.codes_behind(tensor)) or graph.tensors[tensor].dtype in QUANTIZED_RANGE

"""Finding, for the tensors of a narrow graph, the tensors of the fp32 graph that stand for the same values."""

from difflib import SequenceMatcher

from tensoracle_cli.dtypes import is_float
from tensoracle_cli.ir.graph import Graph, Node, is_automatic
from tensoracle_cli.ir.operators import CONVERSIONS, Op


def counterparts(narrow: Graph, exact: Graph, *, same_tensors: bool) -> dict[int, int]:
    """`same_tensors`: one graph was made from the other, so that a tensor's number means the same in both.

    Otherwise a recipe has made each by itself, and layers with no name are aligned by order, kind and shape.
    """
    ours = _computing(narrow)
    theirs = _computing(exact)
    if same_tensors:
        pairs = {node: exact.producer[node.outputs[0]] for node in ours if node.outputs[0] in exact.producer}
    else:
        named = {node.name: node for node in theirs if not is_automatic(node.name)}
        pairs = {node: named[node.name] for node in ours if node.name in named}
        taken = set(pairs.values())
        ours = [node for node in ours if node not in pairs]
        theirs = [node for node in theirs if node not in taken]
        left, right = [
            [(node.kind, graph.tensors[node.outputs[0]].shape) for node in nodes]
            for graph, nodes in ((narrow, ours), (exact, theirs))
        ]
        for start, other, count in SequenceMatcher(None, left, right, autojunk=False).get_matching_blocks():
            pairs |= zip(ours[start : start + count], theirs[other : other + count], strict=True)
    found = {tensor: exact.inputs[name] for name, tensor in narrow.inputs.items() if name in exact.inputs}
    for node, twin in pairs.items():
        found |= zip(node.outputs, twin.outputs, strict=False)
    for name, tensor in narrow.outputs.items():
        source = narrow.producer.get(tensor)
        only_cast = source is not None and source.op is Op.CAST and source.reads[0] in found
        if name in exact.outputs and not only_cast and tensor not in narrow.constants:
            found.setdefault(tensor, exact.outputs[name])
    return {a: b for a, b in found.items() if _alike(narrow, a, exact, b)}


def _computing(graph: Graph) -> list[Node]:
    return [
        node
        for node in graph.as_added
        if node.outputs and (node.op not in CONVERSIONS or node.sums) and not graph.is_constant(node)
    ]


def _alike(narrow: Graph, ours: int, exact: Graph, theirs: int) -> bool:
    a = narrow.tensors[ours]
    b = exact.tensors[theirs]
    same_shape = len(a.shape) == len(b.shape) and all(
        x == y or -1 in (x, y) for x, y in zip(a.shape, b.shape, strict=True)
    )
    is_codes = a.dtype.startswith(("float8", "float4"))
    return same_shape and is_float(a.dtype) == is_float(b.dtype) and not is_codes

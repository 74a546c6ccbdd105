"""Whether two Graphs are one network, however their tensors are numbered."""

from typing import Any

import numpy as np

from tensoracle_cli.arrays import widen
from tensoracle_cli.declaration import format_shape
from tensoracle_cli.deferred import Deferred, described
from tensoracle_cli.ir.graph import Graph, Node, TensorInfo
from tensoracle_cli.ir.operators import EFFECTS


def difference(meant: Graph, found: Graph) -> str | None:
    """The first difference met on a walk up from the outputs. A size that either takes for dynamic agrees with any."""
    if (list(meant.inputs), list(meant.outputs)) != (list(found.inputs), list(found.outputs)):
        return "the inputs or outputs have other names"
    if len(meant.nodes) != len(found.nodes):
        return f"it has {len(found.nodes)} layers, not {len(meant.nodes)}"
    twin = dict(zip(meant.inputs.values(), found.inputs.values(), strict=True))
    tensors = list(zip(meant.outputs.values(), found.outputs.values(), strict=True))
    layers = list(zip(*([n for n in graph.as_added if n.op in EFFECTS] for graph in (meant, found)), strict=False))
    while tensors or layers:
        if layers:
            ours, theirs = layers.pop()
            if problem := _layer_difference(meant, ours, found, theirs):
                return f"layer {ours.name!r} {problem}"
            twin |= zip(ours.outputs, theirs.outputs, strict=True)
            tensors += zip(ours.reads, theirs.reads, strict=True)
            continue
        a, b = tensors.pop()
        if a not in twin and b in found.producer:
            layers.append((meant.producer[a], found.producer[b]))
            tensors.append((a, b))
        elif twin.get(a) != b:
            return f"what should read {meant.producer[a].name if a in meant.producer else 'an input'!r} does not"
    return None


def _layer_difference(meant: Graph, ours: Node, found: Graph, theirs: Node) -> str | None:
    if (ours.name, ours.op, len(ours.outputs)) != (theirs.name, theirs.op, len(theirs.outputs)):
        return f"({ours.kind}) has {theirs.name!r} ({theirs.kind}) in its place"
    given = ([at for at, tensor in enumerate(node.inputs) if tensor is not None] for node in (ours, theirs))
    if next(given) != next(given):
        return "has other inputs"
    for name in ours.attrs.keys() | theirs.attrs.keys():
        if not _equal(ours.attrs.get(name), theirs.attrs.get(name)):
            return f"has another {name}"
    for a, b in zip(ours.outputs, theirs.outputs, strict=True):
        if not _agree(wanted := meant.tensors[a], made := found.tensors[b]):
            return f"gives {made.dtype} {format_shape(made.shape)}, not {wanted.dtype} {format_shape(wanted.shape)}"
    return None


def _agree(a: TensorInfo, b: TensorInfo) -> bool:
    sizes = zip(a.shape, b.shape, strict=False)
    return (a.dtype, len(a.shape)) == (b.dtype, len(b.shape)) and all(x == y or -1 in (x, y) for x, y in sizes)


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, Deferred) or isinstance(b, Deferred):
        return a is b or described(a) == described(b)
    if not isinstance(a, np.ndarray) or not isinstance(b, np.ndarray):
        return type(a) is not np.ndarray and type(b) is not np.ndarray and (a == b or (a != a and b != b))
    if (a.dtype, a.size) != (b.dtype, b.size):
        return False
    if a.ctypes.data == b.ctypes.data or np.array_equal(a.view(np.uint8), b.view(np.uint8)):
        return True
    return np.array_equal(widen(a), widen(b))  # The upper half of a four-bit value's byte means nothing.

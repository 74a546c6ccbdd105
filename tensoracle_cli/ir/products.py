"""The matmuls, Einsums and convolutions that have constant weights."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tensoracle_cli.ir.graph import Graph, Node
from tensoracle_cli.ir.operators import MATMULS, PRODUCTS, Op
from tensoracle_cli.ir.reasons import Note, Reason

AxisOrder = tuple[int, ...]


class Layout(NamedTuple):
    """How a matmul or an Einsum is y = x W^T, where W is N x K, and K is the last axis of x and N the last of y."""

    data_order: AxisOrder  # Puts the activation's summed axes last.
    weight_order: AxisOrder  # Puts the weights' output axes before their summed ones.
    result_order: AxisOrder  # From the activation's other axes and then the output axes, to the layer's own result.
    widths: tuple[int, ...]  # The sizes of the axes that make N.
    depths: tuple[int, ...]  # And K.


@dataclass(frozen=True)
class Product:
    graph: Graph
    node: Node
    data_position: int  # Which input is the activation. The weights are the other, or the layer's own kernel.

    @property
    def data(self) -> int:
        return self.node.reads[self.data_position]

    @property
    def is_matmul(self) -> bool:
        return self.node.op in MATMULS

    @property
    def weight_shape(self) -> tuple[int, ...]:
        attrs = self.node.attrs
        if attrs.get("kernel") is None:
            return self.graph.tensors[self.node.reads[1 - self.data_position]].shape
        maps = attrs["num_output_maps"]
        kernel = attrs["kernel_size_nd"]
        return (maps, attrs["kernel"].size // maps // math.prod(kernel), *kernel)

    @cached_property
    def _terms(self) -> tuple[str, str, str]:
        """A letter for each axis of the activation, of the weights and of the result."""
        operands, result = as_einsum(self.graph, self.node)
        return operands[self.data_position], operands[1 - self.data_position], result

    @property
    def depth(self) -> int:
        """K: how many products make one output."""
        if not self.is_matmul:
            return math.prod(self.weight_shape[1:])
        _, weights, result = self._terms
        sizes = dict(zip(weights, self.weight_shape, strict=True))
        return math.prod(size for letter, size in sizes.items() if letter not in result)

    @property
    def width(self) -> int:
        """N: how many output channels there are."""
        return math.prod(self.weight_shape) // max(self.depth, 1)

    @property
    def obstacle(self) -> Note | None:
        """Why no format can take this layer."""
        if self.graph.scopes[self.node]:
            return Note(Reason.IN_SCOPE)
        if not self.is_matmul:
            return Note(Reason.DECONVOLUTION) if self.node.op is Op.DECONVOLUTION else None
        data, weights, result = self._terms
        shared = [letter for letter in weights if letter in data]
        sizes = dict(zip(data, self.graph.tensors[self.data].shape, strict=True))
        own = dict(zip(weights, self.weight_shape, strict=True))
        if set(data) <= set(weights) or set(weights) <= set(data):
            return Note(Reason.VECTOR)
        if any(own[letter] != 1 for letter in shared if letter in result):
            return Note(Reason.STACKED_WEIGHTS)
        summed = [letter for letter in shared if letter not in result]
        is_plain = len(sizes) == len(data) and len(own) == len(weights) and set(data) ^ set(weights) <= set(result)
        fits = all(sizes[letter] in (-1, own[letter]) for letter in summed)
        return None if summed and is_plain and fits else Note(Reason.NOT_A_MATMUL)

    @property
    def reading(self) -> tuple[int, AxisOrder, AxisOrder]:
        """A key that is equal for matmuls that multiply the same rows."""
        return self.data, self.layout.data_order, self.layout.depths

    @cached_property
    def layout(self) -> Layout:
        """The layout of a matmul or an Einsum that has no obstacle."""
        data, weights, result = self._terms
        summed = [letter for letter in data if letter not in result]
        rows = [letter for letter in data if letter in result]
        columns = [letter for letter in weights if letter not in data]
        sizes = dict(zip(weights, self.weight_shape, strict=True))
        return Layout(
            tuple(map(data.index, rows + summed)),
            tuple(map(weights.index, [letter for letter in rows if letter in weights] + columns + summed)),
            tuple(map((rows + columns).index, result)),
            tuple(sizes[letter] for letter in columns),
            tuple(sizes[letter] for letter in summed),
        )


def as_einsum(graph: Graph, node: Node) -> tuple[list[str], str]:
    """The layer as an Einsum with an explicit result and no ellipsis. Capitals, which TensorRT refuses, fill one."""
    if node.op is Op.EINSUM:
        given, arrow, result = node.attrs["equation"].replace(" ", "").partition("->")
        if not arrow:
            result = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
        terms = [*given.split(","), result]
    else:
        modes = node.attrs["op0"], node.attrs["op1"]
        axes = [{"NONE": both, "TRANSPOSE": both[::-1], "VECTOR": "k"} for both in ("mk", "kn")]
        left, right = (choices[mode] for choices, mode in zip(axes, modes, strict=True))
        terms = [f"...{term}" for term in (left, right, (left + right).replace("k", ""))]
    filled = []
    for term, tensor in zip(terms, (*node.reads, *node.outputs), strict=True):
        count = len(graph.tensors[tensor].shape) - len(term.replace("...", ""))
        filled.append(term.replace("...", "ABCDEFGH"[8 - count :]))
    return filled[:-1], filled[-1]


def products_of(graph: Graph) -> dict[Node, Product]:
    found = {}
    for node in graph.as_added:
        if node.op in PRODUCTS - {Op.ATTENTION} and graph.tensors[node.outputs[0]].dtype == "float32":
            variable = [position for position, tensor in enumerate(node.reads) if tensor not in graph.constants]
            if len(variable) == 1:
                product = Product(graph, node, variable[0])
                if len(node.reads) == 2 if product.is_matmul else variable == [0]:
                    found[node] = product
    return found


def longest_depth(graph: Graph) -> int:
    """The most terms in a sum of any matmul or convolution, as far as the static shapes tell."""
    depths = [product.depth for product in products_of(graph).values()]
    for node in graph.nodes:
        if node.op is Op.MATRIX_MULTIPLY:
            depths.append(graph.tensors[node.reads[0]].shape[-2 if node.attrs["op0"] == "TRANSPOSE" else -1])
    return max(depths, default=0)

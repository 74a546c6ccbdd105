"""The further Q/DQ pairs of an int8 convolutional network: on the skip of a residual sum, and before a max pool.

With them TensorRT fuses the sum into its convolution, and keeps the tensors between layers in int8.
"""

from collections.abc import Iterator
from typing import NamedTuple

from tensoracle_cli.ir.graph import Graph, Node
from tensoracle_cli.ir.operators import Binary, Op

CODES = "int8"
_POINTWISE = (Op.ACTIVATION, Op.ELEMENTWISE, Op.PARAMETRIC_RELU, Op.SCALE, Op.UNARY, Op.POOLING)
_MOST_STEPS = 6  # From a convolution, through its bias, norm and activation.


class PairSite(NamedTuple):
    reader: Node
    position: int  # Which of its inputs gets the pair.
    convolution: Node  # The pair is placed only if this one is in int8.

    @property
    def tensor(self) -> int:
        return self.reader.reads[self.position]

    @property
    def scale_key(self) -> str:
        return f"{CODES}.{self.reader.name}.pair{self.position}_scale"


def pair_sites(graph: Graph) -> Iterator[PairSite]:
    for node in graph.nodes:
        is_pool = node.op is Op.POOLING and node.attrs["type"] == "MAX"
        if graph.scopes[node] or not (is_pool or _is_residual_sum(graph, node)):
            continue
        convolution = next(filter(None, (_convolution_before(graph, tensor) for tensor in node.reads)), None)
        if convolution is None or graph.tensors[node.reads[0]].dtype != "float32":
            continue
        # One convolution takes the sum in, so its own result needs no pair. Of two, that is the longer branch's.
        direct = [] if is_pool else [at for at, tensor in enumerate(node.reads) if _is_own_result(graph, tensor)]
        fused = max(direct, key=lambda at: len(graph.ancestors([node.reads[at]])), default=None)
        yield from (PairSite(node, at, convolution) for at in range(len(node.reads)) if at != fused)


def _is_residual_sum(graph: Graph, node: Node) -> bool:
    if node.operator is not Binary.SUM or not graph.constants.isdisjoint(node.reads):
        return False
    first, second = (graph.tensors[tensor].shape for tensor in node.reads)
    return first == second and len(first) > 2


def _is_own_result(graph: Graph, tensor: int) -> bool:
    """Whether a tensor is a convolution's, after at most scales and shifts, and has one reader."""
    while (node := graph.producer.get(tensor)) and graph.sole_reader(tensor):
        varying = [each for each in node.reads if each not in graph.constants]
        if node.op is Op.CONVOLUTION:
            return True
        if len(varying) != 1 or node.operator not in (Op.SCALE, Binary.SUM, Binary.PROD):
            return False
        (tensor,) = varying
    return False


def _convolution_before(graph: Graph, tensor: int) -> Node | None:
    for _ in range(_MOST_STEPS):
        node = graph.producer.get(tensor)
        if node is None or graph.is_constant(node) or node.op not in (Op.CONVOLUTION, *_POINTWISE):
            return None
        if node.op is Op.CONVOLUTION:
            return node
        tensor = next(each for each in node.reads if each not in graph.constants)
    return None

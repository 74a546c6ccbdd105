"""The form of attention layers that TensorRT-RTX can build. No value changes."""

from collections import Counter
from functools import partial

from tensoracle_cli.ir.graph import Graph, Node, live_nodes
from tensoracle_cli.ir.operators import Op
from tensoracle_cli.ir.rewriter import Rewriter
from tensoracle_cli.passes.attention.fusion import chained
from tensoracle_cli.passes.attention.matmuls import with_attention_as_matmuls


def with_buildable_attention(graph: Graph) -> Graph:
    """Let the builder take each attention layer apart, as there is no fused kernel in fp32.

    The builder crashes where one feeds another through a scale, where one tensor gives two operands, and where two
    take one tensor through a scale, unless a gather comes after the scale. It fails on one inside a loop or
    conditional, and with one after either it gives a plan that never ends.
    """
    if graph.has_control_flow:
        graph = with_attention_as_matmuls(graph, partial(_has_static_heads, graph))
    graph = _without_unused_attention(graph)
    rewriter = Rewriter(graph)
    in_a_chain = chained(graph, [])
    attentions = [node for node in graph.nodes if node.op is Op.ATTENTION]
    origins = {node: [_before_its_scale(graph, each) for each in node.reads[:3]] for node in attentions}
    times_scaled = Counter(tensor for found in origins.values() for tensor, is_scaled in found if is_scaled)
    for node in attentions:
        build = rewriter.at(node)
        inputs = list(node.inputs)
        operands = node.reads[:3]
        sources = {tensor for tensor, _ in origins[node]}
        crashes = node in in_a_chain or len(sources) < len(operands) or any(times_scaled[each] > 1 for each in sources)
        for position, operand in enumerate(operands):
            *leading, width = build.shape(operand)
            if crashes and width > 0:
                inputs[position] = build.take("apart", operand, range(width), len(leading))
        if crashes or not node.attrs["decomposable"]:
            rewriter.change(node, attrs={**node.attrs, "decomposable": True}, inputs=tuple(inputs))
    return rewriter.finish()


def _has_static_heads(graph: Graph, node: Node) -> bool:
    return all(graph.tensors[each].shape[1] > 0 for each in node.reads[:3])


def _without_unused_attention(graph: Graph) -> Graph:
    """Replace each layer of which only the shape is read, as the builder fails on it, by a part of its query."""
    rewriter = Rewriter(graph)
    used = set(live_nodes([node for node in graph.nodes if node.op is not Op.SHAPE], graph.outputs.values()))
    for node in (node for node in graph.nodes if node.op is Op.ATTENTION and node not in used):
        build = rewriter.at(node)
        *leading, width = build.shape(node.outputs[0])
        if width > 0:
            rewriter.substitute(node, build.take("unused", node.reads[0], [0] * width, len(leading)))
    return rewriter.finish()


def _before_its_scale(graph: Graph, tensor: int) -> tuple[int, bool]:
    """The tensor before any scale on this one, and whether there is a scale."""
    is_scaled = False
    while (node := graph.producer.get(tensor)) and node.op in (Op.CAST, Op.ELEMENTWISE, Op.IDENTITY):
        varying = [each for each in node.reads if each not in graph.constants]
        if len(varying) != 1:
            break
        (tensor,) = varying
        is_scaled = is_scaled or node.op is Op.ELEMENTWISE
    return tensor, is_scaled

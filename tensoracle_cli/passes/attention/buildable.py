"""The form of the user's own attention layers that TensorRT-RTX can build. No value changes."""

from tensoracle_cli.ir.graph import Graph
from tensoracle_cli.ir.operators import Op
from tensoracle_cli.ir.rewriter import Rewriter
from tensoracle_cli.passes.attention.fusion import chained


def with_buildable_attention(graph: Graph) -> Graph:
    """Each may be taken apart, as there is no fused kernel in fp32.

    The builder crashes where one feeds another through a scale, or where one tensor gives two operands, unless a
    gather comes after the scale.
    """
    rewriter, in_a_chain = Rewriter(graph), chained(graph, [])
    for node in (node for node in graph.nodes if node.op is Op.ATTENTION):
        build, inputs, operands = rewriter.at(node), list(node.inputs), node.reads[:3]
        crashes = node in in_a_chain or len({_before_its_scale(graph, each) for each in operands}) < len(operands)
        for position, operand in enumerate(operands if crashes else ()):
            *leading, width = build.shape(operand)
            inputs[position] = build.take("apart", operand, range(width), len(leading)) if width > 0 else operand
        if crashes or not node.attrs["decomposable"]:
            rewriter.change(node, attrs={**node.attrs, "decomposable": True}, inputs=tuple(inputs))
    return rewriter.finish()


def _before_its_scale(graph: Graph, tensor: int) -> int:
    while (node := graph.producer.get(tensor)) and node.op in (Op.CAST, Op.ELEMENTWISE, Op.IDENTITY):
        varying = [each for each in node.reads if each not in graph.constants]
        if len(varying) != 1:
            break
        (tensor,) = varying
    return tensor

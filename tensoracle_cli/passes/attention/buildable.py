"""The form of the user's own attention layers that TensorRT-RTX can build. No value changes."""

from tensoracle_cli.ir.graph import Graph
from tensoracle_cli.ir.operators import Op
from tensoracle_cli.ir.rewriter import Rewriter
from tensoracle_cli.passes.attention.fusion import chained


def with_buildable_attention(graph: Graph) -> Graph:
    """Each may be taken apart, as there is no fused kernel in fp32.

    One that feeds another through a scale crashes the builder, unless a gather comes after that scale.
    """
    rewriter, in_a_chain = Rewriter(graph), chained(graph, [])
    for node in (node for node in graph.nodes if node.op is Op.ATTENTION):
        build, inputs = rewriter.at(node), list(node.inputs)
        for position, operand in enumerate(node.reads[:3] if node in in_a_chain else ()):
            *leading, width = build.shape(operand)
            inputs[position] = build.take("apart", operand, range(width), len(leading)) if width > 0 else operand
        if node in in_a_chain or not node.attrs["decomposable"]:
            rewriter.change(node, attrs={**node.attrs, "decomposable": True}, inputs=tuple(inputs))
    return rewriter.finish()

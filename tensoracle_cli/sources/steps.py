"""Taking a network as a step of generation."""

from dataclasses import replace

from tensoracle_cli.errors import InputError, listing
from tensoracle_cli.ir import steps
from tensoracle_cli.ir.graph import Graph
from tensoracle_cli.passes.cache_layers import cache_update


def as_step(graph: Graph, name: str) -> Graph:
    """Raises unless the graph has the inputs and outputs of one."""
    if not steps.has_names_of_a_step(graph.inputs, graph.outputs):
        raise InputError(
            f"{name} is no step of generation: it takes {listing(graph.inputs)}, and gives {listing(graph.outputs)}",
            hint="--generate takes a causal checkpoint, a recipe with layers.Step, or a file exported from those.",
        )
    step = replace(graph, is_step=True)
    for past in step.state:
        cache_update(step, past)
        shape = step.whole_io.inputs[past].shape
        if len(shape) != 4 or min(shape[1], shape[3]) < 1:
            raise InputError(f"{past!r} must be (batch, heads, context, width), with static heads and width")
    return step

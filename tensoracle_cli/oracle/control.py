"""Loops and conditionals: each becomes one node that holds its body."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tensoracle_cli.arrays import Array, on_host
from tensoracle_cli.ir.graph import Graph, Node, live_nodes
from tensoracle_cli.ir.operators import Op

MAX_ITERATIONS = 1_000_000

Values = dict[int, Array]
# Computes the wanted tensors of a body, adding to the values that are known.
Compute = Callable[[Graph, Sequence[int], Values], list[Array]]


def structured(graph: Graph) -> Graph:
    if not graph.has_control_flow:
        return graph
    return replace(graph, nodes=live_nodes(_level(graph, graph.nodes, frozenset()), graph.outputs.values()))


def _level(graph: Graph, nodes: Sequence[Node], outer: frozenset[int]) -> list[Node]:
    """The nodes directly inside `outer`, with each scope below folded into one."""
    found = [node for node in nodes if node.scope is None and graph.scopes[node] == outer]
    children = {node.scope for node in nodes if node.scope is not None and graph.scopes[node] - {node.scope} == outer}
    for scope in sorted(children):
        members = [node for node in nodes if node.scope == scope or scope in graph.scopes[node]]
        boundaries = [node for node in members if node.scope == scope]
        exits = [node for node in boundaries if node.op in (Op.LOOP_OUTPUT, Op.CONDITIONAL_OUTPUT)]
        if not exits:
            continue
        made = {tensor for node in members for tensor in node.outputs}
        free = tuple(dict.fromkeys(tensor for node in members for tensor in node.reads if tensor not in made))
        inner = _level(graph, [node for node in members if node.scope != scope], outer | {scope})
        attrs = {"body": Graph(tuple(inner), graph.tensors, {}, {}), "boundaries": boundaries, "free": free}
        op = Op.LOOP if exits[0].op is Op.LOOP_OUTPUT else Op.CONDITIONAL
        outputs = tuple(node.outputs[0] for node in exits)
        found.append(replace(exits[0], op=op, inputs=free, outputs=outputs, attrs=attrs, scope=None))
    return found


def conditional(
    *given: Array, body: Graph, boundaries: list[Node], free: Sequence[int], compute: Compute
) -> tuple[Array, ...]:
    values = dict(zip(free, given, strict=True))
    values |= {node.outputs[0]: values[node.reads[0]] for node in boundaries if node.op is Op.CONDITIONAL_INPUT}
    (condition,) = (values[node.reads[0]] for node in boundaries if node.op is Op.CONDITION)
    branch = 0 if condition.item() else 1
    return tuple(compute(body, [node.reads[branch] for node in boundaries if node.op is Op.CONDITIONAL_OUTPUT], values))


def loop(
    *given: Array, body: Graph, boundaries: list[Node], free: Sequence[int], compute: Compute
) -> tuple[Array, ...]:
    outside = dict(zip(free, given, strict=True))
    recurrences, iterators, limits, exits = (
        [node for node in boundaries if node.op is op]
        for op in (Op.RECURRENCE, Op.ITERATOR, Op.TRIP_LIMIT, Op.LOOP_OUTPUT)
    )
    count = min((outside[n.reads[0]].item() for n in limits if n.attrs["kind"] == "COUNT"), default=MAX_ITERATIONS + 1)
    conditions = [node.reads[0] for node in limits if node.attrs["kind"] == "WHILE"]
    sequences = {
        node.outputs[0]: np.moveaxis(outside[node.reads[0]], node.attrs["axis"], 0)[
            :: -1 if node.attrs["reverse"] else 1
        ]
        for node in iterators
    }
    state = {node.outputs[0]: outside[node.reads[0]] for node in recurrences}
    collected: dict[Node, list[Array]] = {node: [] for node in exits if node.attrs["kind"] != "LAST_VALUE"}
    for step in range(count):
        values = (
            outside | state | {tensor: items[step, ...] for tensor, items in sequences.items() if step < len(items)}
        )
        if not all(compute(body, conditions, values)):
            break
        if step == MAX_ITERATIONS:
            raise ValueError(f"the loop has not ended after {MAX_ITERATIONS:,} iterations")
        if any(step >= len(items) for items in sequences.values()):
            raise IndexError(f"iteration {step} is past the end of what the loop iterates over")
        compute(body, [*(node.reads[0] for node in collected), *(node.reads[1] for node in recurrences)], values)
        for node, items in collected.items():
            items.append(values[node.reads[0]])
        state = {node.outputs[0]: values[node.reads[1]] for node in recurrences}
    return tuple(
        _stacked(node, collected[node], outside, body) if node in collected else state[node.reads[0]] for node in exits
    )


def _stacked(node: Node, items: list[Array], outside: Values, body: Graph) -> Array:
    """The output has its declared length, with zeros where the loop ended early."""
    length = outside[node.reads[1]].item() if len(node.reads) > 1 else len(items)
    shape = items[0].shape if items else [max(size, 0) for size in body.tensors[node.reads[0]].shape]
    result = np.zeros((length, *shape), items[0].dtype if items else np.float32)
    if items:
        items = list(map(on_host, items))
        result[: len(items)] = items[::-1] if node.attrs["kind"] == "REVERSE" else items
    return np.moveaxis(result, 0, node.attrs["axis"])

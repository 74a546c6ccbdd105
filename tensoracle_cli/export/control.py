"""Writers of loops and conditionals, from the nodes that hold their bodies."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from tensoracle_cli.export.scope import Scope, dtype_of
from tensoracle_cli.ir.graph import Graph, Node
from tensoracle_cli.ir.operators import Op

Write = Callable[[Scope, Graph, Sequence[int]], list[ir.Value]]  # Writes the layers that these tensors need.


def _subgraph(inner: Scope, role: str, inputs: Sequence[ir.Value], results: Sequence[ir.Value]) -> ir.Graph:
    """Write a loop's body or a branch. Each of its outputs must be made inside it, and be no other's."""
    outputs = [inner.add("Identity", each) for each in results]
    for output, result in zip(outputs, results, strict=True):
        output.shape = result.shape
    return ir.Graph(inputs, outputs, nodes=inner.nodes, name=f"{inner.layer.name}:{role}")


def conditional(
    s: Scope, write: Write, *, body: Graph, boundaries: list[Node], free: Sequence[int]
) -> Sequence[ir.Value]:
    entered = {node.outputs[0]: s[node.reads[0]] for node in boundaries if node.op is Op.CONDITIONAL_INPUT}
    (condition,) = (s[node.reads[0]] for node in boundaries if node.op is Op.CONDITION)
    exits = [node for node in boundaries if node.op is Op.CONDITIONAL_OUTPUT]
    branches = {}
    for at, role in enumerate(("then_branch", "else_branch")):
        inner = Scope(s.file, s.values | entered, s.layer)
        branches[role] = _subgraph(inner, role, [], write(inner, body, [node.reads[at] for node in exits]))
    return s.several("If", [condition], [s.dtype(node.outputs[0]) for node in exits], **branches)


def loop(s: Scope, write: Write, *, body: Graph, boundaries: list[Node], free: Sequence[int]) -> Sequence[ir.Value]:
    recurrences, iterators, limits, exits = (
        [node for node in boundaries if node.op is op]
        for op in (Op.RECURRENCE, Op.ITERATOR, Op.TRIP_LIMIT, Op.LOOP_OUTPUT)
    )
    count, tests = ([node.reads[0] for node in limits if node.attrs["kind"] == kind] for kind in ("COUNT", "WHILE"))
    if not recurrences and not exits:
        raise s.refusal("it has no result")
    stacked = [n for n in exits if n.attrs["kind"] != "LAST_VALUE"]
    states = [n.outputs[0] for n in recurrences]

    def goes_on(scope: Scope, values: Sequence[ir.Value]) -> ir.Value:
        """TensorRT asks before each pass, and ONNX after it, so the question is written twice."""
        if not tests:
            return scope.constant(True)
        if any(node.outputs[0] in each.reads for each in body.ancestors(tests) for node in iterators):
            raise s.refusal("its condition reads what it iterates over")
        asking = Scope(s.file, s.values | dict(zip(states, values, strict=True)), s.layer)
        asking.nodes = scope.nodes
        return write(asking, body, tests)[0]

    step = s.fresh("step", "int64", ())
    flag = s.fresh("condition", "bool", ())
    carried = {tensor: s.fresh("state", s.dtype(tensor), s.shape(tensor)) for tensor in states}
    inner = Scope(s.file, s.values | carried, s.layer)
    inner.values |= {node.outputs[0]: _item(inner, node, step) for node in iterators}
    results = write(inner, body, [*(node.reads[1] for node in recurrences), *(node.reads[0] for node in stacked)])
    again = goes_on(inner, results[: len(states)])
    graph = _subgraph(inner, "body", [step, flag, *carried.values()], [again, *results])
    first = [s[node.reads[0]] for node in recurrences]
    inputs = [
        s.integers(count[0], shape=()) if count else None,
        goes_on(s, first) if tests or not first else None,
        *first,
    ]
    made = s.several("Loop", inputs, list(map(dtype_of, results)), body=graph)
    last = dict(zip(states, made, strict=False))
    collected = dict(zip(stacked, made[len(states) :], strict=True))
    return [_stacked(s, node, collected[node]) if node in collected else last[node.reads[0]] for node in exits]


def _item(s: Scope, iterator: Node, step: ir.Value) -> ir.Value:
    source = iterator.reads[0]
    axis = iterator.attrs["axis"]
    if iterator.attrs["reverse"]:
        step = s.add("Sub", s.add("Sub", s.size(source, axis), s.like(1, step)), step)
    return s.add("Gather", s[source], step, axis=axis)


def _stacked(s: Scope, exit: Node, value: ir.Value) -> ir.Value:
    if exit.attrs["kind"] == "REVERSE":
        value = s.add("Slice", value, *(s.constant([each], "int64") for each in (-1, -(1 << 63), 0, -1)))
    order = list(range(1, len(s.shape(exit.outputs[0]))))
    order.insert(exit.attrs["axis"] % (len(order) + 1), 0)
    return s.transpose(value, order)

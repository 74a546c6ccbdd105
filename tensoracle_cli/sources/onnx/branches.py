"""Putting one branch in the place of an If whose condition --values has fixed.

Optimum merges a decoder's prefill and decode under one If. Nothing inside a conditional is narrowed, so each is
taken out as a model of its own.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from tensoracle_cli.declaration import ValueRange
from tensoracle_cli.errors import InputError
from tensoracle_cli.sources.onnx.editing import attribute, every, is_standard, name_of

_CONDITION_OPERATORS = {
    *("And", "Cast", "Constant", "Equal", "Gather", "Greater", "GreaterOrEqual", "Identity", "Less", "LessOrEqual"),
    *("Not", "Or", "Reshape", "Squeeze", "Unsqueeze", "Xor"),
}


def fix_conditions(model: Any, values: Mapping[str, ValueRange]) -> dict[str, np.ndarray]:
    """Make constants of the inputs in `values` that only choose branches, and return them."""
    graph = model.graph
    fixed = {}
    for value in list(graph.input):
        if value.name in values and _only_chooses(graph, value.name):
            fixed[value.name] = _constant(value, values[value.name])
            graph.input.remove(value)
            graph.initializer.append(numpy_helper.from_array(fixed[value.name], value.name))
    while fixed and _inline_one(model):
        pass
    return fixed


def _only_chooses(graph: Any, name: str) -> bool:
    """Whether a value ends in the condition of an If, and nowhere else."""
    waiting = [name]
    ends_in_an_if = False
    while waiting:
        name = waiting.pop()
        if any(output.name == name for output in graph.output):
            return False
        for node in every("NodeProto", graph):
            if name in node.input and node.op_type == "If":
                ends_in_an_if = True
            elif name in node.input:
                if node.op_type not in _CONDITION_OPERATORS:
                    return False
                waiting += node.output
    return ends_in_an_if


def _constant(value: Any, given: ValueRange) -> np.ndarray:
    kind = value.type.tensor_type
    shape = [dim.dim_value or 1 for dim in kind.shape.dim]
    array = np.array(given.opt).astype(helper.tensor_dtype_to_np_dtype(kind.elem_type))
    if given.min != given.max or array.size != np.prod(shape) or array.tolist() != list(given.opt):
        raise InputError(
            f"{value.name!r} chooses a branch, so --values must give it one value of its type, not {given}",
            hint=f"Pass --values {value.name}=0 or --values {value.name}=1, and build a plan for each.",
        )
    return array.reshape(shape)


def _inline_one(model: Any) -> bool:
    """Put the taken branch in the place of one If with a constant condition. Returns whether there was one."""
    graph = model.graph
    for position, node in enumerate(graph.node):
        condition = _evaluated(model, node.input[0]) if node.op_type == "If" and is_standard(node) else None
        if condition is not None:
            branch = attribute(node, "then_branch" if condition else "else_branch")
            replacement = _spliced(graph, node, branch)
            del graph.node[position]
            for each in reversed(replacement):
                graph.node.insert(position, each)
            return True
    return False


def _evaluated(model: Any, condition: str) -> bool | None:
    """The value of a condition. None where it depends on an input."""
    from onnx.reference import ReferenceEvaluator

    needed = {condition}
    nodes = []
    for node in reversed(model.graph.node):
        if not needed.isdisjoint(node.output):
            if node.op_type not in _CONDITION_OPERATORS:
                return None
            nodes.append(node)
            needed = (needed - set(node.output)) | set(filter(None, node.input))
    constants = [tensor for tensor in model.graph.initializer if tensor.name in needed and not tensor.external_data]
    if len(constants) < len(needed):
        return None
    nodes.insert(0, helper.make_node("Identity", [condition], [f"{condition}:value"]))
    small = helper.make_graph(
        nodes[::-1], "condition", [], [helper.make_empty_tensor_value_info(f"{condition}:value")], constants
    )
    results: Any = ReferenceEvaluator(helper.make_model(small, opset_imports=model.opset_import)).run(None, {})
    return bool(results[0].item())


def _spliced(graph: Any, node: Any, branch: Any) -> list[Any]:
    """A branch's nodes, with names that are free outside it. Its initializers move to the graph."""
    outside = {name for each in graph.node for name in each.output}
    outside |= {each.name for each in (*graph.input, *graph.initializer)}
    own = {name for each in branch.node for name in each.output} | {each.name for each in branch.initializer}
    renamed = {name: f"{name_of(node)}:{name}" for name in own & outside if name}
    for inner in every("NodeProto", branch):
        inner.input[:] = [renamed.get(name, name) for name in inner.input]
        inner.output[:] = [renamed.get(name, name) for name in inner.output]
    for value in (*every("ValueInfoProto", branch), *branch.initializer):
        value.name = renamed.get(value.name, value.name)
    graph.initializer.extend(branch.initializer)
    results = [
        helper.make_node("Identity", [result.name], [name], f"{name_of(node)}:result{index}")
        for index, (result, name) in enumerate(zip(branch.output, node.output, strict=True))
    ]
    return [*branch.node, *results]

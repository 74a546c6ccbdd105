"""Each layer's own error, from one pass over a narrow graph and its fp32 counterpart side by side."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from tensoracle_cli.arrays import Array
from tensoracle_cli.dtypes import is_float
from tensoracle_cli.ir.graph import Graph, Node
from tensoracle_cli.ir.operators import Op
from tensoracle_cli.oracle.evaluate import Evaluator, Oracle, Overflow, Step, Values
from tensoracle_cli.oracle.matching import counterparts
from tensoracle_cli.oracle.ops.quantization import clipped_share


@dataclass(frozen=True)
class Blame:
    """A layer, together with the casts, Q/DQ pairs and constants that feed it. Errors are relative L2."""

    node: Node
    includes: tuple[Node, ...]
    local: float  # Given exact inputs. Infinite where the result is not finite.
    accumulated: float
    overflow: tuple[Node, Overflow] | None
    clipped: float | None  # The largest share of values that one of its Quantize layers clips.
    makes_nonfinite: bool  # It is the first layer to make a non-finite value that fp32 does not have.


class _ExactValues:
    """Runs the fp32 graph only as far as it is asked to, and keeps a tensor until its last claim."""

    def __init__(self, oracle: Oracle, inputs: Mapping[str, Array], claims: Counter[int]) -> None:
        live, self._steps = oracle.start(inputs)
        self._claims = claims
        self._held = {tensor: live[tensor] for tensor in claims if tensor in live}

    def claim(self, tensor: int) -> Array:
        while tensor not in self._held:
            node, _, outputs = next(self._steps)
            self._held |= {made: value for made, value in zip(node.outputs, outputs, strict=True) if self._claims[made]}
        self._claims[tensor] -= 1
        return self._held[tensor] if self._claims[tensor] else self._held.pop(tensor)


def blame(
    narrow: Graph, exact: Graph, inputs: Mapping[str, Array], rounding: str, *, same_tensors: bool
) -> list[Blame]:
    """Worst first."""
    found = list(_in_order(narrow, exact, inputs, rounding, same_tensors))
    return sorted(found, key=lambda layer: (not layer.makes_nonfinite, -layer.local))


def _in_order(
    narrow: Graph, exact: Graph, inputs: Mapping[str, Array], rounding: str, same_tensors: bool
) -> Iterator[Blame]:
    clipped: dict[Node, float] = {}

    def watch(step: Step) -> None:
        node, given, _ = step
        if node.op is Op.QUANTIZE:
            clipped[node] = clipped_share(given[0], given[1], node.attrs["axis"], narrow.tensors[node.outputs[0]].dtype)

    ours, theirs = Oracle(narrow, rounding, watch=watch), Oracle(exact)
    graph, alone = ours.graph, Evaluator(ours.graph, rounding)
    twin = counterparts(graph, theirs.graph, same_tensors=same_tensors)
    groups = {
        node: [*graph.ancestors(node.reads, stop=twin.__contains__), node]
        for node in ours.schedule
        if any(tensor in twin and is_float(graph.tensors[tensor].dtype) for tensor in node.outputs)
    }
    edges = {
        node: {t for member in group for t in (*member.reads, *member.outputs) if t in twin}
        for node, group in groups.items()
    }
    truth = _ExactValues(theirs, inputs, Counter(twin[tensor] for edge in edges.values() for tensor in edge))
    live, steps = ours.start(inputs)
    unmatched_inputs = {tensor: live[tensor] for tensor in graph.inputs.values() if tensor not in twin}
    as_written = {node.index: node for node in exact.nodes} if same_tensors else {}
    all_finite = True
    for step in steps:
        watch(step)
        node, _, outputs = step
        if node not in groups:
            continue
        known: Values = {tensor: truth.claim(twin[tensor]) for tensor in edges[node]}
        wanted = {tensor: known.pop(tensor) for tensor in node.outputs if tensor in known}
        local = _given_exact_inputs(alone, groups[node], list(wanted), ours.constants | unmatched_inputs | known)
        actual = dict(zip(node.outputs, outputs, strict=True))
        accumulated = max(_error(actual[tensor], value) for tensor, value in wanted.items())
        overflow = next(
            ((member, ours.overflowed[member]) for member in groups[node] if member in ours.overflowed), None
        )
        broke = overflow is not None or any(_new_nonfinite(actual[tensor], value) for tensor, value in wanted.items())
        yield Blame(
            as_written.get(node.index, node),
            tuple(groups[node][:-1]),
            max(map(_error, local, wanted.values())),
            accumulated,
            overflow,
            max((clipped[member] for member in groups[node] if member in clipped), default=None),
            makes_nonfinite=broke and all_finite,
        )
        all_finite &= not broke


def _given_exact_inputs(evaluator: Evaluator, group: list[Node], wanted: list[int], known: Values) -> list[Array]:
    """The rounding at a cast back to fp32 is the narrow layer's before it, and not the wide layer's after it."""
    graph = evaluator.graph

    def widens(node: Node) -> bool:
        return node.op is Op.CAST and graph.tensors[node.outputs[0]].dtype == "float32"

    for cast in filter(widens, group[:-1]):
        if cast.reads[0] in known and is_float(graph.tensors[cast.reads[0]].dtype):
            known[cast.outputs[0]] = known[cast.reads[0]]
    return [
        evaluator.materialized(tensor, value) if any(map(widens, graph.consumers[tensor])) else value
        for tensor, value in zip(wanted, evaluator.compute(graph, wanted, known), strict=True)
    ]


def _new_nonfinite(found: Array, exact: Array) -> bool:
    return found.shape == exact.shape and bool((np.isfinite(exact) & ~np.isfinite(found)).any())


def _error(found: Array, exact: Array) -> float:
    """Where fp32 itself is not finite, as in a mask of -inf, nothing is compared."""
    if found.shape != exact.shape:
        return math.inf
    finite = np.isfinite(exact)
    if not finite.all():
        found, exact = found[finite], exact[finite]
    reference = exact.astype(np.float64).ravel()
    with np.errstate(all="ignore"):
        difference = np.linalg.norm(found.ravel() - reference)
        error = float(difference / np.linalg.norm(reference)) if difference else 0.0
    return math.inf if math.isnan(error) else error

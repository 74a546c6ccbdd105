"""Each layer's own error, from a pass over a narrow graph and its fp32 counterpart side by side."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from tensoracle_cli.arrays import Array, largest_magnitude
from tensoracle_cli.ir.graph import Node
from tensoracle_cli.oracle.added_inputs import with_added_inputs
from tensoracle_cli.oracle.evaluate import Oracle, Overflow
from tensoracle_cli.oracle.pairing import Error, Pairing


@dataclass
class Blame:
    """The errors of one group of a Pairing, over the batches so far."""

    local: Error = field(default_factory=Error)  # Given exact inputs.
    accumulated: Error = field(default_factory=Error)
    largest: float = 0.0  # The largest finite magnitude in its fp32 result.
    overflow: tuple[Node, Overflow] | None = None

    @property
    def breaks(self) -> bool:
        return self.overflow is not None or self.accumulated.broke


class _ExactValues:
    """Runs the fp32 graph only as far as it is asked to, and keeps a tensor until its last claim."""

    def __init__(self, oracle: Oracle, inputs: Mapping[str, Array], claims: Counter[int]) -> None:
        live, self._steps = oracle.start(inputs)
        self._claims = claims
        self._held = {t: oracle.value(t, live) for t in claims if t in live or t in oracle.graph.constants}

    def claim(self, tensor: int) -> Array:
        while tensor not in self._held:
            node, _, outputs = next(self._steps)
            self._held |= {made: value for made, value in zip(node.outputs, outputs, strict=True) if self._claims[made]}
        self._claims[tensor] -= 1
        return self._held[tensor] if self._claims[tensor] else self._held.pop(tensor)


def add_blame(
    blames: dict[Node, Blame], pairing: Pairing, inputs: Mapping[str, Array], advance: Callable[[], None] = lambda: None
) -> float:
    """Adds one batch to `blames`, in the order in which the groups run. Returns its worst output's error."""
    ours = pairing.ours
    twin = pairing.twin
    inputs = with_added_inputs(ours.graph, inputs)
    exact_graph = pairing.theirs.graph
    exact_outputs = {name: exact_graph.outputs[name] for name in exact_graph.io.outputs}
    claims = Counter(twin[t] for node in pairing.groups for t in (*pairing.sources[node], *pairing.results[node]))
    truth = _ExactValues(pairing.theirs, inputs, claims + Counter(exact_outputs.values()))
    live, steps = ours.start(inputs)
    for step in steps:
        pairing.watch(step)
        node, _, outputs = step
        if node not in pairing.groups:
            continue
        blame = blames.setdefault(node, Blame())
        actual = dict(zip(node.outputs, outputs, strict=True))
        for tensor, local in zip(pairing.results[node], pairing.alone(node, inputs, truth.claim), strict=True):
            exact = truth.claim(twin[tensor])
            blame.local.add(local, exact)
            blame.accumulated.add(actual[tensor], exact)
            blame.largest = max(
                blame.largest, largest_magnitude(exact.astype(np.float32, copy=False), only_finite=True)
            )
        blame.overflow = next(((m, ours.overflowed[m]) for m in pairing.groups[node] if m in ours.overflowed), None)
        advance()
    found = ours.outputs(live)
    shared = (name for name in exact_outputs if name in found)
    return max((Error().add(found[name], truth.claim(exact_outputs[name])).relative for name in shared), default=0)

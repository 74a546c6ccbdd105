"""How much of a layer's error reaches the outputs: their error when that layer alone is narrow.

Each figure takes a run from the layer on. Where there are more layers than trials, runs of neighbours are tried
together, and the worst runs are divided further. The errors of separate layers add as squares, so the layers of a run
that is never divided share its error in proportion to their own.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tensoracle_cli.arrays import Array
from tensoracle_cli.errors import InputError
from tensoracle_cli.ir.graph import Node
from tensoracle_cli.oracle.added_inputs import with_added_inputs
from tensoracle_cli.oracle.evaluate import Values
from tensoracle_cli.oracle.pairing import Error, Pairing

Run = tuple[Node, ...]

_PARTS = 8  # That a run is divided into.
_ROUNDS = 3


class Reach(NamedTuple):
    error: float  # Relative L2, of the worst output.
    is_measured: bool = True  # For this layer alone.


def reaches(
    pairing: Pairing, own: Mapping[Node, float], inputs: Mapping[str, Array], trials: int, advance: Callable[[], None]
) -> dict[Node, Reach]:
    """`own` has each group's own error, in the order in which they run."""
    layers = tuple(node for node, error in own.items() if error)
    found = dict.fromkeys(own, Reach(0.0))
    if not layers:
        return found
    sweep = _Sweep(pairing, inputs, advance)
    left = trials
    at_once = -(-trials // _ROUNDS)
    runs: dict[Run, float] = {}
    chosen = _divided(layers, trials if len(layers) <= trials else at_once)
    while chosen:
        runs |= sweep.errors(chosen)
        left = left - len(chosen)
        chosen = []
        for run in sorted((run for run in runs if len(run) > 1), key=lambda run: -runs[run]):
            parts = _divided(run, _PARTS)
            if len(chosen) + len(parts) > left or len(chosen) >= at_once:
                break
            chosen += parts
            del runs[run]
    for run, error in runs.items():
        sizes = np.minimum([own[node] for node in run], 1e6)
        shares = (sizes / np.linalg.norm(sizes)).tolist()
        found |= {node: Reach(error * share, len(run) == 1) for node, share in zip(run, shares, strict=True)}
    return found


def _divided(run: Run, parts: int) -> list[Run]:
    parts = min(parts, len(run))
    return [run[len(run) * part // parts : len(run) * (part + 1) // parts] for part in range(parts)]


class _Sweep:
    """One fp32 run, from which each trial branches off at its first narrow layer."""

    def __init__(self, pairing: Pairing, inputs: Mapping[str, Array], advance: Callable[[], None]) -> None:
        self._pairing = pairing
        self._inputs = with_added_inputs(pairing.ours.graph, inputs)
        self._advance = advance
        self._oracle = pairing.theirs
        self._exact = self._oracle.run(inputs)
        schedule = self._oracle.schedule
        twin = pairing.twin
        made_at = {tensor: place for place, node in enumerate(schedule) for tensor in node.outputs}
        self._place = {node: max(made_at.get(twin[t], 0) for t in made) for node, made in pairing.results.items()}
        # A group may read a value that fp32 has finished with, as fused attention does its query.
        last = made_at | {t: place for place, node in enumerate(schedule) for t in node.reads if t in made_at}
        for node, sources in pairing.sources.items():
            last |= {twin[t]: max(last[twin[t]], self._place[node]) for t in sources if twin[t] in last}
        self._spent: list[list[int]] = [[] for _ in schedule]
        for tensor in last.keys() - self._oracle.graph.outputs.values():
            self._spent[last[tensor]].append(tensor)

    def errors(self, runs: Sequence[Run]) -> dict[Run, float]:
        values = self._oracle.start(self._inputs)[0]
        reached = 0
        found = {}
        for start, run in sorted(((min(map(self._place.__getitem__, run)), run) for run in runs), key=lambda p: p[0]):
            self._continue(values, range(reached, start), ())
            reached = start
            found[run] = self._error(dict(values), start, run)
            self._advance()
        return found

    def _error(self, values: Values, start: int, narrow: Run) -> float:
        try:
            self._continue(values, range(start, len(self._spent)), narrow)
        except InputError:  # The error has grown into an index out of range, or the like.
            return math.inf
        outputs = {name: self._oracle.value(tensor, values) for name, tensor in self._oracle.graph.outputs.items()}
        return max(Error().add(outputs[name], exact).relative for name, exact in self._exact.items())

    def _continue(self, values: Values, places: range, narrow: Run) -> None:
        oracle = self._oracle
        pairing = self._pairing
        at: dict[int, list[Node]] = {}
        for node in narrow:
            at.setdefault(self._place[node], []).append(node)
        for place in places:
            layer = oracle.schedule[place]
            values.update(zip(layer.outputs, oracle.evaluate(layer, oracle.inputs_of(layer, values)), strict=True))
            for node in at.get(place, ()):
                results = pairing.alone(node, self._inputs, lambda t: oracle.compute(oracle.graph, [t], values)[0])
                values.update(zip(map(pairing.twin.__getitem__, pairing.results[node]), results, strict=True))
            for tensor in self._spent[place]:
                del values[tensor]

"""Evaluating many variants of one graph on the same batches, without computing again what they have in common."""

from collections.abc import Hashable, Mapping

import numpy as np

from tensoracle_cli import activity
from tensoracle_cli.arrays import Array
from tensoracle_cli.cache import digest
from tensoracle_cli.ir.graph import Graph, Node
from tensoracle_cli.ir.operators import Op
from tensoracle_cli.oracle import control
from tensoracle_cli.oracle.evaluate import Evaluator
from tensoracle_cli.oracle.rewrites import with_fused_lookups

ACTIVATION_BYTES = 256 << 20


class Memory:
    """Values by a digest of all that made them. Only the last variant's are kept."""

    def __init__(self) -> None:
        self.constants: dict[str, Array] = {}
        self.activations: dict[tuple[Hashable, str], Array] = {}


class ReusingOracle(Evaluator):
    def __init__(self, graph: Graph, rounding: str, memory: Memory) -> None:
        super().__init__(control.structured(with_fused_lookups(graph)), rounding)
        graph, self._memory = self.graph, memory
        self._keys = _keys(graph)
        needed = {t for node in graph.nodes if not graph.is_constant(node) for t in node.reads} | {
            *graph.outputs.values()
        }
        wanted = [tensor for tensor in needed if tensor in graph.constants]
        self._constants = {t: memory.constants[self._keys[t]] for t in wanted if self._keys[t] in memory.constants}
        memory.constants = {}
        self.compute(graph, wanted, self._constants)
        memory.constants = {} if self.overflowed else {self._keys[t]: self._constants[t] for t in wanted}
        # Where a graph forks, as a residual stream does, few values stand for all that came before.
        self._forks = {t for t in graph.producer if t not in graph.constants and len(graph.consumers[t]) > 1}
        alive = set(map(self._keys.__getitem__, self._forks))
        memory.activations = {key: value for key, value in memory.activations.items() if key[1] in alive}

    def run(self, batch: Hashable, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """`batch` stands for these inputs."""
        graph, kept, outputs = self.graph, self._memory.activations, list(self.graph.outputs.values())
        values = self._constants | {tensor: inputs[name] for name, tensor in graph.inputs.items()}
        values |= {t: kept[batch, self._keys[t]] for t in self._forks if (batch, self._keys[t]) in kept}
        nodes, room = (
            graph.ancestors(outputs, stop=values.__contains__),
            ACTIVATION_BYTES - sum(v.nbytes for v in kept.values()),
        )
        for node, _, results in activity.counted("the oracle's layers", self.steps(nodes, values, set(outputs)), nodes):
            for tensor, value in zip(node.outputs, results, strict=True):
                # After an overflow nothing is kept, so that each variant meets it for itself.
                if tensor in self._forks and value.nbytes <= room and not self.overflowed:
                    kept[batch, self._keys[tensor]], room = value, room - value.nbytes
        return {name: np.array(self.materialized(t, values[t]), order="C") for name, t in graph.outputs.items()}


def _keys(graph: Graph) -> dict[int, str]:
    keys = {tensor: name for name, tensor in graph.inputs.items()}
    for node in graph.nodes:
        whole = digest.of_json(
            [node.op.name, node.sums, _attributes(node), [keys.get(-1 if t is None else t) for t in node.inputs]]
        )
        keys |= {tensor: f"{whole} {at} {graph.tensors[tensor].dtype}" for at, tensor in enumerate(node.outputs)}
    return keys


def _attributes(node: Node) -> object:
    if node.op in (Op.LOOP, Op.CONDITIONAL):
        return np.random.default_rng().bytes(16).hex()  # Its body is not compared, so it is never reused.
    return {
        name: digest.of_array(value) if isinstance(value, np.ndarray) else repr(value)
        for name, value in node.attrs.items()
    }

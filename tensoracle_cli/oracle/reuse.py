"""Evaluating many variants of one graph on the same batches, without computing again what they have in common."""

from collections.abc import Container, Hashable, Mapping

import numpy as np

from tensoracle_cli.arrays import Array
from tensoracle_cli.cache import digest
from tensoracle_cli.deferred import described
from tensoracle_cli.ir.graph import Graph, Node
from tensoracle_cli.ir.operators import Op
from tensoracle_cli.oracle import control
from tensoracle_cli.oracle.added_inputs import with_added_inputs
from tensoracle_cli.oracle.backend import Backend
from tensoracle_cli.oracle.constant_cache import ConstantCache
from tensoracle_cli.oracle.evaluate import Evaluator
from tensoracle_cli.oracle.rewrites import with_fused_lookups
from tensoracle_cli.process import progress


class Memory:
    """Values by a digest of all that made them. Only the last variant's are kept."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.constants = ConstantCache(backend)
        self.activations: dict[tuple[Hashable, str], Array] = {}

    def retain(self, keys: Container[Hashable]) -> None:
        self.constants.retain(keys)
        self.activations = {key: value for key, value in self.activations.items() if key[1] in keys}


class ReusingOracle(Evaluator):
    def __init__(self, graph: Graph, rounding: str, memory: Memory) -> None:
        graph = control.structured(with_fused_lookups(graph))
        super().__init__(graph, rounding, backend=memory.backend, kept=memory.constants)
        self._memory = memory
        self._keys = _keys(graph)
        memory.retain(set(self._keys.values()))
        # Where a graph forks, as a residual stream does, few values stand for all that came before.
        self._forks = {t for t in graph.producer if t not in graph.constants and len(graph.consumers[t]) > 1}

    def run(self, batch: Hashable, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """`batch` stands for these inputs."""
        graph = self.graph
        inputs = with_added_inputs(graph, inputs)
        kept = self._memory.activations
        outputs = list(self.graph.outputs.values())
        values = {tensor: self.backend.put(inputs[name]) for name, tensor in graph.inputs.items()}
        values |= {t: kept[batch, self._keys[t]] for t in self._forks if (batch, self._keys[t]) in kept}
        nodes = graph.ancestors(outputs, stop=lambda tensor: tensor in values or tensor in graph.constants)
        free_bytes = 2 * self.backend.activation_bytes - sum(v.nbytes for v in kept.values())
        steps = self.steps(nodes, values, set(outputs))
        for node, _, results in progress.counted("the oracle's layers", steps, len(nodes), has_bar=False):
            for tensor, value in zip(node.outputs, results, strict=True):
                # After an overflow nothing is kept, so that each variant meets it for itself.
                if tensor in self._forks and value.nbytes <= free_bytes and not self.overflowed:
                    kept[batch, self._keys[tensor]] = value
                    free_bytes = free_bytes - value.nbytes
        return self.outputs(values)

    def _key(self, tensor: int) -> Hashable:
        return self._keys[tensor]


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
    return {name: described(value) for name, value in node.attrs.items()}

"""The precision that the user would like each layer to have."""

from collections.abc import Iterable, Sequence

from tensoracle_cli.ir.graph import Graph, Node
from tensoracle_cli.ir.precision import FP32, Float, Precision
from tensoracle_cli.passes.policy import Rule, kept_layers


class Wanted:
    """Rules go by the names of the plain graph's layers. A layer that a pass adds follows the one that it serves."""

    def __init__(self, plain: Graph, precision: Precision, rules: Sequence[Rule]) -> None:
        layers = [node for node in plain.nodes if not plain.is_constant(node)]
        kept = kept_layers(layers, rules)
        self.precision, self.has_kept = precision, bool(kept)
        self._by_index = {node.index: kept.get(node.name, precision) for node in layers}
        self._in_scope = {node.index for node in layers if plain.scopes[node]}

    def of(self, node: Node) -> Precision:
        return self._by_index.get(node.index, FP32)

    def floats_of(self, nodes: Iterable[Node]) -> Float:
        """The narrow float that all these layers are wanted in, and may be fused for. Otherwise fp32."""
        found = {Float.FP32 if node.index in self._in_scope else self.of(node).floats for node in nodes}
        return found.pop() if len(found) == 1 else Float.FP32

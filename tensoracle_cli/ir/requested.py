"""The precision that the user would like each layer to have."""

from collections.abc import Iterable, Mapping

from tensoracle_cli.ir.graph import Graph, Node
from tensoracle_cli.ir.lowerings import Lowerings
from tensoracle_cli.ir.precision import FP32, Float, Precision


class RequestedPrecisions:
    """The precision for each layer of a plain graph. A layer that a pass adds follows the one that it serves."""

    def __init__(
        self, plain: Graph, precision: Precision, kept: Mapping[str, Precision], lowerings: Lowerings | None = None
    ) -> None:
        """`kept` has the layers that are to have another precision, by name."""
        layers = [node for node in plain.nodes if not plain.is_constant(node)]
        self.precision = precision
        self.lowerings = lowerings or {}
        self.has_kept = bool(kept)
        self._by_index = {node.index: kept.get(node.name, precision) for node in layers}
        self._in_scope = {node.index for node in layers if plain.scopes[node]}

    def of(self, node: Node) -> Precision:
        return self._by_index.get(node.index, FP32)

    def floats_of(self, nodes: Iterable[Node]) -> Float:
        """The narrow float that all these layers are wanted in, and may be fused for. Otherwise fp32."""
        found = {Float.FP32 if node.index in self._in_scope else self.of(node).floats for node in nodes}
        return found.pop() if len(found) == 1 else Float.FP32

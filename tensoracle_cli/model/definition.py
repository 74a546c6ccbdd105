"""One run of a recipe, or one parse of an ONNX file: the Graph, and the network that it was read from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

from tensoracle_cli.arrays import Array
from tensoracle_cli.cache.reads import Reading
from tensoracle_cli.declaration import BuilderSettings, Shape, format_shape
from tensoracle_cli.errors import InputError, listing
from tensoracle_cli.ir.graph import Graph
from tensoracle_cli.model.shapes import Shapes
from tensoracle_cli.network import fingerprint
from tensoracle_cli.network.readback import Readback
from tensoracle_cli.network.writeback import write_back
from tensoracle_cli.passes.provenance import made_for_digests


class TypedBy(Enum):
    """Who places a network's types."""

    PASSES = auto()  # It is plain fp32.
    RECIPE = auto()  # `graph(path, precision)` does, for each precision.
    AUTHOR = auto()  # It has narrow types of its own, and comes at no other precision.


@dataclass(eq=False)
class Definition:
    name: str
    graph: Graph
    typed_by: TypedBy
    shapes: Shapes
    settings: BuilderSettings
    network: Readback | None  # None once it has been changed for a build.
    read_again: Callable[[], Readback]
    reading: Reading = field(default_factory=Reading)
    doubts: Sequence[str] = ()  # Where the network is known not to be what its ONNX file says.
    warnings: Sequence[str] = ()  # Of the source itself, at any precision.
    fixed_inputs: Mapping[str, Array] = field(default_factory=dict)  # --values has made constants of them.
    output_axes: Mapping[tuple[str, int], str] = field(default_factory=dict)  # Their names in that file.

    def __post_init__(self) -> None:
        assert self.network
        self.rest = fingerprint.of_the_rest(self.network)
        self.shape_inputs = self.network.shape_inputs()
        self.tensor_names = {tensor: self.network.handles[tensor].name for tensor in self.graph.tensors}

    @cached_property
    def digest(self) -> str:
        return fingerprint.of_values(self.graph)

    @cached_property
    def made_for(self) -> dict[str, str]:
        return made_for_digests(self.graph)

    def network_for(self, graph: Graph) -> Readback:
        """A real network for a Graph that the passes made from this one."""
        network = self._unchanged_network()
        network.label_layers()
        if graph is self.graph:
            return network
        self.network = None
        return write_back(network, self.graph, graph)

    def shapes_at(self, inputs: Mapping[str, Shape]) -> dict[int, Shape]:
        return self._unchanged_network().shapes_at(inputs)

    def require_runnable_optimum(self) -> None:
        """TensorRT refuses a profile whose optimal shapes do not go together, and says so only in a build."""
        optimum = {name: shape.opt for name, shape in self.shapes.profile.items()}
        if problem := self._unchanged_network().shape_problem(optimum):
            shapes = listing(f"{name} {format_shape(shape)}" for name, shape in optimum.items())
            raise InputError(
                f"the network cannot take the profile's optimal shapes together ({shapes}): {problem}",
                hint="In --shape NAME=MIN:OPT:MAX, make each OPT the shape that the input has in one real sample.",
            )

    def require_repeatable(self) -> Readback:
        again = self.read_again()
        if fingerprint.of_values(again.graph) != self.digest:
            raise InputError(
                f"{self.name} is not repeatable: a second run gave another network, so the two cannot be compared",
                hint="Seed its random numbers, or keep its weights in a file.",
            )
        return again

    def _unchanged_network(self) -> Readback:
        self.network = self.network or self.require_repeatable()
        return self.network

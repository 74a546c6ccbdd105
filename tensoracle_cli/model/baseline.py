"""What the verbs that judge a precision share: the fp32 network, the batches, and what to hold results against."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path

from tensoracle_cli.arrays import Array
from tensoracle_cli.comparison.verdict import tally
from tensoracle_cli.errors import InputError
from tensoracle_cli.events import Listener
from tensoracle_cli.ir.graph import Graph
from tensoracle_cli.ir.precision import FP32, AnyPrecision
from tensoracle_cli.model.definition import TypedBy
from tensoracle_cli.model.model import Model, Variant
from tensoracle_cli.model.samples import Data, generated
from tensoracle_cli.model.source import Source
from tensoracle_cli.oracle.blame import Blame, blame
from tensoracle_cli.oracle.evaluate import Oracle
from tensoracle_cli.oracle.rewrites import widened
from tensoracle_cli.tensors.headers import open_tensors

Outputs = list[Mapping[str, Array]]  # One for each batch.

_HARMLESS_OVERFLOW = 1e-3  # Relative L2 change of the outputs. A mask that reaches -inf changes nothing.


class Baseline:
    def __init__(self, source: Source, data: Data, listener: Listener) -> None:
        self.data, self.listener = data, listener
        self.model = Model(source, source.target(), data)
        self.plain = self.model.at(None)
        self.is_as_written = self.plain.definition.typed_by is TypedBy.AUTHOR
        self.is_generated = not data and bool(self.plain.graph.inputs)
        self._known_repeatable = self.plain.definition.typed_by is not TypedBy.RECIPE

    @cached_property
    def graph(self) -> Graph:
        return widened(self.plain.graph) if self.is_as_written else self.plain.graph

    def at(self, precision: AnyPrecision | None, model: Model | None = None) -> Variant:
        """A variant to hold against this baseline. `model` is its own, under other rules."""
        if precision is None or precision == FP32:
            return self.plain
        variant = (model or self.model).at(precision)
        if not self._known_repeatable:  # The variant is from another run of the recipe.
            self.plain.definition.require_repeatable()
            self._known_repeatable = True
        return variant

    def batches(self) -> Iterator[dict[str, Array]]:
        io, profile = self.plain.graph.io, self.plain.definition.shapes.profile
        return iter([generated(io, profile)]) if self.is_generated else self.data.arrays(io, profile)

    def blame(self, variant: Variant, rounding: str) -> list[Blame]:
        """On the first batch."""
        same_tensors = variant.definition is self.plain.definition
        return blame(variant.graph, self.graph, next(self.batches()), rounding, same_tensors=same_tensors)

    def evaluate(self, oracle: Oracle) -> Outputs:
        return [oracle.run(batch) for batch in self.batches()]

    @cached_property
    def exact(self) -> Outputs:
        """The oracle's fp32."""
        return self.evaluate(Oracle(self.graph))

    def overflow_matters(self, graph: Graph, rounding: str, outputs: Outputs) -> bool:
        """Whether the outputs would be others if the narrow types had no largest value."""
        verdicts = tally(outputs, self.evaluate(Oracle(graph, rounding, bounded=False)))
        errors = [verdict.comparison.relative_l2_error for verdict in verdicts.values()]
        return any(error is None or error > _HARMLESS_OVERFLOW for error in errors)

    def references(self, path: Path) -> Outputs:
        """A file for --input; for --samples, a folder with a file of the same name for each batch."""
        if self.is_generated:
            raise InputError("--reference needs the --input that it was made from")
        if self.data.from_samples and not path.is_dir():
            raise InputError("with --samples, --reference is a folder that has a file of the same name for each batch")
        paths = [path / sample.name for sample in self.data.files()] if self.data.from_samples else [path]
        files = [open_tensors(each) for each in paths]
        for file in files:
            if not file.tensors:
                raise InputError(f"{file.path} holds no arrays")
        return [{name: tensor.load() for name, tensor in file.tensors.items()} for file in files]

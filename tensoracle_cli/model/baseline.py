"""What the verbs that judge a precision share: the fp32 network, the batches, and what to compare results with."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from tensoracle_cli import activity
from tensoracle_cli.arrays import Array
from tensoracle_cli.comparison.limits import Limits
from tensoracle_cli.comparison.tally import Sample, Values, tally
from tensoracle_cli.comparison.verdict import Verdict
from tensoracle_cli.errors import InputError, listing
from tensoracle_cli.events import Listener
from tensoracle_cli.ir.graph import Graph
from tensoracle_cli.ir.precision import FP32, AnyPrecision
from tensoracle_cli.model.definition import TypedBy
from tensoracle_cli.model.model import Model, Variant
from tensoracle_cli.model.samples import Data, generated
from tensoracle_cli.model.source import Source
from tensoracle_cli.oracle.axes.tracing import Axes
from tensoracle_cli.oracle.evaluate import Oracle
from tensoracle_cli.oracle.pairing import Pairing
from tensoracle_cli.oracle.rewrites import widened
from tensoracle_cli.tensors.folders import list_samples, partners
from tensoracle_cli.tensors.headers import open_tensors
from tensoracle_cli.tensors.spool import Spool
from tensoracle_cli.tensors.stored import StoredTensor

T = TypeVar("T")
Outputs = Iterable[Mapping[str, Array]]  # One for each batch. It may be gone through many times.
References = Iterable[Mapping[str, Values]]

HARMLESS_OVERFLOW = 1e-3  # Relative L2 change of the outputs. A mask that reaches -inf changes nothing.


class NonFinite(NamedTuple):
    output: str
    samples: Sequence[str]  # Empty where the data is one batch.

    def __str__(self) -> str:
        where = f" in {listing(self.samples, 3)}" if self.samples else ""
        return f"{self.output}: it has non-finite values{where}"


class Baseline:
    def __init__(
        self,
        source: Source,
        data: Data,
        listener: Listener,
        asked: Sequence[AnyPrecision] = (),
        *,
        widens: bool = False,
    ) -> None:
        """A narrow ONNX file is its own baseline, unless it is to be widened, or one of `asked` widens it."""
        self.data, self.listener = data, listener
        self.model = Model(source, source.target(), data, always_widens=widens)
        self.plain = self.model.at(FP32 if widens or any(map(self.model.widens, asked)) else None)
        self.is_as_written = self.plain.definition.typed_by is TypedBy.AUTHOR
        self.is_generated = not data and bool(self.plain.graph.inputs)
        self._known_repeatable = self.plain.definition.typed_by is not TypedBy.RECIPE
        for warning in self.plain.definition.warnings:
            listener.warn(warning)

    @cached_property
    def graph(self) -> Graph:
        return widened(self.plain.graph) if self.is_as_written else self.plain.graph

    def on(self, data: Data) -> "Baseline":
        """The same model, on some of the samples."""
        other = copy.copy(self)
        other.data = data
        vars(other).pop("exact", None)
        return other

    def on_samples(self, indices: Sequence[int]) -> "Baseline":
        """The same model, on some of the samples. Where fp32 has been evaluated, that is not done again."""
        if len(indices) >= len(self.data.batches):
            return self
        other = self.on(self.data.select(indices))
        if "exact" in vars(self):
            other.exact = Spool(outputs for index, outputs in enumerate(self.exact) if index in indices)
        return other

    def with_fitted(self, scales: Path) -> "Baseline":
        other = copy.copy(self)
        other.model = self.model.with_fitted(scales)
        return other

    def at(self, precision: AnyPrecision | None, model: Model | None = None) -> Variant:
        """A variant to compare with this baseline. `model` is its own, under other rules."""
        if precision in (None, FP32, self.plain.precision):
            return self.plain
        variant = (model or self.model).at(precision)
        if not self._known_repeatable:  # The variant is from another run of the recipe.
            self.plain.definition.require_repeatable()
            self._known_repeatable = True
        return variant

    def batches(self) -> Iterator[dict[str, Array]]:
        io, profile = self.plain.graph.io, self.plain.definition.shapes.profile
        values = self.model.source.values
        return iter([generated(io, profile, values)]) if self.is_generated else self.data.arrays(io, profile)

    def batch(self, index: int) -> dict[str, Array]:
        return next(islice(self.batches(), index, None))

    def pairing(self, variant: Variant, rounding: str) -> Pairing:
        return Pairing(variant.unpruned, self.graph, rounding, same_tensors=variant.definition is self.plain.definition)

    def evaluate(self, oracle: Oracle) -> Outputs:
        return self.outputs_of(oracle.run)

    def outputs_of(self, run: Callable[[dict[str, Array]], Mapping[str, Array]]) -> Outputs:
        return Spool(self.each(run))

    def each(self, run: Callable[[dict[str, Array]], T]) -> Iterator[T]:
        for index, batch in enumerate(activity.counted("samples", self.batches(), self.data.batches)):
            try:
                yield run(batch)
            except InputError as error:
                error.message = (f"{self.data.names[index]}: " if self.data.from_samples else "") + error.message
                raise

    def tally(
        self, outputs: Outputs, against: References, limits: Limits, precision: AnyPrecision
    ) -> dict[str, Verdict]:
        def mask(index: int, name: str) -> Array:
            return next(self.batches())[name] if self.is_generated else self.data.load(index, name, self.graph.inputs)

        names = self.data.names if self.data.from_samples else [None]
        samples = [Sample(name, partial(mask, index), self.shares_axes) for index, name in enumerate(names)]
        return tally(outputs, against, limits, str(precision), samples)

    @cached_property
    def axes(self) -> Axes:
        return Axes(self.graph)

    def shares_axes(self, mask: str, output: str) -> bool | None:
        """Whether an output's leading axes are those of the input `mask`. None where the graph does not tell."""
        if output not in self.graph.outputs:
            return None
        return self.axes.are_positions_of(self.graph.inputs[mask], self.axes.of(self.graph.outputs[output]))

    def require_mask(self, name: str | None) -> None:
        if name is not None and name not in self.graph.inputs:
            raise InputError(
                f"the mask {name!r} is not an input", hint=f"The inputs are: {listing(self.graph.inputs)}."
            )

    def require_usable(self, limits: Limits) -> None:
        limits.named_outputs(self.graph.outputs)
        for name in limits.masks:
            self.require_mask(name)
        if not self.data.from_samples and limits.any_per_sample:
            self.listener.warn("with no --samples there is one sample, so --per-sample changes nothing")

    @cached_property
    def exact(self) -> Outputs:
        """The oracle's fp32."""
        return self.evaluate(Oracle(self.graph))

    def overflow_matters(
        self, graph: Graph, rounding: str, outputs: Outputs, limits: Limits, precision: AnyPrecision
    ) -> bool:
        """Whether the outputs, less any padding, would be others if the narrow types had no largest value."""
        unbounded = self.evaluate(Oracle(graph, rounding, bounded=False))
        verdicts = self.tally(outputs, unbounded, limits.without_bounds(allow_inf=True), precision)
        errors = [verdict.comparison.relative_l2_error for verdict in verdicts.values()]
        return any(error is None or error > HARMLESS_OVERFLOW for error in errors)

    def nonfinite_outputs(self, limits: Limits) -> list[NonFinite]:
        """The outputs of fp32 that are not finite, apart from what the limits mask or allow."""
        if all(np.isfinite(array).all() for outputs in self.exact for array in outputs.values()):
            return []
        verdicts = self.tally(self.exact, self.exact, limits.without_bounds(), FP32)
        return [
            NonFinite(name, verdict.failed_samples)
            for name, verdict in verdicts.items()
            if verdict.comparison.reference_nonfinite_count
        ]

    def references(self, path: Path) -> list[dict[str, StoredTensor]]:
        """A file for --input; for --samples, a folder with a file of the same name for each batch."""
        if self.is_generated:
            raise InputError("--reference needs the --input that it was made from")
        paths = self._reference_files(path) if self.data.from_samples else [path]
        files = [open_tensors(each, "output").unloaded("output") for each in paths]
        for file in files:
            if not file.tensors:
                raise InputError(f"{file.path} contains no arrays")
        readable = [file.without_unreadable(self.graph.outputs) for file in files]
        for warning in filter(None, (file.unreadable for file in files)):
            self.listener.warn(warning)
        return [file.named("output", self.graph.outputs) for file in readable]

    def _reference_files(self, folder: Path) -> list[Path]:
        if not folder.is_dir():
            raise InputError("with --samples, --reference is a folder that has a file of the same name for each batch")
        paths, unused = list_samples(folder)
        found = partners(list(self.data.files()), paths)
        if missing := [sample.name for sample, partner in found.items() if partner is None]:
            raise InputError(f"{folder} has no reference for these samples: {listing(missing)}")
        extra = [path.name for path in paths if path not in found.values()]
        for warning in (unused, extra and f"these references have no sample, and were not used: {listing(extra)}"):
            if warning:
                self.listener.warn(warning)
        return list(filter(None, found.values()))

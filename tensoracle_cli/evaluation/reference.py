"""The fp32 model on the samples, and the outputs that a precision's are compared with."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from tensoracle_cli.arrays import Array
from tensoracle_cli.errors import InputError, listing
from tensoracle_cli.ir.graph import Graph
from tensoracle_cli.ir.precision import FP32, AnyPrecision
from tensoracle_cli.metrics.limits import Limits
from tensoracle_cli.metrics.tally import Sample, Values, tally
from tensoracle_cli.metrics.verdict import Verdict
from tensoracle_cli.model.config import BuildConfig
from tensoracle_cli.model.config_file import Setup
from tensoracle_cli.model.model import LoadedModel
from tensoracle_cli.model.variant import Variant
from tensoracle_cli.oracle.evaluate import Oracle
from tensoracle_cli.oracle.pairing import Pairing
from tensoracle_cli.plans.cached import Built, PlanCache
from tensoracle_cli.plans.requests import request_for_variant
from tensoracle_cli.process import progress
from tensoracle_cli.process.listener import Listener
from tensoracle_cli.samples.samples import Samples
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


@dataclass
class Fp32Reference:
    """The fp32 model on a set of samples. Each precision's outputs are compared with its."""

    model: LoadedModel
    plain: Variant  # At fp32, or as it is written where it has narrow types of its own.
    samples: Samples
    plans: PlanCache
    _outputs: Outputs | None = None

    @property
    def config(self) -> BuildConfig:
        return self.plain.config

    @property
    def listener(self) -> Listener:
        return self.plans.listener

    @property
    def graph(self) -> Graph:
        return self.plain.definition.fp32_graph

    @property
    def is_as_written(self) -> bool:
        return self.plain.definition.is_as_written

    @property
    def is_generated(self) -> bool:
        return not self.samples and bool(self.plain.graph.inputs)

    @property
    def outputs(self) -> Outputs:
        """The oracle's fp32 outputs. They are computed once."""
        if self._outputs is None:
            self._outputs = self.evaluate(Oracle(self.graph))
        return self._outputs

    def on_samples(self, indices: Sequence[int]) -> "Fp32Reference":
        """The same model on some of the samples. Where fp32 has been evaluated, that is not done again."""
        if len(indices) >= len(self.samples.batches):
            return self
        known = None
        if self._outputs is not None:
            known = Spool(outputs for index, outputs in enumerate(self._outputs) if index in indices)
        return Fp32Reference(self.model, self.plain, self.samples.select(indices), self.plans, known)

    def variant(self, config: BuildConfig) -> Variant:
        """The variant for a config, fit to be compared with this reference."""
        if config.precision in (None, FP32, self.plain.precision):
            return self.plain
        variant = self.model.at(config)
        if variant.definition is not self.plain.definition:  # It is from another run of the recipe.
            self.plain.definition.require_repeatable()
        return variant

    def plan_of(self, variant: Variant, *, load: bool = True) -> Built:
        return self.plans.obtain(request_for_variant(self.model, variant), load=load)

    def batches(self) -> Iterator[dict[str, Array]]:
        return self.samples.or_generated(self.plain.graph.io, self.plain.shapes.profile, self.config.values)

    def batch(self, index: int) -> dict[str, Array]:
        return next(islice(self.batches(), index, None))

    def pairing(self, variant: Variant, rounding: str) -> Pairing:
        return Pairing(variant.unpruned, self.graph, rounding, same_tensors=variant.definition is self.plain.definition)

    def evaluate(self, oracle: Oracle) -> Outputs:
        return self.outputs_of(oracle.run)

    def outputs_of(self, run: Callable[[dict[str, Array]], Mapping[str, Array]]) -> Outputs:
        return Spool(self.each(run))

    def each(self, run: Callable[[dict[str, Array]], T]) -> Iterator[T]:
        batches = progress.counted("samples", self.batches(), len(self.samples.batches), has_bar=False)
        for index, batch in enumerate(batches):
            try:
                yield run(batch)
            except InputError as error:
                if self.samples.from_samples:
                    error.message = f"{self.samples.names[index]}: {error.message}"
                raise

    def tally(
        self, outputs: Outputs, against: References, limits: Limits, precision: AnyPrecision
    ) -> dict[str, Verdict]:
        def mask(index: int, name: str) -> Array:
            return (
                next(self.batches())[name] if self.is_generated else self.samples.load(index, name, self.graph.inputs)
            )

        names = self.samples.names if self.samples.from_samples else [None]
        samples = [Sample(name, partial(mask, index), self.shares_axes) for index, name in enumerate(names)]
        return tally(outputs, against, limits, str(precision), samples)

    def shares_axes(self, mask: str, output: str) -> bool | None:
        """Whether an output's leading axes are those of the input `mask`. None where the graph does not tell."""
        if output not in self.graph.outputs:
            return None
        axes = self.plain.definition.axes
        return axes.are_positions_of(self.graph.inputs[mask], axes.of(self.graph.outputs[output]))

    def require_mask(self, name: str | None) -> None:
        if name is not None and name not in self.graph.inputs:
            raise InputError(
                f"the mask {name!r} is not an input", hint=f"The inputs are: {listing(self.graph.inputs)}."
            )

    def require_usable(self, limits: Limits) -> None:
        limits.named_outputs(self.graph.outputs)
        for name in limits.masks:
            self.require_mask(name)
        if not self.samples.from_samples and limits.any_per_sample:
            self.listener.warn("with no --samples there is one sample, so --per-sample changes nothing")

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
        if all(np.isfinite(array).all() for outputs in self.outputs for array in outputs.values()):
            return []
        verdicts = self.tally(self.outputs, self.outputs, limits.without_bounds(), FP32)
        return [
            NonFinite(name, verdict.failed_samples)
            for name, verdict in verdicts.items()
            if verdict.comparison.reference_nonfinite_count
        ]

    def references(self, path: Path) -> list[dict[str, StoredTensor]]:
        """Open --reference: a file for --input, or for --samples a folder with a file of each sample's name."""
        if self.is_generated:
            raise InputError("--reference needs the --input that it was made from")
        paths = self._reference_files(path) if self.samples.from_samples else [path]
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
        found = partners(list(self.samples.files()), paths)
        if missing := [sample.name for sample, partner in found.items() if partner is None]:
            raise InputError(f"{folder} has no reference for these samples: {listing(missing)}")
        extra = [path.name for path in paths if path not in found.values()]
        for warning in (unused, extra and f"these references have no sample, and were not used: {listing(extra)}"):
            if warning:
                self.listener.warn(warning)
        return list(filter(None, found.values()))


def open_reference(
    setup: Setup, samples: Samples, listener: Listener, asked: Sequence[AnyPrecision] = (), *, widens: bool = False
) -> Fp32Reference:
    """A narrow ONNX file is its own reference, unless `widens` is set, or one of the precisions `asked` widens it."""
    source, config = setup
    model = LoadedModel(source, source.target(), samples)
    if widens:
        config = replace(config, widen=model.widens(config.at(FP32)))
    is_widened = widens or any(model.widens(config.at(precision)) for precision in asked)
    plain = model.at(config.at(FP32 if is_widened else None))
    for warning in plain.definition.warnings:
        listener.warn(warning)
    return Fp32Reference(model, plain, samples, PlanCache(listener))

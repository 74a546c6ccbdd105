"""Reading a source into a Definition, no more often than it has to be."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

from tensoracle_cli import activity, guard
from tensoracle_cli.cache.reads import Reading, state_of
from tensoracle_cli.declaration import EngineBuild, EngineIO, require_io
from tensoracle_cli.engine.target import Target
from tensoracle_cli.frontends import onnx_file, recipe
from tensoracle_cli.frontends.tracking import Tracker
from tensoracle_cli.ir.precision import FP32, AnyPrecision
from tensoracle_cli.model.definition import Definition, TypedBy
from tensoracle_cli.model.samples import Data
from tensoracle_cli.model.shapes import resolve_shapes
from tensoracle_cli.model.source import Source
from tensoracle_cli.network import library
from tensoracle_cli.network.definition import Network
from tensoracle_cli.network.readback import Readback
from tensoracle_cli.passes import audit
from tensoracle_cli.passes.fitted import holds_codes
from tensoracle_cli.passes.formats import PASS_DEFAULT
from tensoracle_cli.tensors.weights import Weights


class _Result(NamedTuple):
    readback: Readback
    reading: Reading
    declaration: EngineBuild = EngineBuild()
    io: EngineIO | None = None


class Reader:
    def __init__(self, source: Source, target: Target, data: Data) -> None:
        self._source, self._data = source, data
        self._named_files = source.files()
        # Absolute, since a recipe may change the working folder.
        self.weights = Weights([path.absolute() for path in source.weights])
        self._loaded = library.load(target.library)
        self._has_loaded = source.is_onnx
        self._own_precisions: tuple[AnyPrecision, ...] | None = None
        self._kept: Definition | None = None

    def offered(self) -> tuple[AnyPrecision, ...]:
        """What to try where the user names no precision."""
        if not self._has_loaded:
            with self._recipe(Network(self._loaded), FP32):
                pass
        return PASS_DEFAULT if self._own_precisions is None else self._own_precisions

    def definition(self, precision: AnyPrecision) -> Definition:
        """The one definition that serves every precision, unless the recipe takes the precision."""
        if self._kept and (self._own_precisions is None or precision == FP32):
            return self._kept
        readback, reading, declaration, io = self._read(precision)
        graph = readback.graph
        shapes = resolve_shapes(graph, self._source.shapes, declaration.inputs, self._data)
        audit.require_fp32_edges(graph)
        if io:
            require_io(io, graph.io)
        by_default = TypedBy.AUTHOR if graph.has_narrow_layers else TypedBy.PASSES
        made = Definition(
            name=self._source.recipe.name,
            graph=graph,
            typed_by=by_default if self._own_precisions is None else TypedBy.RECIPE,
            shapes=shapes,
            settings=declaration.settings,
            network=readback,
            read_again=lambda: self._read(precision).readback,
            reading=reading,
        )
        if self._own_precisions is None or precision == FP32:
            self._kept = made
        return made

    def _read(self, precision: AnyPrecision) -> _Result:
        name = self._source.recipe.name
        if self._source.is_onnx:
            with activity.step(f"parsing {name}", in_tensorrt=True, hint=onnx_file.WAY_ROUND_A_CRASH):
                return self._parse()
        with activity.step(f"running {name}", hint="--debug shows the line."):
            return self._run(precision)

    def _parse(self) -> _Result:
        network, (content, reading) = Network(self._loaded), self._onnx
        guard.require_claims_unread()
        onnx_file.parse(network, content, self._source.recipe)
        return _Result(onnx_file.with_fp32_edges(Readback(network)), reading)

    def _run(self, precision: AnyPrecision) -> _Result:
        network = Network(self._loaded)
        with self._recipe(network, precision) as (loaded, tracker):
            loaded.define(network, next(iter(self.weights.paths), None), precision, self._source.settings)
        guard.require_claims_unread()
        declared = loaded.declared()
        return _Result(Readback(network), tracker.reading(), *declared)

    @contextmanager
    def _recipe(self, network: Network, precision: AnyPrecision) -> Iterator[tuple[recipe.Recipe, Tracker]]:
        tracker = Tracker(self._source.recipe, self._named_files)
        # Fitted scales go with smoothing and codes, which only the passes apply.
        weights = Weights(self.weights.paths, lambda file: not holds_codes(file))
        with recipe.running(self._source.recipe, tracker, weights, network, precision) as loaded:
            self._has_loaded, self._own_precisions = True, loaded.precisions
            yield loaded, tracker

    @cached_property
    def _onnx(self) -> tuple[bytes, Reading]:
        content, external = onnx_file.read_model(self._source.recipe)
        return content, Reading({("file", str(path)): state_of("file", str(path)) for path in external})

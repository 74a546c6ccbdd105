"""Reading a source into a Definition, no more often than it has to be."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tensoracle_cli import activity, guard
from tensoracle_cli.cache.reads import Reading, state_of
from tensoracle_cli.declaration import EngineBuild, EngineIO, require_io
from tensoracle_cli.dtypes import is_float
from tensoracle_cli.engine.target import Target
from tensoracle_cli.errors import listing
from tensoracle_cli.frontends import recipe
from tensoracle_cli.frontends.tracking import Tracker
from tensoracle_cli.ir.precision import FP32, AnyPrecision
from tensoracle_cli.model.definition import Definition, TypedBy
from tensoracle_cli.model.samples import Data
from tensoracle_cli.model.shapes import resolve_shapes
from tensoracle_cli.model.source import Source
from tensoracle_cli.network.definition import Network
from tensoracle_cli.network.readback import Readback
from tensoracle_cli.passes import audit
from tensoracle_cli.passes.fitted import holds_codes
from tensoracle_cli.passes.formats import PASS_DEFAULT
from tensoracle_cli.passes.sums import with_sums_marked
from tensoracle_cli.tensors.mapped import Recognizer
from tensoracle_cli.tensors.weights import Weights

if TYPE_CHECKING:
    from tensoracle_cli.frontends.onnx_in.parsing import Prepared

# Scales that the passes read, and tables that a model computes from its config.
_NOT_WEIGHTS = ("input_scale", "weight_scale", "inv_freq", "masked_bias")
_PARSER_CRASH = "Export it at another opset, or with its functions inlined. The other TensorRT library may parse it."


class _Result(NamedTuple):
    readback: Readback
    reading: Reading
    declaration: EngineBuild = EngineBuild()
    io: EngineIO | None = None
    onnx: "Prepared | None" = None
    warnings: Sequence[str] = ()


class Reader:
    def __init__(self, source: Source, target: Target, data: Data) -> None:
        self._source, self._data = source, data
        self._named_files = source.files()
        # Absolute, since a recipe may change the working folder.
        self.weights = Weights([path.absolute() for path in source.weights])
        self._recognizer = Recognizer(self.weights)
        self._loaded = target.load()
        self._has_loaded = source.is_onnx
        self._own_precisions: tuple[AnyPrecision, ...] | None = None
        self._kept: dict[bool, Definition] = {}
        self._prepared: dict[bool, tuple[Prepared, Reading]] = {}

    def with_fitted(self, scales: Path) -> "Reader":
        """A recipe is not shown such a file, so what has been read stands."""
        other = copy.copy(self)
        other.weights = Weights([*self.weights.paths, scales.absolute()])
        return other

    def offered(self) -> tuple[AnyPrecision, ...]:
        """What to try where the user names no precision."""
        if not self._has_loaded:
            with self._recipe(Network(self._loaded), FP32):
                pass
        return PASS_DEFAULT if self._own_precisions is None else self._own_precisions

    def definition(self, precision: AnyPrecision, *, widened: bool = False) -> Definition:
        """The one definition that serves every precision, unless the recipe takes the precision.

        `widened` gives an ONNX file less its narrow types.
        """
        if widened in self._kept and (self._own_precisions is None or precision == FP32):
            return self._kept[widened]
        readback, reading, declaration, io, onnx, warnings = self._read(precision, widened)
        graph = with_sums_marked(readback.graph) if onnx else readback.graph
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
            read_again=lambda: self._read(precision, widened).readback,
            reading=reading,
            doubts=onnx.doubts if onnx else (),
            warnings=warnings,
            fixed_inputs=onnx.fixed_inputs if onnx else {},
            output_axes=onnx.output_axes if onnx else {},
        )
        if self._own_precisions is None or precision == FP32:
            self._kept[widened] = made
        return made

    def _read(self, precision: AnyPrecision, widened: bool) -> _Result:
        name = self._source.recipe.name
        if self._source.is_onnx:
            with activity.step(f"parsing {name}", in_tensorrt=True, hint=_PARSER_CRASH):
                return self._parse(widened)
        with activity.step(f"running {name}", hint="--debug shows the line."):
            return self._run(precision)

    def _parse(self, widened: bool) -> _Result:
        from tensoracle_cli.frontends.onnx_in import parsing

        if widened not in self._prepared:
            model = parsing.prepare(self._source.recipe, widened=widened, values=self._source.values)
            external = Reading({("file", str(path)): state_of("file", str(path)) for path in model.external})
            self._prepared[widened] = model, external
        model, external = self._prepared[widened]
        guard.require_claims_unread()
        readback = parsing.with_fp32_edges(parsing.parse(Network(self._loaded), model))
        return _Result(readback, external, onnx=model)

    def _run(self, precision: AnyPrecision) -> _Result:
        network = Network(self._loaded, self._recognizer.deferred)
        with self._recipe(network, precision) as (loaded, tracker, weights):
            loaded.define(network, next(iter(self.weights.paths), None), precision, self._source.settings)
        guard.require_claims_unread()
        declared = loaded.declared()
        return _Result(
            Readback(network), tracker.reading(), *declared, warnings=_unread_tensors(self._source.recipe, weights)
        )

    @contextmanager
    def _recipe(self, network: Network, precision: AnyPrecision) -> Iterator[tuple[recipe.Recipe, Tracker, Weights]]:
        tracker = Tracker(self._source.recipe, self._named_files)
        # Fitted scales go with smoothing and codes, which only the passes apply.
        weights = Weights(self.weights.paths, lambda file: not holds_codes(file))
        with recipe.running(self._source.recipe, tracker, weights, network, precision) as loaded:
            self._has_loaded, self._own_precisions = True, loaded.precisions
            yield loaded, tracker, weights


def _unread_tensors(path: Path, weights: Weights) -> list[str]:
    """A warning where a checkpoint holds more than the recipe has used, such as a task's head or a rotation."""
    if not weights.read:  # The recipe reads its files by other means, or not at all.
        return []
    unread = [
        name
        for name, tensor in weights.stored.items()
        if name not in weights.read and is_float(tensor.dtype) and not name.endswith(_NOT_WEIGHTS)
    ]
    if not unread:
        return []
    return [
        f"{path.name} never read these tensors, so its network may not be the checkpoint's model: {listing(unread)}"
    ]

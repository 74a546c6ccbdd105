"""A source that is opened once, and the variant of it at each precision. The engine and the oracle both start here."""

import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from tensoracle_cli.dtypes import DTYPE
from tensoracle_cli.engine.target import Target
from tensoracle_cli.errors import (
    AsymmetricError,
    InputError,
    PrecisionUnavailableError,
    TensoracleError,
    UnsupportedError,
    listing,
)
from tensoracle_cli.ir.graph import Graph
from tensoracle_cli.ir.operators import Op
from tensoracle_cli.ir.precision import FP32, AnyPrecision, Float, Precision
from tensoracle_cli.ir.products import products_of
from tensoracle_cli.model import room
from tensoracle_cli.model.definition import Definition, TypedBy
from tensoracle_cli.model.plan_requests import digests
from tensoracle_cli.model.reader import Reader
from tensoracle_cli.model.samples import Data, generated
from tensoracle_cli.model.shapes import require_shape_inputs
from tensoracle_cli.model.source import Source
from tensoracle_cli.passes import arithmetic, audit
from tensoracle_cli.passes.formats import parse_precision, precision_names
from tensoracle_cli.passes.pipeline import decide, lower, prune
from tensoracle_cli.passes.placement import Placement
from tensoracle_cli.passes.policy import Policy, Rule, kept_layers, load_policy
from tensoracle_cli.passes.provenance import mismatch
from tensoracle_cli.passes.scales import Scales


@dataclass(frozen=True, eq=False)
class Variant:
    """A model at one precision."""

    definition: Definition
    precision: AnyPrecision  # For a network with types of its own, the narrowest that it holds.
    warnings: list[str] = field(default_factory=list)
    placement: Placement | None = None  # Where the passes place the types.

    @cached_property
    def unpruned(self) -> Graph:
        """With the rows that no output needs, so that each layer can be compared with the user's."""
        return lower(self.placement) if self.placement else self.definition.graph

    @cached_property
    def graph(self) -> Graph:
        return prune(self.unpruned, self.placement) if self.placement else self.unpruned

    @property
    def needs(self) -> list[AnyPrecision]:
        """What a GPU must have to run it."""
        return [self.precision, *map(parse_precision, self.graph.narrow_types)]


class Model:
    def __init__(self, source: Source, target: Target, data: Data, *, always_widens: bool = False) -> None:
        """With `always_widens`, a narrow ONNX file is widened even for the precision that it has."""
        self._always_widens = always_widens
        self.source, self.target, self.data = source, target, data
        # What the files held before they were read: a plan must never be stored under the digests of later ones.
        self.files = source.files()
        self.file_digests = digests(self.files)
        self._reader = Reader(source, target, data)
        self._policy = load_policy(source.policy) if source.policy else Policy()
        self._counts: dict[Definition, arithmetic.Counts] = {}

    @property
    def rules(self) -> tuple[Rule, ...]:
        return (*self._policy.rules, *self.source.keep)

    def keeping(self, rules: tuple[Rule, ...]) -> "Model":
        """The same model under further rules. Nothing is read again."""
        other = copy.copy(self)
        other.source, other._policy = replace(self.source, policy=None, keep=(*self.rules, *rules)), Policy()
        return other

    def with_fitted(self, scales: Path) -> "Model":
        """The same model, with a file of fitted scales after its weights. Nothing is read again."""
        other = copy.copy(self)
        other.source = replace(self.source, weights=(*self.source.weights, scales))
        other.files, other.file_digests = (*self.files, scales), self.file_digests + digests([scales])
        other._reader = self._reader.with_fitted(scales)
        return other

    def offered(self) -> tuple[AnyPrecision, ...]:
        return self._reader.offered()

    def at(self, precision: AnyPrecision | None, *, need_shapes: bool = True) -> Variant:
        """With no precision it is the network as it comes."""
        definition = self._reader.definition(precision or FP32, widened=self.widens(precision))
        variant = self._variant(definition, precision, need_shapes)
        return replace(variant, warnings=[*definition.doubts, *definition.warnings, *variant.warnings])

    def widens(self, precision: AnyPrecision | None) -> bool:
        """Whether this is an ONNX file with narrow types of its own, which this precision is to replace."""
        if precision is None or not self.source.is_onnx:
            return False
        try:
            written = self._reader.definition(FP32)
        except AsymmetricError:
            return True
        if written.typed_by is not TypedBy.AUTHOR:
            return False
        source, held_types = self.source, written.graph.narrow_types
        is_steered = (
            self._always_widens or source.weights or source.policy or self.rules or source.sums is not Float.FP32
        )
        parts = str(precision).split("-")
        return bool(is_steered) or held_types[-1:] != parts[:1] or not set(parts) <= set(held_types)

    def _variant(self, definition: Definition, precision: AnyPrecision | None, need_shapes: bool) -> Variant:
        if need_shapes:
            definition.shapes.require_all(definition.graph)
        ranges = {name: each for name, each in self.source.values.items() if name not in definition.fixed_inputs}
        require_shape_inputs(ranges, definition.graph, definition.shape_inputs)
        if definition.typed_by is not TypedBy.PASSES:
            if self.source.keep or self.source.policy:
                raise InputError(f"{definition.name} places its own types, so --keep and --policy do not apply")
            if self.source.sums is not Float.FP32:
                raise InputError(f"{definition.name} places its own types, so --accumulate does not apply")
            label = (_by_recipe if definition.typed_by is TypedBy.RECIPE else _by_author)(definition, precision or FP32)
            return Variant(definition, label, audit.audit_constants(definition.graph))
        if precision is None or precision == FP32:
            return Variant(definition, FP32)
        if not isinstance(precision, Precision):
            raise InputError(f"unknown precision {precision.name!r}", hint=f"The precisions are: {precision_names()}.")
        warnings = self._policy_warnings(definition, precision)
        scales = Scales(self._reader.weights, lambda: definition.made_for)
        branches = self.branch_advice(definition)
        try:
            placement = decide(definition.graph, replace(precision, sums=self.source.sums), self.rules, scales)
        except PrecisionUnavailableError as error:
            error.hint = branches or error.hint
            raise
        if branches:
            warnings.append(branches.removesuffix("."))
        room.require_for_codes(placement)
        warnings += [*placement.warnings, *scales.warnings()]
        return Variant(definition, precision, warnings, placement)

    def branch_advice(self, definition: Definition) -> str | None:
        """How to reach the products of an ONNX file that lie under an If which one input decides."""
        graph = definition.graph
        scopes = {scope for node in products_of(graph) for scope in graph.scopes[node]} if self.source.is_onnx else ()
        for node in graph.nodes:
            if node.op is not Op.CONDITION or node.scope not in scopes:
                continue
            read = {tensor for each in (node, *graph.ancestors(node.reads)) for tensor in each.reads}
            deciding = [name for name, tensor in graph.inputs.items() if tensor in read]
            if len(deciding) == 1 and set(graph.io.inputs[deciding[0]].shape) <= {1}:
                flags = f"--values {deciding[0]}=0 or --values {deciding[0]}=1"
                return f"Layers under an If stay in fp32. {flags} takes one branch as a model of its own."
        return None

    def require_rules_match(self, definition: Definition) -> None:
        """A rule that names no layer is the fault of no one precision."""
        kept_layers([node for node in definition.graph.nodes if not definition.graph.is_constant(node)], self.rules)

    def shares(self, variant: Variant) -> arithmetic.Shares:
        if variant.placement is None:
            return arithmetic.Shares()
        return arithmetic.shares(variant.placement, self.multiplications(variant.definition))

    def multiplications(self, definition: Definition) -> arithmetic.Counts:
        if definition not in self._counts:
            self._counts[definition] = self._count(definition)
        return self._counts[definition]

    def _count(self, definition: Definition) -> arithmetic.Counts:
        """On the data, or else at the shapes that the builder tunes for."""
        graph, profile = definition.graph, definition.shapes.profile
        if any(graph.scopes[node] for node in products_of(graph)) and not definition.shapes.unknown:
            try:
                batches = (
                    self.data.arrays(graph.io, profile)
                    if self.data
                    else [generated(graph.io, profile, self.source.values)]
                )
                return arithmetic.counted_by_running(graph, batches)
            except TensoracleError:
                pass  # A body that the oracle cannot run counts once.
        inputs = {
            name: (self.data.span(name, graph.inputs) if self.data else shape).opt for name, shape in profile.items()
        }
        return arithmetic.counted_from_shapes(graph, definition.shapes_at(inputs))

    def _policy_warnings(self, definition: Definition, precision: Precision) -> list[str]:
        policy = self._policy
        if policy.path is None:
            return []
        found = [mismatch(policy.path, policy.made_for, definition.made_for, (r.pattern for r in policy.rules), "tune")]
        if not (policy.rules or policy.made_for):
            found.append(f"{policy.path.name} keeps no layer: it has no rule under [layers]")
        if policy.precision not in (None, precision):
            found.append(f"{policy.path.name} was tuned for {policy.precision}, and is being used for {precision}")
        return list(filter(None, found))


def _its_types(graph: Graph) -> str:
    return f"It contains {listing(graph.narrow_types)}." if graph.narrow_types else "It is all fp32."


def _by_recipe(definition: Definition, precision: AnyPrecision) -> AnyPrecision:
    """A name that is a tensor type's must show in the network. Any other means what the recipe takes it to."""
    graph, ignores = definition.graph, f"{definition.name} ignores the precision"
    if precision == FP32 and graph.has_narrow_layers:
        _require_known_codes(graph)
        raise InputError(f"at fp32 the network computes in {listing(graph.narrow_types)}: {ignores}")
    if precision != FP32 and str(precision) in DTYPE.keys() - graph.narrow_types:
        raise PrecisionUnavailableError(f"the network has no {precision}: {ignores}", hint=_its_types(graph))
    return precision


def _by_author(definition: Definition, precision: AnyPrecision) -> AnyPrecision:
    graph = definition.graph
    _require_known_codes(graph)
    if precision == FP32:
        return parse_precision(graph.narrow_types[-1])
    is_quantized = isinstance(precision, Precision) and precision.format is not None
    parts = str(precision).split("-") if is_quantized else [str(precision)]
    if not set(parts) <= set(graph.narrow_types):
        raise PrecisionUnavailableError(
            f"{definition.name} has types of its own, so it cannot be {precision}", hint=_its_types(graph)
        )
    return precision


def _require_known_codes(graph: Graph) -> None:
    """Otherwise the network would have narrow layers, and no precision to go by."""
    for node in graph.nodes if not graph.narrow_types else ():
        if node.op is Op.DEQUANTIZE:
            raise UnsupportedError(
                f"layer {node.name!r} dequantizes {graph.tensors[node.reads[0]].dtype}, which TensorRT does on no GPU",
                hint="Cast the values to float32 and multiply them by the scale.",
                origin=node.origin,
            )

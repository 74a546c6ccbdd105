"""The loop that runs the ops, owns the rounding, and frees each tensor after its last use."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensoracle_cli import activity
from tensoracle_cli.arrays import Array, carrier, widen
from tensoracle_cli.declaration import format_shape
from tensoracle_cli.dtypes import LARGEST, short_name
from tensoracle_cli.errors import InputError, OracleLacksError
from tensoracle_cli.ir.graph import Graph, Node
from tensoracle_cli.ir.operators import CONVERSIONS, PRODUCTS, Op
from tensoracle_cli.ir.rounding import overflows, round_to
from tensoracle_cli.oracle import control
from tensoracle_cli.oracle.ops import OPS, TYPED
from tensoracle_cli.oracle.ops.modes import UnknownModeError
from tensoracle_cli.oracle.rewrites import with_fused_lookups

ROUNDINGS = ("fused", "strict")

_CONTROL: dict[Op, Callable[..., Any]] = {Op.LOOP: control.loop, Op.CONDITIONAL: control.conditional}
_OPS = OPS | _CONTROL

Values = dict[int, Array]
Step = tuple[Node, list[Any], list[Array]]  # A layer, its inputs and its outputs.


@dataclass(frozen=True)
class Overflow:
    """Finite values that a layer's declared type cannot hold."""

    count: int
    peak: float
    dtype: str

    def __str__(self) -> str:
        return f"reaches {self.peak:.3g}, beyond {short_name(self.dtype)}'s range of ±{LARGEST[self.dtype]:.5g}"


class Evaluator:
    """Evaluates single layers.

    `fused` rounds where a narrow value must exist: on both sides of a conversion, at the operands of a product, and
    in constants. `strict` rounds after every layer. With `bounded` off, a value too large for its type is kept.
    """

    def __init__(self, graph: Graph, rounding: str = "fused", *, bounded: bool = True) -> None:
        self.graph = graph
        self.overflowed: dict[Node, Overflow] = {}
        self._strict, self._bounded = rounding == "strict", bounded

    def evaluate(self, node: Node, inputs: list[Any]) -> list[Array]:
        if node.op not in _OPS:
            raise OracleLacksError(
                f"the oracle has no {node.layer_type} layer, which {node.name!r} is", origin=node.origin
            )
        with np.errstate(all="ignore"):
            if node.op in PRODUCTS or node.op in CONVERSIONS:
                inputs = [self.materialized(*pair) for pair in zip(node.inputs, inputs, strict=True)]
            results = self._apply(node, inputs)
            results = results if isinstance(results, tuple) else (results,)
            return [self._typed(node, *pair) for pair in zip(node.outputs, results, strict=True)]

    def steps(self, nodes: Sequence[Node], values: Values, keep: Collection[int]) -> Iterator[Step]:
        """Run layers in order. `values` gains their outputs, and loses what neither they nor `keep` need again."""
        last_use = {tensor: node for node in nodes for tensor in (*node.outputs, *node.reads) if tensor not in keep}
        for node in nodes:
            inputs = [None if tensor is None else values[tensor] for tensor in node.inputs]
            outputs = self.evaluate(node, inputs)
            values.update(zip(node.outputs, outputs, strict=True))
            for tensor in {*node.reads, *node.outputs}:
                if last_use.get(tensor) is node:
                    del values[tensor]
            yield node, inputs, outputs

    def compute(self, graph: Graph, wanted: Sequence[int], values: Values) -> list[Array]:
        """The wanted tensors. Those in `values` are taken as known, and the wanted ones are added to it."""
        for _ in self.steps(graph.ancestors(wanted, stop=values.__contains__), values, {*wanted, *values}):
            pass
        return [values[tensor] for tensor in wanted]

    def materialized(self, tensor: int | None, value: Any) -> Any:
        """A value as it is once it has been stored in its declared type."""
        if tensor is None or tensor in self.graph.constants or self.graph.tensors[tensor].dtype not in LARGEST:
            return value
        return self._rounded(value, self.graph.tensors[tensor].dtype)

    def first_overflow(self) -> str | None:
        """A sentence on the first layer that has overflowed, constants apart."""
        for node, overflow in self.overflowed.items():
            if not self.graph.is_constant(node):
                where = f" at {node.origin}" if node.origin else ""
                return f"layer {node.name!r} ({node.kind}){where} overflows: it {overflow}"
        return None

    def _apply(self, node: Node, inputs: list[Any]) -> Any:
        attrs = {**node.attrs, "compute": self.compute} if node.op in _CONTROL else node.attrs
        if node.sums and node.op is Op.MATRIX_MULTIPLY:
            attrs = {**attrs, "sums": node.sums}
        if node.op in TYPED:
            attrs = {
                **attrs,
                "types": [self.graph.tensors[tensor].dtype for tensor in (*node.reads[:1], *node.outputs)],
            }
        try:
            return _OPS[node.op](*inputs, **attrs)
        except UnknownModeError as error:
            message = f"the oracle has no {error} mode for a {node.layer_type} layer, which {node.name!r} is"
            raise OracleLacksError(message, origin=node.origin) from None
        except InputError:
            raise
        except (ValueError, IndexError, OverflowError) as error:
            raise InputError(
                f"layer {node.name!r} ({node.kind}) cannot take this data: {error}", origin=node.origin
            ) from error

    def _typed(self, node: Node, tensor: int, result: Any) -> Array:
        declared = self.graph.tensors[tensor]
        value = widen(np.asarray(result)).astype(carrier(declared.dtype), copy=False)
        if len(declared.shape) != value.ndim or any(
            0 <= a != b for a, b in zip(declared.shape, value.shape, strict=True)
        ):
            raise OracleLacksError(
                f"the oracle does not model this use of a {node.layer_type} layer: for {node.name!r} it gets the shape "
                f"{format_shape(value.shape)}, and TensorRT {format_shape(declared.shape)}",
                origin=node.origin,
            )
        if node.op is Op.CONSTANT or declared.dtype not in LARGEST:
            return round_to(value, declared.dtype) if node.op is Op.CAST else value
        if (lost := overflows(value, declared.dtype)) is not None:
            self.overflowed.setdefault(
                node, Overflow(int(lost.sum()), float(np.abs(value[lost]).max()), declared.dtype)
            )
            if self._bounded:
                value = np.where(lost, value * np.inf, value)
        must_exist = self._strict or (node.op in CONVERSIONS and not node.sums) or tensor in self.graph.constants
        return self._rounded(value, declared.dtype) if must_exist else value

    def _rounded(self, value: Array, dtype: str) -> Array:
        rounded = round_to(value, dtype)
        return rounded if self._bounded else np.where(np.isinf(rounded), value, rounded)


class Oracle(Evaluator):
    """Evaluates a whole Graph, any number of times. Its constants are folded once."""

    def __init__(
        self,
        graph: Graph,
        rounding: str = "fused",
        *,
        bounded: bool = True,
        watch: Callable[[Step], None] | None = None,
    ) -> None:
        super().__init__(control.structured(with_fused_lookups(graph)), rounding, bounded=bounded)
        graph = self.graph
        self.schedule = [node for node in graph.nodes if not graph.is_constant(node)]
        needed = {tensor for node in self.schedule for tensor in node.reads} | set(graph.outputs.values())
        self.constants: Values = {}
        for step in self.steps([node for node in graph.nodes if graph.is_constant(node)], self.constants, needed):
            if watch:
                watch(step)

    def start(self, inputs: Mapping[str, Array]) -> tuple[Values, Iterator[Step]]:
        """The live tensors, and the steps that will update them. The inputs have the graph's types."""
        _require_named_axes_agree(self.graph, inputs)
        values = self.constants | {tensor: widen(inputs[name]) for name, tensor in self.graph.inputs.items()}
        return values, self.steps(self.schedule, values, set(self.graph.outputs.values()))

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        values, steps = self.start(inputs)
        for _ in activity.counted("the oracle's layers", steps, self.schedule):
            pass
        return self.outputs(values)

    def outputs(self, values: Values) -> dict[str, Array]:
        return {name: np.array(self.materialized(t, values[t]), order="C") for name, t in self.graph.outputs.items()}


def _require_named_axes_agree(graph: Graph, inputs: Mapping[str, Array]) -> None:
    """TensorRT refuses such inputs, where NumPy might broadcast them."""
    first: dict[str, tuple[str, int]] = {}
    for (name, axis), label in graph.dimension_names.items():
        other, size = first.setdefault(label, (name, inputs[name].shape[axis]))
        if size != inputs[name].shape[axis]:
            raise InputError(
                f"the axis {label!r} has size {size} in {other!r} but {inputs[name].shape[axis]} in {name!r}"
            )


def fold(graph: Graph, tensor: int) -> Array:
    """The value of one constant tensor."""
    return Evaluator(graph).compute(graph, [tensor], {})[0]

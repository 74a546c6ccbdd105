"""The values of small integer tensors that are computed from shapes, as far as they are whole axes or numbers."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from tensoracle_cli.arrays import Array
from tensoracle_cli.errors import OracleLacksError
from tensoracle_cli.ir.graph import Graph, Node
from tensoracle_cli.ir.operators import RESHAPES, Binary, Op, Unary
from tensoracle_cli.oracle.axes.factors import DYNAMIC, Axis, constant_axis, same_size, static_size
from tensoracle_cli.oracle.evaluate import Evaluator

_MOST_VALUES = 16
_WHOLE_TYPES = ("int32", "int64", "bool")
_LONGER_THAN_ANY_AXIS = 2**31 - 1


class Size(NamedTuple):
    """The size of an axis. The ONNX parser divides rounding up by negating it twice."""

    axis: Axis
    is_negated: bool = False


Value = Size | int | None  # None is not known.


def as_axis(value: Value) -> Axis | None:
    if isinstance(value, Size):
        return None if value.is_negated else value.axis
    return None if value is None or value < 0 else constant_axis(value)


def as_number(value: Value) -> int | None:
    if not isinstance(value, Size):
        return value
    size = static_size(value.axis)
    if size == DYNAMIC:
        return None
    return -size if value.is_negated else size


class ShapeValues:
    """Works out each tensor's values when they are first asked for."""

    def __init__(self, graph: Graph, axes_of: Callable[[int], list[Axis]]) -> None:
        self._graph = graph
        self._axes_of = axes_of
        self._evaluator = Evaluator(graph)
        self._known: dict[int, list[Value] | None] = {}

    def of(self, tensor: int) -> list[Value] | None:
        """A tensor's values, flat. None where it is no small tensor of integers."""

        graph = self._graph

        def needs_no_work(other: int) -> bool:
            is_boundary = graph.producer[other].scope is not None
            return other in self._known or other in graph.constants or is_boundary or not self._is_small(other)

        for node in graph.ancestors([tensor], stop=needs_no_work):
            self._known[node.outputs[0]] = self._computed(node)
        if tensor not in self._known and self._is_small(tensor) and (array := self.constant(tensor)) is not None:
            self._known[tensor] = array.astype(int).reshape(-1).tolist()
        return self._known.get(tensor)

    def constant(self, tensor: int) -> Array | None:
        """A tensor's value, of any size, where it is a constant that the oracle can fold."""
        if tensor in self._graph.constants:
            with suppress(OracleLacksError):
                return self._evaluator.constant(tensor)
        return None

    def numbers(self, tensor: int) -> list[int] | None:
        """A tensor's values, where they do not depend on the inputs."""
        values = self.of(tensor)
        numbers = [number for value in values or () if (number := as_number(value)) is not None]
        return numbers if values is not None and len(numbers) == len(values) else None

    def _is_small(self, tensor: int) -> bool:
        about = self._graph.tensors[tensor]
        return (
            about.dtype in _WHOLE_TYPES and len(about.shape) <= 1 and all(0 <= n <= _MOST_VALUES for n in about.shape)
        )

    def _computed(self, node: Node) -> list[Value] | None:
        if node.op is Op.SHAPE:
            return [Size(axis) for axis in self._axes_of(node.reads[0])]
        if not node.reads or not self._is_small(node.outputs[0]):
            return None
        (count,) = self._graph.tensors[node.outputs[0]].shape or (1,)
        inputs = [self._values_or_unknown(tensor) for tensor in node.reads]
        is_to_bool = self._graph.tensors[node.outputs[0]].dtype == "bool"
        if node.op in RESHAPES or (node.op is Op.CAST and not is_to_bool):
            values = inputs[0]
        elif node.op is Op.CONCATENATION:
            values = [value for part in inputs for value in part]
        elif node.op in (Op.GATHER, Op.SLICE):
            positions = self._positions(node)
            is_inside = all(-len(inputs[0]) <= position < len(inputs[0]) for position in positions)
            values = [inputs[0][position] for position in positions] if is_inside else []
        elif node.op in (Op.ELEMENTWISE, Op.SELECT, Op.UNARY) and all(inputs):
            broadcast = (part * count if len(part) == 1 else part for part in inputs)
            values = [_apply(node, *operands) for operands in zip(*broadcast, strict=False)]
        else:
            values = []
        return values if len(values) == count else [None] * count

    def _values_or_unknown(self, tensor: int) -> list[Value]:
        values = self.of(tensor) if tensor in self._graph.constants else self._known.get(tensor)
        if values is None and self._is_small(tensor):
            (count,) = self._graph.tensors[tensor].shape or (1,)
            return [None] * count
        return values or []

    def _positions(self, node: Node) -> list[int]:
        """The positions that a gather or a slice takes from a vector. Nothing where they are not known."""
        if node.op is Op.GATHER:
            return self.numbers(node.reads[1]) or []
        start, count, stride = (self.setting(node, *each) for each in (("start", 1), ("shape", 2), ("stride", 3)))
        numbers = [as_number(values[0]) if values else None for values in (start, count, stride)]
        first, size, step = numbers
        if first is None or size is None or step is None or first < 0 or step < 0:
            return []
        return [first + step * place for place in range(size)]

    def setting(self, node: Node, attribute: str, position: int) -> list[Value] | None:
        """The values of an attribute, or of the input that takes its place."""
        tensor = node.inputs[position] if position < len(node.inputs) else None
        if tensor is not None:
            return self.of(tensor)
        return None if node.attrs[attribute] is None else list(node.attrs[attribute])


def _apply(node: Node, *operands: Value) -> Value:
    if node.op is Op.SELECT:
        condition = as_number(operands[0])
        if condition is None:
            return None
        return operands[1] if condition else operands[2]
    if node.op is Op.UNARY:
        return _negated(operands[0]) if node.operator is Unary.NEG else None
    first, second = operands
    if first is None or second is None or not isinstance(node.operator, Binary):
        return None
    if isinstance(first, int) and isinstance(second, int):
        return _of_numbers(node.operator, first, second)
    return _of_sizes(node.operator, first, second)


def _negated(value: Value) -> Value:
    if isinstance(value, Size):
        return Size(value.axis, not value.is_negated)
    return None if value is None else -value


def _of_numbers(operator: Binary, first: int, second: int) -> int | None:
    results = {
        Binary.SUM: first + second,
        Binary.SUB: first - second,
        Binary.PROD: first * second,
        Binary.MAX: max(first, second),
        Binary.MIN: min(first, second),
        Binary.EQUAL: int(first == second),
    }
    if operator is Binary.FLOOR_DIV and second:
        return first // second
    return results.get(operator)


def _of_sizes(operator: Binary, first: Size | int, second: Size | int) -> Value:
    """Follow arithmetic on sizes.

    Only the identities that hold for an axis of any size.
    """
    if operator is Binary.SUB and first == 0:
        return _negated(second)
    if operator in (Binary.SUM, Binary.PROD, Binary.MAX, Binary.MIN, Binary.EQUAL) and isinstance(first, int):
        first, second = second, first
    if (operator in (Binary.SUM, Binary.SUB) and second == 0) or (
        operator in (Binary.PROD, Binary.DIV, Binary.FLOOR_DIV) and second == 1
    ):
        return first
    axis = as_axis(first)
    other = as_axis(second)
    if axis is not None and other is not None:
        if operator is Binary.PROD:
            return Size(axis + other)
        if operator in (Binary.MAX, Binary.MIN) and same_size(axis, other):
            return first
    if axis is not None and isinstance(second, int):
        if (operator is Binary.MAX and second <= 0) or (operator is Binary.MIN and second >= _LONGER_THAN_ANY_AXIS):
            return first
        if operator is Binary.EQUAL and second < 0:
            return 0
    numbers = as_number(first), as_number(second)
    if numbers[0] is None or numbers[1] is None:
        return None
    return _of_numbers(operator, numbers[0], numbers[1])

"""NumPy's basic indexing as TensorRT layers, on static and dynamic axes."""

import operator
from collections.abc import Callable
from typing import Any, SupportsIndex

import numpy as np

from tensoracle_cli.errors import InputError
from tensoracle_cli.network.library import current


def _explicit(index: Any, rank: int) -> list[Any]:
    """The index with one entry for each axis, beside any None."""
    parts = list(index) if isinstance(index, tuple) else [index]
    for part in parts:
        for each in (part.start, part.stop, part.step) if isinstance(part, slice) else [part]:
            is_integer = isinstance(each, SupportsIndex) and not (
                isinstance(each, bool) or getattr(each, "ndim", 0) > 0
            )
            if not (is_integer or each is None or part is ...):
                raise InputError(
                    f"a tensor is indexed by integers, slices of them, None and ..., not by a {type(each).__name__}",
                    hint="For a list, an array or a tensor of indices, use layers.take.",
                )
    left = rank - sum(part is not None and part is not ... for part in parts)
    dots = [at for at, part in enumerate(parts) if part is ...]
    if left < 0 or dots[1:]:
        raise InputError("an index has one ... at most" if dots[1:] else f"too many indices for {rank} axes")
    at = dots[0] if dots else len(parts)
    return [*parts[:at], *[slice(None)] * left, *parts[at + 1 :]]


class Indexer:
    """`add` names a layer after its role, and gives its output."""

    def __init__(self, network: Any, add: Callable[[str, Any], Any]) -> None:
        self._network = network
        self._add = add

    def index(self, x: Any, index: Any) -> Any:
        axis = 0
        for part in _explicit(index, len(x.shape)):
            if part is None:
                x = self._add("expand", self._network.add_unsqueeze(x, self._tensor(axis)))
            elif not isinstance(part, slice):
                x = self._one(x, axis, operator.index(part))
                continue
            elif part != slice(None):
                x = self._slice(x, axis, part)
            axis += 1
        return x

    def _one(self, x: Any, axis: int, at: int) -> Any:
        if (size := x.shape[axis]) >= 0 and not -size <= at < size:
            raise InputError(f"the index {at} is outside an axis of size {size}")
        start = at if at >= 0 else self._apply("SUM", self._length(x, axis), at)
        return self._add("squeeze", self._network.add_squeeze(self._cut(x, axis, start, 1, 1), self._tensor(axis)))

    def _slice(self, x: Any, axis: int, part: slice) -> Any:
        step = 1 if part.step is None else operator.index(part.step)
        length = self._length(x, axis)
        if not step:
            raise InputError("a slice's step cannot be 0")
        low, high = (0, length) if step > 0 else (-1, self._apply("SUM", length, -1))

        def bound(given: Any, otherwise: Any) -> Any:
            if given is None:
                return otherwise
            given = max(-(2**31) + 1, min(operator.index(given), 2**31 - 1))
            return (
                self._apply("MAX", self._apply("SUM", length, given), low)
                if given < 0
                else self._apply("MIN", given, high)
            )

        start = bound(part.start, low if step > 0 else high)
        stop = bound(part.stop, high if step > 0 else low)
        span = self._apply("MAX", self._apply("SUB", *((stop, start) if step > 0 else (start, stop))), 0)
        count = span if abs(step) == 1 else self._apply("FLOOR_DIV", self._apply("SUM", span, abs(step) - 1), abs(step))
        return self._cut(x, axis, start if step > 0 else self._apply("MAX", start, 0), count, step)

    def _cut(self, x: Any, axis: int, start: Any, count: Any, step: int) -> Any:
        layer = self._network.add_slice(x, *([each if isinstance(each, int) else 0] for each in (start, count, step)))
        layer.axes = [axis]
        for position, each in ((1, start), (2, count)):
            if not isinstance(each, int):
                layer.set_input(position, each)
        return self._add("slice", layer)

    def _length(self, x: Any, axis: int) -> Any:
        """An int, or for a dynamic axis a tensor of one."""
        if x.shape[axis] >= 0:
            return x.shape[axis]
        shape = self._add("shape", self._network.add_shape(x))
        return self._add("length", self._network.add_gather(shape, self._tensor(axis), 0))

    def _apply(self, name: str, a: Any, b: Any) -> Any:
        if isinstance(a, int) and isinstance(b, int):
            return {"SUM": a + b, "SUB": a - b, "MAX": max(a, b), "MIN": min(a, b), "FLOOR_DIV": a // (b or 1)}[name]
        operation = getattr(current().trt.ElementWiseOperation, name)
        return self._add("bound", self._network.add_elementwise(self._tensor(a), self._tensor(b), operation))

    def _tensor(self, value: Any) -> Any:
        if not isinstance(value, int):
            return value
        return self._add("constant", self._network.add_constant((1,), np.array([value], np.int64)))

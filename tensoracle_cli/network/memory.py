"""The memory behind TensorRT's Weights, which hold a bare pointer and own nothing."""

import ctypes
import gc
import sys
from collections.abc import Iterator
from types import FrameType, ModuleType
from typing import Any

import numpy as np

from tensoracle_cli.arrays import FOUR_BIT, Array, numpy_dtype, unpacked
from tensoracle_cli.dtypes import DTYPE_OF_TENSORRT
from tensoracle_cli.errors import UnsupportedError


class _WeightsStruct(ctypes.Structure):
    """nvinfer1::Weights, from the public header NvInferRuntime.h."""

    _fields_ = (("type", ctypes.c_int32), ("values", ctypes.c_void_p), ("count", ctypes.c_int64))


class _Borrowed:
    """Lends memory to NumPy. Every array made from it keeps the owners alive."""

    def __init__(self, address: int, size: int, *owners: object) -> None:
        self.owners = owners
        self.__array_interface__ = {"data": (address, True), "shape": (size,), "typestr": "|u1", "version": 3}


def byte_count(dtype: str, count: int) -> int:
    return (count + 1) // 2 if dtype in FOUR_BIT else count * numpy_dtype(dtype).itemsize


def _address(weights: Any) -> int:
    """The bindings give no way to read bf16, fp8, int4 or fp4 weights, so read the C++ struct that they wrap.

    pybind11 keeps a pointer to it just after the object's header.
    """
    if type(type(weights)).__name__ == "pybind11_type":
        pointer = ctypes.c_size_t.from_address(id(weights) + object.__basicsize__).value
        struct = _WeightsStruct.from_address(pointer)
        if (struct.type, struct.count) == (int(weights.dtype), weights.size):
            return int(struct.values)
    raise UnsupportedError(f"this TensorRT release's {weights.dtype.name} weights cannot be read back")


def values_of(weights: Any, owner: object) -> Array | None:
    """A layer's weights as a flat read-only array, with no copy; None where it has none."""
    if weights is None or weights.size == 0:
        return None
    if isinstance(weights, np.ndarray):
        return np.asarray(_Borrowed(weights.ctypes.data, weights.nbytes, owner, weights)).view(weights.dtype)
    dtype = DTYPE_OF_TENSORRT[weights.dtype.name]
    raw = np.asarray(_Borrowed(_address(weights), byte_count(dtype, weights.size), owner))
    return unpacked(raw, dtype)[: weights.size]


def is_borrowed(array: Any, owner: object) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, _Borrowed) and array.owners[0] is owner


def copy_if_alive(address: int, size: int) -> Array | None:
    """A copy of this memory, provided that an object which the callers can reach holds all of it.

    `trt.Weights(dtype, x.astype(t).ctypes.data, n)` frees the temporary before Weights is even called.
    """
    for candidate in _reachable(sys._getframe(1)):
        span = _span(candidate)
        if span and span[0] <= address and address + size <= span[0] + span[1]:
            return np.array(_Borrowed(address, size, candidate))
    return None


def _reachable(frame: FrameType | None) -> Iterator[object]:
    """Breadth first from the callers' variables, so that the usual case ends at once."""
    queue: list[object] = []
    while frame:
        queue += [*frame.f_locals.values(), *frame.f_globals.values()]
        frame = frame.f_back
    seen = set()
    for item in queue:
        if id(item) not in seen and not issubclass(type(item), ModuleType | type):
            seen.add(id(item))
            yield item
            queue += gc.get_referents(item)


def _span(item: Any) -> tuple[int, int] | None:
    """Goes by the type alone: asking an unknown object for an attribute can run its code."""
    kind = type(item)
    torch = sys.modules.get("torch")
    if issubclass(kind, np.ndarray):
        # A strided view would be read as if it were contiguous, which gives other values than the user sees.
        return (item.ctypes.data, item.nbytes) if item.flags.c_contiguous else None
    if issubclass(kind, bytes | bytearray | ctypes.Array):
        return _span(np.frombuffer(memoryview(item), np.uint8))
    if torch and kind in (torch.Tensor, torch.nn.Parameter) and item.is_cpu and item.layout == torch.strided:
        return (item.data_ptr(), item.nbytes) if item.is_contiguous() else None
    return None

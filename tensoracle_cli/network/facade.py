"""The module that a recipe gets from `import tensorrt`: the loaded library, with Weights that own their memory."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import numpy as np

from tensoracle_cli.arrays import Array, packed
from tensoracle_cli.dtypes import DTYPE_OF_TENSORRT, TENSORRT_DTYPE
from tensoracle_cli.errors import InputError
from tensoracle_cli.network import memory
from tensoracle_cli.network.library import MODULES, current
from tensoracle_cli.network.log import users_line

PARSES_FILE = "tensoracle.parse"  # An audit event: the parser is about to open files in C++.


@cache
def facade() -> Any:
    trt = current().trt

    class Weights(trt.Weights):  # type: ignore[name-defined, misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            given = dict(zip(("type", "ptr", "count"), args, strict=False)) | kwargs
            array = given.get("a", given.get("type"))
            if isinstance(array, np.ndarray):
                super().__init__(*self._own(*_acceptable(array, copy=True)))
            elif given.get("ptr") and given.get("count", 0) > 0:
                dtype = DTYPE_OF_TENSORRT[given["type"].name]
                super().__init__(*self._own(dtype, _live_copy(dtype, given["ptr"], given["count"]), given["count"]))
            else:
                super().__init__(*args, **kwargs)

        def _own(self, dtype: str, data: Array, count: int) -> tuple[Any, int, int]:
            self.data = data
            self.floats = data.view(np.float32) if dtype == "float32" else None
            return trt_dtype(dtype), data.ctypes.data if count else 0, count

    class OnnxParser(trt.OnnxParser):  # type: ignore[name-defined, misc]
        def __init__(self, network: Any, logger: Any) -> None:
            super().__init__(network.adopt(self) if hasattr(network, "adopt") else network, logger)

        def parse_from_file(self, model: str) -> bool:
            sys.audit(PARSES_FILE, model)
            return super().parse_from_file(model)

        def parse(self, model: Any, path: str | None = None) -> bool:
            if path:
                sys.audit(PARSES_FILE, path)
            return super().parse(model, path)

    module = ModuleType("tensorrt", trt.__doc__)
    vars(module).update({name: value for name, value in vars(trt).items() if not name.startswith("__")})
    vars(module).update(
        Weights=Weights,
        OnnxParser=OnnxParser,
        __version__=trt.__version__,
        __file__=trt.__file__,
        __path__=trt.__path__,
        __spec__=ModuleSpec("tensorrt", None),
    )
    return module


def trt_dtype(dtype: str) -> Any:
    return getattr(current().trt.DataType, TENSORRT_DTYPE[dtype])


def borrowed_weights(array: Array) -> tuple[Any, Array]:
    """Weights over an array of ours that nobody will change, and the memory to keep alive."""
    dtype, data, count = _acceptable(array, copy=False)
    return current().trt.Weights(trt_dtype(dtype), data.ctypes.data if count else 0, count), data


def _acceptable(array: Array, *, copy: bool) -> tuple[str, Array, int]:
    """An array in a form that TensorRT takes.

    Any order and byte order will do, and float64 becomes float32, which is the widest that TensorRT has.
    """
    dtype = "float32" if array.dtype.name == "float64" else array.dtype.name
    if dtype not in TENSORRT_DTYPE:
        raise InputError(f"TensorRT has no {dtype} weights", origin=users_line())
    native = np.float32 if dtype == "float32" else array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    return dtype, packed(array.astype(native, order="C", copy=copy)), array.size


def _live_copy(dtype: str, address: int, count: int) -> Array:
    data = memory.copy_if_alive(address, memory.byte_count(dtype, count))
    if data is None:
        raise InputError(
            f"these Weights point at memory that no live, contiguous array of {count} {dtype} values contains",
            hint="A temporary is freed before Weights sees it. Pass the array itself: trt.Weights(array).",
            origin=users_line(),
        )
    return data


@contextmanager
def imported_as_tensorrt() -> Iterator[None]:
    """Make both libraries' module names give the facade."""
    before = {name: sys.modules.get(name) for name in MODULES.values()}
    sys.modules.update(dict.fromkeys(before, facade()))
    try:
        yield
    finally:
        for name, module in before.items():
            if module is None:
                sys.modules.pop(name, None)
            else:
                sys.modules[name] = module

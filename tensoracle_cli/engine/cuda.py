"""The CUDA driver: finding the GPU, one status check, and resources that release themselves."""

import ctypes
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from tensoracle_cli.errors import ExecutionError

_ADVICE = {
    "CUDA_ERROR_OUT_OF_MEMORY": "Free GPU memory, or narrow the largest shape with --shape.",
    "CUDA_ERROR_ILLEGAL_ADDRESS": "Check the buffers' addresses and sizes. This process cannot use the GPU again.",
}


@dataclass(frozen=True)
class Gpu:
    name: str
    sm: int
    driver: str  # The CUDA version that the driver offers.
    ordinal: int

    def __str__(self) -> str:
        return f"{self.name} (sm{self.sm})"


@cache
def driver() -> Any:
    from cuda.bindings import driver

    return driver


def check(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise ExecutionError(f"CUDA failed with {result[0].name}", hint=_ADVICE.get(result[0].name))
    return result[1] if len(result) == 2 else result[1:]


@cache
def _why_no_gpu() -> str | None:
    try:
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")  # Far quicker than importing the bindings.
    except OSError:
        return "no NVIDIA driver"
    try:
        (status,) = driver().cuInit(0)
    except (RuntimeError, ImportError) as error:
        return f"the CUDA driver does not load: {error}"
    return f"the CUDA driver reports {status.name}" if status else None


def why_no_gpu() -> str:
    return f"no GPU found ({_why_no_gpu()})"


def find_gpu() -> Gpu | None:
    """The device of the caller's current context, or else the first that CUDA_VISIBLE_DEVICES leaves."""
    if _why_no_gpu():
        return None
    cu = driver()
    device = check(cu.cuCtxGetDevice() if int(check(cu.cuCtxGetCurrent())) else cu.cuDeviceGet(0))
    major, minor = (
        check(
            cu.cuDeviceGetAttribute(
                getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}"), device
            )
        )
        for part in ("MAJOR", "MINOR")
    )
    name = check(cu.cuDeviceGetName(256, device)).split(b"\0")[0].decode()
    version = check(cu.cuDriverGetVersion())
    return Gpu(name, 10 * major + minor, f"{version // 1000}.{version % 1000 // 10}", int(device))


@cache
def _primary_context(ordinal: int) -> Any:
    """Held for the life of the process, as the CUDA runtime holds it. PyTorch and CuPy use the same one."""
    return check(driver().cuDevicePrimaryCtxRetain(check(driver().cuDeviceGet(ordinal))))


class Context:
    """Makes the GPU's context current inside a `with`, on any thread."""

    def __init__(self, gpu: Gpu) -> None:
        self._cu = driver()
        current = check(self._cu.cuCtxGetCurrent())
        self._handle = current if int(current) else _primary_context(gpu.ordinal)

    def __enter__(self) -> None:
        check(self._cu.cuCtxPushCurrent(self._handle))

    def __exit__(self, *_: object) -> None:
        self._cu.cuCtxPopCurrent()


class Resource:
    """Something that the driver lent. `close` gives it back, and so does dropping the last reference."""

    def __init__(self, context: Context, acquire: Callable[[], tuple[Any, ...]], release: Callable[[Any], Any]) -> None:
        with context:
            self.handle = check(acquire())
        self.address = int(self.handle)
        self.close = weakref.finalize(self, _release, context, release, self.handle)
        self.close.atexit = False  # The driver frees everything at exit, and may be gone by then.


def _release(context: Context, release: Callable[[Any], Any], handle: Any) -> None:
    with context:
        release(handle)


def free_bytes(gpu: Gpu) -> int:
    with Context(gpu):
        return check(driver().cuMemGetInfo())[0]


def device_memory(context: Context, size: int) -> Resource:
    return Resource(context, lambda: driver().cuMemAlloc(max(size, 1)), driver().cuMemFree)


def pinned_memory(context: Context, size: int) -> Resource:
    return Resource(context, lambda: driver().cuMemAllocHost(max(size, 1)), driver().cuMemFreeHost)


def stream(context: Context) -> Resource:
    flags = driver().CUstream_flags.CU_STREAM_NON_BLOCKING
    return Resource(context, lambda: driver().cuStreamCreate(flags), driver().cuStreamDestroy)


def stream_address(stream: Any) -> int:
    """`stream` is a CUstream, its address, or a PyTorch or CuPy stream."""
    return int(getattr(stream, "cuda_stream", getattr(stream, "ptr", stream)))


def ordering_event(context: Context) -> Resource:
    """An event that keeps no time, for one stream to wait for another."""
    flags = driver().CUevent_flags.CU_EVENT_DISABLE_TIMING
    return Resource(context, lambda: driver().cuEventCreate(flags), driver().cuEventDestroy)


@contextmanager
def event(context: Context) -> Iterator[Any]:
    made = Resource(context, lambda: driver().cuEventCreate(0), driver().cuEventDestroy)
    try:
        yield made.handle
    finally:
        made.close()

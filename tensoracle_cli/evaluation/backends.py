"""Choosing where the oracle computes, by --oracle."""

from importlib.util import find_spec

from tensoracle_cli.engine.cuda import find_gpu, why_no_gpu
from tensoracle_cli.errors import InputError, UnsupportedError
from tensoracle_cli.oracle.backend import CPU, Backend
from tensoracle_cli.oracle.gpu_backend import GpuBackend
from tensoracle_cli.process import progress
from tensoracle_cli.process.listener import Listener

_INSTALL = 'install the extra [cupy], as with `pip install ".[cupy]"` in a clone'


def choose_backend(asked: str, device: str, listener: Listener) -> Backend:
    """`gpu` never falls back. `device` is what --device asks, and `cpu` there leaves the GPU alone."""
    if asked == "gpu" and device == "cpu":
        raise InputError("--device cpu touches no GPU, so it cannot go with --oracle gpu", hint="Leave out one.")
    if "cpu" in (asked, device):
        return CPU
    gpu = find_gpu()
    if gpu is None:
        if asked == "gpu":
            raise UnsupportedError(f"--oracle gpu needs a GPU: {why_no_gpu()}")
        return CPU
    if find_spec("cupy") is None:
        if asked == "gpu":
            raise UnsupportedError("--oracle gpu needs CuPy", hint=f"To get it, {_INSTALL}.")
        listener.note(f"note: the oracle runs on the CPU; for the GPU, which is many times as fast, {_INSTALL}")
        return CPU
    try:
        with progress.step("starting CuPy", hint="--oracle cpu does without it."):
            return GpuBackend(gpu.name, listener)
    except Exception as error:  # CuPy has no one class for a missing library, a wrong driver and a full GPU.
        reason = next((line for line in str(error).splitlines() if any(map(str.isalpha, line))), type(error).__name__)
        if asked == "gpu":
            raise UnsupportedError(f"CuPy cannot be used: {reason}", hint="Pass --oracle cpu.") from error
        listener.warn(f"the oracle runs on the CPU, as CuPy cannot be used: {reason}")
        return CPU

"""Choosing between the GPU and the oracle."""

from collections.abc import Sequence
from dataclasses import dataclass

from tensoracle_cli.engine.target import Target
from tensoracle_cli.errors import UnsupportedError
from tensoracle_cli.ir.precision import AnyPrecision
from tensoracle_cli.oracle.backend import CPU, Backend


@dataclass(frozen=True)
class Device:
    """Where results come from: "gpu", or "cpu" for the oracle."""

    kind: str
    description: str
    oracle: str = "cpu"  # Where the oracle computes, for predictions and the reference.


def choose_device(asked: str, target: Target, precisions: Sequence[AnyPrecision], backend: Backend = CPU) -> Device:
    """`gpu` never falls back. Whatever the device, a precision must exist on an SM that --sm names."""
    if target.asked_sm:
        target.require(precisions)
    if asked == "cpu":
        return Device("cpu", "the CPU oracle, as --device cpu asks")
    try:
        gpu = target.require_gpu()
        target.require(precisions)
    except UnsupportedError as error:
        if asked == "gpu":
            raise
        return oracle_because(error, backend)
    return Device("gpu", f"{gpu} with {target.library}", backend.kind)


def oracle_because(error: UnsupportedError, backend: Backend = CPU) -> Device:
    return Device("cpu", f"{backend.name}: {error.message}", backend.kind)

"""Choosing between the GPU and the oracle."""

from collections.abc import Sequence
from dataclasses import dataclass

from tensoracle_cli.engine.target import Target
from tensoracle_cli.errors import UnsupportedError
from tensoracle_cli.ir.precision import AnyPrecision


@dataclass(frozen=True)
class Device:
    """Where results come from: "gpu", or "cpu" for the oracle."""

    kind: str
    description: str


def choose_device(asked: str, target: Target, precisions: Sequence[AnyPrecision]) -> Device:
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
        return oracle_because(error)
    return Device("gpu", f"{gpu} with {target.library}")


def oracle_because(error: UnsupportedError) -> Device:
    return Device("cpu", f"the CPU oracle: {error.message}")

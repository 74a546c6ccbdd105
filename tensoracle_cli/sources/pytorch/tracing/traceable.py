"""A module that is ready to be traced, and the steps from it to an ONNX file with its probes."""

import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir
import torch

from tensoracle_cli.declaration import TracedAxis
from tensoracle_cli.errors import TensoracleError, UnsupportedError, summary
from tensoracle_cli.sources.pytorch.proof import BAKED_IN, Probe
from tensoracle_cli.sources.pytorch.tracing import naming

Tensors = dict[str, Any]
Sizes = Mapping[str, int]  # By an axis's name.


@dataclass(frozen=True)
class Traceable:
    name: str
    module: Any  # It takes the inputs by name, gives a dict of tensors, and has the user's module as `model`.
    inputs: Callable[[Sizes], Tensors]  # Makes inputs of these sizes.
    axis_names: Mapping[str, Mapping[int, str]]  # Input -> axis -> name, for the dynamic ones.
    axes: Mapping[str, TracedAxis]
    traced_sizes: Sizes
    probe_sizes: Sequence[Sizes]  # The model need not take them all.


def write(
    traceable: Traceable, export: Callable[[Tensors, dict[str, Any], list[str]], onnx_ir.Model], path: Path
) -> tuple[dict[str, TracedAxis], list[Probe]]:
    """Write the ONNX file. `export` takes the inputs, their dynamic shapes and the outputs' names."""
    inputs = traceable.inputs(traceable.traced_sizes)
    first = _probe(traceable, inputs)
    probes = [first, *_further_probes(traceable)]  # Before the exporter patches PyTorch.
    dynamic = {name: dict.fromkeys(traceable.axis_names.get(name, ()), torch.export.Dim.DYNAMIC) for name in inputs}
    try:
        with silenced():
            model = export(inputs, dynamic, list(first.outputs))
    except TensoracleError:
        raise
    except Exception as error:
        cause = error.__cause__ or error
        if "conflicts between user-specified ranges" in str(cause):
            raise UnsupportedError(
                f"tracing {traceable.name} fixes the size of a dynamic axis", hint=BAKED_IN
            ) from error
        raise UnsupportedError(f"PyTorch cannot export {traceable.name}: {summary(cause)}") from error
    axes = naming.name_axes(model, traceable.name, traceable.axis_names, traceable.axes)
    naming.name_layers(model)
    onnx_ir.save(model, path, external_data=f"{path.name}.data")
    return axes, [probe for probe in probes if _holds_for(probe, traceable, axes)]


def _probe(traceable: Traceable, inputs: Tensors) -> Probe:
    arrays = {name: tensor.numpy().copy() for name, tensor in inputs.items()}
    with torch.no_grad():
        outputs = traceable.module(**{name: tensor.clone() for name, tensor in inputs.items()})
    return Probe(arrays, {name: tensor.detach().numpy() for name, tensor in outputs.items()})


def _further_probes(traceable: Traceable) -> list[Probe]:
    probes = []
    refusal = None
    for sizes in traceable.probe_sizes:
        try:
            probes.append(_probe(traceable, traceable.inputs(sizes)))
        except Exception as error:
            refusal = refusal or error
    if refusal and not probes:
        raise UnsupportedError(
            f"{traceable.name} takes no other sizes on its dynamic axes than the example's: {summary(refusal)}"
        )
    return probes


def _holds_for(probe: Probe, traceable: Traceable, axes: Mapping[str, TracedAxis]) -> bool:
    """Whether a probe is within the sizes that the trace claims to hold for. No plan is built for others."""
    return all(
        axes[name].lowest <= probe.inputs[each].shape[axis] <= axes[name].highest
        for each, names in traceable.axis_names.items()
        for axis, name in names.items()
    )


@contextmanager
def silenced() -> Iterator[None]:
    """The libraries print pages of warnings, and whole graphs when they fail."""
    streams = (1, 2)
    saved = [os.dup(each) for each in streams]
    logging.disable(logging.CRITICAL)
    try:
        with open(os.devnull, "w") as nowhere, warnings.catch_warnings(action="ignore"):
            sys.stdout.flush()
            for each in streams:
                os.dup2(nowhere.fileno(), each)
            yield
    finally:
        sys.stdout.flush()
        logging.disable(logging.NOTSET)
        for each, copy in zip(streams, saved, strict=True):
            os.dup2(copy, each)
            os.close(copy)

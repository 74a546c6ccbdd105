"""Holding an export to PyTorch at shapes that it was not traced with, since tracing can bake a size in."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tensoracle_cli.arrays import Array
from tensoracle_cli.declaration import format_shape
from tensoracle_cli.errors import InputError, TensoracleError, UnsupportedError, listing
from tensoracle_cli.ir.precision import FP32
from tensoracle_cli.metrics.comparison import compare_outputs
from tensoracle_cli.network.library import Loaded
from tensoracle_cli.oracle.evaluate import Oracle
from tensoracle_cli.process import progress
from tensoracle_cli.sources.onnx.reader import OnnxReader
from tensoracle_cli.sources.reader import ReadOptions

AGREEMENT = 1e-3  # Relative L2. Two sound fp32 runs of a deep network differ by a hundredth of this.
BAKED_IN = "Tracing follows one path through the code. Look for a size that is used as a Python number or in an `if`."


class Probe(NamedTuple):
    """Inputs, and what PyTorch gives for them."""

    inputs: Mapping[str, Array]
    outputs: Mapping[str, Array]


def prove(name: str, path: Path, probes: Sequence[Probe], library: Loaded) -> None:
    """Raise unless the oracle, on what TensorRT's parser makes of the file, gives PyTorch's outputs."""
    try:
        oracle = Oracle(OnnxReader(path, library).read(ReadOptions(FP32, (), False, {})).graph)
    except TensoracleError as error:
        error.message = error.message.replace(str(path), f"the export of {name}")
        raise
    with progress.step(f"comparing the export of {name} with PyTorch"):
        for probe in probes:
            if problem := _problem(oracle, probe):
                shapes = listing(f"{each} {format_shape(array.shape)}" for each, array in probe.inputs.items())
                raise UnsupportedError(
                    f"the export of {name} differs from PyTorch on {shapes}: {problem}", hint=BAKED_IN
                )


def _problem(oracle: Oracle, probe: Probe) -> str | None:
    try:
        found = oracle.run({name: probe.inputs[name] for name in oracle.graph.io.inputs})
    except InputError as error:
        return error.message
    for name, expected in probe.outputs.items():
        if found[name].shape != expected.shape:
            return f"{name} has shape {format_shape(found[name].shape)}, not {format_shape(expected.shape)}"
        figures = compare_outputs(found[name], expected, allow_inf=True)
        if figures.candidate_nonfinite_count or figures.reference_nonfinite_count:
            return f"{name} is not finite in {'PyTorch' if figures.reference_nonfinite_count else 'the export'}"
        if expected.dtype.kind != "f" and figures.mismatch_count:
            return f"{figures.mismatch_count:,} of the integers in {name} differ"
        error_size = figures.relative_l2_error
        if figures.max_absolute_error and (error_size is None or error_size > AGREEMENT):
            return f"{name} is off by up to {figures.max_absolute_error:.3g}"
    return None

"""`run`: inference on the GPU or on the oracle, written to a file, or to a file for each sample."""

import os
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tensoracle_cli.arrays import Array
from tensoracle_cli.engine.device import Device, choose_device
from tensoracle_cli.errors import InputError
from tensoracle_cli.files import require_writable
from tensoracle_cli.ir.precision import FP32
from tensoracle_cli.own_files import is_file_of_ours, put_in_place, require_ours, staging
from tensoracle_cli.process import progress
from tensoracle_cli.process.listener import Listener
from tensoracle_cli.runtime.engines import running
from tensoracle_cli.runtime.pipeline import Pipeline
from tensoracle_cli.runtime.program import Arrays, Program
from tensoracle_cli.samples.options import SampleOptions
from tensoracle_cli.samples.samples import Samples
from tensoracle_cli.ship.shipped import Shipped, open_samples_for
from tensoracle_cli.tensors.folders import stem_of
from tensoracle_cli.tensors.write import require_format, write_tensors

if TYPE_CHECKING:
    from tensoracle_cli.model.config_file import Setup


@dataclass(frozen=True)
class Ran:
    device: Device
    program: Program
    outputs: Mapping[str, Array]  # Of the last sample.
    path: Path
    files: list[Path]


def run(setup: "Setup", data: Samples, path: Path, asked: str, rounding: str, listener: Listener) -> Ran:
    from tensoracle_cli.plans.programs import program_for

    files = _destinations(path, data)
    device = choose_device(asked, setup.source.target(), [setup.config.precision or FP32])
    with program_for(setup, data, device, listener, rounding) as program:
        return Ran(device, program, _write_outputs(program, data, path, files, listener), path, files)


def run_shipped(
    shipped: Shipped, options: SampleOptions, path: Path, asked: str, rounding: str, listener: Listener
) -> Ran:
    """Run a plan, or a folder of `optimize`'s."""
    data = open_samples_for(shipped.path, options, listener)
    files = _destinations(path, data)
    device, program = shipped.open(asked, rounding)
    with program:
        return Ran(device, program, _write_outputs(program, data, path, files, listener), path, files)


def _write_outputs(program: Program, data: Samples, path: Path, files: list[Path], listener: Listener) -> Arrays:
    require_format(files[0], program.io.outputs)
    with staging(path) if data.from_samples else nullcontext() as staged:
        batches = data.arrays(program.io, program.serving.profile)
        task = data.task if program.serving.padding.pads_rows else None
        results = Pipeline(program, lambda: task).run_each(batches) if task else map(program.run, batches)
        for done, file in enumerate(progress.counted("running", files, len(files))):
            with running(program.precision) if program.device == "gpu" else nullcontext():
                outputs = next(results)
            if overflow := program.first_overflow():
                listener.warn(overflow)
            where = f" for {data.names[done]}" if data.from_samples else ""
            for name, array in outputs.items():
                if array.dtype.kind == "f" and (count := array.size - np.count_nonzero(np.isfinite(array))):
                    listener.warn(f"output {name!r} has {count:,} non-finite values{where}")
            if staged:
                write_tensors(staged / file.name, outputs, _mark_of(file))
            else:
                write_tensors(file, outputs)
        if staged:
            earlier = [file for file in path.glob("*.npz") if is_file_of_ours(file, _is_our_output)]
            put_in_place({file: staged / file.name for file in files}, _is_our_output, set(earlier) - set(files))
    return outputs


def _destinations(path: Path, data: Samples) -> list[Path]:
    if not data.from_samples:
        require_format(path)
        require_writable(path)
        return [path]
    files = {sample: path / f"{stem_of(sample)}.npz" for sample in data.files()}
    if len(set(files.values())) < len(files):
        raise InputError("two samples differ only in their endings, so their outputs would share a file")
    if path.exists() and (not path.is_dir() or any(path.samefile(sample.parent) for sample in files)):
        raise InputError(f"with --samples, -o is a folder other than the samples' own, which {path} is not")
    if not path.exists():
        require_writable(path)
    require_ours(files.values(), _is_our_output)
    return list(files.values())


def _mark_of(file: Path) -> bytes:
    """The comment in a sample's file of outputs. It has the file's name, so that a copy by the user is the user's."""
    return b"tensoracle run: " + os.fsencode(file.name)


def _is_our_output(file: Path) -> bool:
    mark = _mark_of(file)
    with file.open("rb") as opened:
        opened.seek(-len(mark), os.SEEK_END)
        return opened.read() == mark

"""Exporting the module that a user's `module(path)` returns, and noticing all that it reads."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

import onnx_ir
import torch

from tensoracle_cli.cache.reads import Kind, Reading, state_of
from tensoracle_cli.declaration import AxisRange, TracedAxis
from tensoracle_cli.errors import InputError, TensoracleError, listing, raised_in
from tensoracle_cli.sources.pytorch.exports import Traced
from tensoracle_cli.sources.pytorch.tracing.traceable import Sizes, Tensors, Traceable, write
from tensoracle_cli.sources.user_code.settings import keywords_for
from tensoracle_cli.sources.user_code.tracking import Tracker
from tensoracle_cli.tensors.weights import Weights, weights_arguments

_MODULE = "__tensoracle_module__"
_ENVIRONMENT = re.compile(rb"\b(environ|getenv)\b")
# The start of an audit event -> what it shows the code to use. Nothing tells when such a thing has changed.
_UNTRACKED = {
    "socket.": "the network",
    "urllib.": "the network",
    "subprocess.": "another program",
    "os.system": "another program",
}
_ABOUT_THE_MACHINE = ("/proc/", "/sys/", os.devnull)  # The libraries look at these as they load a model.


class _NamedOutputs(torch.nn.Module):  # type: ignore[misc]
    """The user's module, with its outputs as a dict."""

    def __init__(self, model: Any, input_names: list[str]) -> None:
        super().__init__()
        self.model = model
        self._input_names = input_names

    def forward(self, *in_order: Any, **by_name: Any) -> Tensors:
        given = self.model(**dict(zip(self._input_names, in_order, strict=False)), **by_name)
        if hasattr(given, "_asdict"):
            given = given._asdict()
        elif isinstance(given, tuple | list):
            given = {f"output_{index}": each for index, each in enumerate(given)}
        elif not isinstance(given, Mapping):
            given = {"output": given}
        return {str(name): each for name, each in given.items() if isinstance(each, torch.Tensor)}


def trace_module(file: Path, weights: Path | None, settings: Mapping[str, str], path: Path) -> Iterator[Any]:
    # The exporter reads and writes many files of its own.
    with _running(file, weights, settings) as (traceable, tracker), tracker.ignoring_files():
        axes, probes = write(traceable, partial(_export, traceable.module), path)
    yield Traced(axes, _reading(tracker))
    yield from probes


def load_module(file: Path, weights: Path | None, settings: Mapping[str, str]) -> Any:
    with _running(file, weights, settings) as (traceable, _):
        return traceable.module


@contextmanager
def _running(file: Path, weights: Path | None, settings: Mapping[str, str]) -> Iterator[tuple[Traceable, Tracker]]:
    torch.manual_seed(0)
    file = file.absolute()
    import safetensors.torch  # noqa: F401 (so that the tracker sees what it opens)

    tracker = Tracker(file, [file])
    namespace = sys.modules[_MODULE] = ModuleType(_MODULE)
    namespace.__file__ = str(file)
    with weights_arguments(Weights([weights] if weights else [])), tracker.tracking():
        try:
            exec(tracker.compile(str(file), file.read_bytes()), vars(namespace))
            made = namespace.module(weights, **keywords_for(namespace.module, file.name, settings))
            traceable = _traceable(file.name, made, getattr(namespace, "axes", {}))
            with torch.no_grad():
                _require_outputs(file.name, traceable)
        except TensoracleError:
            raise
        except (Exception, SystemExit) as error:
            raise raised_in(file, file.name, error) from error
        yield traceable, tracker


def _require_outputs(name: str, traceable: Traceable) -> None:
    inputs = traceable.inputs(traceable.traced_sizes)
    outputs = traceable.module(**inputs)
    if not outputs:
        raise InputError(f"the module in {name} must return a tensor, or a tuple or a dict of them")
    if shared := outputs.keys() & inputs.keys():
        raise InputError(f"the module in {name} has an input and an output of one name: {listing(shared)}")


def _export(module: Any, inputs: Tensors, dynamic: dict[str, Any], outputs: list[str]) -> onnx_ir.Model:
    names = {"input_names": list(inputs), "output_names": outputs}
    shapes = (tuple(dynamic.values()),) if any(dynamic.values()) else None
    return torch.onnx.export(module, tuple(inputs.values()), dynamic_shapes=shapes, dynamo=True, **names).model


def _traceable(name: str, made: Any, declared: Any) -> Traceable:
    model, example = made if isinstance(made, tuple | list) and len(made) == 2 else (None, None)
    if not (isinstance(model, torch.nn.Module) and isinstance(example, Mapping) and example):
        raise InputError(f"module in {name} must return a torch.nn.Module and a dict of example inputs")
    example = {str(each): torch.as_tensor(values).detach().cpu() for each, values in example.items()}
    example = {each: tensor.float() if tensor.is_floating_point() else tensor for each, tensor in example.items()}
    axis_names = _axis_names(name, declared, example)
    sizes: dict[str, int] = {}
    for each, names in axis_names.items():
        for axis, axis_name in names.items():
            if sizes.setdefault(axis_name, example[each].shape[axis]) != example[each].shape[axis]:
                raise InputError(f"the example inputs in {name} differ in the size of their axis {axis_name!r}")
    axes = {each: TracedAxis(AxisRange(size, size, size), is_usual=False) for each, size in sizes.items()}
    if "batch" in axes:
        axes["batch"] = TracedAxis(AxisRange(1, sizes["batch"], sizes["batch"]), is_usual=True)
    traced = {each: max(2, size) for each, size in sizes.items()}  # The tracer takes a size of 1 to be fixed.
    probes = [
        traced | {each: other} for each, size in traced.items() for other in {1, size // 2, size + 1, 2 * size} - {size}
    ]
    module = _NamedOutputs(model.cpu().float(), list(example)).eval()
    return Traceable(name, module, partial(_resized, example, axis_names), axis_names, axes, traced, probes)


def _axis_names(name: str, declared: Any, example: Tensors) -> dict[str, dict[int, str]]:
    shape_of_it = InputError(f'axes in {name} must be of the form {{"x": {{0: "batch"}}}}')
    if not isinstance(declared, Mapping) or not all(isinstance(each, Mapping) for each in declared.values()):
        raise shape_of_it
    found: dict[str, dict[int, str]] = {}
    for each, names in declared.items():
        if each not in example:
            raise InputError(f"axes in {name} names {each!r}, and the inputs are: {listing(example)}")
        rank = example[each].ndim
        for axis, axis_name in names.items():
            if not (isinstance(axis, int) and isinstance(axis_name, str) and axis_name.isidentifier()):
                raise shape_of_it
            if not -rank <= axis < rank:
                raise InputError(f"axes in {name} names axis {axis} of {each!r}, which has {rank} axes")
            found.setdefault(each, {})[axis % rank] = axis_name
    return found


def _resized(example: Tensors, axis_names: Mapping[str, Mapping[int, str]], sizes: Sizes) -> Tensors:
    """The example, cut short or repeated. An example of zeros would prove little, so floats get noise."""
    made = {}
    for each, tensor in example.items():
        for axis, axis_name in axis_names.get(each, {}).items():
            tensor = tensor.index_select(axis, torch.arange(sizes[axis_name]) % tensor.shape[axis])
        is_blank = tensor.is_floating_point() and not tensor.any()
        made[each] = torch.rand_like(tensor) if is_blank else tensor.clone()
    return made


def _reading(tracker: Tracker) -> Reading:
    """What the code read, with the installed packages that it may have used."""
    observed: dict[tuple[Kind, str], str] = {}
    for (kind, path), state in tracker.reading().observed.items():
        if kind == "presence" and state == "file":  # PyTorch's native code opens a file unseen, after looking for it.
            observed["file", path] = state_of("file", path)
        else:
            observed[kind, path] = state
    owners = metadata.packages_distributions()
    for package in {owner for module in list(sys.modules) for owner in owners.get(module, ())}:
        for file in metadata.files(package) or ():
            if file.name == "METADATA" and len(file.parts) == 2:
                observed["file", str(file.locate())] = state_of("file", str(file.locate()))
    doubts = [what for event in tracker.events for start, what in _UNTRACKED.items() if event.startswith(start)]
    if any("pipe:" in name or not name.startswith(_ABOUT_THE_MACHINE) for name in tracker.streams):
        doubts.append("a pipe or a device")
    if any(map(_ENVIRONMENT.search, tracker.sources)):
        doubts.append("environment variables")
    return Reading(observed, next(iter(doubts), None))

"""A Triton model repository: the config, the ONNX file, and the command that builds the plan there."""

import re
from pathlib import Path
from typing import NamedTuple

from tensoracle_cli.declaration import EngineIO, TensorSpec
from tensoracle_cli.errors import InputError, UnsupportedError, listing
from tensoracle_cli.export.triton import config_text
from tensoracle_cli.export.versions import Version
from tensoracle_cli.files import require_writable, unwritable, write_whole
from tensoracle_cli.model import shapes
from tensoracle_cli.model.config_file import Setup
from tensoracle_cli.model.proofs.rows import has_independent_rows
from tensoracle_cli.model.variant import Variant
from tensoracle_cli.plans import onnx_files
from tensoracle_cli.process.listener import Listener


class Repository(NamedTuple):
    folder: Path
    model: str  # Its name in Triton, and that of its own folder.
    config: Path
    exported: onnx_files.Exported
    most_rows: int  # 0 where Triton may not join requests into a batch.


def require_drivable(setup: Setup, folder: Path) -> None:
    """Refuse, before any work, the forms that need tensoracle's own runner."""
    source, config = setup
    needs = {
        "--generate": source.generates and "Triton would send the KV cache back and forth at each step",
        "--skip-padding": config.skip_padding and "Triton does not compute the tokens' indices",
        "--pad": config.pad and "Triton does not pad a request up to a profile",
    }
    for flag, reason in needs.items():
        if reason:
            raise InputError(
                f"--triton cannot go with {flag}: {reason}", hint="`tensoracle_cli.load` runs such a plan."
            )
    if not folder.exists():
        require_writable(folder)
    elif not folder.is_dir():
        raise InputError(f"--triton names a folder, and {folder} is a file")


def write_repository(
    source: Path,
    variant: Variant,
    folder: Path,
    listener: Listener,
    opset: int | None = None,
    for_tensorrt: Version | None = None,
) -> Repository:
    variant.shapes.require_all(variant.definition.graph)
    if deciding := variant.definition.shape_inputs:
        raise UnsupportedError(
            f"no Triton config is written for inputs whose values decide a shape: {listing(deciding)}"
        )
    name = _name_of(source)
    most_rows = _most_rows(variant)
    text = config_text(name, _served_io(variant), most_rows, len(variant.shapes.profiles))
    home = folder / name
    plan = home / "1" / "model.plan"
    try:
        plan.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise unwritable(home, error) from error
    require_writable(home / "config.pbtxt")
    exported = onnx_files.export(variant, home / "model.onnx", opset, for_tensorrt=for_tensorrt, plan=plan)
    write_whole(home / "config.pbtxt", text.encode())
    if plan.exists():
        listener.warn(f"{plan} is of an earlier file, and Triton will serve it until it is built again")
    return Repository(folder, name, home / "config.pbtxt", exported, most_rows)


def _name_of(path: Path) -> str:
    """It is a part of a URL, too."""
    name = path.absolute().name.removeprefix("hf:").partition("@")[0]
    name = re.sub(r"[^A-Za-z0-9_.-]+", "_", re.sub(r"\.(py|onnx)$", "", name, flags=re.IGNORECASE))
    return name.strip("._") or "model"


def _served_io(variant: Variant) -> EngineIO:
    """The plan's own shapes: an axis that has one size in all the profiles is static."""
    definition = variant.definition
    graph = definition.graph
    network = definition.unchanged_network()
    corners = [
        network.shapes_at({name: getattr(shape, end) for name, shape in profile.items()})
        for profile in variant.shapes.profiles
        for end in ("min", "opt", "max")
    ]

    def spec(tensor: int) -> TensorSpec:
        by_axis = zip(*(each[tensor] for each in corners), strict=True)
        return TensorSpec(graph.tensors[tensor].dtype, [each[0] if len(set(each)) == 1 else -1 for each in by_axis])

    return EngineIO(
        {name: spec(tensor) for name, tensor in graph.inputs.items()},
        {name: spec(tensor) for name, tensor in graph.outputs.items()},
    )


def _most_rows(variant: Variant) -> int:
    """The largest batch, if Triton may join requests: the plan takes every size, and its rows are independent."""
    graph = variant.definition.graph
    firsts = [(name, 0) for name in graph.inputs]
    if not firsts or not set(firsts) <= set(shapes.dynamic_places(graph)):
        return 0
    choices = {variant.shapes.choices[place] for place in firsts}
    ranges = min(choices)
    most = ranges.span.max
    if len(choices) > 1 or most < 2 or not any(each.min <= 1 and each.max == most for each in ranges):
        return 0
    return most if has_independent_rows(variant.definition.fp32_graph, variant.shapes.profile) else 0

"""`export`: a model at a precision, as an ONNX file that any TensorRT builds."""

from pathlib import Path

from tensoracle_cli.engine.target import require
from tensoracle_cli.errors import InputError, listing
from tensoracle_cli.files import require_writable
from tensoracle_cli.ir.operators import Op
from tensoracle_cli.ir.skipping import POSITIONS, ROWS
from tensoracle_cli.model.config_file import Setup
from tensoracle_cli.model.model import LoadedModel
from tensoracle_cli.plans import onnx_files
from tensoracle_cli.process.listener import Listener
from tensoracle_cli.quantization.formats import faster_forms
from tensoracle_cli.samples.samples import Samples
from tensoracle_cli.support import ENTERPRISE, Library


def export(setup: Setup, path: Path, opset: int | None, listener: Listener) -> onnx_files.Exported:
    if path.suffix.lower() != ".onnx":
        raise InputError(
            f"`export` writes an ONNX file, so its name must end in .onnx: {path}",
            hint="`tensoracle build -o` writes a plan.",
        )
    require_writable(path)
    source, config = setup
    variant = LoadedModel(source, source.target(), Samples()).at(config, need_shapes=False)
    if source.sm:
        for needed in variant.needs:  # The file is for that machine's TensorRT, not for the one here.
            require(source.sm, needed, Library(ENTERPRISE, "11"), allow_untested=source.allow_untested_sm)
    for warning in variant.warnings:
        listener.warn(warning)
    if assertions := [node.name for node in variant.graph.nodes if node.op is Op.ASSERTION and node.origin]:
        listener.warn(f"ONNX has no assertions, so these are left out: {listing(assertions)}")
    if variant.placement and (advice := faster_forms([variant.precision])):
        listener.note(f"note: {advice}")
    if variant.padding.skipping:
        listener.note(
            f"note: the file has two more inputs, {POSITIONS} and {ROWS}; docs/shapes.md shows how to fill them"
        )
    if variant.padding.inputs:
        listener.note("note: the file pads nothing, so its runner must fill each batch up to a profile's size")
    exported = onnx_files.export(variant, path, opset)
    if exported.opset < 23 and variant.placement and any(node.op is Op.ATTENTION for node in variant.graph.nodes):
        listener.note("note: attention is written as matmuls; --opset 23 is faster, where your TensorRT parses it")
    return exported

"""`export`: a model at a precision, as an ONNX file that any TensorRT builds."""

from pathlib import Path

from tensoracle_cli.engine.target import require
from tensoracle_cli.errors import InputError, listing
from tensoracle_cli.events import Listener
from tensoracle_cli.files import require_writable
from tensoracle_cli.ir.operators import Op
from tensoracle_cli.ir.precision import AnyPrecision
from tensoracle_cli.model import exports
from tensoracle_cli.model.model import Model
from tensoracle_cli.model.samples import Data
from tensoracle_cli.model.source import Source
from tensoracle_cli.passes.formats import faster_forms
from tensoracle_cli.support import ENTERPRISE, Library


def export(
    source: Source, precision: AnyPrecision | None, path: Path, opset: int | None, listener: Listener
) -> exports.Exported:
    if path.suffix.lower() != ".onnx":
        raise InputError(
            f"`export` writes an ONNX file, so its name must end in .onnx: {path}",
            hint="`tensoracle build -o` writes a plan.",
        )
    require_writable(path)
    target = source.target()
    model = Model(source, target, Data())
    variant = model.at(precision, need_shapes=False)
    if source.sm:
        for needed in variant.needs:  # The file is for that machine's TensorRT, not for the one here.
            require(source.sm, needed, Library(ENTERPRISE, "11"), allow_untested=source.allow_untested_sm)
    for warning in variant.warnings:
        listener.warn(warning)
    if assertions := [node.name for node in variant.graph.nodes if node.op is Op.ASSERTION and node.origin]:
        listener.warn(f"ONNX has no assertions, so these are left out: {listing(assertions)}")
    if variant.placement and (advice := faster_forms([variant.precision])):
        listener.note(f"note: {advice}")
    exported = exports.export(model, variant, path, opset)
    if exported.opset < 23 and variant.placement and any(node.op is Op.ATTENTION for node in variant.graph.nodes):
        listener.note("note: attention is written as matmuls; --opset 23 is faster, where your TensorRT parses it")
    return exported

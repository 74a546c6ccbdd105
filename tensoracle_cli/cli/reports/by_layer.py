"""The tables by layer: `explain` and `calibrate`."""

import os
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from tensoracle_cli.cli.reports.document import Column, Document, Line, Plot, Table, counted, figure, short_path
from tensoracle_cli.oracle.blame import Blame

if TYPE_CHECKING:
    from tensoracle_cli.workflows.calibrate import Calibrated
    from tensoracle_cli.workflows.explain import Explained

_PLOTTED = 30


def _layer_json(layer: Blame) -> dict[str, Any]:
    file, line = layer.node.origin or (None, None)
    return {
        "name": layer.node.name,
        "kind": layer.node.kind,
        "local_error": layer.local,
        "accumulated_error": layer.accumulated,
        "first_nonfinite": layer.makes_nonfinite,
        "overflow": layer.overflow and {"layer": layer.overflow[0].name, **asdict(layer.overflow[1])},
        "clipped_share": layer.clipped,
        "file": file,
        "line": line,
        "onnx_node": layer.node.onnx_node,
        "includes": [node.name for node in layer.includes],
    }


def explained_json(explained: "Explained") -> dict[str, Any]:
    layers = [_layer_json(layer) for layer in explained.layers]
    return {
        "device": "cpu",
        "precision": str(explained.precision),
        "rounding": explained.rounding,
        "layers": layers,
        "notes": explained.notes,
    }


def _where(layer: Blame) -> str:
    node = layer.node
    if node.origin:
        return f"{os.path.basename(node.origin.file)}:{node.origin.line}"
    return node.onnx_node if node.onnx_node and node.onnx_node != node.name else node.kind


def explained_document(explained: "Explained", top: int) -> Document:
    shown = explained.layers[: top or None]
    columns = [
        Column("layer"),
        *(Column(title, numeric=True) for title in ("adds", "so far", "clipped")),
        Column("where"),
    ]
    rows = [
        [
            layer.node.name,
            figure(layer.local),
            figure(layer.accumulated),
            "-" if layer.clipped is None else f"{layer.clipped:.2%}",
            _where(layer),
        ]
        for layer in shown
    ]
    lines = []
    for layer in shown:
        if layer.overflow:
            node, overflow = layer.overflow
            where = f" at {short_path(node.origin.file)}:{node.origin.line}" if node.origin else ""
            lines.append(Line(f"{node.name}{where} overflows: it {overflow}.", "bad"))
        if layer.makes_nonfinite:
            lines.append(Line(f"{layer.node.name} is the first layer to meet or make a non-finite value.", "bad"))
    if len(shown) < len(explained.layers):
        lines.append(Line(f"The worst {len(shown)} of {len(explained.layers)} layers. --top 0 shows all.", "quiet"))
    heading = [
        Line(
            f"Relative L2 error by layer at {explained.precision}, on the CPU oracle ({explained.rounding} rounding)."
        ),
        Line("adds: the layer's own error, given exact inputs. so far: all the error there.", "quiet"),
    ]
    points = [(layer.node.name, 0.0, layer.local) for layer in explained.layers[:_PLOTTED] if layer.local]
    return Document(
        f"tensoracle explain: {explained.source.name}",
        [*heading, Table(columns, rows), *lines, *(Line(f"Note: {note}.", "quiet") for note in explained.notes)],
        [Plot("bars", "Error by layer", points, "relative L2 error, given exact inputs")],
    )


def calibrated_json(found: "Calibrated") -> dict[str, Any]:
    return {
        "scales": found.path,
        "method": found.method,
        "batches": found.batches,
        "layers": [asdict(layer) for layer in found.layers],
    }


def calibrated_document(found: "Calibrated") -> Document:
    precisions = list(found.layers[0].limits)
    columns = [
        Column("input of"),
        Column("largest", numeric=True),
        *(Column("clips at", name, numeric=True) for name in precisions),
    ]
    rows = [[layer.name, figure(layer.peak), *map(figure, layer.limits.values())] for layer in found.layers]
    batches = counted(found.batches, "batch", "batches")
    wrote = f"Wrote {found.path}: {counted(len(rows), 'layer')}, by {found.method}, from {batches}."
    return Document(
        "tensoracle calibrate",
        [Table(columns, rows), Line(wrote), Line("Name it after the weights to use it.", "quiet")],
    )

"""What `inspect` says of each kind of target."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from functools import singledispatch
from typing import Any

from tensoracle_cli import __version__, support
from tensoracle_cli.cache.reads import display_name
from tensoracle_cli.cli.reports.document import Column, Document, Line, Table, counted, size
from tensoracle_cli.cli.reports.summaries import fields
from tensoracle_cli.declaration import EngineIO, InputShape, format_shape, io_to_json
from tensoracle_cli.errors import listing
from tensoracle_cli.ir.lowerings import LOWERINGS
from tensoracle_cli.workflows.inspect import Machine, NetworkView, PlanView, TensorsView

Presented = tuple[dict[str, Any], Document]


@singledispatch
def present(view: object) -> Presented:
    raise TypeError(view)


@present.register
def _machine(view: Machine) -> Presented:
    gpu = f"{view.gpu}, CUDA {view.gpu.driver}" if view.gpu else view.why_no_gpu
    about = fields(
        {"tensoracle": __version__, "GPU": gpu, "library": view.library or "none is installed", "cache": view.cache}
    )
    columns = [Column("precision / sm", unbroken=True), *(Column(str(sm)) for sm in support.SMS)]
    rows = [[name, *("yes" if sm in sms else "no" for sm in support.SMS)] for name, sms in view.table.items()]
    data = {
        "kind": "machine",
        "version": __version__,
        "gpu": view.gpu and asdict(view.gpu),
        "library": view.library and {"name": view.library.name, "version": view.library.version},
        "cache": view.cache,
        "support": view.table,
        "caveat": view.caveat,
        "unused_library": view.unused,
    }
    return data, Document(
        "machine",
        [
            *about,
            Table(columns, rows),
            Line("The table is for this library.", "quiet"),
            *map(Line, filter(None, (view.caveat, view.unused))),
        ],
    )


def _io_table(io: EngineIO, profile: Mapping[str, InputShape]) -> Table:
    rows = [
        [
            side,
            name,
            spec.dtype,
            format_shape(spec.shape),
            str(profile.get(name, "not given")) if side == "input" and -1 in spec.shape else "",
        ]
        for side, specs in (("input", io.inputs), ("output", io.outputs))
        for name, spec in specs.items()
    ]
    return Table([Column(title) for title in ("", "name", "type", "shape", "min:opt:max")], rows)


def _io_json(io: EngineIO | None, profile: Mapping[str, InputShape]) -> dict[str, Any]:
    sides = io_to_json(io) if io else {"inputs": None, "outputs": None}
    return {**sides, "profile": {name: str(shape) for name, shape in profile.items()}}


@present.register
def _network(view: NetworkView) -> Presented:
    rows = []
    layers = []
    for layer in view.layers:
        file, line = layer.origin or (None, None)
        layers.append(
            {
                "name": layer.name,
                "kind": layer.kind,
                "precision": layer.precision,
                "shape": layer.shape,
                "note": layer.note,
                "file": file,
                "line": line,
                "module": layer.module,
            }
        )
        where = f"{os.path.basename(file)}:{line}" if file else ""
        module = None if layer.name.startswith(layer.module or "") else layer.module
        rows.append([layer.name, layer.kind, layer.precision, "; ".join(filter(None, (module, layer.note))) or where])
    share = (
        ""
        if view.shares.narrow is None
        else f" {view.shares.narrow:.1%} of the arithmetic on constant weights is {view.precision}."
    )
    blocks: list[Line | Table] = [
        _io_table(view.io, view.profile),
        Table([Column("layer"), Column("kind"), Column("type", unbroken=True), Column("note")], rows),
        Line(f"{counted(len(rows), 'layer')} at {view.precision}, constants apart.{share}"),
    ]
    lowerings = {
        name: {"value": each.chosen(view.lowerings), "choices": each.choices} for name, each in LOWERINGS.items()
    }
    if len(view.profiles) > 1:
        blocks.append(Line(f"The shapes span {len(view.profiles)} profiles."))
    for name, each in LOWERINGS.items():
        others = " or ".join(choice for choice in each.choices if choice != each.chosen(view.lowerings))
        blocks.append(Line(f"--lowering {name}={each.chosen(view.lowerings)}, and may be {others}", "quiet"))
    data = {
        "kind": "network",
        "precision": str(view.precision),
        **_io_json(view.io, view.profile),
        "profiles": [_io_json(view.io, profile)["profile"] for profile in view.profiles],
        "lowerings": lowerings,
        "layers": layers,
        "narrow_share": view.shares.narrow,
        "quantized_share": view.shares.quantized,
    }
    return data, Document(str(view.path), blocks)


@present.register
def _tensors(view: TensorsView) -> Presented:
    tensors = [{"name": name, "dtype": tensor.dtype, "shape": tensor.shape} for name, tensor in view.tensors.items()]
    rows = [[name, tensor.dtype, format_shape(tensor.shape)] for name, tensor in view.tensors.items()]
    blocks: list[Line | Table] = [Table([Column("name"), Column("type"), Column("shape")], rows)]
    blocks += [Line(f"{key}: {text[:300]}", "quiet") for key, text in view.metadata.items()]
    blocks.append(
        Line(f"{counted(len(rows), 'tensor')}, {counted(sum(t.size for t in view.tensors.values()), 'value')}.")
    )
    data = {"kind": "tensors", "tensors": tensors, "metadata": view.metadata}
    if view.network is None:
        return data, Document(str(view.path), blocks)
    of_network, document = present(view.network)
    return of_network | data, Document(str(view.path), [*blocks, *document.blocks])


@present.register
def _plan(view: PlanView) -> Presented:
    manifest = view.manifest
    about: dict[str, object] = {"plan": f"{view.path} ({size(view.size)})", "library": view.library or "unknown"}
    if manifest:
        read = [display_name(each) for each in manifest.record["outcome"]["reads"] if each["kind"] != "presence"]
        about |= {
            "made from": listing([manifest.name, *manifest.files["weights"], *read]),
            "precision": manifest.precision,
            "targets": support.sm_names(manifest.targets),
            "key": manifest.key,
            "layers": listing(f"{count} {kind}" for kind, count in manifest.layers.items()),
        }
    ending: list[Line | Table] = []
    if view.io is None:
        ending.append(Line("It has no manifest, and only a GPU that can load it can tell more."))
    else:
        for index, profile in enumerate(view.profiles):
            if len(view.profiles) > 1:
                ending.append(Line(f"Profile {index}:"))
            ending.append(_io_table(view.io, profile))
    data = {
        "kind": "plan",
        "plan": view.path,
        "bytes": view.size,
        "library": view.library and str(view.library),
        **{name: manifest and getattr(manifest, name) for name in ("key", "precision", "targets", "record")},
        **_io_json(view.io, view.profiles[0]),
        "profiles": [_io_json(view.io, profile)["profile"] for profile in view.profiles if view.io],
    }
    return data, Document(str(view.path), [*fields(about), *ending])

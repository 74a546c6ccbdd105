"""The table of `bench`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from tensoracle_cli.cli.reports.changes import changes_table
from tensoracle_cli.cli.reports.document import Column, Document, Line, Plot, Table, figure, size
from tensoracle_cli.declaration import format_shape
from tensoracle_cli.errors import listing
from tensoracle_cli.ir.precision import FP32

if TYPE_CHECKING:
    from tensoracle_cli.engine.profiling import Kernel
    from tensoracle_cli.workflows.bench import Benched

_KERNELS_SHOWN = 10
_HEADINGS = (
    ("GPU ms", "median"),
    ("GPU ms", "p99"),
    ("host ms", "median"),
    ("", "per s"),
    ("over", "fp32"),
    ("over", "fp16"),
    ("", "rel L2"),
)


def benched_json(benched: "Benched") -> dict[str, Any]:
    return {
        "device": benched.device.kind,
        "device_description": benched.device.description,
        "shapes": benched.shapes,
        "iterations": benched.iterations,
        "precisions": {str(name): asdict(row) for name, row in benched.measured.items()},
        "skipped": {str(name): reason for name, reason in benched.skipped.items()},
        "errors": {str(name): error.message for name, error in benched.errors.items()},
        "notes": benched.notes,
        "gpu": benched.gpu,
        "passed": benched.passed,
        "changes": {str(name): asdict(change) for name, change in benched.changes.items()},
        **(asdict(benched.record) if benched.record else {}),
    }


def benched_document(benched: "Benched") -> Document:
    columns = [
        Column("", unbroken=True),
        *(Column(title, group, numeric=True) for group, title in _HEADINGS),
        Column("memory", "GPU", numeric=True),
        Column("plan", numeric=True),
    ]
    rows = [
        [
            str(name),
            *map(figure, (row.gpu.median_ms, row.gpu.p99_ms, row.host_to_host.median_ms)),
            f"{row.inferences_per_second:,.0f}",
            f"{row.speedup:.2f}x" if FP32 in benched.measured else "-",
            f"{row.speedup_over_fp16:.2f}x" if row.speedup_over_fp16 else "-",
            "not finite" if row.relative_l2_error is None else figure(row.relative_l2_error),
            size(row.device_bytes),
            size(row.plan_bytes),
        ]
        for name, row in benched.measured.items()
    ]
    shapes = ", ".join(f"{name} {format_shape(shape)}" for name, shape in benched.shapes.items())
    first = next(iter(benched.measured), "fp32")
    blocks: list[Line | Table] = [
        Line(f"On {benched.device.description}."),
        Line(f"{benched.iterations} inferences of {shapes}."),
        Table(columns, rows),
        Line(f"The speed-ups are in GPU time. The error is the worst output's, against {first}.", "quiet"),
        *(Line(f"{name}: skipped: {reason}", "quiet") for name, reason in benched.skipped.items()),
        *(Line(f"{name}: not timed: {error.message}", "bad") for name, error in benched.errors.items()),
        *changes_table([(str(name), change) for name, change in benched.changes.items()]),
        *(Line(f"Note: {note}") for note in benched.notes),
        *(block for name, row in benched.measured.items() if row.kernels for block in _kernels(str(name), row.kernels)),
    ]
    points = [
        (str(name), row.gpu.median_ms, row.relative_l2_error)
        for name, row in benched.measured.items()
        if row.relative_l2_error is not None
    ]
    plot = Plot("scatter", "Error against latency", points, "median GPU time, ms", "relative L2 error")
    return Document(f"tensoracle bench: {benched.source.name}", blocks, [plot])


def _kernels(precision: str, kernels: list["Kernel"]) -> list[Line | Table]:
    total = sum(kernel.median_ms for kernel in kernels)
    shown = kernels[:_KERNELS_SHOWN]
    rows = [
        [figure(kernel.median_ms), f"{kernel.median_ms / total:.1%}", listing(kernel.layers or [kernel.name], 3)]
        for kernel in shown
    ]
    return [
        Line(f"{precision}: the slowest {len(shown)} of {len(kernels)} kernels, each timed alone."),
        Table([Column("ms", numeric=True), Column("share", numeric=True), Column("layers")], rows),
    ]

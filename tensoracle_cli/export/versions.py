"""The oldest TensorRT whose parser takes an ONNX file, by NVIDIA's changelog of that parser."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from tensoracle_cli.errors import InputError


class Version(NamedTuple):
    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


OLDEST = Version(10, 0)  # Before it there is no released strongly typed build, and no int64.
ATTENTION = Version(10, 14)
_OPERATORS = {
    "TRT_FP4DynamicQuantize": Version(10, 8),
    "TRT_MXFP8DynamicQuantize": Version(10, 12),
    "TRT_MXFP8DequantizeLinear": Version(10, 12),
    "Attention": ATTENTION,
    "RotaryEmbedding": Version(10, 15),
    "TensorScatter": Version(10, 15),
}
_OPSETS = {23: Version(10, 8), 24: Version(10, 15)}  # Each came with its first operator or type.
_COMPUTED_AXES = Version(10, 7)


def parse_version(text: str) -> Version:
    """10.3, or 10.3.0.30 as a Jetson prints it."""
    parts = re.fullmatch(r"([0-9]{1,3})(?:\.([0-9]{1,3})(?:\.[0-9]{1,4}){0,2})?", text)
    if not parts:
        raise InputError(f"--for-tensorrt takes a version such as 10.3, not {text!r}")
    version = Version(int(parts[1]), int(parts[2] or 0))
    if version < OLDEST:
        raise InputError(
            f"the files need TensorRT {OLDEST} or later, and --for-tensorrt is {text}",
            hint="Their precision is in their types, which only a strongly typed build keeps.",
        )
    return version


def minimum_version(model: ir.Model) -> tuple[Version, str]:
    """The version, and what needs it."""
    return max(_needs(model), key=lambda need: need[0])


def _needs(model: ir.Model) -> Iterator[tuple[Version, str]]:
    yield OLDEST, "a strongly typed build"
    for node in model.graph.all_nodes():
        if node.op_type in _OPERATORS:
            yield _OPERATORS[node.op_type], f"the {node.op_type} node {node.name!r}"
        if node.op_type in ("Squeeze", "Unsqueeze") and any(each and each.producer() for each in node.inputs[1:]):
            yield _COMPUTED_AXES, f"the computed axes of {node.name!r}"
    opset = model.opset_imports[""]
    yield from ((version, f"opset {opset}") for first, version in _OPSETS.items() if opset >= first)

"""The text of a Triton model's config.pbtxt."""

import json
from collections.abc import Iterator, Mapping

from tensoracle_cli.declaration import EngineIO, TensorSpec
from tensoracle_cli.errors import UnsupportedError

_TYPES = {"bool": "BOOL", "uint8": "UINT8", "int8": "INT8", "int32": "INT32", "int64": "INT64", "float32": "FP32"}


def config_text(name: str, io: EngineIO, most_rows: int, profiles: int) -> str:
    """With `most_rows` above 0, every first axis is a batch, which Triton may fill from several requests."""
    lines = [f"name: {_quoted(name)}", 'platform: "tensorrt_plan"', f"max_batch_size: {most_rows}"]
    for side, specs in (("input", io.inputs), ("output", io.outputs)):
        lines += _tensors(side, specs, is_batched=most_rows > 0)
    if most_rows:
        lines.append("dynamic_batching { }")
    listed = f" profile: {json.dumps(list(map(str, range(profiles))))}" if profiles > 1 else ""
    lines.append(f"instance_group {{ kind: KIND_GPU{listed} }}")
    return "\n".join(lines) + "\n"


def _tensors(side: str, specs: Mapping[str, TensorSpec], *, is_batched: bool) -> Iterator[str]:
    for name, spec in specs.items():
        if spec.dtype not in _TYPES or not spec.shape:
            what = "a scalar" if spec.dtype in _TYPES else spec.dtype
            raise UnsupportedError(f"Triton cannot take the {side} {name!r}, which is {what}")
        dims = list(spec.shape[1:] if is_batched else spec.shape)
        yield f"{side} {{"
        yield f"  name: {_quoted(name)}"
        yield f"  data_type: TYPE_{_TYPES[spec.dtype]}"
        yield f"  dims: {dims or [1]}"
        if not dims:  # A request has an axis for the one value of each row, which the plan has not.
            yield "  reshape { shape: [] }"
        yield "}"


def _quoted(text: str) -> str:
    """Protobuf's text takes any byte in octal."""
    return (
        '"'
        + "".join(chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:03o}" for byte in text.encode())
        + '"'
    )

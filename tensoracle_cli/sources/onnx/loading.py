"""Reading an ONNX file but for its large weights, which stay where they are. Protobuf would copy each three times."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import GraphProto, ModelProto, TensorProto, helper

from tensoracle_cli.arrays import numpy_dtype
from tensoracle_cli.deferred import FEWEST
from tensoracle_cli.files import require_size
from tensoracle_cli.sources.onnx.editing import every
from tensoracle_cli.sources.onnx.faults import external_files
from tensoracle_cli.tensors.mapped import MappedFile, Place
from tensoracle_cli.tensors.sniff import first_bytes, wrong_kind

MAX_BYTES = 2**31  # Protobuf's own limit. Larger models keep their weights in external files.
_LEFT = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.INT8, TensorProto.FLOAT8E4M3FN)
_MOST_FIELDS = {ModelProto: 10_000, GraphProto: 1_000_000, TensorProto: 100}  # Past these, protobuf reads the rest.


class ModelFile(NamedTuple):
    model: Any
    places: dict[str, Place]  # The initializers whose values the model does not hold.
    external: list[Path]


def load(path: Path) -> ModelFile:
    require_size(path, MAX_BYTES)
    if head := first_bytes(path):
        file = MappedFile(path)
        model = ModelProto()
        with suppress(DecodeError):
            spans = _merge_but_weights(model, file.array("uint8", 0, len(file)).data)
            if model.graph.output:
                external = external_files(model, path)
                return ModelFile(model, _places(model, file, spans), external)
    raise wrong_kind(path, head, "an ONNX model", hint="It may be truncated.")


def _merge_but_weights(model: Any, data: memoryview) -> dict[int, slice]:
    """Read a model without the values of its large initializers.

    Returns where the values of the initializers are, by their positions.
    """
    spans = {}
    for graph in _split(model, ModelProto.GRAPH_FIELD_NUMBER, data, slice(0, len(data))):
        for tensor in _split(model.graph, GraphProto.INITIALIZER_FIELD_NUMBER, data, graph):
            for values in _split(model.graph.initializer.add(), TensorProto.RAW_DATA_FIELD_NUMBER, data, tensor):
                spans[len(model.graph.initializer) - 1] = values
    return spans


def _split(message: Any, number: int, data: memoryview, span: slice) -> Iterator[slice]:
    """Yields where each field of this number has its bytes, and merges the other fields into the message."""
    merged = at = span.start
    for _ in range(_MOST_FIELDS[type(message)]):
        tag, start = _varint(data, at, span.stop)
        if not tag or tag & 7 not in (0, 2):  # The end, or neither an integer nor bytes.
            break
        length, start = _varint(data, start, span.stop)
        if length is None or (end := start + length * (tag & 7 == 2)) > span.stop:
            break
        if tag == number << 3 | 2:
            message.MergeFromString(bytes(data[merged:at]))
            yield slice(start, merged := end)
        at = end
    message.MergeFromString(bytes(data[merged : span.stop]))


def _varint(data: memoryview, start: int, stop: int) -> tuple[int | None, int]:
    value = 0
    for place, byte in enumerate(data[start : min(start + 10, stop)]):
        value |= (byte & 127) << 7 * place
        if byte < 128:
            return value, start + place + 1
    return None, stop


def _places(model: Any, file: MappedFile, spans: dict[int, slice]) -> dict[str, Place]:
    """The values of the other initializers are put back."""
    places = {}
    mapped = cache(MappedFile)
    uses = Counter(tensor.name for tensor in every("TensorProto", model))  # The parser takes them by name.
    for position, tensor in enumerate(model.graph.initializer):
        about = {entry.key: entry.value for entry in tensor.external_data}
        is_external = tensor.data_location == TensorProto.EXTERNAL
        span = spans.get(position)
        if tensor.data_type in _LEFT and uses[tensor.name] == 1 and (count := math.prod(tensor.dims)) >= FEWEST:
            dtype = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.data_type)).name
            length = count * numpy_dtype(dtype).itemsize
            if is_external and "location" in about and int(about.get("length", 0)) == length:
                holder = mapped(file.path.parent / about["location"])
                places[tensor.name] = Place(holder, dtype, int(about.get("offset", 0)), count)
            elif span and not is_external and not tensor.raw_data and span.stop - span.start == length:
                places[tensor.name] = Place(file, dtype, span.start, count)
                continue
        if span and not tensor.raw_data:
            tensor.raw_data = file.array("uint8", span.start, span.stop - span.start).tobytes()
    return places

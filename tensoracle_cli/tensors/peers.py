"""Other tools' files of arrays: Polygraphy's and trtexec's JSON, and ONNX's tensors. They are read whole."""

import base64
import io
import json
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from tensoracle_cli.arrays import Array, widen
from tensoracle_cli.errors import InputError, listing
from tensoracle_cli.files import read_bytes, read_text
from tensoracle_cli.tensors.sniff import PICKLE_HINT
from tensoracle_cli.tensors.stored import StoredTensor, reading

NpyHeader = Callable[[Path, IO[bytes], int], StoredTensor]

MAX_JSON_BYTES = 256 << 20
MAX_PB_BYTES = 1 << 30
_C_WORDS = re.compile(r'"(?:[^"\\]++|\\.)*+"|-?\bnan\b|\binf\b')  # As a C++ stream prints them.


def _held(path: Path, name: str, array: Array) -> StoredTensor:
    array = widen(array)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name!r} in {path} contains {array.dtype} values, not real numbers")
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    return StoredTensor(path, array.dtype.name, array.shape, 0, decode=array.tobytes)


def read_json(path: Path, npy_header: NpyHeader) -> dict[str, StoredTensor]:
    text = read_text(path, MAX_JSON_BYTES)
    words = {"nan": "NaN", "-nan": "NaN", "inf": "Infinity"}
    with reading(path):
        data = json.loads(_C_WORDS.sub(lambda found: words.get(found[0], found[0]), text))
        match data:
            case {"polygraphy_class": "RunResults", "lst": list(runners)}:
                (_, iterations) = _only(path, "runners", runners, [str(name) for name, _ in runners])
                outputs = _only(path, "iterations", iterations)["outputs"]
                arrays = {
                    name: _polygraphy(path, name, lazy.get("values", lazy), npy_header)
                    for name, lazy in outputs.items()
                }
            case [{"name": str(), "dimensions": str(), "values": list()}, *_]:
                arrays = {entry["name"]: _trtexec(entry) for entry in data}
            case [dict(first), *_] if first and all(
                isinstance(v, dict) and "polygraphy_class" in v for v in first.values()
            ):
                arrays = {
                    name: _polygraphy(path, name, each, npy_header)
                    for name, each in _only(path, "iterations", data).items()
                }
            case _:
                raise InputError(
                    f"{path} is a JSON file, not a tensor file",
                    hint="Of JSON files, Polygraphy's saved inputs and outputs and trtexec's --exportOutput are read.",
                )
    return {name: _held(path, name, array) for name, array in arrays.items()}


def _only(path: Path, what: str, items: list[Any], names: list[str] | None = None) -> Any:
    if len(items) != 1:
        named = f" ({listing(names)})" if names else ""
        raise InputError(
            f"{path} contains {len(items)} {what}{named}, and a file is one batch", hint="Save each by itself."
        )
    return items[0]


def _polygraphy(path: Path, name: str, entry: dict[str, Any], npy_header: NpyHeader) -> Array:
    if entry.get("polygraphy_class") != "ndarray":
        raise InputError(f"{name!r} in {path} is not a NumPy array, and may be a pickle", hint=PICKLE_HINT)
    content = base64.b64decode(entry["array"], validate=True)
    tensor = npy_header(path, io.BytesIO(content), len(content))
    return replace(tensor, decode=lambda: content[tensor.offset :]).load()


def _trtexec(entry: dict[str, Any]) -> Array:
    """Read trtexec's outputs. It prints six digits and no type, so every array comes as float64."""
    return np.array(entry["values"], np.float64).reshape([int(size) for size in entry["dimensions"].split("x") if size])


def read_pb(path: Path) -> dict[str, StoredTensor]:
    """A tensor with no name goes by its file's."""
    import onnx

    content = read_bytes(path, MAX_PB_BYTES)
    with reading(path):
        tensor = onnx.load_tensor_from_string(content)
        if tensor.external_data or not tensor.data_type:
            raise InputError(f"{path} is not an ONNX tensor with its data in it")
        array = onnx.numpy_helper.to_array(tensor)
    name = tensor.name or path.stem
    return {name: _held(path, name, array)}


def data_set_files(folder: Path, role: str) -> list[Path]:
    """input_0.pb, input_1.pb and so on, or the outputs, of one of ONNX's test_data_set_N folders."""
    found = [path for path in folder.glob(f"{role}_*.pb") if path.stem.removeprefix(f"{role}_").isdecimal()]
    return sorted(found, key=lambda path: int(path.stem.removeprefix(f"{role}_")))

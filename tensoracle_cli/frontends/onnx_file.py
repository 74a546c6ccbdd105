"""An ONNX file as a network, through TensorRT's own parser."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tensoracle_cli.dtypes import is_float
from tensoracle_cli.errors import InputError, TensoracleError, UnsupportedError
from tensoracle_cli.files import read_bytes, require_file, stdout_to_stderr
from tensoracle_cli.network.definition import Network
from tensoracle_cli.network.library import current
from tensoracle_cli.network.readback import Readback
from tensoracle_cli.support import RTX
from tensoracle_cli.tensors.sniff import first_bytes, wrong_kind

MAX_BYTES = 2**31  # Protobuf's own limit. Larger models keep their weights in external files.
WAY_ROUND_A_CRASH = (
    "Export it at another opset, or with its functions inlined. The other TensorRT library may parse it."
)
_WIDE = ":as fp32"


def read_model(path: Path) -> tuple[bytes, list[Path]]:
    """The model, with fp32 inputs, and the files that hold its external data."""
    import onnx
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

    content = read_bytes(path, MAX_BYTES)
    try:
        model = onnx.load_model_from_string(content)
    except DecodeError:
        model = None
    if model is None or not model.graph.output:
        raise wrong_kind(path, first_bytes(path), "an ONNX model", hint="It may be truncated.")
    require_no_fatal_node(model, path)
    locations = _locations(model)
    for location in locations:
        if Path(location).is_absolute() or ".." in Path(location).parts:
            raise InputError(f"{path} names external data outside its folder: {location}")
        require_file(path.parent / location)
    if _cast_narrow_inputs(model):
        content = model.SerializeToString()
    return content, [path.absolute().parent / location for location in sorted(locations)]


def external_files(path: Path) -> list[Path]:
    import onnx

    return [path.parent / location for location in _locations(onnx.load(path, load_external_data=False))]


def _locations(model: Any) -> set[str]:
    entries = (entry for tensor in _every("TensorProto", model) for entry in tensor.external_data)
    return {entry.value for entry in entries if entry.key == "location"}


def _every(kind: str, message: Any) -> Iterator[Any]:
    """The messages of one kind at any depth: in initializers, attributes, subgraphs and functions."""
    if kind == message.DESCRIPTOR.name:
        yield message
    if message.DESCRIPTOR.name not in ("TensorProto", "ValueInfoProto"):
        for descriptor, value in message.ListFields():
            if descriptor.message_type is not None:
                for item in [value] if hasattr(value, "ListFields") else value:
                    yield from _every(kind, item)


def require_no_fatal_node(model: Any, path: Path) -> None:
    """RoiAlign needs a plugin. TensorRT-RTX has none, and where there is a GPU its parser aborts the process."""
    for node in _every("NodeProto", model):
        if node.op_type == "RoiAlign" and current().library.name == RTX:
            raise UnsupportedError(
                f"TensorRT-RTX cannot parse {path} at node {node.name!r} (RoiAlign), which needs a plugin",
                hint="Install the [tensorrt] extra, which brings TensorRT 11.",
            )


def parse(network: Network, content: bytes, path: Path) -> None:
    parser = network.trt.OnnxParser(network.raw, network.log)
    network.alive += [parser, content]
    with stdout_to_stderr():  # The parser prints some complaints itself.
        parsed = parser.parse(content, str(path.absolute()))
    logged = network.log.reason()
    if not parsed:
        raise _parser_error(parser, path, logged)
    network.note_origins(None)


def _parser_error(parser: Any, path: Path, logged: str) -> TensoracleError:
    if not parser.num_errors:
        return InputError(f"TensorRT cannot parse {path}: {logged}")
    error = parser.get_error(0)
    named = f" {error.node_name()!r}" if error.node_name() else ""
    node = f" at node {error.node()}{named} ({error.node_operator()})" if error.node() >= 0 else ""
    return (UnsupportedError if error.code().name.startswith("UNSUPPORTED") else InputError)(
        f"TensorRT cannot parse {path}{node}: {' '.join(error.desc().split())[:800]}"
    )


def _cast_narrow_inputs(model: Any) -> bool:
    """TensorRT cannot change the type of an input, so this is done to the model. Says whether there were any."""
    from onnx import TensorProto, helper

    constants = {tensor.name for tensor in model.graph.initializer}
    narrow = [
        value
        for value in model.graph.input
        if value.type.tensor_type.elem_type in (TensorProto.FLOAT16, TensorProto.BFLOAT16)
        and value.name not in constants
    ]
    for value in narrow:
        name, kind = value.name, value.type.tensor_type
        model.graph.node.insert(0, helper.make_node("Cast", [name + _WIDE], [name], f"{name}:cast", to=kind.elem_type))
        value.name, kind.elem_type = name + _WIDE, TensorProto.FLOAT
    return bool(narrow)


def with_fp32_edges(readback: Readback) -> Readback:
    """Give the inputs that `read_model` has cast their own names back, and cast the narrow outputs."""
    network, graph = readback.network, readback.graph
    renamed = [name for name in graph.inputs if name.endswith(_WIDE)]
    for name in renamed:
        for cast in graph.consumers[graph.inputs[name]]:
            readback.handles[cast.outputs[0]].name += ":narrow"
        readback.handles[graph.inputs[name]].name = name.removesuffix(_WIDE)
    narrow = [name for name, spec in graph.io.outputs.items() if is_float(spec.dtype) and spec.dtype != "float32"]
    for name in narrow:
        layer = network.raw.add_cast(tensor := readback.handles[graph.outputs[name]], network.trt.float32)
        layer.name = f"{name}:cast"
        network.replace_output(tensor, layer.get_output(0))
    network.note_origins(None)
    return Readback(network) if renamed or narrow else readback

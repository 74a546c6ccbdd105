"""A file that is already narrow, as the plain fp32 model that the passes take.

Weights keep the values that they were rounded to, since nothing else is known of them.
"""

from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tensoracle_cli.errors import UnsupportedError
from tensoracle_cli.sources.onnx.editing import Editor, Patch, attribute, every, given, name_of
from tensoracle_cli.sources.onnx.faults import is_asymmetric
from tensoracle_cli.sources.onnx.repairs import fold_dequantize

NARROW = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "softmax_precision", "stash_type")
_CAST_FROM = 1 << 16  # Values. A larger matrix is cast in the network, so that the model stays within 2 GiB.


def widen(editor: Editor) -> None:
    _remove_pairs(editor)
    model = editor.model
    for graph in every("GraphProto", model):
        for tensor in graph.initializer:
            if tensor.data_type in NARROW and len(tensor.dims) == 2 and np.prod(tensor.dims) >= _CAST_FROM:
                _cast_in_the_network(editor, graph, tensor)
    for tensor in every("TensorProto", model):
        if tensor.data_type in NARROW and not tensor.name.endswith(":stored"):
            values = editor.values_in(tensor).astype(np.float32)
            editor.places.pop(tensor.name, None)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for each in every("AttributeProto", model):
        if each.name in _TYPE_ATTRIBUTES and each.i in NARROW:
            each.i = TensorProto.FLOAT
    for value in every("ValueInfoProto", model):
        if value.type.tensor_type.elem_type in NARROW:
            value.type.tensor_type.elem_type = TensorProto.FLOAT


def _cast_in_the_network(editor: Editor, graph: Any, tensor: Any) -> None:
    name = tensor.name
    tensor.name = f"{tensor.name}:stored"
    if name in editor.places:
        editor.places[tensor.name] = editor.places.pop(name)
    graph.node.insert(0, helper.make_node("Cast", [tensor.name], [name], f"{name}:cast", to=TensorProto.FLOAT))
    for value in [value for value in graph.input if value.name == name]:
        graph.input.remove(value)


def _remove_pairs(editor: Editor) -> None:
    quantizers = {node.output[0]: node for node in every("NodeProto", editor.model) if node.op_type == "QuantizeLinear"}

    def bypass(patch: Patch) -> None:
        source = quantizers.get(patch.node.input[0])
        if source is None:
            fold_dequantize(patch)
        elif is_asymmetric(editor, source) and (bounds := _bounds(editor, source)):
            # onnxruntime's quantizer drops a Relu or a Clip, and leaves its work to the range of the codes.
            x = source.input[0]
            patch.end("Min", patch.add("Max", x, patch.constant(bounds[0], x)), patch.constant(bounds[1], x))
        else:
            patch.end("Identity", source.input[0])

    editor.rewrite(bypass, ["DequantizeLinear"])
    read = {name for node in every("NodeProto", editor.model) for name in node.input}
    read |= {value.name for graph in every("GraphProto", editor.model) for value in graph.output}
    for graph in every("GraphProto", editor.model):
        for at in reversed(range(len(graph.node))):
            node = graph.node[at]
            if node.op_type == "QuantizeLinear" and node.output[0] not in read:
                del graph.node[at]
            elif node.op_type.endswith(("QuantizeLinear", "DequantizeLinear", "DynamicQuantize")):
                raise UnsupportedError(
                    f"{editor.path.name} cannot be widened: node {name_of(node)!r} ({node.op_type}) is in no pair",
                    hint="Give the model from before it was quantized.",
                )
    editor.drop_unread_initializers()


def _bounds(editor: Editor, quantizer: Any) -> tuple[float, float] | None:
    scale, zero = (editor.value(given(quantizer, at)) for at in (1, 2))
    zero = np.zeros((), np.uint8) if zero is None else zero
    if scale is None or scale.size != 1 or zero.dtype.kind not in "iu" or attribute(quantizer, "block_size"):
        return None
    codes = np.iinfo(zero.dtype)
    step = float(scale.astype(np.float32).item())
    return (codes.min - zero.item()) * step, (codes.max - zero.item()) * step

"""A whole Graph as an ONNX model, at the lowest opset that serves."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from tensoracle_cli import __version__
from tensoracle_cli.arrays import Array
from tensoracle_cli.errors import InputError
from tensoracle_cli.export import arithmetic, attention, control, movement, quantization, windows
from tensoracle_cli.export.scope import NVIDIA, File, NeedsOpset, Scope, dtype_of, onnx_type, unique
from tensoracle_cli.export.sharing import share_weights
from tensoracle_cli.ir.graph import Graph, Node
from tensoracle_cli.ir.grids import E8M0
from tensoracle_cli.ir.operators import Op
from tensoracle_cli.oracle.control import structured

LOWEST_OPSET = 13
AxisNames = Mapping[tuple[str, int], str]  # (input or output, axis) -> name

_INCIDENTAL = ("Cast", "Reshape", "Squeeze", "Transpose")

_WRITERS: dict[Op, Callable[..., Any]] = {
    Op.ACTIVATION: arithmetic.activation,
    Op.ATTENTION: attention.attention,
    Op.CAST: lambda s, x: s[x],  # Each result is cast to its layer's type.
    Op.CONCATENATION: movement.concatenation,
    Op.CONDITIONAL: lambda s, *_, **attrs: control.conditional(s, _write, **attrs),
    Op.CONVOLUTION: windows.convolution,
    Op.CUMULATIVE: arithmetic.cumulative,
    Op.DECONVOLUTION: windows.deconvolution,
    Op.DEQUANTIZE: quantization.dequantize,
    Op.DYNAMIC_QUANTIZE: quantization.dynamic_quantize,
    Op.EINSUM: arithmetic.einsum,
    Op.ELEMENTWISE: arithmetic.elementwise,
    Op.FILL: movement.fill,
    Op.GATHER: movement.gather,
    Op.GRID_SAMPLE: windows.grid_sample,
    Op.IDENTITY: lambda s, x: s[x],
    Op.KV_CACHE_UPDATE: attention.kv_cache_update,
    Op.LOOP: lambda s, *_, **attrs: control.loop(s, _write, **attrs),
    Op.LRN: arithmetic.lrn,
    Op.MATRIX_MULTIPLY: arithmetic.matrix_multiply,
    Op.NMS: movement.nms,
    Op.NON_ZERO: lambda s, x: s.add("NonZero", s[x], dtype="int64"),
    Op.NORMALIZATION: arithmetic.normalization,
    Op.ONE_HOT: movement.one_hot,
    Op.PADDING: movement.padding,
    Op.PARAMETRIC_RELU: lambda s, x, slopes: s.add("PRelu", s[x], s[slopes]),
    Op.POOLING: windows.pooling,
    Op.QUANTIZE: quantization.quantize,
    Op.REDUCE: arithmetic.reduce,
    Op.RESIZE: windows.resize,
    Op.REVERSE_SEQUENCE: movement.reverse_sequence,
    Op.ROTARY_EMBEDDING: attention.rotary_embedding,
    Op.SCALE: arithmetic.scale,
    Op.SCATTER: movement.scatter,
    Op.SELECT: lambda s, *inputs: s.add("Where", *map(s.__getitem__, inputs)),
    Op.SHAPE: lambda s, x: s.add("Shape", s[x]),
    Op.SHUFFLE: movement.shuffle,
    Op.SLICE: movement.strided_slice,
    Op.SOFTMAX: arithmetic.softmax,
    Op.SQUEEZE: movement.squeeze,
    Op.TOPK: arithmetic.top_k,
    Op.UNARY: arithmetic.unary,
    Op.UNSQUEEZE: movement.unsqueeze,
}


def as_onnx(graph: Graph, name: str, axes: AxisNames, opset: int | None = None) -> ir.Model:
    if opset is not None and not LOWEST_OPSET <= opset <= onnx.defs.onnx_opset_version():
        raise InputError(f"--opset is from {LOWEST_OPSET} to {onnx.defs.onnx_opset_version()}, not {opset}")
    version = opset or LOWEST_OPSET
    highest = None
    folded: dict[int, Array] = {}
    while True:
        try:
            model = _model(File(attention.with_writable_attention(graph, version), version, folded), name, axes)
        except NeedsOpset as need:
            version = need.version
            highest = need.layer
            # The tensors that were added for attention may be numbered otherwise at that opset.
            folded = {tensor: value for tensor, value in folded.items() if tensor in graph.tensors}
            continue
        if opset is not None and highest:
            raise InputError(
                f"layer {highest.name!r} ({highest.kind}) needs opset {version}, and --opset is {opset}",
                hint="Leave --opset out to get the lowest that serves.",
            )
        return model


def _model(file: File, name: str, axes: AxisNames) -> ir.Model:
    graph = file.graph
    file.value_names |= {*graph.inputs, *graph.outputs}
    inputs = {tensor: ir.Value(name=label) for label, tensor in graph.inputs.items()}
    for label, tensor in graph.inputs.items():
        _declare(inputs[tensor], label, graph, tensor, axes)
    scope = Scope(file, dict(inputs), graph.nodes[0])
    outputs: list[ir.Value] = []
    results = _write(scope, structured(graph), list(graph.outputs.values()))
    for (label, tensor), value in zip(graph.outputs.items(), results, strict=True):
        outputs.append(scope.add("Identity", value) if value.producer() is None or value in outputs else value)
        _declare(outputs[-1], label, graph, tensor, axes)
    imports = {"": file.opset} | ({NVIDIA: 1} if file.uses_nvidia else {})
    whole = ir.Graph(
        list(inputs.values()),
        outputs,
        nodes=scope.nodes,
        initializers=file.initializers,
        opset_imports=imports,
        name=name,
    )
    version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", file.opset)])
    model = ir.Model(whole, ir_version=version, producer_name="tensoracle", producer_version=__version__)
    RemoveUnusedNodesPass()(model)
    share_weights(whole)
    RemoveUnusedNodesPass()(model)
    return model


def _declare(value: ir.Value, name: str, graph: Graph, tensor: int, axes: AxisNames) -> None:
    about = graph.tensors[tensor]
    value.name = name
    value.type = ir.TensorType(onnx_type(about.dtype))
    value.shape = ir.Shape([axes.get((name, axis)) if size < 0 else size for axis, size in enumerate(about.shape)])


def _write(scope: Scope, graph: Graph, wanted: Sequence[int]) -> list[ir.Value]:
    outer = scope.layer
    for node in graph.ancestors(wanted, stop=lambda tensor: tensor in scope.values or scope.is_stored(tensor)):
        scope.layer = node
        start = len(scope.nodes)
        if node.op not in _WRITERS:
            raise scope.refusal("ONNX has no such operator")
        made = _WRITERS[node.op](scope, *node.inputs, **node.attrs)
        for tensor, value in zip(node.outputs, [made] if isinstance(made, ir.Value) else made, strict=True):
            is_bytes = scope.dtype(tensor) == E8M0 and dtype_of(value) == "uint8"
            scope.values[tensor] = value if is_bytes else scope.cast(value, scope.dtype(tensor))
        _name(scope, node, scope.nodes[start:])
    scope.layer = outer
    return [scope[tensor] for tensor in wanted]


def _name(scope: Scope, layer: Node, nodes: Sequence[ir.Node]) -> None:
    """The node that does the layer's work has its name, and the others are called after it."""
    if nodes:
        main = next((node for node in reversed(nodes) if node.op_type not in _INCIDENTAL), nodes[-1])
        main.name = unique(layer.name, scope.file.node_names)

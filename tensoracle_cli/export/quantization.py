"""Writers of Quantize and Dequantize. Only the formats whose scales the engine finds need NVIDIA's own operators."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx_ir import Value

from tensoracle_cli.export.scope import Scope, onnx_type
from tensoracle_cli.ir.grids import E8M0


def quantize(s: Scope, x: int, scale: int, zero: int | None = None, *, axis: int) -> Value:
    codes = s.dtype(s.layer.outputs[0])
    factor, layout = _layout(s, x, scale, axis)
    if "block_size" in layout or codes not in ("int8", "float8_e4m3fn"):
        s.need(21)
        return s.add("QuantizeLinear", s[x], factor, dtype=codes, output_dtype=int(onnx_type(codes)), **layout)
    return s.add("QuantizeLinear", s[x], factor, _zero(s, scale, codes), dtype=codes, **layout)


def dequantize(s: Scope, codes: int, scale: int, zero: int | None = None, *, axis: int) -> Value:
    result = s.dtype(s.layer.outputs[0])
    if s.dtype(scale) == E8M0:  # NVIDIA's operators hold these as bytes.
        stored = s.known(scale)
        factor = s[scale] if stored is None else s.constant(stored.view(np.uint8), name=s.graph.producer[scale].name)
        blocks = _blocks(s, codes, scale) | {"output_dtype": int(onnx_type(result))}
        return s.several("TRT_MXFP8DequantizeLinear", [s[codes], factor], [result], **blocks)[0]
    factor, layout = _layout(s, codes, scale, axis)
    if "block_size" in layout:
        s.need(21)
    has_zero = "block_size" not in layout and s.dtype(codes) == "int8"
    zeros = _zero(s, scale, "int8") if has_zero else None
    return s.add("DequantizeLinear", s[codes], factor, zeros, dtype=s.dtype(scale), **layout)


def dynamic_quantize(
    s: Scope, x: int, outer: int | None = None, *, axis: int, block_size: int, block_shape: Any
) -> Sequence[Value]:
    codes, scales = (s.dtype(tensor) for tensor in s.layer.outputs)
    blocks = _blocks(s, x, s.layer.outputs[1])
    if (codes, scales) == ("float4_e2m1fn", "float8_e4m3fn") and outer is not None:
        s.need(23)
        return s.several(
            "TRT_FP4DynamicQuantize", [s[x], s[outer]], [codes, scales], scale_type=int(onnx_type(scales)), **blocks
        )
    if (codes, scales) == ("float8_e4m3fn", E8M0) and outer is None:
        s.need(19)
        return s.several(
            "TRT_MXFP8DynamicQuantize", [s[x]], [codes, "uint8"], output_dtype=int(onnx_type(codes)), **blocks
        )
    raise s.refusal("only nvfp4's and mxfp8's scales have an operator")


def _layout(s: Scope, x: int, scale: int, axis: int) -> tuple[Value, dict[str, Any]]:
    shape = s.shape(scale)
    if not shape:
        return s[scale], {}
    if all(size == 1 for size in shape) and scale in s.graph.constants:
        return s.constant(np.reshape(np.asarray(s.known(scale)), ())), {}
    if len(shape) == 1 and (len(s.shape(x)) > 1 or shape == s.shape(x)):
        return s[scale], {"axis": axis % len(s.shape(x))}
    return s[scale], _blocks(s, x, scale)


def _blocks(s: Scope, x: int, scale: int) -> dict[str, Any]:
    pairs = list(enumerate(zip(s.shape(x), s.shape(scale), strict=True)))
    cut = [(axis, -(-size // count)) for axis, (size, count) in pairs if size != count and min(size, count) > 0]
    if len(cut) != 1:
        raise s.refusal("ONNX's blocks lie along one axis")
    return {"axis": cut[0][0], "block_size": cut[0][1]}


def _zero(s: Scope, scale: int, codes: str) -> Value:
    """Below opset 21 it is what gives the codes their type."""
    return s.constant(np.zeros(s.shape(scale) if np.prod(s.shape(scale)) > 1 else ()), codes)

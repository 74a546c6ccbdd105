"""onnxruntime's MatMulNBits, as standard ONNX: int4 codes in blocks, a DequantizeLinear and a MatMul."""

from functools import partial
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from tensoracle_cli.arrays import Array, numpy_dtype
from tensoracle_cli.errors import UnsupportedError
from tensoracle_cli.sources.onnx.editing import Editor, Patch, given

_DOMAIN = "com.microsoft"
_INT4_MIDDLE = 8


class _Packed(NamedTuple):
    """A weight is scale * (code - zero)."""

    codes: Array  # N x K, unsigned.
    scales: Array  # N x blocks
    zeros: Array  # N x blocks
    blocks: Array  # K: the block of each column.


def unpack_matmuls(editor: Editor, *, as_floats: bool) -> None:
    """Rewrite each MatMulNBits. With `as_floats`, for a file that is to be widened, the weights are multiplied out."""
    if editor.rewrite(partial(_unpack, as_floats=as_floats), ["MatMulNBits"], domain=_DOMAIN):
        editor.drop_unread_initializers()


def _unpack(patch: Patch, *, as_floats: bool) -> None:
    node = patch.node
    packed = _read(patch)
    is_int4 = patch.attribute("bits", 4) == 4 and not given(node, 4)
    if is_int4 and not as_floats and patch.attribute("K") % patch.attribute("block_size") == 0:
        y = _in_int4(patch, packed)
    else:
        scales, zeros = (each.astype(np.float32)[:, packed.blocks] for each in (packed.scales, packed.zeros))
        weights = ((packed.codes - zeros) * scales).astype(packed.scales.dtype)
        y = _product(patch, patch.initializer("weights", weights.T))
    if given(node, 5):
        patch.add("Add", y, node.input[5], to_be=node.output[0])
    else:
        patch.add("Identity", y, to_be=node.output[0])


def _product(patch: Patch, weights: str) -> str:
    """The matmul that takes the node's name."""
    y = patch.add("MatMul", patch.node.input[0], weights)
    patch.nodes[-1].name = patch.name
    return y


def _in_int4(patch: Patch, packed: _Packed) -> str:
    """TensorRT takes only positive scales and no zero point. What is left over multiplies each block's sum of x."""
    x = patch.node.input[0]
    block = patch.attribute("block_size")
    scales = packed.scales.astype(np.float32)
    signed = packed.codes.astype(np.int8) - _INT4_MIDDLE
    # int4 has no +8, so under a negative scale -code is written as (-code - 1) + 1.
    codes = np.where(scales[:, packed.blocks] < 0, ~signed, signed) * (scales[:, packed.blocks] != 0)
    offsets = scales * (_INT4_MIDDLE - packed.zeros.astype(np.float32)) + np.maximum(-scales, 0)
    stored_codes = patch.initializer("codes", codes.astype(numpy_dtype("int4")))
    weights = _dequantized(patch, stored_codes, np.where(scales == 0, 1, np.abs(scales)).astype(packed.scales.dtype))
    y = _product(patch, patch.add("Transpose", weights, perm=[1, 0]))
    if not offsets.any():
        return y
    leading = patch.add("Slice", patch.add("Shape", x), patch.constant([0]), patch.constant([-1]))
    in_blocks = patch.add("Reshape", x, patch.add("Concat", leading, patch.constant([scales.shape[1], block]), axis=0))
    sums = patch.add("ReduceSum", in_blocks, axes=[-1], keepdims=0)
    stored_offsets = patch.initializer("offsets", offsets.T.astype(packed.scales.dtype))
    return patch.add("Add", y, patch.add("MatMul", sums, stored_offsets))


def _dequantized(patch: Patch, codes: str, scales: Array) -> str:
    """TensorRT-RTX has no kernel on sm90 for int4 with fp32 scales. Those multiply the codes afterwards."""
    block = patch.attribute("block_size")
    first = np.ones(scales.shape, np.float16) if scales.dtype == np.float32 else scales
    weights = patch.add("DequantizeLinear", codes, patch.initializer("scales", first), axis=1, block_size=block)
    if first is scales:
        return weights
    weights = patch.add("Cast", weights, to=TensorProto.FLOAT)
    in_blocks = patch.add("Reshape", weights, patch.constant([*scales.shape, block]))
    scaled = patch.add("Mul", in_blocks, patch.initializer("fp32_scales", scales[..., None]))
    return patch.add("Reshape", scaled, patch.constant([len(scales), -1]))


def _read(patch: Patch) -> _Packed:
    node = patch.node
    depth, width, block = (patch.attribute(name) for name in ("K", "N", "block_size"))
    bits = patch.attribute("bits", 4)
    stored = {position: patch.editor.value(node.input[position]) for position in range(1, 5) if given(node, position)}
    arrays = {position: array for position, array in stored.items() if array is not None}
    if len(arrays) < max(len(stored), 2) or bits not in (2, 4, 8):
        raise UnsupportedError(
            f"{patch.editor.path} cannot be read at node {patch.name!r} (MatMulNBits): "
            "its weights are not stored in the file as 2, 4 or 8 bits",
            hint="Give the model from before it was quantized.",
        )
    scales = arrays[2].reshape(width, -1)
    zeros = arrays.get(3, np.full(scales.shape, 1 << bits - 1)).reshape(width, -1)
    if zeros.dtype == np.uint8:
        zeros = _unpacked(zeros, bits)[:, : scales.shape[1]]
    codes = _unpacked(arrays[1].reshape(width, -1), bits)[:, :depth]
    return _Packed(codes, scales, zeros, arrays.get(4, np.arange(depth) // block)[:depth])


def _unpacked(packed: Array, bits: int) -> Array:
    """The first code of each byte is in its lowest bits."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return (packed[..., None] >> shifts & (1 << bits) - 1).reshape(len(packed), -1)

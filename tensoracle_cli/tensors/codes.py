"""A quantized checkpoint's weights: codes, with scales beside them."""

import math

import numpy as np

from tensoracle_cli.arrays import Array
from tensoracle_cli.declaration import Shape, format_shape
from tensoracle_cli.errors import InputError
from tensoracle_cli.tensors.quantization_config import declared_blocks
from tensoracle_cli.tensors.weights import Weights

CODE_TYPES = ("int8", "uint8", "float8_e4m3fn", "float8_e5m2")
_ACTIVATION_SCALES = ("input_scale", "output_scale", ".k_scale", ".v_scale")
_USUAL_BLOCK = 128


def decoded(weights: Weights, key: str) -> Array:
    """The tensor's values as fp32, with its scales multiplied out where it holds codes."""
    values = weights[key].astype(np.float32, copy=False)
    stored = weights.stored[key]
    layer = key.removesuffix(".weight")
    if stored.dtype not in CODE_TYPES:
        return values
    # Despite its name, a scale_inv multiplies too.
    name = next((name for name in (f"{layer}.weight_scale", f"{key}_scale_inv") if name in weights), None)
    if name is None and stored.dtype.startswith("float"):
        _require_no_unknown_scale(weights, key, layer)
        return values
    shifted = any(weights[each].any() for each in [f"{layer}.weight_zero_point"] if each in weights)
    further = any(f"{layer}.{kind}" in weights for kind in ("pre_quant_scale", "weight_scale_2", "weight_g_idx"))
    if name is None or stored.dtype == "uint8" or shifted or further or weights[name].dtype.kind != "f":
        raise InputError(
            f"{key} contains {stored.dtype} codes, and not with a float weight_scale alone",
            hint="Packed, shifted and smoothed weights are not read. Use the unquantized checkpoint.",
        )
    scale = weights[name].astype(np.float32)
    if scale.size == 1 or is_by_rows(scale.shape, len(values)):
        return values * scale.reshape(-1, *[1] * (values.ndim - 1))
    block = _block(name, scale.shape, values.shape, declared_blocks(stored))
    if block is None:
        return values * scale.reshape(-1, 1)
    rows, columns = (np.arange(size) // step for size, step in zip(values.shape, block, strict=True))
    return values * scale[np.ix_(rows, columns)]


def is_by_rows(scale: Shape, rows: int) -> bool:
    return scale[:1] == (rows,) and math.prod(scale) == rows


def _block(name: str, scale: Shape, weight: Shape, declared: list[Shape]) -> Shape | None:
    """How many rows and columns share a scale. None where they are scales for each row, laid on their side."""

    def fits(block: Shape) -> bool:
        return tuple(-(-size // step) for size, step in zip(weight, block, strict=True)) == scale

    found: list[Shape | None] = []
    if len(scale) == len(weight) == 2 and declared:
        found += [block for block in declared if fits(block)]
    elif len(scale) == len(weight) == 2:
        usual = (_USUAL_BLOCK,) * 2
        if fits(usual) and (name.endswith("_inv") or not any(size % _USUAL_BLOCK for size in weight)):
            return usual
        found += [(rows, columns) for rows in _steps(weight[0], scale[0]) for columns in _steps(weight[1], scale[1])]
        if scale == (1, weight[0]):
            found.append(None)
    if len(set(found)) != 1:
        problem = "could be laid out in more than one way over" if found else "does not fit"
        raise InputError(
            f"{name} has the shape {format_shape(scale)}, which {problem} weights of {format_shape(weight)}",
            hint="A scale is for the tensor, for each row, or for each block. The config.json beside the weights "
            "gives a block as quantization_config.weight_block_size.",
        )
    return found[0]


def _steps(size: int, count: int) -> set[int]:
    """The lengths of block that cut an axis into so many: equal ones, or a power of two with a shorter last one."""
    if count <= 1:
        return {size} if count else set()
    even = {size // count} if size % count == 0 else set()
    return even | {1 << power for power in range(size.bit_length()) if -(-size >> power) == count}


def _require_no_unknown_scale(weights: Weights, key: str, layer: str) -> None:
    """fp8 values may be weights as they are. Beside a scale of another name, they are codes."""
    beside = (name for name in weights if name.startswith((f"{layer}.", f"{layer}_", key)) and name != key)
    for name in beside:
        part = name.removeprefix(layer).lower()
        if ("scal" in part or "amax" in part) and not part.endswith(_ACTIVATION_SCALES):
            raise InputError(
                f"{key} contains fp8 codes, and {name} looks like their scale, in a form that is not read",
                hint=f"If it multiplies the codes, call it {layer}.weight_scale. Or use the unquantized checkpoint.",
            )

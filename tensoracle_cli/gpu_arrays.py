"""The few steps that CuPy has no function for. Importing this imports CuPy."""

from functools import cache
from typing import Any, NamedTuple

import cupy
import numpy as np

from tensoracle_cli.dtypes import LARGEST, QUANTIZED_RANGE

_INFINITY_BITS = 0x7F800000
_ALL_BITS = 0x7FFFFFFF


class _Grid(NamedTuple):
    """The values of a type: steps of `relative_step` times a value's power of two, and at least `least_step`."""

    relative_step: float
    least_step: float


GRIDS = {
    "float16": _Grid(2.0**-10, 2.0**-24),
    "float8_e4m3fn": _Grid(2.0**-3, 2.0**-9),
    "float4_e2m1fn": _Grid(2.0**-1, 2.0**-1),
    **dict.fromkeys(("int8", "uint8", "int4"), _Grid(0.0, 1.0)),
}

# Each step is a power of two, so the division is exact, and rintf rounds half to even.
_NEAREST = """
__device__ float nearest(float x, float relative_step, float least_step) {
    float power = __uint_as_float(__float_as_uint(x) & 0x7f800000u);
    float step = fmaxf(power * relative_step, least_step);
    return isfinite(x) ? rintf(x / step) * step : x;
}
"""


@cache
def _kernel(name: str, inputs: str, outputs: str, body: str) -> Any:
    return cupy.ElementwiseKernel(inputs, outputs, body, name, preamble=_NEAREST)


def round_to(x: Any, dtype: str) -> Any:
    """Round float32 to bf16, or to a float type in GRIDS. fp16 and bf16 overflow to infinity."""
    if dtype == "bfloat16":  # By its bits, as CuPy's arithmetic flushes float32's subnormals, and bf16 has those.
        body = """
            unsigned int bits = __float_as_uint(x);
            y = isnan(x) ? x : __uint_as_float((bits + 0x7fffu + ((bits >> 16) & 1u)) & 0xffff0000u);
        """
        return _kernel("round_to_bf16", "float32 x", "float32 y", body)(x)
    body = """
        float value = nearest(x, relative_step, least_step);
        y = fabsf(value) > largest ? copysignf(__uint_as_float(0x7f800000u), value) : value;
    """
    inputs = "float32 x, float32 relative_step, float32 least_step, float32 largest"
    return _kernel("round_to", inputs, "float32 y", body)(x, *_floats(*GRIDS[dtype], LARGEST.get(dtype, np.inf)))


def largest_magnitude(x: Any, at_least: float, *, only_finite: bool) -> float:
    """The bits of a float32's magnitude order as the magnitudes do, with NaN last."""
    body = """
        unsigned int bits = __float_as_uint(x) & 0x7fffffffu;
        if (bits > lowest && bits <= highest && bits > peak[0]) atomicMax(&peak[0], bits);
    """
    peak = cupy.zeros(1, np.uint32)
    lowest = np.float32(at_least).view(np.uint32)
    highest = np.uint32(_INFINITY_BITS - 1 if only_finite else _ALL_BITS)
    inputs = "float32 x, uint32 lowest, uint32 highest"
    _kernel("largest_magnitude", inputs, "raw uint32 peak", body)(x, lowest, highest, peak)
    return float(np.maximum(peak.get(), lowest).view(np.float32)[0])


def round_in_turn(targets: Any, errors: Any, steps: Any, shares: Any, dtype: str) -> Any:
    """`gptq._round_in_turn`, with a thread for each output channel in place of ten launches for each row."""
    body = """
        for (int k = 0; k < rows; k++) {
            long long at = (long long)k * width + i;
            float carried = 0;
            for (int j = 0; j < k; j++) carried += shares[k * rows + j] * errors[(long long)j * width + i];
            float ratio = fminf(fmaxf((targets[at] + carried) / steps[at], low), high);
            codes[at] = nearest(ratio, relative_step, least_step);
            errors[at] -= codes[at] * steps[at];
        }
    """
    inputs = (
        "raw float32 targets, raw float32 steps, raw float32 shares, int32 rows, int32 width, "
        "float32 low, float32 high, float32 relative_step, float32 least_step"
    )
    kernel = _kernel("round_in_turn", inputs, "raw float32 errors, raw float32 codes", body)
    rows, width = targets.shape
    arrays = [cupy.ascontiguousarray(each) for each in (targets, steps, shares)]
    codes = cupy.empty_like(arrays[0])
    grid = _floats(*QUANTIZED_RANGE[dtype], *GRIDS[dtype])
    kernel(*arrays, np.int32(rows), np.int32(width), *grid, errors, codes, size=width)
    return codes


def _floats(*values: float) -> list[np.float32]:
    return list(map(np.float32, values))

"""How a format rounds the input of a product. The passes build these layers, and fitting evaluates the same ones."""

from typing import NamedTuple

from tensoracle_cli.arrays import Array, beside
from tensoracle_cli.dtypes import SMALLEST_NORMAL, largest_code
from tensoracle_cli.ir.graph import Graph, Node, TensorInfo
from tensoracle_cli.ir.operators import Binary, Op, Reduction, Unary
from tensoracle_cli.ir.precision import Calibration, Format
from tensoracle_cli.ir.rewriter import Builder, Rewriter
from tensoracle_cli.oracle.backend import Backend
from tensoracle_cli.oracle.evaluate import Oracle


class QuantizedInput(NamedTuple):
    values: int  # After a Q/DQ pair.
    row_scales: int | None = None  # Each row has been divided by its own. They must multiply the product.


def quantize_input(build: Builder, x: int, format: Format, scale: float | None, *, has_rows: bool) -> QuantizedInput:
    """Add the layers that round x. `scale` is the stored one, where the format takes one."""
    codes = format.codes or ""
    if format.blocks and format.blocks.of_input:
        outer = None if scale is None else build.constant("input_scale", scale, build.dtype(x))
        quantized = build.quantize_blocks(x, outer, codes, format.blocks)
        return QuantizedInput(dequantize_blocks(build, "input", *quantized, outer, build.dtype(x)))
    if format.calibration is Calibration.NONE:
        return QuantizedInput(x)
    if format.calibration is Calibration.FOR_CONVOLUTIONS and has_rows:
        # The floor keeps a row of zeros from 0 / 0. After the reduction it would cost a fusion.
        floor = build.like("row_floor", SMALLEST_NORMAL.get(build.dtype(x), 2.0**-100), x)
        sizes = build.binary("row_floor", Binary.MAX, build.unary("row_abs", Unary.ABS, x), floor)
        peaks = build.reduce("row_peaks", Reduction.MAX, sizes, [-1], keep=True)
        units = build.binary("row_unit", Binary.DIV, x, peaks)
        return QuantizedInput(through_a_pair(build, units, 1 / largest_code(codes), codes), peaks)
    assert scale is not None
    return QuantizedInput(through_a_pair(build, x, scale, codes))


def dequantize_blocks(build: Builder, role: str, codes: int, scales: int, outer: int | None, dtype: str) -> int:
    """Dequantize blocks along the last axis. `outer` is the scale of their scales."""
    if outer is not None:
        scales = build.dequantize(f"{role}_scales", scales, outer)
    return build.dequantize(role, codes, scales, len(build.shape(codes)) - 1, dtype)


def through_a_pair(build: Builder, x: int, scale: float, codes: str) -> int:
    """Add a Q/DQ pair. Its scale has the type of x: a wider one, or a cast beside the pair, costs 1.5 to 3 times."""
    factor = build.constant("input_scale", scale, build.dtype(x))
    return build.dequantize("input", build.quantize("input", x, factor, codes), factor)


def rounded_input(x: Array, format: Format, scale: float | None, *, has_rows: bool, backend: Backend) -> Array:
    """The values that a product in this format takes x for, from the oracle."""
    layer = Node(0, "product", Op.IDENTITY, (0,), (1,))
    tensors = dict.fromkeys((0, 1), TensorInfo("float32", x.shape))
    rewriter = Rewriter(Graph((layer,), tensors, {"x": 0}, {"rounded": 1}))
    build = rewriter.at(layer)
    values, row_scales = quantize_input(build, 0, format, scale, has_rows=has_rows)
    rewriter.outputs["rounded"] = (
        values if row_scales is None else build.binary("rows", Binary.PROD, values, row_scales)
    )
    if values == 0:
        return x
    oracle = Oracle(rewriter.finish(), backend=backend)
    return beside(x, oracle.run({"x": x})["rounded"])

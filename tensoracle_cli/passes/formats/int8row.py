"""int8row: int8 with a scale for each row of the activation, computed in the engine."""

from dataclasses import replace
from typing import TYPE_CHECKING

from tensoracle_cli.ir.operators import Binary
from tensoracle_cli.ir.precision import Calibration
from tensoracle_cli.passes.formats import int8

if TYPE_CHECKING:
    from tensoracle_cli.passes.site import Site


def lower(site: "Site") -> int:
    if not site.product.is_matmul:  # A convolution has no rows.
        return int8.lower(site)
    x, peaks = site.input_by_rows()
    return site.build.binary("row_scales", Binary.PROD, site.product_by_channels(x), peaks)


FORMAT = replace(
    int8.FORMAT, name="int8row", scales_of="int8", calibration=Calibration.FOR_CONVOLUTIONS, lower=lower, released=False
)

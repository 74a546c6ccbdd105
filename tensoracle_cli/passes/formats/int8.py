"""int8: one stored scale for the activation, and one scale for each output channel of the weights."""

from typing import TYPE_CHECKING

from tensoracle_cli.ir.precision import Calibration, Format

if TYPE_CHECKING:
    from tensoracle_cli.passes.site import Site


def lower(site: "Site") -> int:
    return site.product_by_channels(site.input_at_stored_scale())


FORMAT = Format(
    name="int8",
    codes="int8",
    first_sm=75,
    calibration=Calibration.NEEDED,
    smooths=True,
    convolutions=True,
    released=True,
    lower=lower,
)

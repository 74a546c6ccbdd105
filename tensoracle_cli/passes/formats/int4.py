"""int4: the weights alone, in blocks along K."""

from typing import TYPE_CHECKING

from tensoracle_cli.dtypes import largest_code
from tensoracle_cli.ir.precision import Float, Format
from tensoracle_cli.ir.products import Product
from tensoracle_cli.ir.reasons import Note, Reason, because

if TYPE_CHECKING:
    from tensoracle_cli.passes.site import Site

BLOCKS = (64, 32, 16)  # The first that divides K is used.


def obstacle(product: Product) -> Note | None:
    uneven = product.depth % BLOCKS[-1]
    return because(Reason.UNEVEN_DEPTH, depth=product.depth, multiple=BLOCKS[-1]) if uneven else None


def lower(site: "Site") -> int:
    block = next(size for size in BLOCKS if site.product.depth % size == 0)
    blocks = site.weights.reshape(len(site.weights), -1, block)
    # With fp32 scales the matmul builds, but on sm90 has no kernel to run it.
    floats = Float.FP16 if site.floats is Float.FP32 else site.floats
    scales = site.storable(abs(blocks).max(-1) / largest_code("int4"), floats)
    weights = site.dequantized(site.codes(blocks / scales[..., None]), scales, floats, axis=1)
    return site.multiply(site.x, site.build.cast("weight_to_fp32", weights, site.floats.dtype))


FORMAT = Format(name="int4", codes="int4", first_sm=80, released=True, lower=lower, obstacle=obstacle)

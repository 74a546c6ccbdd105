"""Scales from the range of each activation."""

from collections.abc import Sequence

import numpy as np

from tensoracle_cli.arrays import is_finite
from tensoracle_cli.cache.work import Item
from tensoracle_cli.ir.precision import Format
from tensoracle_cli.ir.products import Product
from tensoracle_cli.ir.rounding import scale_for
from tensoracle_cli.quantization import pairs
from tensoracle_cli.quantization.calibration.fitting import input_scale
from tensoracle_cli.quantization.calibration.found import FoundScales
from tensoracle_cli.quantization.calibration.observing import Observer
from tensoracle_cli.quantization.calibration.ranges import Magnitudes
from tensoracle_cli.quantization.weights import weights_of


def by_ranges(
    observer: Observer,
    products: Sequence[Product],
    formats: Sequence[Format],
    method: str,
    percentile: float,
    *,
    weight_scales: bool,
) -> FoundScales:
    seen = _magnitudes(observer, products, has_histogram=method != "max")
    observer.require_mask_fitted()
    found = FoundScales(observer.listener)
    for product in products:
        magnitudes = seen[product.data]
        found.note(product, magnitudes.peak)
        for each in formats:  # Blocks have scales of their own, which clipping could only spoil.
            limit = magnitudes.limit(each.codes or "", "max" if each.blocks else method, percentile)
            found.clip(product, each, limit, each.name)
            if weight_scales:
                scale = scale_for(np.abs(weights_of(product)).max().reshape(1), each.codes or "")
                found.add(f"{each.name}.{product.node.name}.weight_scale", scale)
    add_pair_scales(found, observer, formats, method, percentile)
    return found


def add_pair_scales(
    found: FoundScales, observer: Observer, formats: Sequence[Format], method: str, percentile: float
) -> None:
    """The scales that `--lowering pairs=fused` needs beside the products'."""
    format = next((each for each in formats if each.codes == pairs.CODES), None)
    sites = list(pairs.pair_sites(observer.graph))
    if format is None or not sites:
        return
    work = observer.work("statistics")
    key = ["pairs", method, percentile]
    item = work.load(key)
    if item is None:
        seen = {site.tensor: Magnitudes(has_histogram=method != "max") for site in sites}
        for tensor, x in observer.values_of(seen, "calibrating the skips"):
            if is_finite(x):
                seen[tensor].add(x)
        item = Item({}, [seen[site.tensor].limit(pairs.CODES, method, percentile) for site in sites])
        work.save(key, item)
    for site, limit in zip(sites, item.facts, strict=True):
        found.add(site.scale_key, input_scale(format, limit))


def _magnitudes(observer: Observer, products: Sequence[Product], *, has_histogram: bool) -> dict[int, Magnitudes]:
    """The magnitudes of each tensor that the products read."""
    readers = {product.data: product for product in products}
    seen = {tensor: Magnitudes(has_histogram=has_histogram) for tensor in readers}
    work = observer.work("statistics")
    key = ["magnitudes", [product.node.index for product in readers.values()], has_histogram]
    if item := work.load(key):
        observer.mask_has_fitted |= item.facts["mask_has_fitted"]
        for (tensor, magnitudes), peak in zip(seen.items(), item.facts["peaks"], strict=True):
            magnitudes.peak = peak
            magnitudes.counts = item.arrays[str(tensor)]
        return seen
    for product, x in observer.activations(list(readers.values()), "calibrating"):
        seen[product.data].add(x)
    facts = {"peaks": [each.peak for each in seen.values()], "mask_has_fitted": observer.mask_has_fitted}
    work.save(key, Item({str(tensor): each.counts for tensor, each in seen.items()}, facts))
    return seen

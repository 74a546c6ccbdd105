"""Stored scales: reading them from the WEIGHTS, and writing what `calibrate` found."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tensoracle_cli.arrays import Array
from tensoracle_cli.declaration import format_shape
from tensoracle_cli.dtypes import largest_code
from tensoracle_cli.errors import InputError, Origin
from tensoracle_cli.ir.precision import Format
from tensoracle_cli.ir.products import Product
from tensoracle_cli.passes.provenance import mismatch
from tensoracle_cli.tensors.weights import Weights
from tensoracle_cli.tensors.write import write_safetensors

FORMAT = 1
METADATA_KEY = "tensoracle.scales"


def write_scales(path: Path, scales: Mapping[str, Array], made_for: Mapping[str, str], method: str) -> None:
    about = {"format": FORMAT, "method": method, "made_for": made_for}
    write_safetensors(path, scales, {METADATA_KEY: json.dumps(about)})


def checked_scale(key: str, values: Array, origin: Origin | None = None) -> Array:
    with np.errstate(over="ignore"):
        scale = values.astype(np.float32)
    bad = ~(np.isfinite(scale) & (scale > 0))
    if bad.any() or not scale.size:
        raise InputError(
            f"the scale {key!r} must be positive and finite, but holds {scale[bad][:1].tolist() or 'nothing'}",
            origin=origin,
        )
    return scale


class LayerScales(NamedTuple):
    """The stored scales of one product."""

    input: float | None = None
    weights: Array | None = None  # One, or one for each output channel.


class Scales:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._used: dict[Path, list[str]] = {}
        self._untagged: set[str] = set()

    def of_input(self, format: Format, product: Product) -> float | None:
        key, scale = self._find(format, product.node.name, "input_scale")
        if scale is not None and scale.size != 1:
            raise InputError(
                f"the scale {key!r} has shape {format_shape(scale.shape)}, but an activation takes one value"
            )
        return None if scale is None else scale.item()

    def of_weights(self, format: Format, product: Product) -> Array | None:
        key, scale = self._find(format, product.node.name, "weight_scale")
        if scale is not None and scale.size != 1 and scale.squeeze().shape != (product.width,):
            raise InputError(
                f"the scale {key!r} has shape {format_shape(scale.shape)}, but the weights have shape "
                f"{format_shape(product.weight_shape)} and take 1 or {product.width} scales"
            )
        return None if scale is None else scale.reshape(-1)

    def _find(self, format: Format, layer: str, kind: str) -> tuple[str, Array | None]:
        """Our name first, then Model Optimizer's, which does not say what format it is for."""
        ours, theirs = f"{format.scales_name}.{layer}.{kind}", f"{layer}.{kind}"
        key = ours if ours in self._weights else theirs
        if key not in self._weights:
            return key, None
        self._used.setdefault(self._weights.stored[key].path, []).append(layer)
        scale = checked_scale(key, self._weights[key])
        if key == theirs and format.codes:
            # It is max|x| over the largest code, and quantized weights beside it tell which code that is.
            stored = self._weights.stored.get(f"{layer}.weight")
            if stored and stored.dtype in ("int8", "float8_e4m3fn"):
                return key, scale * np.float32(largest_code(stored.dtype) / largest_code(format.codes))
            self._untagged.add(format.scales_name)
        return key, scale

    def warnings(self, now: Callable[[], Mapping[str, str]]) -> list[str]:
        """`now` hashes every weight, so it is called only for a file that has digests to compare."""
        found = [
            f"the scales' names do not say what precision they are for; they were taken as {name}"
            for name in sorted(self._untagged)
        ]
        for file in self._weights.files:
            if file.path in self._used and METADATA_KEY in file.metadata:
                made_for = _made_for(file.path, file.metadata[METADATA_KEY])
                found.append(mismatch(file.path, made_for, now(), self._used[file.path], "calibrate") or "")
        return list(filter(None, found))


def _made_for(path: Path, text: str) -> dict[str, str]:
    try:
        about = json.loads(text)
        version, made_for = about["format"], dict(about["made_for"])
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError(f"{path} has damaged metadata", hint="Run `tensoracle calibrate` again.") from None
    if version != FORMAT:
        raise InputError(f"{path} has format {version!r}, not {FORMAT}", hint="Upgrade tensoracle.")
    return made_for

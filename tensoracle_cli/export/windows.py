"""Writers of the layers that slide a window, or interpolate."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx_ir import Value

from tensoracle_cli.export.scope import Scope

Dims = Sequence[int]


def _window(s: Scope, x: int, kernel: Dims, attrs: dict[str, Any]) -> dict[str, Any]:
    if len(s.shape(x)) != len(kernel) + 2:
        raise s.refusal("ONNX takes one batch axis and one of channels")
    found: dict[str, Any] = {"kernel_shape": list(kernel), "strides": list(attrs["stride_nd"])}
    if attrs["padding_mode"].startswith("SAME"):
        return found | {"auto_pad": attrs["padding_mode"]}
    # Rounding up is more padding, since ONNX's ceil mode would drop a window that TensorRT's keeps.
    more = np.subtract(attrs["stride_nd"], 1) * (attrs["padding_mode"] == "EXPLICIT_ROUND_UP")
    return found | {"pads": [*attrs["pre_padding"], *np.add(attrs["post_padding"], more).tolist()]}


def _weights(s: Scope, x: int, tensor: int | None, role: str, shape: Dims) -> Value | None:
    if tensor is not None:
        return s[tensor]
    values = s.layer.attrs[role]
    return (
        None
        if values is None
        else s.constant(np.asarray(values).reshape(shape), s.dtype(x), name=f"{s.layer.name}:{role}")
    )


def convolution(s: Scope, x: int, kernel_in: int | None = None, bias_in: int | None = None, /, **attrs: Any) -> Value:
    sizes = attrs["kernel_size_nd"]
    kernel = _weights(s, x, kernel_in, "kernel", (attrs["num_output_maps"], -1, *sizes))
    options = _window(s, x, sizes, attrs)
    options |= {"dilations": list(attrs["dilation_nd"]), "group": attrs["num_groups"]}
    if min(options.get("pads", [0])) < 0:
        raise s.refusal("ONNX has no negative padding")
    return s.add("Conv", s[x], kernel, _weights(s, x, bias_in, "bias", [-1]), **options)


def deconvolution(s: Scope, x: int, kernel_in: int | None = None, bias_in: int | None = None, /, **attrs: Any) -> Value:
    sizes = attrs["kernel_size_nd"]
    groups = attrs["num_groups"]
    mode = attrs["padding_mode"]
    kernel = _weights(s, x, kernel_in, "kernel", (-1, attrs["num_output_maps"] // groups, *sizes))
    before = np.array(attrs["pre_padding"])
    after = np.array(attrs["post_padding"])
    if mode.startswith("SAME"):
        total = np.maximum(np.multiply(attrs["dilation_nd"], np.subtract(sizes, 1)) + 1 - attrs["stride_nd"], 0)
        before = (total + (mode == "SAME_LOWER")) // 2
        after = total - before
    if before.min() < 0 or (-after >= attrs["stride_nd"]).any():
        raise s.refusal("ONNX has no negative padding")
    options = _window(s, x, sizes, attrs | {"padding_mode": "EXPLICIT_ROUND_DOWN"})
    options |= {"pads": [*before.tolist(), *after.clip(0).tolist()], "output_padding": (-after).clip(0).tolist()}
    bias = _weights(s, x, bias_in, "bias", [-1])
    return s.add("ConvTranspose", s[x], kernel, bias, dilations=list(attrs["dilation_nd"]), group=groups, **options)


def pooling(s: Scope, x: int, **attrs: Any) -> Value:
    options = _window(s, x, attrs["window_size_nd"], attrs)
    blend = attrs["blend_factor"]
    if any(pad >= size for pad, size in zip(options.get("pads", ()), options["kernel_shape"] * 2, strict=False)):
        raise s.refusal("a window may lie wholly in its padding")
    if attrs["type"] == "MAX":
        return s.add("MaxPool", s[x], **options)
    mean = s.add("AveragePool", s[x], count_include_pad=int(not attrs["average_count_excludes_padding"]), **options)
    if attrs["type"] == "AVERAGE":
        return mean
    largest = s.add("Mul", s.add("MaxPool", s[x], **options), s.like(1 - blend, mean))
    return s.add("Add", largest, s.add("Mul", mean, s.like(blend, mean)))


def resize(s: Scope, x: int, sizes: int | None = None, **attrs: Any) -> Value:
    """Write a Resize node.

    By sizes, unless the scales are whole: TensorRT samples by the ratio of the sizes, and ONNX by the scale.
    """
    transformation = attrs["coordinate_transformation"].lower()
    if transformation == "half_pixel" and attrs["selector_for_single_pixel"] == "UPPER":
        transformation = "pytorch_half_pixel"
    rounding = attrs["nearest_rounding"].lower()
    options = {
        "mode": attrs["resize_mode"].lower(),
        "coordinate_transformation_mode": transformation,
        "nearest_mode": {"half_up": "round_prefer_ceil", "half_down": "round_prefer_floor"}.get(rounding, rounding),
        "cubic_coeff_a": attrs["cubic_coeff"],
        "exclude_outside": int(attrs["exclude_outside"] and attrs["resize_mode"] == "CUBIC"),
    }
    scales = attrs["scales"] if sizes is None else None
    if scales and not np.mod(scales, 1).any():
        return s.add("Resize", s[x], None, s.constant(scales, "float32"), **options)
    if scales:
        scaled = s.add("Mul", s.cast(s.add("Shape", s[x]), "float32"), s.constant(scales, "float32"))
        made = s.shape(s.layer.outputs[0])
        wanted = s.cast(s.add("Floor", scaled), "int64") if -1 in made else s.constant(made, "int64")
    else:
        wanted = s.integers(sizes, attrs["shape"])
    return s.add("Resize", s[x], None, None, wanted, **options)


def grid_sample(
    s: Scope, x: int, grid: int, *, align_corners: bool, interpolation_mode: str, sample_mode: str
) -> Value:
    s.need(20 if len(s.shape(x)) != 4 else 0)
    mode = "bi" * (s.file.opset < 20 and interpolation_mode != "NEAREST") + interpolation_mode.lower()
    padding = {"FILL": "zeros", "CLAMP": "border", "REFLECT": "reflection"}[sample_mode]
    return s.add("GridSample", s[x], s[grid], align_corners=int(align_corners), mode=mode, padding_mode=padding)

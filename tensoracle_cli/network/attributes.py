"""Each layer type's Python class, and the attributes that say what it computes."""

from typing import Any

from tensoracle_cli.ir.operators import WEIGHT_ATTRIBUTES
from tensoracle_cli.network.memory import values_of

_WINDOW = "padding_mode pre_padding post_padding stride_nd"
_CONVOLUTION = f"{_WINDOW} dilation_nd kernel_size_nd num_groups num_output_maps kernel@1 bias@2"

# `name@k`: input k takes this attribute's place where it is set, and the getter may then not be called.
LAYERS = {
    "ACTIVATION": ("IActivationLayer", "type alpha beta"),
    "ASSERTION": ("IAssertionLayer", "message"),
    "ATTENTION_INPUT": ("IAttentionInputLayer", ""),
    "ATTENTION_OUTPUT": ("IAttentionOutputLayer", ""),
    "CONCATENATION": ("IConcatenationLayer", "axis"),
    "CONDITION": ("IConditionLayer", ""),
    "CONDITIONAL_INPUT": ("IIfConditionalInputLayer", ""),
    "CONDITIONAL_OUTPUT": ("IIfConditionalOutputLayer", ""),
    "CONSTANT": ("IConstantLayer", "shape weights"),
    "CONVOLUTION": ("IConvolutionLayer", _CONVOLUTION),
    "CUMULATIVE": ("ICumulativeLayer", "op exclusive reverse"),
    "DECONVOLUTION": ("IDeconvolutionLayer", _CONVOLUTION),
    "DEQUANTIZE": ("IDequantizeLayer", "axis"),
    "DYNAMIC_QUANTIZE": ("IDynamicQuantizeLayer", "axis block_size block_shape"),
    "EINSUM": ("IEinsumLayer", "equation"),
    "ELEMENTWISE": ("IElementWiseLayer", "op"),
    "FILL": ("IFillLayer", "operation shape@0 alpha@1 beta@2"),
    "GATHER": ("IGatherLayer", "axis mode num_elementwise_dims"),
    "GRID_SAMPLE": ("IGridSampleLayer", "align_corners interpolation_mode sample_mode"),
    "ITERATOR": ("IIteratorLayer", "axis reverse"),
    "KV_CACHE_UPDATE": ("IKVCacheUpdateLayer", "cache_mode update_form"),
    "LOOP_OUTPUT": ("ILoopOutputLayer", "axis kind"),
    "LRN": ("ILRNLayer", "alpha beta k window_size"),
    "MATRIX_MULTIPLY": ("IMatrixMultiplyLayer", "op0 op1"),
    "NMS": ("INMSLayer", "bounding_box_format topk_box_limit"),
    "NORMALIZATION": ("INormalizationLayer", "axes epsilon num_groups"),
    "ONE_HOT": ("IOneHotLayer", "axis"),
    "PADDING": ("IPaddingLayer", "pre_padding_nd post_padding_nd"),
    "POOLING": ("IPoolingLayer", f"{_WINDOW} type window_size_nd blend_factor average_count_excludes_padding"),
    "QUANTIZE": ("IQuantizeLayer", "axis"),
    "RECURRENCE": ("IRecurrenceLayer", ""),
    "REDUCE": ("IReduceLayer", "op axes keep_dims"),
    "RESIZE": (
        "IResizeLayer",
        "resize_mode coordinate_transformation selector_for_single_pixel nearest_rounding cubic_coeff "
        "exclude_outside shape@1 scales@1",
    ),
    "REVERSE_SEQUENCE": ("IReverseSequenceLayer", "batch_axis sequence_axis"),
    "ROTARY_EMBEDDING": ("IRotaryEmbeddingLayer", "interleaved rotary_embedding_dim"),
    "SCALE": ("IScaleLayer", "mode channel_axis shift scale power"),
    "SCATTER": ("IScatterLayer", "axis mode"),
    "SHUFFLE": ("IShuffleLayer", "first_transpose second_transpose zero_is_placeholder reshape_dims@1"),
    "SLICE": ("ISliceLayer", "mode start@1 shape@2 stride@3 axes@5"),
    "SOFTMAX": ("ISoftMaxLayer", "axes"),
    "TOPK": ("ITopKLayer", "op axes k@1"),
    "TRIP_LIMIT": ("ITripLimitLayer", "kind"),
    "UNARY": ("IUnaryLayer", "op"),
}
ATTENTION = "norm_op causal_kind query_form key_value_form decomposable"


def layer_type(layer: Any, trt: Any) -> str:
    """The bare ILayer's own property: some subclasses hide `type` behind another meaning."""
    return str(trt.ILayer.type.fget(layer).name)


def downcast(layer: Any, trt: Any) -> Any:
    op = layer_type(layer, trt)
    if op in LAYERS:
        layer.__class__ = getattr(trt, LAYERS[op][0])
    return layer


def read_attributes(layer: Any, names: str, inputs: tuple[int | None, ...], network: Any) -> dict[str, Any]:
    attributes: dict[str, Any] = {}
    for name, _, position in (entry.partition("@") for entry in names.split()):
        if position and int(position) < len(inputs) and inputs[int(position)] is not None:
            attributes[name] = None
        elif name in WEIGHT_ATTRIBUTES:
            values = values_of(getattr(layer, name), network)
            attributes[name] = None if values is None else network.reservations.standing_for(values)
        else:
            attributes[name] = read_attribute(layer, name)
    return attributes


def read_attribute(layer: Any, name: str) -> Any:
    try:
        value = getattr(layer, name)
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if hasattr(value, "name"):
            return value.name
        return tuple(value[i] for i in range(len(value)))
    except (ValueError, RuntimeError):  # Dims that are unset have a rank of -1.
        return None

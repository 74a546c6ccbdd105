"""The names and ranges of tensor types. Imports no NumPy, so that a cache hit needs none."""

# A type's short name -> its name, widest first.
DTYPE = {
    "fp32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
    "int8": "int8",
    "fp8": "float8_e4m3fn",
    "int4": "int4",
    "fp4": "float4_e2m1fn",
}

# Tensor type -> its name in TensorRT's DataType.
TENSORRT_DTYPE = {
    "float32": "FLOAT",
    "float16": "HALF",
    "bfloat16": "BF16",
    "float8_e4m3fn": "FP8",
    "float4_e2m1fn": "FP4",
    "float8_e8m0fnu": "E8M0",
    "int4": "INT4",
    "int8": "INT8",
    "uint8": "UINT8",
    "int32": "INT32",
    "int64": "INT64",
    "bool": "BOOL",
}
DTYPE_OF_TENSORRT = {theirs: ours for ours, theirs in TENSORRT_DTYPE.items()}

# What Quantize clips to.
QUANTIZED_RANGE = {
    "int8": (-128, 127),
    "uint8": (0, 255),
    "int4": (-8, 7),
    "float8_e4m3fn": (-448, 448),
    "float4_e2m1fn": (-6, 6),
}

LARGEST = {"float16": 65504.0, "bfloat16": 3.3895313892515355e38}
SMALLEST_POSITIVE = {"float16": 2.0**-24, "bfloat16": 2.0**-133, "float8_e4m3fn": 2.0**-9}
SMALLEST_NORMAL = {"float16": 2.0**-14, "bfloat16": 2.0**-126}


def is_float(dtype: str) -> bool:
    return dtype.startswith(("float", "bfloat"))


def largest_code(dtype: str) -> int:
    """The code that a tensor's largest magnitude maps to: scale = max|x| / this."""
    return QUANTIZED_RANGE[dtype][1]


def short_name(dtype: str) -> str:
    return next((name for name, shown_by in DTYPE.items() if shown_by == dtype), dtype)

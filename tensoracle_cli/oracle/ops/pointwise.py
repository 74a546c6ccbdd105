"""Ops that work on each element by itself."""

from collections.abc import Callable, Sequence

import numpy as np

from tensoracle_cli.arrays import Array, is_on_gpu
from tensoracle_cli.oracle.ops.modes import UnknownModeError, along, pick, require

# atanh(erf(x)) / x as a polynomial in x^2, highest power first: a minimax fit on [0, 4]. It gives erf within 1.5e-7.
_ERF = (
    5.420913629953256e-09,
    2.7592950183557494e-08,
    -4.79475535740959e-06,
    8.459719931181662e-05,
    -0.0006148394528147157,
    -0.00019528708157051192,
    0.10276986375502269,
    1.1283792472174503,
)
_BLOCK = 1 << 15  # Elements that stay in the CPU's cache over the polynomial's many passes.


def erf(x: Array) -> Array:
    flat = np.clip(x, -4.5, 4.5).ravel()
    block = flat.size if is_on_gpu(x) else _BLOCK
    for start in range(0, flat.size, block):
        part = flat[start : start + block]
        square = part * part
        total = square * _ERF[0]
        for coefficient in _ERF[1:-1]:
            total += coefficient
            total *= square
        total += _ERF[-1]
        total *= part
        np.tanh(total, out=part)
    return flat.reshape(x.shape)


def _gelu(x: Array) -> Array:
    result = erf(x * 0.5**0.5)
    result += 1
    result *= 0.5
    result *= x
    return result


def _divide(a: Array, b: Array) -> Array:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b  # Integers truncate towards zero.


def _floor_divide(a: Array, b: Array) -> Array:
    return np.floor(a / b) if a.dtype.kind == "f" else a // b


def _power(a: Array, b: Array) -> Array:
    if b.size == 1 and b.item() == 2:
        return a * a
    if b.size == 1 and b.item() == 3 and a.dtype == np.float32:  # As in GELU. NumPy's power is slow on negative bases.
        wide = a.astype(np.float64)
        return (wide * wide * wide).astype(np.float32)
    return np.power(a, b) if a.dtype.kind == "f" or b.min(initial=0) >= 0 else np.float_power(a, b)


_ELEMENTWISE: dict[str, Callable[[Array, Array], Array]] = {
    "SUM": np.add,
    "SUB": np.subtract,
    "PROD": np.multiply,
    "DIV": _divide,
    "FLOOR_DIV": _floor_divide,
    "POW": _power,
    "MAX": np.maximum,
    "MIN": np.minimum,
    "AND": np.logical_and,
    "OR": np.logical_or,
    "XOR": np.logical_xor,
    "EQUAL": np.equal,
    "GREATER": np.greater,
    "LESS": np.less,
}

_UNARY: dict[str, Callable[[Array], Array]] = {
    **{name.upper(): getattr(np, name) for name in ("exp", "log", "sqrt", "abs", "ceil", "floor", "sign")},
    **{name.upper(): getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "isinf", "isnan")},
    **{f"A{name.upper()}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "RECIP": np.reciprocal,
    "NEG": np.negative,
    "NOT": np.logical_not,
    "ROUND": np.round,
    "ERF": erf,
}

_ACTIVATIONS: dict[str, Callable[[Array, float, float], Array]] = {
    "RELU": lambda x, a, b: np.maximum(x, 0),
    "SIGMOID": lambda x, a, b: 1 / (1 + np.exp(-x)),
    "TANH": lambda x, a, b: np.tanh(x),
    "LEAKY_RELU": lambda x, a, b: np.where(x >= 0, x, a * x),
    "ELU": lambda x, a, b: np.where(x >= 0, x, a * np.expm1(x)),
    "SELU": lambda x, a, b: b * np.where(x > 0, x, a * np.expm1(x)),
    "SOFTSIGN": lambda x, a, b: x / (1 + np.abs(x)),
    "SOFTPLUS": lambda x, a, b: a * np.logaddexp(b * x, 0),
    "CLIP": lambda x, a, b: np.maximum(a, np.minimum(b, x)),
    "HARD_SIGMOID": lambda x, a, b: np.clip(a * x + b, 0, 1),
    "SCALED_TANH": lambda x, a, b: a * np.tanh(b * x),
    "THRESHOLDED_RELU": lambda x, a, b: np.where(x > a, x, 0),
    "GELU_ERF": lambda x, a, b: _gelu(x),
    "GELU_TANH": lambda x, a, b: 0.5 * x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x))),
}


def elementwise(a: Array, b: Array, *, op: str) -> Array:
    return pick(_ELEMENTWISE, op)(a, b)


def unary(x: Array, *, op: str) -> Array:
    return pick(_UNARY, op)(x)


def activation(x: Array, *, type: str, alpha: float, beta: float) -> Array:
    return pick(_ACTIVATIONS, type)(x, alpha, beta)


def parametric_relu(x: Array, slopes: Array) -> Array:
    return np.where(x >= 0, x, x * slopes)


def select(condition: Array, then: Array, otherwise: Array) -> Array:
    return np.where(condition, then, otherwise)


def identity(x: Array) -> Array:
    return x


def cast(x: Array, *, types: Sequence[str]) -> Array:
    """The loop gives every result its declared type."""
    if types[1] == "int4":
        raise UnknownModeError("int4")  # What becomes of values out of range is not defined.
    return x


def scale(
    x: Array, *, mode: str, channel_axis: int, shift: Array | None, scale: Array | None, power: Array | None
) -> Array:
    require(mode, "UNIFORM", "CHANNEL", "ELEMENTWISE")
    shape = {"UNIFORM": (), "CHANNEL": along(channel_axis, x.ndim), "ELEMENTWISE": x.shape[channel_axis:]}[mode]
    for apply, coefficients in ((np.multiply, scale), (np.add, shift), (np.power, power)):
        if coefficients is not None:
            x = apply(x, coefficients.astype(np.float32).reshape(shape))
    return x

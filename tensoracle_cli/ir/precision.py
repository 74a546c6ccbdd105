"""A precision: a format for the products with weights, and the float around it. Imports no NumPy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from tensoracle_cli.dtypes import DTYPE
from tensoracle_cli.ir.products import Product
from tensoracle_cli.ir.reasons import Note


class Float(Enum):
    FP32 = "fp32"
    FP16 = "fp16"
    BF16 = "bf16"

    def __str__(self) -> str:
        return self.value

    @property
    def dtype(self) -> str:
        return DTYPE[self.value]


class Calibration(Enum):
    """Whether a format's activations take a stored scale."""

    NONE = auto()
    NEEDED = auto()


@dataclass(frozen=True, kw_only=True, eq=False)
class Format:
    """A way to compute the products with constant weights below 16 bits. `passes/formats` has a file for each."""

    name: str
    codes: str | None  # The tensor type of the quantized weights. None where they are no tensor of the network.
    first_sm: int  # The first GPU generation that has it.
    calibration: Calibration = Calibration.NONE
    convolutions: bool = False  # It covers them, as well as matmuls.
    narrow_forms: bool = True  # FORMAT-fp16 and FORMAT-bf16 exist.
    lower: Callable[[Any], int]  # Given a `passes.site.Site`, adds the layers and returns their result.
    obstacle: Callable[[Product], Note | None] = lambda _: None  # Why it cannot take a product that it covers.
    remark: Callable[[Product], Note | None] = lambda _: None  # What to say of one that it takes.
    admit: Callable[[Sequence[Product]], None] = lambda _: None  # Raises where all that it takes are too much.


@dataclass(frozen=True)
class Precision:
    format: Format | None = None
    floats: Float = Float.FP32

    def __str__(self) -> str:
        if self.format is None:
            return str(self.floats)
        return self.format.name if self.floats is Float.FP32 else f"{self.format.name}-{self.floats}"

    @property
    def first_sm(self) -> int:
        return max(self.format.first_sm if self.format else 0, 80 if self.floats is Float.BF16 else 0)

    @property
    def unquantized(self) -> "Precision":
        """What the layers get that the format does not take."""
        return Precision(None, self.floats)


@dataclass(frozen=True)
class OtherPrecision:
    """A name that the passes do not know. Only a network that places its own types can have it."""

    name: str
    first_sm: int = 0

    def __str__(self) -> str:
        return self.name


AnyPrecision = Precision | OtherPrecision

FP32, FP16, BF16 = (Precision(None, floats) for floats in Float)

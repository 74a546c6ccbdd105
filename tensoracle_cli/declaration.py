"""What a user declares about an engine: its input shapes, builder settings and I/O."""

import operator
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from tensoracle_cli.dtypes import DTYPE, DTYPE_OF_TENSORRT, TENSORRT_DTYPE
from tensoracle_cli.errors import InputError, listing

Shape = tuple[int, ...]

_LONGEST_SIDE = 8192  # Of a frame.
MAX_AXIS = 2**31 - 1
MAX_RANK = 8


def format_shape(shape: Iterable[int]) -> str:
    return "x".join("?" if size < 0 else str(size) for size in shape) or "scalar"


def matching(pattern: str, names: Collection[str]) -> list[str]:
    """The name itself where it is one, and otherwise those that it matches as a glob."""
    return [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]


def _shape(sizes: Iterable[int], *, lowest: int) -> Shape:
    try:
        shape = tuple(operator.index(size) for size in sizes)
    except TypeError:
        raise InputError(f"a shape is a sequence of integers, not {sizes!r}") from None
    if len(shape) > MAX_RANK or not all(lowest <= size <= MAX_AXIS for size in shape):
        raise InputError(f"a shape has at most {MAX_RANK} axes, each from {lowest} to {MAX_AXIS}; got {shape}")
    return shape


@dataclass(frozen=True)
class InputShape:
    """The shapes that an input may take, and the one that the builder tunes for."""

    min: Shape
    opt: Shape
    max: Shape

    def __post_init__(self) -> None:
        for name in ("min", "opt", "max"):
            object.__setattr__(self, name, _shape(getattr(self, name), lowest=0))
        if not len(self.min) == len(self.opt) == len(self.max):
            raise InputError(f"the three shapes of {self} differ in rank")
        if not all(low <= best <= high for low, best, high in zip(self.min, self.opt, self.max, strict=True)):
            raise InputError(f"the shapes of {self} need min <= opt <= max on every axis")

    @classmethod
    def fixed(cls, shape: Iterable[int]) -> "InputShape":
        sizes = _shape(shape, lowest=0)
        return cls(sizes, sizes, sizes)

    @classmethod
    def ranged(cls, min: Iterable[int], opt: Iterable[int], max: Iterable[int]) -> "InputShape":
        return cls(_shape(min, lowest=0), _shape(opt, lowest=0), _shape(max, lowest=0))

    def __str__(self) -> str:
        shapes = [self.opt] if self.min == self.opt == self.max else [self.min, self.opt, self.max]
        return ":".join(map(format_shape, shapes))


def are_fixed(*profiles: Mapping[str, InputShape]) -> bool:
    """Whether each of these profiles takes one shape of each input, and no range."""
    return all(shape.min == shape.max for profile in profiles for shape in profile.values())


def parse_input_shape(text: str) -> InputShape:
    """The inverse of `str(InputShape)`."""
    try:
        shapes = [() if part == "scalar" else tuple(map(int, part.split("x"))) for part in text.lower().split(":")]
    except ValueError:
        shapes = []
    if len(shapes) not in (1, 3):
        raise InputError(f"{text!r} is not a shape", hint="Write 1x16, or MIN:OPT:MAX such as 1x16:4x16:8x16.")
    return InputShape(*(shapes * 3)[:3])


class AxisRange(NamedTuple):
    """The sizes that an axis may have, and the one that the builder tunes for."""

    min: int
    opt: int
    max: int

    def __str__(self) -> str:
        return str(self.opt) if self.min == self.max else f"{self.min}:{self.opt}:{self.max}"

    @classmethod
    def of(cls, shape: InputShape, axis: int) -> "AxisRange":
        return cls(shape.min[axis], shape.opt[axis], shape.max[axis])

    def widened(self, other: "AxisRange") -> "AxisRange":
        return AxisRange(min(self.min, other.min), self.opt, max(self.max, other.max))


class AxisRanges(tuple[AxisRange, ...]):
    """The ranges of one axis. A plan has a profile for each."""

    def __str__(self) -> str:
        return ",".join(map(str, self))

    @property
    def span(self) -> AxisRange:
        """The one range that has them all. It is tuned as the last is."""
        return AxisRange(min(each.min for each in self), self[-1].opt, max(each.max for each in self))


def parse_axis_ranges(text: str) -> AxisRanges:
    """The inverse of `str(AxisRanges)`. The ranges come sorted, the tightest first."""
    ranges = {_parse_axis_range(part.strip()) for part in text.split(",")}
    return AxisRanges(sorted(ranges, key=lambda each: (each.max, -each.min, each.opt)))


def _parse_axis_range(text: str) -> AxisRange:
    if not re.fullmatch(r"[0-9]{1,9}(:[0-9]{1,9}:[0-9]{1,9})?", text):
        raise InputError(f"{text!r} is not a range of sizes", hint="Write 8, MIN:OPT:MAX such as 1:8:64, or 32,64,128.")
    found = AxisRange(*map(int, (text.split(":") * 3)[:3]))
    if not found.min <= found.opt <= found.max:
        raise InputError(f"the sizes of {text} need min <= opt <= max")
    return found


class ProfileSizes(dict[str, AxisRange]):
    """The sizes that one profile gives some axes, by their names."""

    def __str__(self) -> str:
        return ",".join(f"{name}={sizes}" for name, sizes in self.items())


def parse_profile(text: str) -> ProfileSizes:
    """The inverse of `str(ProfileSizes)`."""
    parts = [part.strip().rpartition("=") for part in text.split(",")]
    if not all(name for name, _, _ in parts) or len({name for name, _, _ in parts}) < len(parts):
        raise InputError(f"{text!r} is not a profile", hint="Give each axis one size, as in batch=512,sequence=32.")
    return ProfileSizes(sorted((name, _parse_axis_range(sizes)) for name, _, sizes in parts))


class TracedAxis(NamedTuple):
    """What the export of a PyTorch model knows of one of its dynamic axes."""

    default: AxisRange
    is_usual: bool  # Any plan should serve the default. Otherwise that is only the example's size.
    lowest: int = 1  # Outside these the model, or its trace, does not hold.
    highest: int = MAX_AXIS


class ValueRange(NamedTuple):
    """The values that an input which decides a shape may hold, flat."""

    min: tuple[int, ...]
    opt: tuple[int, ...]
    max: tuple[int, ...]

    def __str__(self) -> str:
        return ":".join("x".join(map(str, values)) for values in ([self.opt] if self.min == self.max else self))

    def admits(self, values: Sequence[int]) -> bool:
        bounds = zip(self.min, values, self.max, strict=False)
        return len(values) == len(self.opt) and all(low <= value <= high for low, value, high in bounds)


def parse_value_range(text: str) -> ValueRange:
    parts = text.lower().replace("true", "1").replace("false", "0").replace(",", "x").split(":")
    if len(parts) not in (1, 3) or not all(re.fullmatch(r"-?[0-9]{1,9}(x-?[0-9]{1,9})*", part) for part in parts):
        raise InputError(f"{text!r} is not a range of values", hint="Write 16, 1:16:32, or for two values 1x1:4x4:8x8.")
    found = ValueRange(*(tuple(map(int, part.split("x"))) for part in (parts * 3)[:3]))
    if len(found.min) != len(found.max) or len(found.min) != len(found.opt) or not found.admits(found.opt):
        raise InputError(f"the values of {text} need min <= opt <= max, and as many in each")
    return found


@dataclass(frozen=True, kw_only=True)
class BuilderSettings:
    """What the builder is told. Level 0 builds fastest and 5 searches longest."""

    optimization_level: int = 3

    def __post_init__(self) -> None:
        if type(self.optimization_level) is not int or not 0 <= self.optimization_level <= 5:
            raise InputError(f"optimization_level is an integer from 0 to 5, not {self.optimization_level!r}")


@dataclass(frozen=True)
class EngineBuild:
    """Each input's shapes, and the builder's settings."""

    inputs: Mapping[str, InputShape] = field(default_factory=dict)
    settings: BuilderSettings = field(default_factory=BuilderSettings)

    def __post_init__(self) -> None:
        _require_mapping("EngineBuild.inputs", self.inputs, InputShape)
        if not isinstance(self.settings, BuilderSettings):
            raise InputError(f"EngineBuild.settings must be a BuilderSettings, not {self.settings!r}")


@dataclass(frozen=True, init=False)
class TensorSpec:
    """A tensor's type (a name, a NumPy type or a TensorRT type) and shape. -1 or None marks a dynamic axis."""

    dtype: str
    shape: Shape

    def __init__(self, dtype: Any, shape: Iterable[int | None]) -> None:
        object.__setattr__(self, "dtype", _dtype_name(dtype))
        object.__setattr__(self, "shape", _shape([-1 if size is None else size for size in shape], lowest=-1))


@dataclass(frozen=True)
class EngineIO:
    """The inputs and outputs that an engine must have."""

    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]

    def __post_init__(self) -> None:
        _require_mapping("EngineIO.inputs", self.inputs, TensorSpec)
        _require_mapping("EngineIO.outputs", self.outputs, TensorSpec)


def _require_mapping(what: str, value: object, kind: type) -> None:
    if not isinstance(value, Mapping) or not all(isinstance(k, str) and isinstance(v, kind) for k, v in value.items()):
        raise InputError(f"{what} must map names to {kind.__name__} objects")


def _dtype_name(dtype: Any) -> str:
    name = dtype if isinstance(dtype, str) else getattr(dtype, "name", None) or getattr(dtype, "__name__", "")
    name = DTYPE.get(name) or DTYPE_OF_TENSORRT.get(name) or name
    if name not in TENSORRT_DTYPE:
        raise InputError(f"{dtype!r} is not a TensorRT tensor type", hint=f"The types are: {listing(TENSORRT_DTYPE)}.")
    return name


def io_to_json(io: EngineIO) -> dict[str, list[dict[str, Any]]]:
    return {
        side: [{"name": name, "dtype": spec.dtype, "shape": list(spec.shape)} for name, spec in specs.items()]
        for side, specs in (("inputs", io.inputs), ("outputs", io.outputs))
    }


def io_from_json(data: Mapping[str, Any]) -> EngineIO:
    inputs, outputs = (
        {spec["name"]: TensorSpec(spec["dtype"], spec["shape"]) for spec in data[side]}
        for side in ("inputs", "outputs")
    )
    return EngineIO(inputs, outputs)


def require_io(expected: EngineIO, found: EngineIO) -> None:
    """Raise, naming the tensor and the field, unless the network's I/O is the declared one."""
    for side, wanted, actual in (("input", expected.inputs, found.inputs), ("output", expected.outputs, found.outputs)):
        for name in actual:
            if name not in wanted:
                raise InputError(f"the network has an {side} {name!r}, but io declares the {side}s {listing(wanted)}")
        for name, spec in wanted.items():
            if name not in actual:
                raise InputError(f"io declares an {side} {name!r}, but the network's {side}s are {listing(actual)}")
            if actual[name].dtype != spec.dtype:
                raise InputError(f"{side} {name!r} has dtype {actual[name].dtype}, but io declares {spec.dtype}")
            if actual[name].shape != spec.shape:
                has = format_shape(actual[name].shape)
                needs = format_shape(spec.shape)
                raise InputError(f"{side} {name!r} has shape {has}, but io declares {needs}")


def require_in_range(name: str, shape: Shape, allowed: InputShape) -> None:
    if len(shape) == len(allowed.min) and all(map(operator.le, (*allowed.min, *shape), (*shape, *allowed.max))):
        return
    found = f"input {name!r} has shape {format_shape(shape)}"
    if len(shape) != len(allowed.min):
        raise InputError(f"{found}, but the network takes {len(allowed.min)} axes ({allowed})")
    for axis, (size, low, high) in enumerate(zip(shape, allowed.min, allowed.max, strict=True)):
        if not low <= size <= high:
            takes = str(low) if low == high else f"in the range {low}..{high}"
            raise InputError(
                f"{found}, but axis {axis} must be {takes}, not {size}",
                hint=f"If the axis is dynamic, build for this shape with --shape {name}={format_shape(shape)}.",
            )


def parse_frame(text: str) -> tuple[int, int]:
    """Read WIDTHxHEIGHT. Gives the height first, as an array has it."""
    width, _, height = text.lower().partition("x")
    if not all(side.isdecimal() and 0 < int(side[:9]) <= _LONGEST_SIDE for side in (width, height)):
        raise InputError(f"--frame is WIDTHxHEIGHT, such as 1280x720, and each up to {_LONGEST_SIDE}; not {text!r:.40}")
    return int(height), int(width)

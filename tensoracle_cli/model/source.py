"""What the user named: a recipe, its weights, and the options that shape its network."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tensoracle_cli.declaration import InputShape, ValueRange
from tensoracle_cli.engine.target import Target
from tensoracle_cli.errors import InputError, UnsupportedError
from tensoracle_cli.files import require_file
from tensoracle_cli.ir.precision import AnyPrecision, Float
from tensoracle_cli.passes.policy import Rule
from tensoracle_cli.tensors.locate import weight_files
from tensoracle_cli.tensors.sniff import plan_start


@dataclass(frozen=True)
class Source:
    recipe: Path
    weights: tuple[Path, ...] = ()
    shapes: Mapping[str, InputShape] = field(default_factory=dict)
    settings: Mapping[str, str] = field(default_factory=dict)
    keep: tuple[Rule, ...] = ()
    policy: Path | None = None
    library: str | None = None
    sm: int | None = None
    allow_untested_sm: bool = False
    sums: Float = Float.FP32  # What fp16 matmuls sum in.
    values: Mapping[str, ValueRange] = field(default_factory=dict)
    plugins: tuple[Path, ...] = ()

    @property
    def is_onnx(self) -> bool:
        return self.recipe.suffix.lower() == ".onnx"

    def target(self) -> Target:
        return Target.here(self.library, self.sm, allow_untested=self.allow_untested_sm, plugins=self.plugins)

    def weight_files(self) -> list[Path]:
        return [file for path in self.weights for file in weight_files(path)]

    def files(self) -> tuple[Path, ...]:
        """Every file that was named. Raises where one is missing."""
        named = (self.recipe, *([self.policy] if self.policy else []), *self.plugins)
        for path in named:
            require_file(path)
        if plan_start(self.recipe) is not None:
            raise InputError(
                f"{self.recipe} is a TensorRT plan, and this command takes a recipe or an ONNX file",
                hint="Give it the model that the plan was built from. `tensoracle run` runs a plan, "
                "and `tensoracle compare` judges its outputs.",
            )
        if self.is_onnx and self.settings:
            raise InputError("an ONNX file has no settings for --set")
        return (*named, *self.weight_files())


@dataclass(frozen=True)
class Device:
    """Where results come from: "gpu", or "cpu" for the oracle."""

    kind: str
    description: str


def choose_device(asked: str, target: Target, precisions: Sequence[AnyPrecision]) -> Device:
    """`gpu` never falls back. Whatever the device, a precision must exist on an SM that --sm names."""
    if target.asked_sm:
        target.require(precisions)
    if asked == "cpu":
        return Device("cpu", "the CPU oracle, as --device cpu asks")
    try:
        gpu = target.require_gpu()
        target.require(precisions)
    except UnsupportedError as error:
        if asked == "gpu":
            raise
        return oracle_because(error)
    return Device("gpu", f"{gpu} with {target.library}")


def oracle_because(error: UnsupportedError) -> Device:
    return Device("cpu", f"the CPU oracle: {error.message}")

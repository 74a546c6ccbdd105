"""The model that the user named, and the TensorRT that is to read it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tensoracle_cli.engine.target import Target
from tensoracle_cli.errors import InputError
from tensoracle_cli.files import require_file
from tensoracle_cli.tensors.locate import weight_files
from tensoracle_cli.tensors.sniff import plan_start


@dataclass(frozen=True)
class Source:
    path: Path
    weights: tuple[Path, ...] = ()
    settings: Mapping[str, str] = field(default_factory=dict)  # From --set.
    library: str | None = None
    sm: int | None = None
    allow_untested_sm: bool = False
    plugins: tuple[Path, ...] = ()

    @property
    def is_onnx(self) -> bool:
        return self.path.suffix.lower() == ".onnx"

    def target(self) -> Target:
        return Target.here(self.library, self.sm, allow_untested=self.allow_untested_sm, plugins=self.plugins)

    def files(self, scales: Sequence[Path] = ()) -> tuple[Path, ...]:
        """Every file that was named, with those of `scales`. Raises where one is missing."""
        for path in (self.path, *self.plugins):
            require_file(path)
        if plan_start(self.path) is not None:
            raise InputError(
                f"{self.path} is a TensorRT plan, and this command takes a recipe or an ONNX file",
                hint="Give it the model that the plan was built from. `tensoracle run` runs a plan, "
                "and `tensoracle compare` judges its outputs.",
            )
        weights = (file for path in (*self.weights, *scales) for file in weight_files(path))
        return (self.path, *self.plugins, *weights)

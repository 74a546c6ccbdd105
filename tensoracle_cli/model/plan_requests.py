"""Which plan is wanted, as far as that is known before the recipe runs. Imports neither NumPy nor TensorRT."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from tensoracle_cli.cache import digest
from tensoracle_cli.cache.manifest import Json
from tensoracle_cli.engine.target import Target
from tensoracle_cli.errors import BuildError, InputError
from tensoracle_cli.files import unreadable
from tensoracle_cli.ir.precision import FP32, AnyPrecision, Float
from tensoracle_cli.model.source import Source
from tensoracle_cli.network.library import installed_version, tf32_override
from tensoracle_cli.tensors.locate import weight_files

if TYPE_CHECKING:
    from tensoracle_cli.model.model import Model, Variant
    from tensoracle_cli.model.samples import Data

_SHAPING_PACKAGES = ("numpy", "ml_dtypes", "safetensors", "onnx")


@dataclass(frozen=True)
class PlanRequest:
    name: str
    target: Target
    describe: Callable[[], Json]  # Reads the files afresh each time.
    files: Json
    variant: Callable[[], "Variant"]
    source: Source | None = None  # None for the Python API, where the caller vouches that the request is all there is.
    data: "Data | None" = None
    precision: AnyPrecision | None = None  # The record has fp32 for None, which differs for a narrow ONNX file.
    is_read: bool = False  # The recipe has run already.

    def record(self) -> Json:
        library = {"name": self.target.library.name, "version": self.target.library.version}
        library |= {"cuda": "12"} if self.target.library.cuda == 12 else {}  # Another build of the same version.
        return self.describe() | {"library": library, "tf32_override": tf32_override(), "shaping": _own_code()}

    def spelt_out(self, record: Json) -> Json:
        """With all else that a recipe is given or may import, where the record has only the files' contents."""
        paths = [*self.source.weights, *self.source.files()] if self.source else []
        return {
            "request": record,
            "as_written": self.precision is None,
            "paths": [os.getcwd(), *(str(path.absolute()) for path in paths)],
            "versions": [sys.version, *map(installed_version, _SHAPING_PACKAGES)],
        }

    def fits_data(self, outcome: Json, inputs: list[str]) -> bool:
        shapes, values, data = outcome["data_shapes"], outcome["data_values"], self.data
        if not data:
            return not (shapes or values)
        try:
            same_shapes = all(str(data.span(name, inputs)) == shape for name, shape in shapes.items())
            return same_shapes and all(data.first_values(name, inputs) == value for name, value in values.items())
        except InputError:
            return False


@cache
def _own_code() -> str:
    package = Path(__file__).parent.parent
    sources = sorted(
        os.path.join(at, name) for at, _, names in os.walk(package) for name in names if name[-3:] == ".py"
    )
    return digest.of_json([digest.of_bytes(Path(source).read_bytes()) for source in sources])


def digests(paths: Sequence[Path]) -> list[str]:
    try:
        return [digest.of_file(path) for path in paths]
    except OSError as error:
        raise unreadable(Path(error.filename), error) from None


def request_for(
    source: Source, target: Target, precision: AnyPrecision | None, data: "Data | None" = None
) -> PlanRequest:
    """The source is read only where the cache has no shortcut for it."""
    target.require([precision or FP32])
    source.files()
    is_narrow = precision not in (None, FP32)
    weights, policy = source.weight_files(), source.policy if is_narrow else None

    def describe() -> Json:
        arguments = [weight_files(path) for path in source.weights]
        return {
            "source": digests([source.recipe])[0],
            "weights": digests([file for files in arguments for file in files]),
            "weights_per_argument": [len(files) for files in arguments],
            "precision": str(precision or FP32),
            "policy": policy and digests([policy])[0],
            "keep": list(map(str, source.keep)) if is_narrow else [],
            "accumulate": str(source.sums if is_narrow else Float.FP32),
            "set": dict(sorted(source.settings.items())),
            "shapes": {name: str(shape) for name, shape in sorted(source.shapes.items())},
            "values": {name: str(values) for name, values in sorted(source.values.items())},
            **({"plugins": digests(source.plugins)} if source.plugins else {}),
        }

    def variant() -> "Variant":
        from tensoracle_cli.model.model import Model
        from tensoracle_cli.model.samples import Data

        return Model(source, target, data or Data()).at(precision)

    files = {"source": source.recipe.name, "weights": [path.name for path in weights], "policy": policy and policy.name}
    return PlanRequest(source.recipe.name, target, describe, files, variant, source, data, precision)


def request_for_variant(model: "Model", variant: "Variant") -> PlanRequest:
    """For a command that has read the source already. Only a plan of that very network will do."""
    from tensoracle_cli.model.definition import TypedBy

    precision = None if variant.definition.typed_by is TypedBy.AUTHOR else variant.precision
    request = request_for(model.source, model.target, precision, model.data)
    if digests(model.files) != model.file_digests:
        raise changed_underway()
    return replace(request, variant=lambda: variant, is_read=True)


def changed_underway() -> BuildError:
    return BuildError("a file changed while the recipe was reading it, so nothing was built", hint="Run it again.")

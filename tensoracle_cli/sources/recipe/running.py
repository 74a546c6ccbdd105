"""A recipe file: what it declares, and calling its `graph`."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from tensoracle_cli.declaration import EngineBuild, EngineIO
from tensoracle_cli.errors import InputError, PrecisionUnavailableError, listing
from tensoracle_cli.files import read_bytes, stdout_to_stderr
from tensoracle_cli.ir.precision import AnyPrecision
from tensoracle_cli.network.definition import Network
from tensoracle_cli.network.facade import imported_as_tensorrt
from tensoracle_cli.quantization.formats import RECIPE_DEFAULT, parse_precision
from tensoracle_cli.sources.recipe.failures import explained
from tensoracle_cli.sources.user_code.settings import keywords_for
from tensoracle_cli.sources.user_code.tracking import Tracker
from tensoracle_cli.tensors.sniff import first_bytes, wrong_kind
from tensoracle_cli.tensors.weights import Weights, weights_arguments

MAX_BYTES = 16 << 20
_MODULE = "__tensoracle_recipe__"  # Not the file's own name, which might be numpy.py.


@dataclass(frozen=True)
class Recipe:
    path: Path
    graph: Callable[..., Any]
    precisions: tuple[AnyPrecision, ...] | None  # Those that `graph(path, precision)` takes. None for `graph(path)`.
    module: ModuleType

    def declared(self) -> tuple[EngineBuild, EngineIO | None]:
        """Read after `graph` has run, which may set them from the checkpoint."""
        declaration = getattr(self.module, "declaration", None)
        io = getattr(self.module, "io", None)
        io = None if isinstance(io, ModuleType) else io  # The recipe said `import io`.
        for name, value, kind in (("declaration", declaration, EngineBuild), ("io", io, EngineIO)):
            if value is not None and not isinstance(value, kind):
                raise InputError(f"{name} in {self.path} must be an {kind.__name__}, not a {type(value).__name__}")
        return declaration or EngineBuild(), io

    def for_generation(self, settings: Mapping[str, str]) -> dict[str, str]:
        if "generate" not in inspect.signature(self.graph).parameters:
            raise InputError(
                f"{self.path.name} does not take --generate, as its graph has no parameter `generate`",
                hint="docs/generation.md shows how to write one, with layers.Step.",
            )
        return {**settings, "generate": "true"}

    def define(
        self, network: Network, weights: Path | None, precision: AnyPrecision, settings: Mapping[str, str]
    ) -> None:
        if self.precisions is not None and precision not in self.precisions:
            raise PrecisionUnavailableError(
                f"{self.path.name} has no precision {str(precision)!r}", hint=f"It has: {listing(self.precisions)}."
            )
        keywords = keywords_for(self.graph, self.path.name, settings)
        if self.precisions is not None:
            keywords["precision"] = str(precision)
        define = self.graph(weights, **keywords)
        if not callable(define):
            raise InputError(f"graph in {self.path.name} must return a function define(network), not {define!r:.60}")
        define(network.for_recipe())
        network.require_quiet_log()


@contextmanager
def running(
    path: Path, tracker: Tracker, weights: Weights, network: Network, precision: AnyPrecision
) -> Iterator[Recipe]:
    """The recipe, loaded afresh. Inside the block its folder is importable and its failures are explained."""
    source = read_bytes(path, MAX_BYTES)
    if b"\0" in source[:512] or not source.strip() or source.startswith((b"version https://git-lfs", b"<")):
        raise wrong_kind(path, first_bytes(path), "a recipe", hint="A recipe is a Python file, or a .onnx file.")
    module = sys.modules[_MODULE] = ModuleType(_MODULE)
    module.__file__ = str(path.absolute())
    try:
        with (
            explained(network, weights, precision),
            stdout_to_stderr(),
            imported_as_tensorrt(),
            weights_arguments(weights),
            tracker.tracking(),
        ):
            exec(tracker.compile(module.__file__, source), vars(module))
            yield _recipe(path, module)
    finally:
        del sys.modules[_MODULE]


def _recipe(path: Path, module: ModuleType) -> Recipe:
    graph = getattr(module, "graph", None)
    parameters = list(inspect.signature(graph).parameters) if callable(graph) else []
    if graph is None or not parameters:
        raise InputError(f"{path} defines no function graph(path) or graph(path, precision), nor module(path)")
    if "precision" not in parameters[1:]:
        return Recipe(path, graph, None, module)
    names = getattr(module, "PRECISIONS", list(map(str, RECIPE_DEFAULT)))
    if isinstance(names, str) or not all(isinstance(name, str) for name in names):
        raise InputError(f"PRECISIONS in {path} must be a list of names")
    return Recipe(path, graph, tuple(map(parse_precision, names)), module)

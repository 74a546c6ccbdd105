"""The cache of exports. Each is a piece of work: an ONNX file, and a description that is written last."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tensoracle_cli.cache import digest, layout, store
from tensoracle_cli.cache.reads import Reading
from tensoracle_cli.declaration import AxisRange, TracedAxis
from tensoracle_cli.errors import BuildError, TensoracleError
from tensoracle_cli.files import unwritable, write_own
from tensoracle_cli.hub.extras import version_of
from tensoracle_cli.process import progress

_TEMPORARY = "tensoracle-export."
_EXPORTERS = ("torch", "transformers", "onnxscript", "onnx-ir", "onnx", "timm", "torchvision")


@dataclass(frozen=True)
class Traced:
    """What is known of an export, beside its ONNX file."""

    axes: Mapping[str, TracedAxis]
    reading: Reading  # What the user's code read.


@dataclass(frozen=True)
class Export:
    path: Path
    traced: Traced
    keeper: object = None  # The temporary folder of an export that is not in the cache. It goes when this does.


def key_for(identity: object) -> str:
    """The key of a model's export. It also has the exporters' versions, and the code of ours that drives them."""
    return digest.of_json(["export", identity, list(map(version_of, _EXPORTERS)), _digests_of_our_code()])


@cache
def _digests_of_our_code() -> list[str]:
    here = Path(__file__).parent
    ours = sorted([*here.rglob("*.py"), *(here.parents[1] / "hub").glob("*.py")])
    return [digest.of_bytes(file.read_bytes()) for file in ours]


def obtain(key: str, name: str, write: Callable[[Path], Traced]) -> Export:
    """Find an export, or have `write` make and prove it at a path. A read-only cache costs only time."""
    if found := _find(key):
        return found
    with ExitStack() as stack:
        try:
            stack.enter_context(store.locked(key, on_wait=lambda: None))
            if found := _find(key):
                return found
            staged = stack.enter_context(_staging(key))
        except (BuildError, OSError):
            keeper = tempfile.TemporaryDirectory(prefix=_TEMPORARY)
            path = Path(keeper.name, layout.EXPORT)
            return Export(path, write(path), keeper)
        traced = write(staged / layout.EXPORT)
        if traced.reading.doubt:  # Nothing would tell whether it is stale, so it serves only this command.
            keeper = tempfile.TemporaryDirectory(prefix=_TEMPORARY)
            for file in staged.iterdir():
                shutil.move(file, keeper.name)
            return Export(Path(keeper.name, layout.EXPORT), traced, keeper)
        try:
            return _publish(key, name, staged, traced)
        except OSError as error:
            raise unwritable(layout.work(), error) from error


@contextmanager
def _staging(key: str) -> Iterator[Path]:
    layout.work().mkdir(parents=True, exist_ok=True)
    layout.staging().mkdir(exist_ok=True)
    folder = store.staging_name(key)
    folder.mkdir()
    try:
        with progress.scratch(folder):
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _publish(key: str, name: str, staged: Path, traced: Traced) -> Export:
    folder = layout.work() / key
    store.clear(folder, layout.IN_WORK)
    folder.mkdir(exist_ok=True)
    write_own(folder / layout.WORK_LABEL, json.dumps({"kind": "export", "name": name}).encode())
    files = {file.name: digest.of_file(file, remember=False) for file in staged.iterdir()}
    for file in files:
        os.replace(staged / file, folder / file)
    observed = [[*place, state] for place, state in traced.reading.observed.items()]
    described = json.dumps({"key": key, "files": files, "axes": traced.axes, "observed": observed})
    write_own(folder / layout.EXPORT_DESCRIPTION, digest.sealed(described.encode()))
    return Export(folder / layout.EXPORT, traced)


def _find(key: str) -> Export | None:
    """The export, unless it is missing, damaged or stale."""
    try:
        folder = layout.work() / key
        described = json.loads(digest.unsealed((folder / layout.EXPORT_DESCRIPTION).read_bytes()) or "")
        is_whole = all(digest.of_file(folder / file) == known for file, known in described["files"].items())
    except (OSError, ValueError, TensoracleError):
        return None
    reading = Reading({(kind, path): state for kind, path, state in described["observed"]})
    if not is_whole or described["key"] != key or reading.changed():
        return None
    with suppress(OSError):
        os.utime(folder)  # The folder's mtime is its last use.
    axes = {name: TracedAxis(AxisRange(*default), *rest) for name, (default, *rest) in described["axes"].items()}
    return Export(folder / layout.EXPORT, Traced(axes, reading))

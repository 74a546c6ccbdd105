"""The folder that `optimize` leaves, and what becomes of an earlier run's files in it."""

import json
from collections.abc import Sequence
from pathlib import Path

from tensoracle_cli.cache import digest
from tensoracle_cli.cache.manifest import beside
from tensoracle_cli.errors import InputError, listing
from tensoracle_cli.files import move_into_place, read_text, require_writable, write_whole
from tensoracle_cli.process import guard
from tensoracle_cli.process.listener import Listener

PLAN = "model.plan"
ONNX = "model.onnx"
SCALES = "scales.safetensors"
POLICY = "policy.toml"
CONFIG = "config.toml"
REPORT = "report.html"
CONTENTS = "tensoracle-files.json"  # A digest of each file that a run wrote, so that a later run may remove it.
RESULTS = (PLAN, beside(Path(PLAN)).name, ONNX, f"{ONNX}.data", SCALES, POLICY, CONFIG)
_FORMAT = 1
_MAX_CONTENTS_BYTES = 1 << 20


def require_usable(folder: Path) -> None:
    """Fail before the search, also where the command reads a file that it would replace or remove."""
    if not folder.exists():
        require_writable(folder)
        return
    if not folder.is_dir():
        raise InputError(f"-o names a folder, and {folder} is a file")
    for name in (*RESULTS, CONTENTS, REPORT):
        require_writable(folder / name)


def results_in(folder: Path) -> list[str]:
    return [name for name in RESULTS if (folder / name).exists()]


def replace_results(folder: Path, staged: Path, listener: Listener) -> list[str]:
    """Move a run's files from `staged` into the folder, and return their names."""
    names = results_in(staged)
    left_over = [name for name in results_in(folder) if name not in names]
    with guard.unwatched():
        contents = {"format": _FORMAT, "files": {name: digest.of_file(staged / name, remember=False) for name in names}}
        removable = _as_recorded(folder, left_over)
    write_whole(staged / CONTENTS, json.dumps(contents, indent=2).encode() + b"\n")
    folder.mkdir(exist_ok=True)
    for name in (*names, CONTENTS):
        move_into_place(staged / name, folder / name)
    for name in removable:
        guard.claim(folder / name)
        (folder / name).unlink()
    if removable:
        listener.note(f"removed an earlier run's {listing(removable)} from {folder}")
    if others := [name for name in left_over if name not in removable]:
        listener.warn(f"{folder} also has {listing(others)}, which this plan does not use")
    return [*names, CONTENTS]


def _as_recorded(folder: Path, names: Sequence[str]) -> list[str]:
    """The files, of those named, that are still as an earlier run wrote them."""
    try:
        contents = json.loads(read_text(folder / CONTENTS, _MAX_CONTENTS_BYTES))
        recorded = dict(contents["files"]) if contents["format"] == _FORMAT else {}
    except (ValueError, KeyError, TypeError, RecursionError):  # With no record that can be read, nothing is removed.
        return []
    return [name for name in names if recorded.get(name) == digest.of_file(folder / name, remember=False)]

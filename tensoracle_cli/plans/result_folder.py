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
PROCESSOR = "processor"  # A folder.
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
    if (folder / PROCESSOR).exists() and not (folder / PROCESSOR).is_dir():
        raise InputError(f"{folder / PROCESSOR} is a file, where the processor's folder would go")


def results_in(folder: Path) -> list[str]:
    of_processor = sorted(f"{PROCESSOR}/{file.name}" for file in (folder / PROCESSOR).glob("*") if file.is_file())
    return [*(name for name in RESULTS if (folder / name).exists()), *of_processor]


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
        (folder / name).parent.mkdir(exist_ok=True)
        move_into_place(staged / name, folder / name)
    for name in removable:
        guard.claim(folder / name)
        (folder / name).unlink()
    if removable:
        listener.note(f"removed an earlier run's {listing(removable)} from {folder}")
    if others := [name for name in left_over if name not in removable]:
        listener.warn(f"{folder} also has {listing(others)}, which this plan does not use")
    return [*names, CONTENTS]


def require_intact(folder: Path, names: Sequence[str]) -> None:
    """Raise where one of these is missing or changed since a run wrote it. An old folder has no record of that."""
    for name, known in _recorded(folder).items():
        if name in names or name.partition("/")[0] in names:
            if not (folder / name).is_file():
                raise InputError(f"{folder} has no {name}", hint="Copy the whole folder, or run `optimize` again.")
            if digest.of_file(folder / name, remember=False) != known:
                raise InputError(
                    f"{folder / name} is damaged, or has been changed since `optimize` wrote it",
                    hint=f"Copy it again. If the change is meant, delete {CONTENTS}.",
                )


def _as_recorded(folder: Path, names: Sequence[str]) -> list[str]:
    """The files, of those named, that are still as an earlier run wrote them."""
    recorded = _recorded(folder)
    return [name for name in names if recorded.get(name) == digest.of_file(folder / name, remember=False)]


def _recorded(folder: Path) -> dict[str, str]:
    """Each file's digest. Nothing where there is no record that can be read."""
    try:
        contents = json.loads(read_text(folder / CONTENTS, _MAX_CONTENTS_BYTES))
        return dict(contents["files"]) if contents["format"] == _FORMAT else {}
    except (ValueError, KeyError, TypeError, RecursionError):
        return {}

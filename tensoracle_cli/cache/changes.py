"""Saying why a lookup missed."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tensoracle_cli.cache import store
from tensoracle_cli.cache.manifest import Json, Manifest
from tensoracle_cli.errors import InputError

_MOST_ENTRIES = 200
_LABELS = {
    "set": "--set",
    "keep": "--keep",
    "accumulate": "--accumulate",
    "shapes": "the shapes",
    "tf32_override": "NVIDIA_TF32_OVERRIDE",
}


def since_nearest(request: Json, files: Json, name: str, later: Callable[[Manifest], list[str]]) -> list[str]:
    """What differs from the most similar recent entry of the same name or source. `later` judges its outcome."""
    found = []
    for folder in sorted(store.folders(), key=last_use, reverse=True)[:_MOST_ENTRIES]:
        with suppress(InputError):
            old = store.manifest_in(folder)
            if old.name == name or old.record["request"].get("source") == request.get("source"):
                found.append(_differences(old.record["request"], request, files) + later(old))
    return min(filter(None, found), key=len, default=[])


def last_use(folder: Path) -> float:
    try:
        return folder.stat().st_mtime
    except OSError:
        return 0.0


def _differences(old: Json, new: Json, files: Json) -> list[str]:
    changes = []
    # Another release has other parts, and the shaping version says so.
    for part in sorted(old.keys() | new.keys() if old.get("shaping") == new["shaping"] else old.keys() & new.keys()):
        before, after = old.get(part), new.get(part)
        if before == after:
            continue
        if part == "weights":
            edited = [name for name, now in zip(files[part], new[part], strict=True) if now not in (before or [])]
            changes += [f"{name} changed" for name in edited] or ["the list of weights files changed"]
        elif files.get(part):
            changes.append(f"{files[part]} changed")
        else:
            changes.append(f"{_LABELS.get(part, part)} changed from {_shown(before)} to {_shown(after)}")
    return changes


def _shown(value: object) -> str:
    if isinstance(value, dict):
        if value.keys() == {"name", "version"}:
            return f"{value['name']} {value['version']}"
        value = [f"{key}={item}" for key, item in value.items()]
    if isinstance(value, list):
        return " ".join(map(str, value)) or "none"
    return "none" if value is None else str(value)

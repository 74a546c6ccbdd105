"""What the `cache` verbs say."""

import time
from typing import Any

from tensoracle_cli.cache.maintenance import Listed, Pruned
from tensoracle_cli.cli.reports.document import Column, Document, Line, Table, counted, size

_SHOWN_KEY = 20  # Entries of one request differ only after the sixteenth digit.


def _entry_json(entry: Listed) -> dict[str, Any]:
    manifest = entry.manifest
    return {
        "key": entry.key,
        "name": manifest and manifest.name,
        "precision": manifest and manifest.precision,
        "targets": manifest and manifest.targets,
        "library": manifest and str(manifest.library),
        "bytes": entry.bytes,
        "last_used": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(entry.last_used)),
        "problem": entry.problem,
    }


def _ago(moment: float) -> str:
    seconds = time.time() - moment
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{seconds // length:.0f} {unit} ago"
    return "just now"


def _table(entries: list[Listed]) -> list[Table]:
    columns = [
        Column("key", unbroken=True),
        Column("name"),
        Column("precision"),
        Column("sm"),
        Column("size", numeric=True),
        Column("last use", numeric=True),
    ]
    rows = [
        [
            entry.key[:_SHOWN_KEY],
            *((m.name, m.precision, " ".join(map(str, m.targets))) if (m := entry.manifest) else ("damaged", "", "")),
            size(entry.bytes),
            _ago(entry.last_used),
        ]
        for entry in entries
    ]
    return [Table(columns, rows)] if rows else []


def _total(entries: list[Listed]) -> str:
    return f"{counted(len(entries), 'entry', 'entries')}, {size(sum(entry.bytes for entry in entries))}"


def listed_json(entries: list[Listed], where: str) -> dict[str, Any]:
    return {"dir": where, "entries": [_entry_json(entry) for entry in entries]}


def listed_document(entries: list[Listed], where: str) -> Document:
    return Document("cache", [*_table(entries), Line(f"{_total(entries)}, in {where}")])


def verified_document(entries: list[Listed]) -> Document:
    lines = [Line(f"{entry.key} is damaged: {entry.problem}", "bad") for entry in entries if entry.problem]
    ending = f"{len(lines)} damaged. Each is built again when it is next needed." if lines else "No damage."
    return Document("cache", [*lines, Line(f"Verified {_total(entries)}. {ending}")])


def pruned_json(pruned: Pruned) -> dict[str, Any]:
    return {
        "dry_run": pruned.dry_run,
        "removed": [_entry_json(entry) for entry in pruned.removed],
        "busy": [_entry_json(entry) for entry in pruned.busy],
        "freed_bytes": pruned.debris_bytes + sum(entry.bytes for entry in pruned.removed),
        "kept_bytes": pruned.kept_bytes,
    }


def pruned_document(pruned: Pruned) -> Document:
    debris = f", and {size(pruned.debris_bytes)} of debris" if pruned.debris_bytes else ""
    verb = "Would remove" if pruned.dry_run else "Removed"
    lines = [Line(f"{verb} {_total(pruned.removed)}{debris}, leaving {size(pruned.kept_bytes)}.")]
    lines += [Line(f"Left {entry.key}, which another process is building.") for entry in pruned.busy]
    return Document("cache", [*_table(pruned.removed), *lines])

"""The rows of raw samples: from a table's columns or a folder's pictures, and gathered into batches."""

import pickle
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

from tensoracle_cli.errors import InputError, listing, suggest
from tensoracle_cli.samples.options import SampleOptions
from tensoracle_cli.samples.raw import tables
from tensoracle_cli.samples.raw.tables import Record, error_at

MAX_ROWS = 1_000_000
MAX_GROUP = 1024  # Rows.


class Row(NamedTuple):
    place: str  # Its file, and its line in a table.
    values: tuple[str, ...]  # A text, a pair of them, or a picture's path.
    label: int | None = None
    group: str | None = None


def table_rows(path: Path, options: SampleOptions, label_numbers: Mapping[str, int] | None) -> Iterator[Row]:
    """With no `label_numbers`, a label is only required to be there."""
    records = tables.records(path)
    first = next(records, None)
    if first is None:
        raise InputError(f"{path} contains no samples", hint="The first line of a .csv or .tsv file is its header.")
    columns = options.columns or _default_columns(path, first, options)
    for count, record in enumerate(chain([first], records), 1):
        if count > MAX_ROWS:
            raise InputError(f"{path} has over {MAX_ROWS:,} rows, which is the limit", hint="A few hundred are enough.")
        values = tuple(_field(path, record, name) for name in columns)
        label = _label(path, record, options.label, label_numbers) if options.label else None
        group = _field(path, record, options.group) if options.group else None
        yield Row(f"{path.name}:{record.line}", values, label, group)


def _default_columns(path: Path, first: Record, options: SampleOptions) -> Sequence[str]:
    taken = [_matching(name, first.fields) for name in (options.label, options.group) if name]
    others = [name for name in first.fields if name not in taken]
    if len(others) == 1 and options.group is None:
        return others
    if _matching(tables.TEXT, others) and (len(others) == 1 or options.group is None):
        return [tables.TEXT]
    raise InputError(
        f"nothing says which column of {path} the model takes",
        hint=f"Pass --column NAME, twice for pairs. The columns are: {listing(first.fields)}.",
    )


def _matching(name: str, names: Collection[str]) -> str | None:
    """The name itself, or else the only one that differs from it just in case."""
    if name in names:
        return name
    alike = [each for each in names if each.casefold() == name.casefold()]
    return alike[0] if len(alike) == 1 else None


def _field(path: Path, record: Record, name: str) -> str:
    found = _matching(name, record.fields)
    if found is None:
        hint = f"{suggest(name, record.fields, 'columns')} A table's first line is taken as its header."
        raise error_at(path, record.line, f"it has no column {name!r}", hint)
    value: Any = record.fields[found]
    if isinstance(value, list | dict):
        raise error_at(path, record.line, f"{name!r} must be one text or number, not {value!r:.40}")
    text = "" if value is None else str(value).strip()
    if not text:
        raise error_at(path, record.line, f"{name!r} is empty")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise error_at(path, record.line, f"{name!r} has half of a surrogate pair, which is no character") from None
    return text


def _label(path: Path, record: Record, column: str, numbers: Mapping[str, int] | None) -> int | None:
    text = _field(path, record, column)
    if numbers is None:
        return None
    if name := _matching(text, numbers):
        return numbers[name]
    with suppress(ValueError):
        if float(text).is_integer() and abs(float(text)) < 2**31:
            return int(float(text))
    hint = suggest(text, numbers, "checkpoint's names") if numbers else "The checkpoint has no names for its classes."
    raise error_at(path, record.line, f"the label {text[:40]!r} is neither a class's number nor its name", hint)


def in_batches(rows: Iterable[Row], size: int) -> Iterator[list[Row]]:
    rows = iter(rows)
    while batch := list(islice(rows, size)):
        yield batch


def in_groups(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """The groups in the order of their first rows. A group's rows may lie anywhere, so they are sorted on disk."""
    with closing(sqlite3.connect("")) as database:
        database.execute("create table rows (name, row)")
        database.executemany("insert into rows values (?, ?)", ((row.group, pickle.dumps(row)) for row in rows))
        ordered = database.execute("select name, row from rows order by min(rowid) over (partition by name), rowid")
        for name, members in groupby(ordered, key=lambda each: each[0]):
            group = [pickle.loads(row) for _, row in islice(members, MAX_GROUP + 1)]
            if len(group) > MAX_GROUP:
                raise InputError(f"the group {name[:40]!r} has over {MAX_GROUP:,} rows, which is the limit")
            yield group

"""Reading a text file, JSON lines, or a table with a header, a record at a time."""

import csv
import json
import re
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from tensoracle_cli.errors import InputError, Origin, listing
from tensoracle_cli.files import require_file, unreadable

MAX_LINE = 1 << 20  # Characters, in a line or in a quoted field.
TEXT = "text"  # The name of the one column of a text file.
_DELIMITERS = ",;\t"
_NOT_UTF8 = re.compile("[\0\udc80-\udcff]")


class Record(NamedTuple):
    line: int  # Where it starts.
    fields: Mapping[str, Any]


def error_at(path: Path, line: int, message: str, hint: str | None = None) -> InputError:
    return InputError(f"{path}, line {line}: {message}", hint=hint, origin=Origin(str(path), line))


def _lines(path: Path) -> Iterator[str]:
    require_file(path)
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 2), ""), 1):
                if _NOT_UTF8.search(line):
                    fault = "it has a NUL character" if "\0" in line else "it has bytes of another encoding"
                    message = f"{path}, line {number}: it is not UTF-8 text, as {fault}"
                    raise InputError(message, hint="Save the file as UTF-8.")
                if len(line) > MAX_LINE + 1:
                    raise InputError(f"{path}, line {number}: it has over {MAX_LINE:,} characters, which is the limit")
                yield line
    except OSError as error:
        raise unreadable(path, error) from None


def _texts(path: Path) -> Iterator[Record]:
    for number, line in enumerate(_lines(path), 1):
        if line.strip():
            yield Record(number, {TEXT: line})


def _json_lines(path: Path) -> Iterator[Record]:
    for number, fields in _texts(path):
        try:
            value = json.loads(fields[TEXT])
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "it is nested too deeply, or has too long a number")
            raise error_at(path, number, f"it is not JSON: {reason}", "Each line is one whole JSON object.") from None
        if not isinstance(value, dict | str):
            raise error_at(path, number, "it is neither a JSON object nor a text")
        yield Record(number, value if isinstance(value, dict) else {TEXT: value})


def _table(path: Path) -> Iterator[Record]:
    rows = _rows(path)
    line, header = next(rows, (0, []))
    names = [name.strip() for name in header]
    if repeated := {name for name in names if name and names.count(name) > 1}:
        raise error_at(path, line, f"the header has two columns called {listing(sorted(repeated))}")
    for line, cells in rows:
        if any(cell.strip() for cell in cells[len(names) :]):
            message = f"it has {len(cells)} fields, and the header {len(names)}"
            raise error_at(path, line, message, "Quote a field that has the delimiter in it.")
        # A column with no name is an index that pandas wrote, or the room after a last delimiter.
        padded = chain(cells, [""] * len(names))
        yield Record(line, {name: cell for name, cell in zip(names, padded, strict=False) if name})


def _rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with its first line."""
    header = next((line for line in _lines(path) if line.strip()), "")
    stated = re.fullmatch("sep=(.)", header.strip("\n"))  # Excel's line before a header.
    unquoted = re.sub('"[^"]*"', "", header)
    delimiter = stated[1] if stated else max(_DELIMITERS, key=lambda each: (unquoted.count(each), each != ","))
    csv.field_size_limit(MAX_LINE)
    # With one column there is no delimiter, and a comma is part of a text.
    reader = csv.reader(
        _lines(path), delimiter=delimiter if delimiter in unquoted else "\x1f", skipinitialspace=True, strict=True
    )
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells) and not (stated and line == 1):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        hint = 'A field that starts with " must end with one, and have any others inside it doubled.'
        raise error_at(path, line, f"a quoted field is malformed or too long ({error})", hint) from None


READERS = {".txt": _texts, ".jsonl": _json_lines, ".csv": _table, ".tsv": _table}


def records(path: Path) -> Iterator[Record]:
    return READERS[path.suffix.lower()](path)

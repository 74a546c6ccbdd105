"""A document as GitHub-flavoured Markdown."""

import re

from tensoracle_cli.cli.reports.document import Document, Line, Table, cell_lines, printable

_ENTITIES = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}
# An underscore inside a word is only an underscore. The last three would start a link or a mention.
_SPECIAL = re.compile(r"[<>&\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])|@|:(?=//)|(?<=www)\.")


def _escaped(text: str) -> str:
    return _SPECIAL.sub(lambda found: _ENTITIES.get(found[0], f"\\{found[0]}"), printable(text))


def render(document: Document) -> str:
    blocks = [_line(block) if isinstance(block, Line) else _table(block) for block in document.flat()]
    return "\n\n".join([f"## {_escaped(document.title)}", *blocks]) + "\n"


def _line(line: Line) -> str:
    text = re.sub(r"^(\d*)([-+=.)])", r"\1\\\2", _escaped(line.text.strip()))  # It would start a list.
    return f"**{text}**" if line.tone in ("good", "bad") else text


def _table(table: Table) -> str:
    rows = [
        [_escaped(f"{column.group} {column.title}".strip()) for column in table.columns],
        ["--:" if column.numeric else ":--" for column in table.columns],
        *(["<br>".join(map(_escaped, cell_lines(cell))) for cell in row] for row in table.rows),
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)

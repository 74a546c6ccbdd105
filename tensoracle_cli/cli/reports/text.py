"""A document for the terminal. Off a terminal there is no colour, and no line is wrapped."""

import os
import shutil
import sys
import textwrap

from tensoracle_cli.cli.reports.document import TONES, Document, Line, Table, cell_lines, printable

_STYLES = {"plain": "", "good": "green", "bad": "bold red", "quiet": "dim"}
_UNLIMITED = 100_000


def render(document: Document) -> str:
    on_terminal = sys.stdout.isatty()
    parts = []
    for block in document.flat():
        if isinstance(block, Table):
            parts.append(f"\n{_drawn(block, on_terminal)}\n")
        else:
            text = _wrapped(printable(block.text)) if on_terminal else printable(block.text)
            parts.append(_drawn(block._replace(text=text), True) if on_terminal and block.tone != "plain" else text)
    return "\n".join(parts).replace("\n\n\n", "\n\n").strip("\n") + "\n"


def _wrapped(line: str) -> str:
    """Wrap prose. A line with two spaces in a row is a command or a field, which someone may copy."""
    width = shutil.get_terminal_size().columns
    return line if "  " in line else textwrap.fill(line, width, break_long_words=False, break_on_hyphens=False)


def _drawn(block: Line | Table, on_terminal: bool) -> str:
    from rich import box, console, table, text

    coloured = on_terminal and os.environ.get("TERM") != "dumb"
    width = shutil.get_terminal_size().columns if on_terminal else _UNLIMITED
    screen = console.Console(width=width, height=25, force_terminal=coloured, color_system="auto" if coloured else None)
    with screen.capture() as captured:
        if isinstance(block, Line):
            screen.print(text.Text(block.text, _STYLES[block.tone]), soft_wrap=True)
        else:
            drawn = table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
            for column in block.columns:
                heading = text.Text("\n".join(filter(None, (column.group, column.title))))
                fixed = column.numeric or column.is_verdict or column.unbroken
                drawn.add_column(heading, justify="right" if column.numeric else "left", no_wrap=fixed, overflow="fold")
            for row in block.rows:
                cells = ("\n".join(cell_lines(cell)) for cell in row)
                tones = (
                    TONES.get(str(cell), "plain") if column.is_verdict else "plain"
                    for column, cell in zip(block.columns, row, strict=True)
                )
                drawn.add_row(*(text.Text(cell, _STYLES[tone]) for cell, tone in zip(cells, tones, strict=True)))
            if screen.measure(drawn, options=screen.options.update_width(_UNLIMITED)).maximum > width:
                drawn.padding = 0  # One space between columns, before any name is folded.
            screen.print(drawn)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())

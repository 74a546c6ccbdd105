"""What `generate` says. A model's text is anyone's, so nothing in it may act on a terminal or a page."""

import textwrap
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from tensoracle_cli.cli.reports.document import Column, Document, Line, Table, figure, printable

if TYPE_CHECKING:
    from tensoracle_cli.workflows.generate import Completion, Result

_MARK = "»"
_WIDTH = 80
_NARROWEST = 18
_HALF_A_CHARACTER = "\ufffd"


class Stream:
    """Writes each text as it grows, one after another. With several, each comes under its prompt."""

    def __init__(self, write: Callable[[str], None]) -> None:
        self._write = write
        self._current = 0
        self._shown: str | None = None  # Of the current text.

    def show(self, completions: Sequence["Completion"], total: int) -> None:
        for completion in completions[self._current :]:
            if self._shown is None and total > 1:
                self._write(f"> {printable(completion.prompt)}\n")
            text = completion.text if completion.ending else completion.text.rstrip(_HALF_A_CHARACTER)
            new = text[len(self._shown or "") :]
            self._write("".join(each if each in "\n\t" else printable(each) for each in new))
            self._shown = text
            if not completion.ending:
                return
            self._current += 1
            self._shown = None
            self._write("\n\n" if self._current < total else "\n")


def generated_json(result: "Result") -> dict[str, Any]:
    keys = ("prompt", "text", "tokens", "first_difference", "ending")
    return {
        "device": result.device.kind,
        "device_description": result.device.description,
        "oracle_device": result.device.oracle,
        "context": result.context,
        "precisions": {
            str(precision): {
                "completions": [{key: getattr(each, key) for key in keys} for each in found.completions],
                "tokens_per_second": found.tokens_per_second,
                "first_token_ms": found.first_token_ms,
            }
            for precision, found in result.precisions.items()
        },
    }


def generated_document(result: "Result") -> Document:
    columns = [Column(str(precision)) for precision in result.precisions]
    width = max(_NARROWEST, _WIDTH // len(columns) - 2)
    blocks: list[Line | Table] = [Line(f"On {result.device.description}.")]
    by_prompt = list(zip(*(found.completions for found in result.precisions.values()), strict=True))
    for completions in by_prompt:
        blocks += [Line(f"> {completions[0].prompt}"), Table(columns, [[_cell(each, width) for each in completions]])]
    if any(each.first_difference is not None for completions in by_prompt for each in completions):
        blocks.append(Line(f"{_MARK} marks where a text leaves fp32's.", "quiet"))
    elif len(columns) > 1:
        blocks.append(Line("Every text is the same as fp32's.", "quiet"))
    for precision, found in result.precisions.items():
        if found.tokens_per_second:
            speed = (
                f"{found.tokens_per_second:,.0f} tokens a second, and the first in {figure(found.first_token_ms)} ms"
            )
            blocks.append(Line(f"{precision}: {speed}."))
    return Document(f"tensoracle generate: {result.source.name}", blocks)


def _cell(completion: "Completion", width: int) -> list[str]:
    text = completion.text
    if completion.first_difference is not None:
        common = len(completion.text_in_common.rstrip(_HALF_A_CHARACTER))
        text = f"{text[:common]}{_MARK}{text[common:]}"
    return [line for paragraph in text.split("\n") for line in textwrap.wrap(printable(paragraph), width) or [""]]

"""A checkpoint's tokenizer, in a form that the library `tokenizers` runs. transformers takes seconds to import."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tensoracle_cli.cache import digest
from tensoracle_cli.cache.work import Item, Work
from tensoracle_cli.hub import processors, settings
from tensoracle_cli.hub.extras import version_of
from tensoracle_cli.hub.file_names import OWN, OWN_TOKENIZER, is_processor_file

_FORMAT = 1


class Tokenization(NamedTuple):
    pipeline: str | None  # As `tokenizers` saves it. None for the few tokenizers that only transformers has.
    padding_id: int
    padding_type: int
    padding_side: str
    truncation_side: str
    has_token_types: bool
    splits_special_tokens: bool


def read_tokenization(folder: Path) -> Tokenization:
    tokenizer = processors.load_tokenizer(folder)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    paddings = (tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id, 0)
    return Tokenization(
        backend and backend.to_str(),
        next(each for each in paddings if each is not None),
        tokenizer.pad_token_type_id,
        tokenizer.padding_side,
        tokenizer.truncation_side,
        "token_type_ids" in tokenizer.model_input_names,
        bool(tokenizer.split_special_tokens),
    )


def cached_tokenization(folder: Path) -> Tokenization:
    """Read a tokenization in a child process, unless the folder or the cache has it."""
    from tensoracle_cli.process.jobs import in_child

    if stored := stored_tokenization(folder):
        return stored
    if item := _work_on(folder).load("tokenization"):
        return Tokenization(*item.facts)
    (found,) = in_child(f"reading the tokenizer in {folder}", _without_torch, folder)
    cache_tokenization(found, folder)
    return found


def cache_tokenization(tokenization: Tokenization, folder: Path) -> None:
    _work_on(folder).save("tokenization", Item({}, tokenization))


def _work_on(folder: Path) -> Work:
    return Work("tokenizer", folder.name, [_digest_of(folder), *map(version_of, ("transformers", "tokenizers"))])


def _without_torch(folder: Path) -> Iterator[Tokenization]:
    processors.do_without_torch()
    yield read_tokenization(folder)


def _digest_of(folder: Path) -> str:
    names = sorted(file.name for file in folder.iterdir() if is_processor_file(file.name) and file.is_file())
    theirs = (name for name in names if name not in (OWN, OWN_TOKENIZER))
    return digest.of_json({name: digest.of_file(folder / name, remember=False) for name in theirs})


def store_tokenization(tokenization: Tokenization, folder: Path) -> None:
    """Write a tokenization beside the files that it was read from."""
    contents = {"format": _FORMAT, "made_from": _digest_of(folder), **tokenization._asdict()}
    (folder / OWN_TOKENIZER).write_text(json.dumps(contents) + "\n")


def stored_tokenization(folder: Path) -> Tokenization | None:
    """Give the tokenization that a folder stores, unless the tokenizer's own files have been changed since."""
    contents = settings.read_settings(folder / OWN_TOKENIZER)
    if contents.get("format") != _FORMAT or contents.get("made_from") != _digest_of(folder):
        return None
    return Tokenization(*map(contents.__getitem__, Tokenization._fields))

"""Remembering each word's tokens, for tokenizers that never look past a space or a punctuation mark, such as BERT's.

A word is what lies between spaces. Its pieces are its marks, and what lies between those.
The library still tokenizes every piece, but only once. Most of a text's words have been met before.
"""

import re
import string
from array import array
from collections.abc import Iterable, Sequence
from itertools import filterfalse
from typing import Any, NamedTuple

import numpy as np

from tensoracle_cli.arrays import Array

_ID_BYTES = 4
_GAP = b"\xff" * _ID_BYTES  # It can part packed ids, as no id ends in such a byte.
_FEW_PIECES = 32  # These are not worth waking the library's threads for.
_ENTRY_BYTES = 150  # Of a word in the cache, beside its letters and its tokens.
_MOST_BYTES = 32 << 20  # Past this it starts again.


class Tokens(NamedTuple):
    """The tokens of some texts, one text after another."""

    ids: Array
    lengths: list[int]
    types: Array | None  # None where all are as at padding.
    cut_short: int  # How many texts lost their end.


class WordCache:
    """Threads may share one."""

    def __init__(self, tokenizer: Any, max_length: int) -> None:
        """`tokenizer` neither pads nor truncates."""
        self._tokenizer = tokenizer
        self._known = {" ": _GAP}
        self._bytes = 0
        probe = tokenizer.encode("a")
        start = probe.sequence_ids.index(0)
        self._before = _packed(probe.ids[:start])
        self._after = _packed(probe.ids[start + probe.sequence_ids.count(0) :])
        self._room = _ID_BYTES * max_length - len(self._before + self._after)
        # An added token is matched before the text is split. One that is a single word is not matched beside a "_".
        added = tokenizer.get_added_tokens_decoder().values()
        marks = set(string.punctuation).difference(*(each.content + "_" * each.single_word for each in added))
        self._pieces = re.compile("[^ {0}]+|[ {0}]".format(re.escape("".join(marks))))
        self._has_added_words = any(each.content.isalnum() for each in added)
        self._lowers_case = tokenizer.normalizer.lowercase
        self._tokenize_word = tokenizer.model.tokenize

    @staticmethod
    def suits(tokenizer: Any) -> bool:
        """Whether a text's tokens are just those of its pieces, inside a fixed template."""
        from tokenizers import normalizers, pre_tokenizers

        probe = tokenizer.encode("a")
        return (
            isinstance(tokenizer.normalizer, normalizers.BertNormalizer)
            and isinstance(tokenizer.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
            and all(re.fullmatch(r"[!-~]+", token.content) for token in tokenizer.get_added_tokens_decoder().values())
            and not getattr(tokenizer.model, "dropout", None)
            and probe.sequence_ids.count(0) == len(tokenizer.encode("a", add_special_tokens=False)) > 0
            and not any(probe.type_ids)
        )

    def tokens(self, texts: Sequence[str]) -> Tokens:
        if self._bytes > _MOST_BYTES:
            self._known, self._bytes = {" ": _GAP}, 0
        known = self._known  # Another thread may start again meanwhile.
        look_up = known.__getitem__
        whole = []
        waiting = {}  # The words of each text that has a new one, by its index.
        new: set[str] = set()
        for text in texts:
            words = text.split(" ")
            try:
                whole.append(b"".join(map(look_up, words)))
            except KeyError:
                new.update(filterfalse(known.__contains__, words))
                waiting[len(whole)] = words
                whole.append(b"")
        if new:
            self._learn_words(list(new), known)
        for at, words in waiting.items():
            whole[at] = b"".join(map(look_up, words))
        kept = [each[: self._room] for each in whole]
        joined = self._before + (self._after + self._before).join(kept) + self._after
        special = len(self._before + self._after)
        lengths = [(len(each) + special) // _ID_BYTES for each in kept]
        return Tokens(np.frombuffer(joined, np.int32), lengths, None, sum(len(each) > self._room for each in whole))

    def _learn_words(self, words: list[str], known: dict[str, bytes]) -> None:
        """Join each word's tokens from those of its pieces. A new word, such as `(cats),`, seldom has a new piece."""
        pieces = self._pieces.findall(" ".join(words))
        found = self._tokenized(set(filterfalse(known.__contains__, pieces)))
        known.update(found)
        joined = b"".join(map(known.__getitem__, pieces))
        known.update(zip(words, joined.split(_GAP), strict=True))
        # The new pieces have no more letters and tokens than the words.
        self._bytes += _ENTRY_BYTES * (len(words) + len(found)) + 2 * (sum(map(len, words)) + len(joined))

    def _tokenized(self, pieces: Iterable[str]) -> dict[str, bytes]:
        """Have the library tokenize new pieces. Plain letters and digits need only its last stage, which is quick."""
        found = {}
        others = []
        for piece in pieces:
            if piece.isascii() and piece.isalnum() and not self._has_added_words:
                tokens = self._tokenize_word(piece.lower() if self._lowers_case else piece)
                found[piece] = _packed([token.id for token in tokens])
            else:
                others.append(piece)
        if len(others) > _FEW_PIECES:
            encodings = self._tokenizer.encode_batch_fast(others, add_special_tokens=False)
        else:
            encodings = [self._tokenizer.encode(piece, add_special_tokens=False) for piece in others]
        return found | {piece: _packed(each.ids) for piece, each in zip(others, encodings, strict=True)}


def _packed(ids: Sequence[int]) -> bytes:
    return array("i", ids).tobytes()

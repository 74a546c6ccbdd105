"""Remembering each word's tokens, for tokenizers that never look past a space or a punctuation mark, such as BERT's.

A word here is a mark of ASCII, or what lies between those and spaces.
The library still tokenizes every word, but only once. Most of a text's words have been met before.
"""

import re
import string
import struct
from array import array
from collections.abc import Iterable, Sequence
from itertools import filterfalse
from typing import Any, NamedTuple

import numpy as np

from tensoracle_cli.arrays import Array

_ID_BYTES = 4
_FEW_WORDS = 32  # These are not worth waking the library's threads for.
_ENTRY_BYTES = 150  # Of a word in the cache, beside its letters and its tokens.
_MOST_BYTES = 32 << 20  # Past this it starts again.
_DROPPED = "\1"  # The normalizer drops it, as it does any control character.
_pack = struct.Struct("i").pack


class Tokens(NamedTuple):
    """The tokens of some texts, one text after another."""

    ids: Array
    lengths: list[int]
    types: Array | None  # None where all are as at padding.
    cut_short: int  # How many texts lost their end.


class _Known(dict[bytes, bytes]):
    """The packed tokens of words in UTF-8. One that is new is learnt as it is looked up."""

    __slots__ = ("_has_added_words", "_lowers_case", "_own_bytes", "_tokenize_word", "_tokenizer")

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._own_bytes = 0
        self._has_added_words = any(each.content.isalnum() for each in tokenizer.get_added_tokens_decoder().values())
        self._lowers_case = tokenizer.normalizer.lowercase
        self._tokenize_word = tokenizer.model.tokenize

    @property
    def is_full(self) -> bool:
        return _ENTRY_BYTES * len(self) + self._own_bytes > _MOST_BYTES

    def __missing__(self, word: bytes) -> bytes:
        if word.isalnum() and not self._has_added_words:  # Plain letters and digits need only the library's last stage.
            packed = b""
            for token in self._tokenize_word((word.lower() if self._lowers_case else word).decode()):
                packed += _pack(token.id)
        else:
            packed = _packed(self._tokenizer.encode(word.decode(), add_special_tokens=False).ids)
        self._own_bytes += len(word) + len(packed)
        self[word] = packed
        return packed

    def learn_together(self, texts: Iterable[bytes]) -> None:
        """Tokenize the new words of these texts that are not ASCII. They need all the stages, and so the threads."""
        words = [*filterfalse(self.__contains__, {*filterfalse(bytes.isascii, b" ".join(texts).split())})]
        if len(words) > _FEW_WORDS:
            encodings = self._tokenizer.encode_batch_fast(list(map(bytes.decode, words)), add_special_tokens=False)
            packed = [_packed(each.ids) for each in encodings]
            self._own_bytes += sum(map(len, (*words, *packed)))
            self.update(zip(words, packed, strict=True))


class WordCache:
    """Threads may share one."""

    def __init__(self, tokenizer: Any, max_length: int) -> None:
        """`tokenizer` neither pads nor truncates."""
        self._tokenizer = tokenizer
        self._known = _Known(tokenizer)
        probe = tokenizer.encode("a")
        start = probe.sequence_ids.index(0)
        self._before = _packed(probe.ids[:start])
        self._after = _packed(probe.ids[start + probe.sequence_ids.count(0) :])
        self._room = _ID_BYTES * max_length - len(self._before + self._after)
        # An added token is matched before the text is split. One that is a single word is not matched beside a "_".
        added = tokenizer.get_added_tokens_decoder().values()
        marks = set(string.punctuation).difference(*(each.content + "_" * each.single_word for each in added))
        self._replacements = [(ord(mark), mark.encode(), f" {mark} ".encode()) for mark in marks]
        self._replacements += [(ord(each), each.encode(), _DROPPED.encode()) for each in "\v\f"]  # They part no words.

    @staticmethod
    def suits(tokenizer: Any) -> bool:
        """Whether a text's tokens are just those of its words, inside a fixed template."""
        from tokenizers import normalizers, pre_tokenizers

        probe = tokenizer.encode("a")
        return (
            isinstance(tokenizer.normalizer, normalizers.BertNormalizer)
            and tokenizer.normalizer.clean_text
            and isinstance(tokenizer.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
            and all(re.fullmatch(r"[!-~]+", token.content) for token in tokenizer.get_added_tokens_decoder().values())
            and not getattr(tokenizer.model, "dropout", None)
            and probe.sequence_ids.count(0) == len(tokenizer.encode("a", add_special_tokens=False)) > 0
            and not any(probe.type_ids)
        )

    def tokens(self, texts: Sequence[str]) -> Tokens:
        if self._known.is_full:
            self._known = _Known(self._tokenizer)
        known = self._known  # Another thread may start again meanwhile.
        spaced = self._spaced(texts)
        if others := list(filterfalse(bytes.isascii, spaced)):
            known.learn_together(others)
        look_up = known.__getitem__
        whole = [b"".join(map(look_up, text.split())) for text in spaced]
        kept = [each[: self._room] for each in whole]
        joined = self._before + (self._after + self._before).join(kept) + self._after
        special = len(self._before + self._after)
        lengths = [(len(each) + special) // _ID_BYTES for each in kept]
        return Tokens(np.frombuffer(joined, np.int32), lengths, None, sum(len(each) > self._room for each in whole))

    def _spaced(self, texts: Sequence[str]) -> list[bytes]:
        """Put spaces around the marks, in all the texts at once."""
        joined = b"\0".join([text.replace("\0", _DROPPED).encode() for text in texts])
        for code, old, new in self._replacements:
            if code in joined:
                joined = joined.replace(old, new)
        return joined.split(b"\0")


def _packed(ids: Sequence[int]) -> bytes:
    return array("i", ids).tobytes()

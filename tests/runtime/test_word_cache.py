"""Remembered words give the tokens that the library gives, for each kind of BERT's tokenizers."""

import string

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers.checkpoints import needs_samples
from tensoracle_cli.tasks import word_cache
from tensoracle_cli.tasks.word_cache import WordCache

pytestmark = needs_samples

WORDS = ["cat", "Cat", "CAT", "s", "##s", "##S", "c", "e", "1", "##1", "日", *",.;_+=[]-"]
FRAGMENTS = [
    *WORDS,
    *string.punctuation,
    " ",
    " ",
    "  ",
    *"\t\n\r\v\f\0\1\x1c\x85\xa0",
    "É",
    "\u0301",
    "\u037e",
    "≠",
    "[UNK]",
    "a" * 99,
]
# Added tokens, by their text and their options.
ADDED = {
    "none": {},
    "marks": {"c++": {}, "s.c": {"normalized": False}},
    "words": {"cats": {}, "C1": {"normalized": False}},
    "single words": {"cat": {"single_word": True}, "c-": {"lstrip": True, "rstrip": True}},
}
texts_of_fragments = st.lists(
    st.lists(st.sampled_from([*FRAGMENTS, "c++", "s.c", "C1", "c-"]) | st.characters(codec="utf-8")).map("".join),
    min_size=1,
)


def tokenizer_of(added=None, *, lowercase=True):
    from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

    tokenizer = Tokenizer(models.WordPiece({word: 255 + 128 * at for at, word in enumerate(["[UNK]", *WORDS])}))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.add_special_tokens(["[UNK]"])
    tokenizer.add_tokens([AddedToken(text, **options) for text, options in (added or {}).items()])
    assert WordCache.suits(tokenizer)
    return tokenizer


def require_the_librarys_tokens(words, tokenizer, texts):
    found = words.tokens(texts)
    expected = [each.ids for each in tokenizer.encode_batch(texts)]
    assert found.lengths == list(map(len, expected))
    assert found.ids.tolist() == [token for each in expected for token in each]


@pytest.mark.parametrize("lowercase", [True, False])
@pytest.mark.parametrize("added", ADDED)
@given(texts_of_fragments)
def test_any_texts_get_the_librarys_tokens_when_they_are_new_and_again(added, lowercase, texts):
    tokenizer = tokenizer_of(ADDED[added], lowercase=lowercase)
    words = WordCache(tokenizer, 10_000)
    for each in (texts[:1], texts, texts):
        require_the_librarys_tokens(words, tokenizer, each)


def test_many_new_words_get_them_too_while_the_cache_starts_again(monkeypatch):
    monkeypatch.setattr(word_cache, "_MOST_BYTES", 20_000)
    tokenizer = tokenizer_of()
    words = WordCache(tokenizer, 10_000)
    for start in range(0, 500, 100):
        require_the_librarys_tokens(words, tokenizer, [f"cats,日{n} c{n}." for n in range(start, start + 100)])
    assert len(words._known) < 500

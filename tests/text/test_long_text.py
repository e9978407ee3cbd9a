"""Limits, and text that is encoded a window at a time."""

import random

import pytest

from moe_jax.text import windows
from moe_jax.text.json_vocabulary import JsonVocabulary
from tests.text.helpers import END, KINDS, tokenizer_of, user

PIECES = ["hi", " you", " ", "a", "123", "\n", "\u4e2d", "\U0001f600", END, "<|", ".", "é"]


@pytest.mark.parametrize("kind", KINDS)
def test_windows_give_the_ids_of_the_whole_text(kind, monkeypatch):
    tokenizer, rng = tokenizer_of(kind), random.Random(0)
    for repeats in [(1,), (1, 1, 1, 2, 40), (1, 700), (1, 5000)]:
        text = "".join(
            rng.choice(PIECES) * rng.choice(repeats) for _ in range(20_000 // repeats[-1])
        )
        monkeypatch.setattr(windows, "WINDOW", len(text))
        whole, chat = tokenizer.encode(text), tokenizer.encode_chat([user(text)])
        monkeypatch.setattr(windows, "WINDOW", 2**12)
        assert tokenizer.encode(text, limit=len(whole)) == whole
        assert tokenizer.encode_chat([user(text)], limit=len(chat)) == chat
        assert tokenizer.encode_start(text, len(whole) // 2) == whole[: len(whole) // 2]


def test_a_limit_counts_every_token():
    tokenizer = tokenizer_of(add_bos_token=True)
    tokens = tokenizer.encode("hi you", limit=3)
    assert [tokenizer.encode_start("hi you", count) for count in (0, 2, 9)] == [
        [],
        tokens[:2],
        tokens,
    ]
    with pytest.raises(ValueError, match="limit of 2 tokens"):
        tokenizer.encode("hi you", limit=2)
    # A forged marker counts as the several tokens that it becomes.
    with pytest.raises(ValueError, match="limit of 5 tokens"):
        tokenizer.encode_chat([user(END)], limit=5)


@pytest.mark.parametrize("kind", ["byte_level", "metaspace"])
@pytest.mark.parametrize("unit", ["hi you ", " ", "a", "123", END])
def test_an_oversize_prompt_is_refused_from_its_start(kind, unit, monkeypatch):
    tokenizer, text, sizes = tokenizer_of(kind), unit * (2 * 10**7 // len(unit)), []
    encode = JsonVocabulary.encode
    monkeypatch.setattr(JsonVocabulary, "encode", lambda v, t: sizes.append(len(t)) or encode(v, t))
    monkeypatch.setattr(windows, "WINDOW", 2**12)
    with pytest.raises(ValueError, match="limit of 2000 tokens"):
        tokenizer.encode(text, limit=2000)
    with pytest.raises(ValueError, match="limit of 2000 tokens"):
        tokenizer.encode_chat([user(text)], limit=2000)
    assert len(tokenizer.encode_start(text, 2000)) == 2000
    assert max(sizes) < 2 * windows.WINDOW
    assert sum(sizes) < 10**5

"""Streamed text and stop strings."""

import random

import pytest

from moe_jax.text import TextStream
from tests.text.helpers import BOS, END, KINDS, id_of, tokenizer_of


def stream(tokenizer, tokens, stops=(), prompt=()):
    """A piece for each token, then what is left."""
    text = TextStream(tokenizer, stops, prompt)
    return [*map(text.push, tokens), text.flush()], text.stopped


@pytest.mark.parametrize(
    ("text", "stops", "pieces", "stopped"),
    [
        ("café", [], ["c", "a", "f", "", "é", ""], False),
        ("caféz", ["fé"], ["c", "a", "", "", "", "", ""], True),
        ("bbbcz", ["bbc"], ["", "", "b", "", "", ""], True),
        ("abd", ["abc"], ["", "", "abd", ""], False),
        ("xab", ["abc"], ["x", "", "", "ab"], False),
        ("xabcz", ["bc", "abc"], ["x", "", "", "", "", ""], True),
        ("hi you", ["yo"], ["hi", " ", ""], True),
    ],
)
def test_no_part_of_a_character_or_a_stop_string_is_shown(text, stops, pieces, stopped):
    tokenizer = tokenizer_of()
    assert stream(tokenizer, tokenizer.encode(text), stops) == (pieces, stopped)


@pytest.mark.parametrize("kind", KINDS)
def test_pieces_join_to_the_text_even_with_broken_characters(kind):
    tokenizer, rng = tokenizer_of(kind), random.Random(0)
    alphabet = tokenizer.encode(f"ab é\n\u4e2d{END}")
    for _ in range(200):
        tokens = rng.choices(alphabet, k=rng.randint(1, 12))
        stop = "".join(rng.choices("ab é", k=rng.randint(1, 3)))
        pieces, _ = stream(tokenizer, tokens, [stop])
        assert "".join(pieces) == tokenizer.decode(tokens).split(stop)[0]


@pytest.mark.parametrize("kind", KINDS)
def test_bytes_decode_as_python_decodes_them(kind):
    tokenizer, rng = tokenizer_of(kind), random.Random(0)
    assert stream(tokenizer, [0x0A, 0xFF, 0x0A])[0] == ["\n", "\ufffd", "\n", ""]
    for _ in range(200):
        data = b"a" + bytes(rng.choices(b"\n a\x80\xad\xbf\xbd\xc3\xe4\xef\xf0\xff", k=8))
        assert tokenizer.decode(data) == data.decode(errors="replace")


@pytest.mark.parametrize("kind", KINDS)
def test_the_first_token_keeps_its_space_after_a_prompt(kind):
    tokenizer = tokenizer_of(kind)
    you = tokenizer.encode("hi you")[-1:]
    for prompt in ("hi", "café", f"hi{END}"):
        assert stream(tokenizer, you, prompt=tokenizer.encode(prompt))[0] == [" you", ""]
    after_bos, _ = stream(tokenizer, you, prompt=[id_of(tokenizer, BOS)])
    assert after_bos == [tokenizer.decode(you), ""]

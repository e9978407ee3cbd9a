"""Streamed text and stop strings."""

import numpy as np
import pytest

from moe_jax.serving.options import Options
from moe_jax.serving.request import Request
from moe_jax.text.stream import TextStream
from moe_jax.text.tokenizer import Tokenizer
from tests.models.helpers import add_tokenizer


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(add_tokenizer(tmp_path_factory.mktemp("tokenizer")))


def stream(tokenizer, tokens, stop):
    options, updates = Options(len(tokens), stop=stop), []
    request = Request(0, [0], options, np.zeros(2, np.uint32), (), tokenizer, updates)
    for token in tokens:
        if request.completion is None:
            request.accept(token)
    return [update.text for update in updates], request.completion


@pytest.mark.parametrize(
    ("text", "stop", "pieces", "reason"),
    [
        ("caféz", "fé", ["c", "a", "", "", ""], "stop"),
        ("aaabz", "aab", ["", "", "a", ""], "stop"),
        ("abd", "abc", ["", "", "abd"], "length"),
        ("xab", "abc", ["x", "", "ab"], "length"),
        ("xab", "ab", ["x", "", ""], "stop"),
        ("xabcz", ["bc", "abc"], ["x", "", "", ""], "stop"),
    ],
)
def test_no_part_of_a_stop_string_is_shown(tokenizer, text, stop, pieces, reason):
    shown, completion = stream(tokenizer, tokenizer.encode(text)[1:], stop)
    assert (shown, completion.text, completion.finish_reason) == (pieces, "".join(pieces), reason)


def test_pieces_join_to_the_text_even_with_broken_characters(tokenizer):
    rng, alphabet = np.random.default_rng(0), tokenizer.encode("abé")
    for _ in range(300):
        tokens = rng.choice(alphabet, rng.integers(1, 12)).tolist()
        stop = "".join(rng.choice([*"abé"], rng.integers(1, 4)))
        pieces, completion = stream(tokenizer, tokens, stop)
        assert "".join(pieces) == completion.text == tokenizer.decode(tokens).split(stop)[0]


def test_a_stop_string_may_lie_inside_one_token():
    class Words:
        def streaming_decoder(self):
            return ["one. t", "wo.\n\nthree"].__getitem__

    text = TextStream(Words(), ("two.\n", "\n\n"))
    assert [text.push(0), text.push(1), text.flush(), text.stopped] == ["one. ", "", "", True]

"""Prompts to ids and back, and the files that say how."""

import concurrent.futures
import json

import numpy as np
import pytest

from moe_jax.text import Tokenizer
from tests.text.helpers import (
    BOS,
    CALL,
    END,
    KINDS,
    USER,
    as_files,
    description_of,
    files_of,
    id_of,
    token,
    tokenizer_of,
    user,
)


@pytest.mark.parametrize("kind", KINDS)
def test_text_comes_back_without_control_tokens_or_unknown_ids(kind):
    tokenizer, text = tokenizer_of(kind), "hi you,\n café \u4e2d\U0001f600 \ufffd 123"
    tokens = [id_of(tokenizer, BOS), *tokenizer.encode(text), id_of(tokenizer, END)]
    assert tokenizer.decode([-1, 10**5, *tokens, 2**70]) == text
    assert tokenizer.decode(np.array(tokens, np.int32)) == text
    assert tokenizer.decode([id_of(tokenizer, "</think>")]) == "</think>"


def test_files_without_a_vocabulary_give_no_tokenizer():
    assert Tokenizer.of({"tokenizer_config.json": b"{}"}, "model") is None


@pytest.mark.parametrize("kind", ["byte_level", "tiktoken"])
def test_add_bos_token_gives_one_bos(kind):
    plain, adding = tokenizer_of(kind), tokenizer_of(kind, add_bos_token=True)
    bos, hi = id_of(plain, BOS), plain.encode("hi")
    assert bos not in hi
    assert adding.encode("hi") == adding.encode(f"{BOS}hi") == [bos, *hi]
    assert adding.encode("") == [bos]
    assert adding.encode_chat([user("hi")]).count(bos) == 1


@pytest.mark.parametrize("add_bos_token", [False, True])
def test_a_post_processor_frames_a_prompt_once(add_bos_token):
    plain = tokenizer_of()
    ids = {text: id_of(plain, text) for text in (BOS, END)}
    bos, end = ({"SpecialToken": {"id": text, "type_id": 0}} for text in ids)
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    frame = {"type": "TemplateProcessing", "single": [bos, first, end], "pair": [first, second]}
    frame["special_tokens"] = {t: {"id": t, "ids": [i], "tokens": [t]} for t, i in ids.items()}
    description = description_of() | {"post_processor": frame}
    framing = tokenizer_of(description=description, add_bos_token=add_bos_token)
    assert framing.encode("hi") == [ids[BOS], *plain.encode("hi"), ids[END]]


@pytest.mark.parametrize("kind", KINDS)
def test_the_files_name_the_end_of_a_turn(kind):
    tokenizer = tokenizer_of(kind)
    assert tokenizer.eos_tokens == (id_of(tokenizer, END),)
    assert tokenizer.control_token(CALL) == id_of(tokenizer, CALL)
    assert [tokenizer.control_token(text) for text in (USER, "hi", "")] == [None] * 3
    assert tokenizer_of(kind, eos_token=None).eos_tokens == ()


@pytest.mark.parametrize(
    "objects",
    [
        {"tokenizer_config.json": {"eos_token": END}},
        {"tokenizer_config.json": {"additional_special_tokens": [END]}},
        {"tokenizer_config.json": {"extra_special_tokens": {"turn_token": END}}},
        {"tokenizer_config.json": {"added_tokens_decoder": {"273": token(END)}}},
        {"special_tokens_map.json": {"eos_token": {"content": END}}},
        {"special_tokens_map.json": {"pad_token": END}, "added_tokens.json": {END: 273}},
    ],
)
def test_a_special_token_may_be_declared_beside_the_vocabulary(objects):
    tokenizer = Tokenizer(as_files({"tokenizer.json": description_of(added=[])} | objects), "model")
    assert tokenizer.encode(f"a{END}") == [97, 273]
    assert (tokenizer.decode([97, 273]), tokenizer.control_token(END)) == ("a", 273)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_training_settings_and_encodings_change_nothing(encoding):
    cut = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    pad = {"strategy": {"Fixed": 64}, "direction": "Left", "pad_id": 0, "pad_type_id": 0}
    description = description_of() | {"truncation": cut, "padding": pad | {"pad_token": END}}
    stored = json.dumps(description, ensure_ascii=False).encode(encoding)
    tokenizer = Tokenizer(files_of() | {"tokenizer.json": stored}, "model")
    assert tokenizer.encode("café you") == tokenizer_of().encode("café you")


def test_tiktoken_splits_and_numbers_as_the_publisher_does():
    files = files_of("tiktoken")
    # Merges that would apply only across the pattern's splits: "aB", and "a" with a Han character.
    files["tiktoken.model"] += b"YUI= 273\r\nYeQ= 274\r\nQmE= 275\r\n"
    numbered = {"276": token(BOS), "278": token(END, special=False)}
    settings = {"added_tokens_decoder": numbered, "additional_special_tokens": [END]}
    tokenizer = Tokenizer(files | as_files({"tokenizer_config.json": settings}), "model")
    assert tokenizer.encode("aBa") == [97, 275]
    assert tokenizer.encode("a\u4e2d") == [97, *"\u4e2d".encode()]
    assert tokenizer.encode("12312") == [*tokenizer.encode("123"), *tokenizer.encode("12")]
    assert tokenizer.encode(f"{BOS}<|reserved_token_277|>{END}") == [276, 277, 278]
    assert tokenizer.decode([276, 277, 278, 275]) == "Ba"


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("tokenizer.json", b"{}", "is not a tokenizer"),
        ("tokenizer.json", b'{"model":', "is not valid JSON"),
        ("tokenizer.json", b'{"added_tokens": 3}', "is not a tokenizer"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("tokenizer_config.json", b'{"a": "\xff"}', "is not valid JSON"),
        ("tokenizer_config.json", b"[]", "must hold a JSON object"),
        ("tokenizer_config.json", b'{"bos_token": 3}', "bos_token must be a token"),
        ("tokenizer_config.json", b'{"chat_template": 3}', "chat_template must be a string"),
        ("tokenizer_config.json", b'{"added_tokens_decoder": []}', "must map ids to tokens"),
        ("special_tokens_map.json", b"{", "is not valid JSON"),
        ("added_tokens.json", b'{"a": "b"}', "must map tokens to ids"),
        ("chat_template.jinja", b"\xff", "is not valid UTF-8"),
        ("tiktoken.model", b"YQ== 0\nYg==", "a base64 token and its rank"),
        ("tiktoken.model", b"YQ== 0\nYg== 0", "each rank"),
        ("tiktoken.model", b"YQ== 0", "each of the 256 bytes"),
    ],
)
def test_a_damaged_file_is_named(name, data, message):
    files = files_of("tiktoken" if name == "tiktoken.model" else "byte_level")
    with pytest.raises(ValueError, match=f"^model/{name}.*{message}"):
        Tokenizer(files | {name: data}, "model")


def test_a_tiktoken_file_that_lost_its_end_is_refused():
    files = files_of("tiktoken")
    files["tiktoken.model"] = b"\n".join(files["tiktoken.model"].splitlines()[:-3])
    with pytest.raises(ValueError, match=r"has 270 tokens, but .* start at 273"):
        Tokenizer(files, "model")


def test_text_must_be_unicode():
    with pytest.raises(ValueError, match="not valid Unicode at character 1"):
        tokenizer_of().encode("a\udcff")
    with pytest.raises(ValueError, match="not valid Unicode at character 1"):
        tokenizer_of().encode_chat([user("a\udcff")])


def test_threads_share_a_tokenizer():
    def work(tokenizer, number):
        return tokenizer.decode(tokenizer.encode_chat([user(f"{number}{END * (number % 2)}")]))

    shared, alone = tokenizer_of(), tokenizer_of()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(work, [shared] * 40, range(40)))
    assert texts == [work(alone, number) for number in range(40)]

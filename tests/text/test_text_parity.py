"""The same files give the same ids as in transformers."""

import random
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from moe_jax.checkpoints.opening import read_companions
from moe_jax.text import Tokenizer
from tests.text.helpers import ADDED, TEMPLATE, as_files, description_of, token

transformers = pytest.importorskip("transformers")

TOKENS = [*ADDED, "<pad>", "[X]", ">.", "newword"]
NAMES = ["bos_token", "eos_token", "pad_token", "unk_token", "image_token"]
WORDS = ["hi", " you", " ", "  ", "\n", "é", "\u4e2d", "<", ">", "|", "[1]", "123", "a", "<b>", '"']
TOOLS = [{"type": "function", "function": {"name": "f", "description": "a < é", "parameters": {}}}]
TEMPLATES = [
    TEMPLATE,
    "".join(f"{{{{ {name} }}}}." for name in NAMES) + "{{ messages[0].content }}",
    """{% if tools %}
    {{ tools | tojson(indent=2, sort_keys=true) }}
{% endif %}
{% set state = namespace(turns=0) %}
{% for m in messages %}
  {% if m.role == 'system' %}{% continue %}{% endif %}
  {% set state.turns = state.turns + 1 %}
<|{{ m.role }}|>{% generation %}{{ m.content | trim }} {{ m.thinking }}{% endgeneration %}
  {% for call in m.tool_calls %}<|tool_call|>{{ call | tojson(true) }}{% endfor %}<|end|>
{% endfor %}
{{ state.turns }} {{ documents }} {{ add_generation_prompt }}
{% if enable_thinking is false %}</think>{% endif %}
""",
]


def random_flags(rng, content):
    flags = {name: rng.random() < 0.2 for name in ("lstrip", "rstrip", "normalized")}
    return token(content, content not in TOKENS[-2:] and rng.random() < 0.6, **flags)


def random_special_tokens(rng, pool, type_field):
    """Draws each token once, so that the files do not contradict themselves."""
    values = {}
    for name in rng.sample(NAMES, min(len(pool), rng.randrange(4))):
        flags = random_flags(rng, pool.pop())
        del flags["special"]
        is_object = name != "image_token" and rng.random() < 0.5
        values[name] = flags | type_field if is_object else flags["content"]
    key = rng.choice(["additional_special_tokens", "extra_special_tokens"])
    if rng.random() < 0.5:
        values[key] = [pool.pop() for _ in range(min(len(pool), rng.randrange(3)))]
    elif rng.random() < 0.3 and type_field:
        values["extra_special_tokens"] = {"image_token": "<image>"}
    return values


def random_files(rng):
    """Special tokens and templates, strewn over the places where checkpoints keep them."""
    kind = rng.choice(["byte_level", "byte_level", "metaspace", "prepend", "unigram"])
    inside = rng.sample(TOKENS, rng.randrange(len(TOKENS)))
    description = description_of(kind, [random_flags(rng, text) for text in inside])
    first = (
        max(
            [
                len(description["model"]["vocab"]) - 1,
                *(t["id"] for t in description["added_tokens"]),
            ]
        )
        + 1
    )
    outside = dict(enumerate([t for t in TOKENS if t not in inside][: rng.randrange(4)], first))
    numbers = {
        text: number
        for number, text in outside.items()
        if text in TOKENS[:-2] and rng.random() < 0.5
    }
    pool = [text for text in TOKENS[:-2] if text not in numbers]
    rng.shuffle(pool)
    config = random_special_tokens(rng, pool, {"__type": "AddedToken"})
    objects = {"tokenizer.json": description, "tokenizer_config.json": config}
    objects["config.json"] = {"model_type": "granitemoe"}
    if rng.random() < 0.5:
        texts = {t["id"]: t["content"] for t in description["added_tokens"][::2]} | outside
        config["added_tokens_decoder"] = {i: random_flags(rng, text) for i, text in texts.items()}
    if rng.random() < 0.5:
        objects["special_tokens_map.json"] = random_special_tokens(rng, pool, {})
    if numbers:
        objects["added_tokens.json"] = numbers
        config["eos_token"] = next(iter(numbers))
    config["split_special_tokens"] = rng.random() < 0.1
    default, other, third = rng.sample(TEMPLATES, 3)
    named = [{"name": "default", "template": default}, {"name": "tool_use", "template": other}]
    config["chat_template"] = rng.choice([default, named])
    templates = {"chat_template.jinja": third, "additional_chat_templates/tool_use.jinja": default}
    kept = list(templates.items())[: rng.randrange(3)]
    return as_files(objects) | {name: source.encode() for name, source in kept}


def random_text(rng, words=WORDS):
    return "".join(rng.choices(words, k=rng.randrange(12)))


def random_chat(rng):
    roles = ["system", "user", "assistant", "tool", "user"][rng.randrange(2) : rng.randint(2, 5)]
    messages = [{"role": role, "content": random_text(rng)} for role in roles]
    for message in messages:
        if message["role"] == "assistant" and rng.random() < 0.5:
            message["tool_calls"] = [{"name": "f", "arguments": {"x": random_text(rng)}}]
            message[rng.choice(["reasoning", "reasoning_content"])] = random_text(rng)
    options = {"tools": rng.choice([None, TOOLS]), "add_generation_prompt": rng.random() < 0.5}
    documents = [{"title": "t", "text": random_text(rng)}]
    variables = rng.choice([{}, {"enable_thinking": False}, {"documents": documents}])
    return messages, options, variables


def compare(folder, rng, rounds):
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    ours = Tokenizer(read_companions(folder / "config.json", folder), str(folder))
    assert ours.eos_tokens == (() if theirs.eos_token is None else (theirs.eos_token_id,))
    # skip_special_tokens misses those whose spelling the normalizer changes.
    special = {id_ for id_, added in theirs.added_tokens_decoder.items() if added.special}
    for _ in range(rounds):
        text = random_text(rng, [*WORDS, *TOKENS, *theirs.get_added_vocab()])
        tokens = theirs.encode(text)
        assert ours.encode(text) == tokens
        assert ours.decode(tokens) == theirs.decode([t for t in tokens if t not in special])
        messages, options, variables = random_chat(rng)
        wanted = theirs.apply_chat_template(messages, **options, **variables, return_dict=False)
        assert ours.encode_chat(messages, **options, variables=variables) == wanted
    return ours, theirs


@pytest.mark.parametrize("seed", range(60))
def test_ids_match_wherever_the_files_keep_their_tokens(seed, tmp_path):
    rng = random.Random(seed)
    for name, data in random_files(rng).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    compare(tmp_path, rng, rounds=12)


@pytest.mark.granite
def test_granite_matches():
    name, rng = "ibm-granite/granite-3.1-1b-a400m-instruct", random.Random(0)
    ours, theirs = compare(Path(snapshot_download(name, allow_patterns="*.json")), rng, rounds=200)
    replay = [
        {"role": "user", "content": "hi"},
        {"role": "assistant", "content": "<|tool_call|>[]"},
    ]
    wanted = theirs.apply_chat_template(replay, return_dict=False)
    assert ours.encode_chat(replay, add_generation_prompt=False) == wanted
    text = "".join(random_text(rng) for _ in range(20_000)) + " " * 200_000 + "-" * 200_000
    assert ours.encode(text) == theirs.encode(text)

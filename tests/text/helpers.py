"""Small tokenizers of each kind, as the files that a checkpoint holds."""

import base64
import json

from moe_jax.text import Tokenizer

BOS, END, USER, ASSISTANT, CALL = "<|bos|>", "<|end|>", "<|user|>", "<|assistant|>", "<|tool_call|>"
# As in DeepSeek's files, the markers of roles are not flagged as special.
ADDED = {BOS: True, END: True, USER: False, ASSISTANT: False, CALL: True, "</think>": False}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'assistant' %}<|assistant|>{{ m.content.split('</think>')[-1] }}"
    "{% elif m.role == 'user' %}<|user|>{{ m.content }}"
    "{% else %}{{ m.role }}: {{ m.content }}{% endif %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
# "_" stands for a space.
MERGES = "h i,_ y,o u,_y ou,_ <,> .,< |,e n,en d,_ _,__ __,____ ____,a a,aa aa,1 2,12 3,3 1"
KINDS = ["byte_level", "metaspace", "prepend", "unigram", "tiktoken"]
SPACE = "\u2581"


def token(content, special=True, **flags):
    usual = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"content": content, "special": special, **usual, **flags}


def merges(space):
    return [pair.split() for pair in MERGES.replace("_", space).split(",")]


def byte_level():
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = iter(range(256, 512))
    symbols = [chr(byte if byte in visible else next(others)) for byte in range(256)]
    pairs = merges(symbols[32])
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    digits = {"type": "Split", "pattern": {"Regex": r"\p{N}{1,3}"}, "behavior": "Isolated"}
    steps = [digits | {"invert": False}, step | {"use_regex": True}]
    return {
        "model": bpe([*symbols, *map("".join, pairs)], pairs),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": steps[1],
    }


def sentencepiece(kind):
    pairs = merges(SPACE)
    pieces = [f"<0x{byte:02X}>" for byte in range(256)]
    pieces += [SPACE, *map(chr, range(33, 127)), *map("".join, pairs), "<unk>", END]
    model = bpe(pieces, pairs) | {"byte_fallback": True}
    if kind == "unigram":
        scored = [[piece, -1.0 - index / 1000] for index, piece in enumerate(pieces)]
        model = {"type": "Unigram", "vocab": scored, "unk_id": pieces.index("<unk>")}
        model["byte_fallback"] = True
    decoders = [
        {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    description = {"model": model, "decoder": {"type": "Sequence", "decoders": decoders}}
    if kind == "prepend":
        replace = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
        steps = [{"type": "Prepend", "prepend": SPACE}, replace]
        return description | {"normalizer": {"type": "Sequence", "normalizers": steps}}
    metaspace = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": "first"}
    return description | {"pre_tokenizer": metaspace | {"split": kind == "unigram"}}


def bpe(pieces, pairs):
    return {"type": "BPE", "vocab": {text: i for i, text in enumerate(pieces)}, "merges": pairs}


def description_of(kind="byte_level", added=None):
    """The contents of a tokenizer.json."""
    description = byte_level() if kind == "byte_level" else sentencepiece(kind)
    vocab = description["model"]["vocab"]
    texts = list(vocab) if isinstance(vocab, dict) else [text for text, _ in vocab]
    added = [token(*item) for item in ADDED.items()] if added is None else added
    texts += [t["content"] for t in added if t["content"] not in texts]
    numbered = [t | {"id": texts.index(t["content"])} for t in added]
    return {"version": "1.0", "added_tokens": numbered, **description}


def files_of(kind="byte_level", template=TEMPLATE, *, description=None, **settings):
    settings = {"bos_token": BOS, "eos_token": END, "chat_template": template, **settings}
    if kind != "tiktoken":
        description = description or description_of(kind)
        return as_files({"tokenizer.json": description, "tokenizer_config.json": settings})
    pieces = [bytes([byte]) for byte in range(256)]
    pieces += ["".join(pair).replace("_", " ").encode() for pair in merges("_")]
    lines = [b"%s %d\n" % (base64.b64encode(piece), rank) for rank, piece in enumerate(pieces)]
    # Published files leave gaps too.
    numbered = {len(pieces) + 2 * i: token(*item) for i, item in enumerate(ADDED.items())}
    settings = {"added_tokens_decoder": numbered, **settings}
    return as_files({"tokenizer_config.json": settings}) | {"tiktoken.model": b"".join(lines)}


def as_files(objects):
    return {name: json.dumps(value).encode() for name, value in objects.items()}


def tokenizer_of(*arguments, **settings):
    return Tokenizer(files_of(*arguments, **settings), "model")


def id_of(tokenizer, marker):
    return tokenizer.encode(marker)[-1]


def markers_in(tokenizer, tokens):
    ids = {id_of(tokenizer, marker): marker for marker in ADDED}
    return [ids[token] for token in tokens if token in ids]


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}

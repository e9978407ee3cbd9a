"""Prompt files as people save them."""

import pytest

from moe_jax.cli.text_files import read_prefixes, read_prompt, read_text
from moe_jax.text.prompt_lines import parse_prompts

CLEAN = '{"prompt": "Привет 世界\u2028é", "id": 7}\n"bare"\n{"prompt": [1, 2]}\n'
FIELDS = [{"prompt": "Привет 世界\u2028é", "id": 7}, {"prompt": "bare"}, {"prompt": [1, 2]}]


def read_prompts(path):
    return parse_prompts(read_text(path), path.name)


def saved(tmp_path, content):
    path = tmp_path / "prompts.jsonl"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN,
        CLEAN.replace("\n", "\r"),
        "\n" + CLEAN.replace("\n", " \n\t\n"),
        CLEAN.rstrip(),
    ],
)
def test_a_file_reads_as_the_clean_one(text, tmp_path):
    assert [line.fields for line in read_prompts(saved(tmp_path, text))] == FIELDS


def test_text_has_no_mark_and_one_kind_of_line_end(tmp_path):
    assert read_text(saved(tmp_path, "\ufeffa\r\n\r\nж\r")) == "a\n\nж\n"


@pytest.mark.parametrize(
    ("content", "line"),
    [*(("a\nb".encode(e), 1) for e in ("utf-16-le", "utf-16-be", "utf-32-le")), (b"a\nb\0", 2)],
)
def test_nul_characters_are_not_text(content, line, tmp_path, pipe):
    pipe(content)
    for read in (read_text, lambda path: next(read_prefixes(path)), lambda _: read_prompt("-")):
        with pytest.raises(ValueError, match=f"line {line}: not UTF-8 text"):
            read(saved(tmp_path, content))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('"a"\r\n\r\n{"prompt": "b",}', r"line 3, column 1\d: not JSON"),
        ('"a"\n"é"'.encode("cp1252"), "line 2: not UTF-8"),
        ('"a"'.encode("utf-16"), "line 1: not UTF-8"),
        ('[\n{"prompt": "a"}\n]', "line 1, column 2: .* each line must be whole"),
        ('{"text": "a"}', 'line 1: .* either "prompt" or "messages"'),
        ('{"prompt": 5}', 'line 1: "prompt" must be a string or a list of token ids, got 5'),
        ('"a"\n{"messages": []}', 'line 2: "messages" is empty'),
        ('{"messages": ["hi"]}', 'line 1: each message needs the strings "role"'),
        ("[" * 100_000, "line 1: .* nested too deeply"),
        (" \n", "has no prompts"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_fault_is_named_with_its_line(content, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read_prompts(saved(tmp_path, content))

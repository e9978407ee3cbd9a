"""The small files that travel with a checkpoint's weights."""

from pathlib import Path

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "tiktoken.model",
)


def read_companions(config_path: Path, folder: Path | None) -> dict[str, bytes]:
    """A model keeps these, so that it can be saved whatever becomes of its folder."""
    paths = {n: folder / n for n in ("generation_config.json", *TOKENIZER_FILES)} if folder else {}
    files = {name: path.read_bytes() for name, path in paths.items() if path.is_file()}
    return files | {"config.json": config_path.read_bytes()}

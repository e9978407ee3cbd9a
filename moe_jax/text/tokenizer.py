"""A checkpoint's tokenizer: prompts and chats to ids, and ids to text."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from moe_jax.text import json_vocabulary, tiktoken_vocabulary
from moe_jax.text.call_formats import CallFormat
from moe_jax.text.chat import Chat
from moe_jax.text.detokenizer import Detokenizer
from moe_jax.text.markers import find_markers
from moe_jax.text.messages import Message, check_text, template_inputs
from moe_jax.text.settings import SETTINGS_FILES, DamagedFile, Settings, read_settings
from moe_jax.text.template import NoChatTemplate, Template, read_templates
from moe_jax.text.vocabulary import Vocabulary
from moe_jax.text.windows import encode_in_windows

_VOCABULARY_FILES = (json_vocabulary.FILE, tiktoken_vocabulary.FILE, *SETTINGS_FILES)


class Tokenizer:
    """Any thread may call it."""

    @classmethod
    def of(cls, files: Mapping[str, bytes], source: str) -> "Tokenizer | None":
        """None if the files hold no vocabulary. `source` names the model in messages."""
        has_vocabulary = json_vocabulary.FILE in files or tiktoken_vocabulary.FILE in files
        return cls(files, source) if has_vocabulary else None

    def __init__(self, files: Mapping[str, bytes], source: str):
        self._source = source
        own_files = frozenset((name, files[name]) for name in _VOCABULARY_FILES if name in files)
        try:
            self._vocabulary, settings = _read_vocabulary(own_files)
            self._templates = read_templates(files)
        except DamagedFile as error:
            raise ValueError(f"{source}/{error}") from None
        self._chats: dict[str, Chat] = {}
        self._named = {name: token.content for name, token in settings.named.items()}
        self._ids = {token.content: id_ for id_, token in self._vocabulary.added.items()}
        # transformers 5 ignores add_bos_token, though DeepSeek's models were trained with it.
        self._bos_tokens = self._named_ids("bos_token") if settings.add_bos else ()
        self.eos_tokens = self._named_ids("eos_token", "eot_token")

    def encode(self, text: str, *, limit: int | None = None) -> list[int]:
        """With the tokens that the tokenizer adds, such as a leading BOS.

        Raises ValueError as soon as there are more than `limit`.
        """
        return _at_most(limit, self.encode_lazily(text))

    def encode_start(self, text: str, count: int) -> list[int]:
        """`encode(text)[:count]`, without encoding the rest."""
        return list(itertools.islice(self.encode_lazily(text), count))

    def encode_lazily(self, text: str) -> Iterator[int]:
        """`encode(text)`, which encodes more of the text only as more tokens are taken."""
        vocabulary = self._vocabulary
        body = encode_in_windows(vocabulary, check_text(text))
        tokens = itertools.chain(vocabulary.before, body, vocabulary.after)
        first = tuple(itertools.islice(tokens, 1))
        return itertools.chain(self._bos_tokens if first != self._bos_tokens else (), first, tokens)

    def encode_chat(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
        limit: int | None = None,
    ) -> list[int]:
        """The conversation in the model's template. No argument can forge a turn."""
        inputs = template_inputs(messages, tools, variables or {})
        inputs["add_generation_prompt"] = bool(add_generation_prompt)
        name = "tool_use" if tools is not None and "tool_use" in self._templates else "default"
        return self._chat(name).encode(
            inputs, lambda vocabulary, text: _at_most(limit, encode_in_windows(vocabulary, text))
        )

    def decode(self, tokens: Iterable[int]) -> str:
        """Without control tokens, and without ids that the vocabulary lacks."""
        detokenizer = self.detokenizer()
        return "".join(map(detokenizer.push, tokens)) + detokenizer.flush()

    def detokenizer(self, prompt: Sequence[int] = ()) -> Detokenizer:
        """Decodes the tokens that follow `prompt`, one at a time."""
        return Detokenizer(self._vocabulary, prompt)

    def control_token(self, text: str) -> int | None:
        """The id of the token spelled `text`, if `decode` hides it."""
        token = self._ids.get(text)
        return token if token is not None and self._vocabulary.added[token].special else None

    @functools.cached_property
    def markers(self) -> dict[str, int]:
        """The ids of the tokens that give a chat its structure, and are no part of its text."""
        spelled = "\n".join(self._templates.values())
        return {t: self._ids[t] for t in find_markers(self._vocabulary.added.values(), spelled)}

    @property
    def call_format(self) -> CallFormat | None:
        """How the model writes tool calls, if that is known."""
        names = [name for name in ("tool_use", "default") if name in self._templates]
        return self._chat(names[0]).call_format if names else None

    def token_bytes(self, count: int) -> list[bytes]:
        """What each of the first `count` ids adds to a text; nothing if there is no such token."""
        vocabulary = self._vocabulary
        previous = vocabulary.encode("a")[-1:]  # After it, a token keeps its first space.
        start = len(vocabulary.decode(previous))

        def bytes_of(token: int) -> bytes:
            text = vocabulary.decode([*previous, token])[start:]
            return ("\ufffd" in text and vocabulary.token_bytes(token)) or text.encode()

        return [bytes_of(token) if token in vocabulary else b"" for token in range(count)]

    def _named_ids(self, *names: str) -> tuple[int, ...]:
        texts = dict.fromkeys(self._named.get(name, "") for name in names)
        return tuple(self._ids[text] for text in texts if text in self._ids)

    def _chat(self, name: str) -> Chat:
        if not self._templates:
            raise NoChatTemplate(f"{self._source} has no chat template")
        if name not in self._templates:
            names = ", ".join(sorted(self._templates))
            raise ValueError(f"{self._source} has no default chat template, only {names}")
        if name not in self._chats:
            template = Template(self._templates[name], self._named, self._source)
            self._chats[name] = Chat(template, self._vocabulary, self._named.values())
        return self._chats[name]


@functools.lru_cache(maxsize=1)  # A command checks its prompt first, and then builds an engine.
def _read_vocabulary(items: frozenset[tuple[str, bytes]]) -> tuple[Vocabulary, Settings]:
    files = dict(items)
    settings = read_settings(files)
    if json_vocabulary.FILE in files:
        return json_vocabulary.JsonVocabulary(files, settings), settings
    return tiktoken_vocabulary.TiktokenVocabulary(files, settings), settings


def _at_most(limit: int | None, tokens: Iterator[int]) -> list[int]:
    taken = list(itertools.islice(tokens, limit))
    if next(tokens, None) is not None:
        raise ValueError(f"the prompt is longer than the limit of {limit} tokens")
    return taken

"""A checkpoint's tokenizer and chat template."""

import datetime
import functools
import json
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import tokenizers
from jinja2.sandbox import ImmutableSandboxedEnvironment

from moe_jax.models.config import Fields

# Both are in use: a fresh install gets tokenizers 1, and transformers still requires 0.x.
_OLD_API = tokenizers.__version__.startswith("0.")


class NoChatTemplate(ValueError):
    """The checkpoint is a base model, which continues text rather than answering it."""


class Tokenizer:
    """Reads tokenizer.json, and the chat template beside it."""

    @classmethod
    def of(cls, files: Mapping[str, bytes], source: str) -> "Tokenizer | None":
        """None if the files hold no vocabulary. `source` names the model in messages."""
        return cls(files, source) if "tokenizer.json" in files else None

    def __init__(self, files: Mapping[str, bytes], source: str):
        self._files, self._folder = files, source
        self._path = f"{source}/tokenizer.json"
        description = json.loads(files["tokenizer.json"])
        self._tokenizer = self._build(description)
        added = description.get("added_tokens") or []
        self._controls = {t["content"]: t["id"] for t in added if t.get("special")}

    def encode(self, text: str, *, limit: int | None = None) -> list[int]:
        """With the tokens that the tokenizer adds, such as a leading BOS."""
        return _within(self._tokenizer.encode(_checked(text)).ids, limit)

    def encode_start(self, text: str, count: int) -> list[int]:
        return self.encode(text)[:count]

    @property
    def eos_tokens(self) -> tuple[int, ...]:
        token = self.control_token(self._named_tokens.get("eos_token") or "")
        return () if token is None else (token,)

    def control_token(self, text: str) -> int | None:
        """The id of the token spelled `text`, if `decode` hides it."""
        return self._controls.get(text)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True)

    def streaming_decoder(self) -> Callable[[int], str]:
        """Takes tokens one by one and returns their text, holding back unfinished characters."""
        if _OLD_API:
            decoders: Any = tokenizers.decoders
            stream = decoders.DecodeStream(skip_special_tokens=True)
            return lambda token: stream.step(self._tokenizer, token) or ""
        stream = self._tokenizer.decode_stream(skip_special_tokens=True)
        return lambda token: stream.step(token) or ""

    @functools.cached_property
    def chat_template(self) -> str | None:
        if "chat_template.jinja" in self._files:
            return self._files["chat_template.jinja"].decode("utf-8-sig")
        template = self._settings.values.get("chat_template")
        if isinstance(template, list):
            named = {t.get("name"): t.get("template") for t in template if isinstance(t, dict)}
            template = named.get("default")
        if template is not None and not isinstance(template, str):
            raise self._settings.refuse("chat_template", "a string")
        return template

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Any] | None = None,
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
        limit: int | None = None,
    ) -> list[int]:
        """The prompt for the assistant's next turn.

        Only the template can write control tokens. Where a message spells one out, it is swapped
        for a marker during rendering and then encoded as ordinary text.
        """
        controls = list(self._controls)
        any_control = re.compile("|".join(map(re.escape, controls)) or "(?!)")
        marker = uuid.uuid4().hex

        def hide(match: re.Match[str]) -> str:
            return f"{marker}{controls.index(match[0])}{marker}"

        hidden = [{**m, "content": any_control.sub(hide, _checked(m["content"]))} for m in messages]
        given = {
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
            **(variables or {}),
        }
        tokens = []
        for index, piece in enumerate(self._render(hidden, given).split(marker)):
            if index % 2:
                encoding = self._literal.encode(controls[int(piece)], add_special_tokens=False)
            else:
                encoding = self._tokenizer.encode(piece, add_special_tokens=False)
            tokens += encoding.ids
        return _within(tokens, limit)

    @property
    def _named_tokens(self) -> dict[str, Any]:
        return {
            key: token.get("content") if isinstance(token, dict) else token
            for key, token in self._settings.values.items()
            if key.endswith("_token") and isinstance(token, str | dict)
        }

    def _render(self, messages: list[dict[str, str]], variables: dict[str, Any]) -> str:
        if self.chat_template is None:
            raise NoChatTemplate(f"{self._folder} has no chat template")
        try:
            template = _sandbox().from_string(self.chat_template)
            return template.render(self._named_tokens | variables, messages=messages)
        except Exception as error:  # A template is a program, and can raise anything.
            raise ValueError(f"the chat template of {self._folder} failed: {error}") from error

    @functools.cached_property
    def _settings(self) -> Fields:
        name = "tokenizer_config.json"
        return Fields(json.loads(self._files.get(name, b"{}")), f"{self._folder}/{name}")

    @functools.cached_property
    def _literal(self) -> Any:
        """The same tokenizer, blind to control tokens."""
        return self._build(json.loads(self._files["tokenizer.json"]), added_tokens=[])

    def _build(self, description: dict[str, Any], **changes: Any) -> Any:
        # Settings left over from training would silently cut or pad prompts.
        changes |= {"truncation": None, "padding": None}
        if any(description.get(key) != value for key, value in changes.items()):
            text = json.dumps(description | changes)
        else:  # Writing out a vocabulary takes far longer than reading the file again.
            stored = self._files["tokenizer.json"]
            text = stored.decode(json.detect_encoding(stored), errors="replace")
        try:
            tokenizer: Any = tokenizers.Tokenizer.from_str(text)
            return tokenizer if _OLD_API else tokenizer.compile()
        except Exception as error:  # The library raises nothing narrower.
            raise ValueError(f"{self._path} is not a tokenizer: {error}") from None


def check_messages(messages: Sequence[Mapping[str, str]]) -> None:
    if not isinstance(messages, Sequence) or not messages:
        raise ValueError(f"messages must be a non-empty list, got {messages!r:.60}")
    for message in messages:
        if not isinstance(message, Mapping) or not all(
            isinstance(message.get(key), str) for key in ("role", "content")
        ):
            raise ValueError(
                f'each message needs the strings "role" and "content", got {message!r:.60}'
            )


def _within(tokens: list[int], limit: int | None) -> list[int]:
    if limit is not None and len(tokens) > limit:
        raise ValueError(f"the prompt has more than {limit} tokens")
    return tokens


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the prompt is not valid Unicode at character {error.start}") from None
    return text


@functools.cache
def _sandbox() -> jinja2.Environment:
    """The dialect that Hugging Face chat templates are written in."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = tojson
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return environment

"""The shape of a model's reply to one chat prompt: how to read it, and how to force it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from moe_jax.text.call_formats import FORMATS
from moe_jax.text.call_reader import CallReader
from moe_jax.text.markers import THINK
from moe_jax.text.reply_grammar import ReplyGrammar
from moe_jax.text.reply_parser import Reasoning, Reply, ReplyParser
from moe_jax.text.schema import CheckedSchema
from moe_jax.text.tokenizer import Tokenizer
from moe_jax.text.tools import function_of, read_tools


class ReplyFormat:
    """Any thread may call it.

    Args:
        prompt: the ids from `encode_chat`, which may have opened or closed the reasoning.
        tools: those that the model may call. Without any, no call is looked for.

    Raises:
        ValueError: starting with "tools", if they are malformed or the model has no known format.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        tools: Sequence[Mapping[str, Any]] | None = None,
    ):
        self._tokenizer, self._prompt, self._tools = tokenizer, prompt, read_tools(tools)
        self._reasoning = _reasoning_after(prompt, tokenizer.markers)
        self._form = tokenizer.call_format if self._tools else None
        if self._tools and not self._form:
            raise ValueError(
                "tools cannot be used with this model: its chat template has none of the known "
                f"formats of tool calls ({'; '.join(FORMATS)})"
            )
        self._reader = (
            CallReader(self._form, tokenizer.markers, self._tools) if self._form else None
        )

    def parser(self) -> ReplyParser:
        """Reads one reply as it arrives."""
        detokenizer = self._tokenizer.detokenizer(self._prompt)
        return ReplyParser(detokenizer, self._tokenizer.markers, self._reasoning, self._reader)

    def parse(self, tokens: Iterable[int], text: str | None = None) -> Reply:
        """Reads a completion's `tokens`. Given its `text` too, the reply ends where that does."""
        parser = self.parser()
        return parser.push(tokens, text) + parser.flush()

    def grammar(
        self,
        tool_choice: str | Mapping[str, Any] = "auto",
        *,
        parallel_tool_calls: bool = True,
        json_schema: Mapping[str, Any] | None = None,
        any_arguments: Collection[str] = (),
    ) -> str:
        """A request's `grammar` option: any reasoning, then valid calls or an answer.

        Args:
            tool_choice: "required" forces calls, and {"name": ...} or OpenAI's form of it forces
                calls of that tool. "auto" allows calls or an answer, and "none" only an answer.
            parallel_tool_calls: False allows one call at most.
            json_schema: the answer is JSON that fits this, and otherwise any text.
            any_arguments: the names of tools whose arguments need not fit their schemas.

        Raises:
            ValueError: starting with "tool_choice", "tools" or "json_schema".
        """
        rules, tools = ReplyGrammar(self._tokenizer.markers), self._chosen(tool_choice)
        answers, text = [], ""
        if tool_choice in ("auto", "none") and json_schema is None:
            answers.append(text := rules.text(self._form))
        elif tool_choice in ("auto", "none"):
            try:
                answers.append(rules.json(CheckedSchema(json_schema).root))
            except ValueError as error:
                raise ValueError(f"json_schema {error}") from None
        if self._form and tools:
            schemas = {name: None if name in any_arguments else tools[name] for name in tools}
            answers.append(rules.calls(self._form, schemas, parallel_tool_calls, text))
        return rules.finish(" | ".join(answers), self._reasoning)

    def _chosen(self, choice: str | Mapping[str, Any]) -> Mapping[str, Mapping[str, Any]]:
        if choice == "none":
            return {}
        if choice == "auto" or (choice == "required" and self._tools):
            return self._tools
        function = function_of(choice) if isinstance(choice, Mapping) else None
        name = function.get("name") if isinstance(function, Mapping) else None
        if isinstance(name, str) and name in self._tools:
            return {name: self._tools[name]}
        if name is not None:
            raise ValueError(f"tool_choice names {name!r:.60}, which is not among the tools")
        if choice == "required":
            raise ValueError('tool_choice is "required", but there are no tools')
        raise ValueError(
            f'tool_choice must be "auto", "none", "required" or {{"name": ...}}, got {choice!r:.60}'
        )


def _reasoning_after(prompt: Sequence[int], markers: Mapping[str, int]) -> Reasoning | None:
    """None if the model has no tokens for reasoning."""
    if not all(marker in markers for marker in THINK):
        return None
    ids = set(markers.values())
    last = next((token for token in reversed(prompt) if token in ids), None)
    if last == markers[THINK[0]]:
        return "open"
    return "closed" if last == markers[THINK[1]] else "optional"

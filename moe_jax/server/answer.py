"""What the answers of both routes share: their envelope, their usage and their stream's events."""

import abc
import secrets
import time
from collections.abc import Callable
from typing import Any, ClassVar

from moe_jax.server import limits
from moe_jax.server.bodies import Body
from moe_jax.server.errors import as_json
from moe_jax.server.served import ServedModel
from moe_jax.server.stepper import Updates
from moe_jax.serving.options import CONSTRAINTS
from moe_jax.serving.results import Completion, Update

Json = dict[str, Any]
Add = Callable[[list[int], Json], None]  # Gives the engine a prompt and its options.


class Answer(abc.ABC):
    """Turns a request into prompts for the engine, and their updates into JSON.

    Choices are numbered prompt by prompt, with `n` for each.
    """

    body_type: ClassVar[type[Body]]
    prompt_field: ClassVar[str]
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: Body, model: ServedModel):
        model.require_name(body.model)
        self.body, self.model, self.speller = body, model, model.speller
        self.options, self.fields = body.options()
        self.n = self.num_choices = body.n
        self.is_constrained = any(name in self.options for name in CONSTRAINTS)
        self.scores_prompts = "prompt_logprobs" in self.options
        self.prompts: list[list[int]] = []
        self.prompt_options: list[Json] = []  # With the defaults, which depend on the prompt.
        self._completions: dict[int, Completion] = {}
        self._id, self._created = f"{self.id_prefix}-{secrets.token_hex(12)}", int(time.time())

    @abc.abstractmethod
    def prepare(self) -> None:
        """Fills `prompts` and `prompt_options`."""

    def submit(self, position: int, add: Add) -> None:
        """Hands the engine one of the prompts."""
        add(self.prompts[position], self.prompt_options[position])

    @abc.abstractmethod
    def choice(self, index: int, updates: list[Update]) -> Json:
        """From all its updates."""

    @abc.abstractmethod
    def chunks(self, index: int, updates: list[Update]) -> list[Json]:
        """The pieces of a choice that its latest updates add to a stream."""

    @property
    def is_finished(self) -> bool:
        return len(self._completions) == self.num_choices

    def note(self, updates: Updates) -> None:
        for index, (*_, last) in updates.items():
            if last.completion:
                self._completions[index] = last.completion

    def whole(self, updates: Updates) -> Json:
        choices = [self.choice(index, updates[index]) for index in range(self.num_choices)]
        return self._envelope(self.whole_object, choices) | {"usage": self._usage()}

    def events(self, updates: Updates) -> bytes:
        chunks = [chunk for index in updates for chunk in self.chunks(index, updates[index])]
        events = [self._envelope(self.chunk_object, [chunk]) for chunk in chunks]
        if self.body.stream_options.include_usage:
            events = [each | {"usage": None} for each in events]
            if self.is_finished:
                events.append(self._envelope(self.chunk_object, []) | {"usage": self._usage()})
        return b"".join(map(event, events))

    def count_new_tokens(self) -> int:
        return sum(len(completion.tokens) for completion in self._completions.values())

    def _fill_options(self, max_tokens: int, echoed: int = 0) -> None:
        """`max_tokens` is the route's default, and `echoed` counts each prompt once."""
        fill = self.model.defaults.fill
        self.prompt_options = [fill(self.options, prompt, max_tokens) for prompt in self.prompts]
        new = sum(options["max_tokens"] for options in self.prompt_options)
        param = "echo" if echoed > new else self.fields.get("max_tokens", "max_tokens")
        limits.check_response(param, self.n * (echoed + new), self.options.get("logprobs", 0))

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        head = {"id": self._id, "object": kind, "created": self._created, "model": self.model.name}
        return head | {"choices": choices}

    def _usage(self) -> Json:
        """A prompt counts once, though it has `n` completions."""
        prompt_tokens, new_tokens = sum(map(len, self.prompts)), self.count_new_tokens()
        cached = sum(
            min(self._completions[first + index].cached_tokens for index in range(self.n))
            for first in range(0, self.num_choices, self.n)
        )
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": new_tokens,
            "total_tokens": prompt_tokens + new_tokens,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


def event(value: Json) -> bytes:
    return b"data: %s\n\n" % as_json(value)

"""The engine that users call: prompts in, completions out."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from moe_jax.models import Decoder
from moe_jax.nn.basic import check_sizes
from moe_jax.serving.runner import Runner, next_power_of_two
from moe_jax.serving.scheduler import Request, Scheduler
from moe_jax.serving.tokenizer import Tokenizer

_STEP_TOKENS = 512
_MIN_CACHE_TOKENS = 2048
_MAX_PAGE_SIZE = 4096

Prompt = str | Sequence[int]
OnToken = Callable[[int, int, str | None], object]


@dataclasses.dataclass(frozen=True)
class Completion:
    """What the model added to one prompt.

    Attributes:
        tokens: the new tokens, including the end-of-sequence token that stopped it.
        text: their text without control tokens; None if the model has no tokenizer.
        finish_reason: "stop" at an end-of-sequence token, "length" at `max_tokens`.
    """

    tokens: list[int]
    text: str | None
    finish_reason: str


class Engine:
    """Generates from a model, several prompts at a time, over a paged cache.

    >>> from moe_jax import load
    >>> engine = Engine(load("tiny", random_weights=True))
    >>> [len(c.tokens) for c in engine.generate([[1, 2, 3], [4]], max_tokens=5)]
    [5, 5]

    Args:
        max_batch: the most sequences that run together.
        page_size: tokens in a page, from 1 to 4,096.
        num_pages: pages in the cache; prompts wait their turn for them. By default the cache
            doubles until a call's prompts fit, and each new size is compiled anew.

    Attributes:
        compile_seconds: the time spent compiling so far, to subtract when measuring speed.
    """

    def __init__(
        self,
        model: Decoder,
        *,
        max_batch: int = 8,
        page_size: int = 64,
        num_pages: int | None = None,
    ):
        if not isinstance(model, Decoder):
            raise ValueError(f"model must come from moe_jax.load, got a {type(model).__name__}")
        check_sizes(max_batch=max_batch, page_size=page_size)
        if page_size > _MAX_PAGE_SIZE:
            raise ValueError(f"page_size must be at most {_MAX_PAGE_SIZE}, got {page_size}")
        if num_pages is not None:
            check_sizes(num_pages=num_pages)
        self.compile_seconds = 0.0
        self._model = model
        self._max_batch = int(max_batch)
        self._page_size = int(page_size)
        self._num_pages = num_pages
        self._runner: Runner | None = None
        folder = model.folder
        has_tokenizer = folder is not None and (folder / "tokenizer.json").is_file()
        self._tokenizer = Tokenizer(folder) if folder and has_tokenizer else None

    def encode(self, text: str) -> list[int]:
        """The token ids that `generate` makes of a string."""
        return self._require_tokenizer().encode(text)

    def encode_chat(self, messages: str | Sequence[Mapping[str, str]]) -> list[int]:
        """The token ids of a conversation in the model's chat template, ready for `generate`.

        Messages have a "role" and a "content". A string stands for one message from the user.
        """
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        for message in messages:
            if not isinstance(message, Mapping) or not all(
                isinstance(message.get(key), str) for key in ("role", "content")
            ):
                raise ValueError(f'a message needs the strings "role" and "content": {message!r}')
        return self._require_tokenizer().encode_chat(messages)

    def generate(
        self,
        prompts: Sequence[Prompt],
        *,
        max_tokens: int,
        temperature: float = 0.0,
        stop_at_eos: bool = True,
        seed: int | None = None,
        on_token: OnToken | None = None,
    ) -> list[Completion]:
        """Continues each prompt, a string or a list of token ids. No chat template is applied.

        Args:
            temperature: 0 takes the likeliest token.
            seed: makes sampling repeatable.
            on_token: called as each token is made, with the prompt's index, the token and the text
                that it adds (None if the model has no tokenizer).

        Raises:
            ValueError: before any work, if a prompt is empty, has an id outside the vocabulary, or
                with `max_tokens` exceeds the model's context or the cache.
        """
        check_sampling(max_tokens, temperature, seed)
        if isinstance(prompts, str):
            raise ValueError("prompts must be a list of prompts, got one string")
        encoded = [self._token_ids(index, prompt) for index, prompt in enumerate(prompts)]
        seeds = np.random.SeedSequence(seed).generate_state(2 * len(encoded)).reshape(-1, 2)
        if seed is None and encoded and self._model.sharding:
            seeds = self._model.sharding.agreed(seeds)
        stop_tokens = self._model.config.eos_tokens if stop_at_eos else ()
        requests = [
            Request(tokens, len(tokens), int(max_tokens), temperature, tuple(words), stop_tokens)
            for tokens, words in zip(encoded, seeds, strict=True)
        ]
        for index, request in enumerate(requests):
            self._check_fits(index, request)
        if requests:
            self._run(requests, on_token)
        return [self._completion(request) for request in requests]

    def _run(self, requests: list[Request], on_token: OnToken | None) -> None:
        runner = self._take_runner(requests)
        step_tokens = max(_STEP_TOKENS, self._max_batch)
        scheduler = Scheduler(runner.num_pages, self._page_size, self._max_batch, step_tokens)
        scheduler.waiting.extend(requests)
        announce = self._announcer(requests, on_token) if on_token else None
        while batch := scheduler.next_batch():
            inputs = runner.pad(batch)
            self.compile_seconds += runner.compile(inputs)
            for request in scheduler.advance(batch, runner.run(inputs)[: len(batch)]):
                if announce:
                    announce(request)
        # Kept only after a clean run: an interrupted step may have consumed the donated cache.
        self._runner = runner

    def _announcer(self, requests: list[Request], on_token: OnToken) -> Callable[[Request], None]:
        indices = {request: index for index, request in enumerate(requests)}
        tokenizer = self._tokenizer
        decoders = [tokenizer.streaming_decoder() for _ in requests] if tokenizer else None

        def announce(request: Request) -> None:
            index, token, text = indices[request], request.tokens[-1], None
            if decoders:
                text = "" if request.finish_reason == "stop" else decoders[index](token)
            on_token(index, token, text)

        return announce

    def _take_runner(self, requests: list[Request]) -> Runner:
        needs = sorted(request.pages_needed(self._page_size) for request in requests)
        num_pages = self._num_pages or next_power_of_two(
            max(sum(needs[-self._max_batch :]), -(-_MIN_CACHE_TOKENS // self._page_size))
        )
        runner, self._runner = self._runner, None
        if runner is not None and runner.num_pages >= num_pages:
            runner.use_weights_of(self._model)  # Training may have changed them.
            return runner
        del runner  # Free the old cache before making its successor.
        return Runner(self._model, num_pages, self._page_size, self._max_batch)

    def _token_ids(self, index: int, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            prompt = self.encode(prompt)
        tokens = np.asarray(prompt)
        if tokens.shape == (0,):
            raise ValueError(f"prompt {index} is empty")
        if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
            raise ValueError(
                f"prompt {index} must be a string or a list of token ids, "
                f"got {tokens.dtype}{list(tokens.shape)}"
            )
        vocab_size = self._model.config.vocab_size
        if len(unknown := tokens[(tokens < 0) | (tokens >= vocab_size)]):
            raise ValueError(
                f"prompt {index} has token id {unknown[0]}, outside the vocabulary of {vocab_size}"
            )
        return tokens.tolist()

    def _check_fits(self, index: int, request: Request) -> None:
        what = (
            f"prompt {index} ({request.prompt_length} tokens) with max_tokens={request.max_tokens}"
        )
        limit = self._model.config.max_length
        if limit is not None and request.prompt_length + request.max_tokens > limit:
            raise ValueError(f"{what} exceeds the model's context of {limit} tokens")
        needed = request.pages_needed(self._page_size)
        if self._num_pages is not None and needed > self._num_pages:
            raise ValueError(
                f"{what} needs {needed} pages of {self._page_size}, but num_pages={self._num_pages}"
            )

    def _completion(self, request: Request) -> Completion:
        assert request.finish_reason is not None
        tokens = request.generated
        spoken = tokens[:-1] if request.finish_reason == "stop" else tokens
        text = None if self._tokenizer is None else self._tokenizer.decode(spoken)
        return Completion(tokens, text, request.finish_reason)

    def _require_tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            where = self._model.folder or "a model with random weights"
            raise ValueError(f"{where} has no tokenizer.json, so prompts must be token ids")
        return self._tokenizer


def check_sampling(max_tokens: int, temperature: float, seed: int | None) -> None:
    check_sizes(max_tokens=max_tokens)
    if not isinstance(temperature, numbers.Real) or not 0 <= temperature < math.inf:
        raise ValueError(f"temperature must be finite and at least 0, got {temperature!r}")
    if seed is not None and (not isinstance(seed, numbers.Integral) or seed < 0):
        raise ValueError(f"seed must be an integer of at least 0, got {seed!r}")

"""The engine that users call: prompts in, completions out."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Unpack, overload

import numpy as np

from moe_jax.models import Decoder
from moe_jax.nn.basic import check_sizes
from moe_jax.serving.intake import Intake
from moe_jax.serving.loop import Loop
from moe_jax.serving.mtp_runner import runner_for
from moe_jax.serving.options import Options, Prompt, checked_options, for_each_prompt, lists_options
from moe_jax.serving.request import Request
from moe_jax.serving.results import Completion, EngineStats, Update
from moe_jax.serving.runner import Runner
from moe_jax.serving.speculation import DRAFTERS
from moe_jax.text import ReplyFormat, check_messages
from moe_jax.text.encoder import TextEncoder

DEFAULT_PAGE_SIZE = 64
_MAX_PAGE_SIZE = 4096
_MAX_CHAT_TOKENS = 2**20  # Well past the context, since callers encode a chat to learn its length.

Prompts = Sequence[Prompt]
OnToken = Callable[[int, int, str | None], object]


class Engine:
    """Generates from a model over a paged cache. Requests join and leave between steps.

    >>> from moe_jax import load
    >>> engine = Engine(load("tiny", random_weights=True))
    >>> [len(c.tokens) for c in engine.generate([[1, 2, 3], [4]], max_tokens=5)]
    [5, 5]
    >>> request = engine.add([1, 2, 3], max_tokens=2)
    >>> while engine.unfinished:
    ...     print([update.completion is None for update in engine.step()])
    [True]
    [False]

    Any thread may call it, and requests from different threads run in one batch. After Ctrl-C in
    any call, it can go on.

    On a mesh with the axis "data", each device has requests and pages of its own, and `max_batch`
    and `num_pages` count those of one device.

    Args:
        max_batch: the most sequences that run together.
        page_size: tokens in a page, from 1 to 4,096. Requests share prefixes by whole pages.
        num_pages: pages in the cache. When they run out, the youngest request steps aside and
            later resumes. By default the cache doubles when the tokens in use fill it, and each new
            size is compiled anew.
        quantize_cache: "int8" keeps a latent cache in about half the bytes.
        speculate: guesses a request's next tokens, and verifies several in a step. The answers are
            the same. "ngram" guesses from the request's earlier tokens, which helps where it copies
            text. "mtp" guesses with the layer that `load(mtp=True)` keeps.
    """

    def __init__(
        self,
        model: Decoder,
        *,
        max_batch: int = 8,
        page_size: int = DEFAULT_PAGE_SIZE,
        num_pages: int | None = None,
        quantize_cache: Literal["int8"] | None = None,
        speculate: Literal["ngram", "mtp"] | None = None,
    ):
        if not isinstance(model, Decoder):
            raise ValueError(f"model must come from moe_jax.load, got a {type(model).__name__}")
        check_settings(max_batch, page_size, num_pages, quantize_cache, speculate)
        runner = runner_for(model, int(page_size), quantize_cache, speculate)
        self._start(runner, max_batch, num_pages, speculate)

    def _start(
        self, runner: Runner, max_batch: int, num_pages: int | None, speculate: str | None
    ) -> None:
        self._model = runner.model
        num_pages = None if num_pages is None else int(num_pages)
        self._loop = Loop(runner, int(max_batch), num_pages, speculate)
        # The requests from `add` whose last update `step` has yet to return, and their updates.
        self._open: dict[int, list[Request]] = {}
        self._mailbox: list[Update] = []
        source = str(self._model.folder or "a model with random weights")
        self._encoder = TextEncoder(self._model.config, source)
        self._intake = Intake(self._encoder, self._loop)

    @property
    def compile_seconds(self) -> float:
        """The time spent compiling so far, to subtract when measuring speed."""
        return self._loop.compile_seconds

    @compile_seconds.setter
    def compile_seconds(self, seconds: float) -> None:
        self._loop.compile_seconds = seconds

    @property
    def unfinished(self) -> int:
        """How many requests from `add` have had neither their last update nor `cancel`."""
        return len(self._open)

    def stats(self) -> EngineStats:
        """Counts for monitoring. It never waits for a step, so they may be from within one."""
        return self._loop.stats()

    def encode(self, text: str) -> list[int]:
        """The token ids that `generate` makes of a string."""
        return self._encoder.require_tokenizer().encode(text)

    def encode_chat(
        self,
        messages: str | Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        **template_variables: Any,
    ) -> list[int]:
        """The token ids of a conversation in the model's chat template, ready for `generate`.

        Args:
            messages: each has a "role" and a "content": a string, None or a list of text parts.
                A string stands for one message from the user.
            tools: the JSON schemas of functions that the model may call.
            add_generation_prompt: end with the start of the assistant's turn.
            **template_variables: whatever else the template reads, such as `enable_thinking`.
        """
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        check_messages(messages)
        return self._encoder.require_tokenizer().encode_chat(
            messages,
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            variables=template_variables,
            limit=max(self._model.config.max_length or 0, _MAX_CHAT_TOKENS),
        )

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of token ids, without control tokens."""
        ids = self._encoder.checked_ids("tokens", tokens)
        return self._encoder.require_tokenizer().decode(ids)

    def reply_format(
        self, prompt: Sequence[int], *, tools: Sequence[Mapping[str, Any]] | None = None
    ) -> ReplyFormat:
        """Reads or forces the reasoning and tool calls of a reply to `encode_chat`'s prompt."""
        ids = self._encoder.checked_ids("prompt", prompt)
        return ReplyFormat(self._encoder.require_tokenizer(), ids, tools)

    def warm_up(self) -> None:
        """Compiles the step for every shape now, so that no request has to wait for that.

        With `num_pages=None`, the cache gets about 1,024 tokens for each of `max_batch` sequences.
        From then on it grows, and compiles again, only for a request that could not fit alone.
        """
        self._loop.warm_up()
        with self._loop.lock:
            _ = self._random  # On a mesh, agreeing on it is a program too.

    @lists_options
    def add(self, prompt: Prompt, **options: Unpack[Options]) -> int:
        """Queues a prompt, a string or a list of token ids, and returns the request's number.

        With `n`, the one request has that many completions. `Update.index` tells them apart, and
        each has a last update. Without `max_tokens`, an answer has at most 4,096 tokens, or what
        the context and `num_pages` have room for.

        Raises:
            ValueError: if an option is bad, or the prompt is empty, has an id outside the
                vocabulary, does not fit in memory, or with `max_tokens` exceeds the model's
                context or `num_pages`.
        """
        checked = checked_options(options)
        key = self._keys(checked["seed"])[0]
        requests = self._intake.requests("the prompt", prompt, checked, key, self._mailbox)
        number = requests[0].number
        try:
            with self._loop.lock:
                self._open[number] = requests
                self._loop.add(requests)
            return number
        except BaseException:  # The caller will never know its number.
            self.cancel(number)
            raise

    def step(self) -> list[Update]:
        """Runs the model once, and returns the new tokens of the requests from `add`.

        The list is empty while only the middle of a long prompt is computed. It begins with any
        updates from during a `generate` or from an interrupted step. With `speculate`, a request
        may have several.
        """
        self._loop.step()
        updates: list[Update] = []
        ended: dict[int, list[Request]] = {}
        try:
            with self._loop.lock:
                self._loop.recover()
                updates = [update for update in self._mailbox if update.request in self._open]
                ending = {u.request: self._open[u.request] for u in updates if u.completion}
                ended = {n: own for n, own in ending.items() if all(r.completion for r in own)}
                self._mailbox.clear()
                for number in ended:
                    del self._open[number]
            return updates
        except BaseException:  # The caller will never see them, so they go back.
            with self._loop.lock:
                self._mailbox[:] = {id(u): u for u in updates + self._mailbox}.values()
                self._open |= ended
            raise

    def cancel(self, request: int) -> Completion | list[Completion] | None:
        """Ends a request, frees its pages and returns all that it made. No update follows.

        With `n` above 1, that is a list of all its completions.
        It returns None if `step` has returned its last update, or it was cancelled before.

        Raises:
            ValueError: if no request ever had this number.
        """
        if not isinstance(request, int | np.integer) or not 0 <= request < self._intake.issued:
            raise ValueError(f"there is no request {request!r}")
        with self._loop.lock:
            if (found := self._open.pop(request, None)) is None:
                return None
            self._loop.remove(found)
            for each in found:
                each.cancel()
            completions = [each.completion for each in found if each.completion]
            return completions if len(found) > 1 else completions[0]

    @overload  # From this one, editors offer the options.
    def generate(
        self, prompts: Prompts, *, on_token: OnToken | None = None, **options: Unpack[Options]
    ) -> list[Completion]: ...

    @overload
    def generate(
        self, prompts: Prompts, *, on_token: OnToken | None = None, **options: Any
    ) -> list[Completion]: ...

    @lists_options
    def generate(
        self, prompts: Prompts, *, on_token: OnToken | None = None, **options: Any
    ) -> list[Completion]:
        """Continues each prompt, a string or a list of token ids. No chat template is applied.

        The options are those of `add`. Each is one value for all prompts, or a list with one for
        each; for `stop` and `stop_token_ids`, a list of lists. The result has the first prompt's
        `n` completions, then the second's, and so on. A request that fails has the `finish_reason`
        "error", and a RuntimeWarning says why; the others go on.

        Args:
            seed: one seed gives each prompt draws of its own, the first's being those of `add`.
            on_token: called as each token is made, with its completion's index in the result, the
                token and the text that it adds (None if the model has no tokenizer).

        Raises:
            ValueError: before any work, for what `add` refuses.
        """
        if isinstance(prompts, str):
            raise ValueError("prompts must be a list of prompts, got one string")
        if on_token is not None and not callable(on_token):
            raise ValueError(f"on_token must be a function, got {on_token!r}")
        prompts = list(prompts)
        each = for_each_prompt(len(prompts), options)
        if isinstance(seed := options.get("seed"), int | np.integer):
            keys = list(self._keys(int(seed), len(prompts)))
        else:
            keys = [self._keys(own["seed"])[0] for own in each]
        mailbox: list[Update] = []
        groups = [
            self._intake.requests(f"prompt {index}", prompt, each[index], keys[index], mailbox)
            for index, prompt in enumerate(prompts)
        ]
        requests = [request for group in groups for request in group]
        try:
            completions = self._complete(requests, mailbox, on_token) if requests else []
        except BaseException:
            self._loop.remove(requests)
            raise
        for index, group in enumerate(groups):
            for error in {r.completion.error for r in group if r.completion} - {None}:
                warnings.warn(f"prompt {index} failed: {error}", RuntimeWarning, 2)
        return completions

    def _complete(
        self, requests: list[Request], mailbox: list[Update], on_token: OnToken | None
    ) -> list[Completion]:
        indices = {(request.number, request.index): i for i, request in enumerate(requests)}
        completions: dict[int, Completion] = {}
        self._loop.add(requests)
        while len(completions) < len(requests):
            if not mailbox:  # Another thread's step may have filled it.
                self._loop.step()
            with self._loop.lock:
                self._loop.recover()
                updates = mailbox.copy()
                mailbox.clear()
            for update in updates:
                index = indices[update.request, update.index]
                if update.completion:
                    completions[index] = update.completion
                if on_token and update.token is not None:
                    on_token(index, update.token, update.text)
        return [completions[index] for index in range(len(requests))]

    def _keys(self, seed: int | None, count: int = 1) -> np.ndarray:
        if seed is None:
            with self._loop.lock:
                return self._random.integers(2**32, size=(count, 2), dtype=np.uint32)
        return np.random.SeedSequence(seed).generate_state(2 * count).reshape(count, 2)

    @functools.cached_property
    def _random(self) -> np.random.Generator:
        """The source of unseeded requests' keys, the same in every process of a mesh."""
        entropy, sharding = np.random.SeedSequence().generate_state(4), self._model.sharding
        return np.random.default_rng(sharding.agreed(entropy) if sharding else entropy)


def check_settings(
    max_batch: int,
    page_size: int,
    num_pages: int | None,
    quantize_cache: Literal["int8"] | None,
    speculate: str | None,
) -> None:
    check_sizes(max_batch=max_batch, page_size=page_size)
    if page_size > _MAX_PAGE_SIZE:
        raise ValueError(f"page_size must be at most {_MAX_PAGE_SIZE}, got {page_size}")
    if num_pages is not None:
        check_sizes(num_pages=num_pages)
    if quantize_cache not in (None, "int8"):
        raise ValueError(f'quantize_cache must be None or "int8", got {quantize_cache!r}')
    if speculate not in (None, *DRAFTERS):
        raise ValueError(f"speculate must be None or one of {[*DRAFTERS]}, got {speculate!r}")

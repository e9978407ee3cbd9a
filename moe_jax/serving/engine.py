"""The engine that users call: prompts in, completions out."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Unpack, overload

import numpy as np

from moe_jax.models import Decoder
from moe_jax.nn.basic import check_sizes
from moe_jax.serving.loop import Loop
from moe_jax.serving.options import Options, checked_options, for_each_prompt, lists_options
from moe_jax.serving.request import Completion, Request, Update
from moe_jax.serving.runner import Runner, WholeModelRunner
from moe_jax.text import check_messages
from moe_jax.text.encoder import TextEncoder

DEFAULT_PAGE_SIZE = 64
_MAX_PAGE_SIZE = 4096
_MAX_CHAT_TOKENS = 2**20  # Well past the context, since callers encode a chat to learn its length.

Prompt = str | Sequence[int]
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

    Args:
        max_batch: the most sequences that run together.
        page_size: tokens in a page, from 1 to 4,096. Requests share prefixes by whole pages.
        num_pages: pages in the cache. When they run out, the youngest request steps aside and
            later resumes. By default the cache doubles when the tokens in use fill it, and each new
            size is compiled anew.
        quantize_cache: "int8" keeps a latent cache in about half the bytes.
    """

    def __init__(
        self,
        model: Decoder,
        *,
        max_batch: int = 8,
        page_size: int = DEFAULT_PAGE_SIZE,
        num_pages: int | None = None,
        quantize_cache: Literal["int8"] | None = None,
    ):
        if not isinstance(model, Decoder):
            raise ValueError(f"model must come from moe_jax.load, got a {type(model).__name__}")
        check_settings(max_batch, page_size, num_pages, quantize_cache)
        self._start(WholeModelRunner(model, int(page_size), quantize_cache), max_batch, num_pages)

    def _start(self, runner: Runner, max_batch: int, num_pages: int | None) -> None:
        self._model = runner.model
        self._loop = Loop(runner, int(max_batch), None if num_pages is None else int(num_pages))
        self._issued = 0
        # The requests from `add` whose last update `step` has yet to return, and their updates.
        self._open: dict[int, Request] = {}
        self._mailbox: list[Update] = []
        source = str(self._model.folder or "a model with random weights")
        self._encoder = TextEncoder(self._model.config, source)
        self._tokenizer = self._encoder.tokenizer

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

        Raises:
            ValueError: if an option is bad, or the prompt is empty, has an id outside the
                vocabulary, does not fit in memory, or with `max_tokens` exceeds the model's
                context or `num_pages`.
        """
        options = checked_options(options)
        key = self._keys(options["seed"])[0]
        request = self._request("the prompt", prompt, options, key, self._mailbox)
        try:
            with self._loop.lock:
                self._open[request.number] = request
                self._loop.add([request])
            return request.number
        except BaseException:  # The caller will never know its number.
            self.cancel(request.number)
            raise

    def step(self) -> list[Update]:
        """Runs the model once, and returns the new tokens of the requests from `add`.

        The list is empty while only the middle of a long prompt is computed. It begins with any
        updates from during a `generate` or from an interrupted step.
        """
        self._loop.step()
        updates: list[Update] = []
        ended: dict[int, Request] = {}
        try:
            with self._loop.lock:
                self._loop.recover()
                updates = [update for update in self._mailbox if update.request in self._open]
                ended = {u.request: self._open[u.request] for u in updates if u.completion}
                self._mailbox.clear()
                for number in ended:
                    del self._open[number]
            return updates
        except BaseException:  # The caller will never see them, so they go back.
            with self._loop.lock:
                self._mailbox[:] = {id(u): u for u in updates + self._mailbox}.values()
                self._open |= ended
            raise

    def cancel(self, request: int) -> Completion | None:
        """Ends a request, frees its pages and returns all that it made. No update follows.

        It returns None if `step` has returned its last update, or it was cancelled before.

        Raises:
            ValueError: if no request ever had this number.
        """
        if not isinstance(request, int | np.integer) or not 0 <= request < self._issued:
            raise ValueError(f"there is no request {request!r}")
        with self._loop.lock:
            if (found := self._open.pop(request, None)) is None:
                return None
            self._loop.remove([found])
            found.cancel()
            return found.completion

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
        each; for `stop`, a list of lists. A request that fails has the `finish_reason` "error",
        and a RuntimeWarning says why; the others go on.

        Args:
            seed: one seed gives each prompt draws of its own, the first's being those of `add`.
            on_token: called as each token is made, with the prompt's index, the token and the text
                that it adds (None if the model has no tokenizer).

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
        requests = [
            self._request(f"prompt {index}", prompt, each[index], keys[index], mailbox)
            for index, prompt in enumerate(prompts)
        ]
        try:
            completions = self._complete(requests, mailbox, on_token) if requests else []
        except BaseException:
            self._loop.remove(requests)
            raise
        for index, completion in enumerate(completions):
            if completion.error:
                warnings.warn(f"prompt {index} failed: {completion.error}", RuntimeWarning, 2)
        return completions

    def _complete(
        self, requests: list[Request], mailbox: list[Update], on_token: OnToken | None
    ) -> list[Completion]:
        indices = {request.number: index for index, request in enumerate(requests)}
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
                if update.completion:
                    completions[update.request] = update.completion
                if on_token and update.token is not None:
                    on_token(indices[update.request], update.token, update.text)
        return [completions[request.number] for request in requests]

    def _request(
        self, name: str, prompt: Prompt, options: Options, key: np.ndarray, mailbox: list[Update]
    ) -> Request:
        encoder, max_tokens = self._encoder, options["max_tokens"]
        ids = encoder.prompt(prompt) if isinstance(prompt, str) else prompt
        if not (tokens := encoder.checked_ids(name, ids, "a string or a list of token ids")):
            raise ValueError(f"{name} is empty")
        encoder.require_room(name, tokens, max_tokens)
        with self._loop.lock:
            number, self._issued = self._issued, self._issued + 1
        eos_tokens = encoder.config.eos_tokens
        request = Request(number, tokens, options, key, eos_tokens, self._tokenizer, mailbox)
        page_size, num_pages = self._loop.runner.page_size, self._loop.size.fixed
        if num_pages is not None and (needed := request.pages_needed(page_size)) > num_pages:
            raise ValueError(
                f"{name} ({len(tokens):,} tokens) with max_tokens={max_tokens} needs {needed} "
                f"pages of {page_size}, but num_pages={num_pages}"
            )
        return request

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
    max_batch: int, page_size: int, num_pages: int | None, quantize_cache: Literal["int8"] | None
) -> None:
    check_sizes(max_batch=max_batch, page_size=page_size)
    if page_size > _MAX_PAGE_SIZE:
        raise ValueError(f"page_size must be at most {_MAX_PAGE_SIZE}, got {page_size}")
    if num_pages is not None:
        check_sizes(num_pages=num_pages)
    if quantize_cache not in (None, "int8"):
        raise ValueError(f'quantize_cache must be None or "int8", got {quantize_cache!r}')

"""The records that an engine returns."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class TokenLogprobs:
    """How likely the model found a token, before any bias, penalty, constraint or temperature.

    Attributes:
        token: its id.
        logprob: the natural logarithm of its probability.
        top: the (id, log-probability) of the likeliest tokens in its place, likeliest first. There
            are as many as the request asked for, and `token` need not be among them.
    """

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]


@dataclasses.dataclass(frozen=True)
class Completion:
    """What the model added to one prompt.

    Attributes:
        tokens: the new tokens, including the one that stopped it.
        text: their text, without control tokens and cut before a stop string; None if the model
            has no tokenizer.
        finish_reason: "stop" at an end-of-sequence token, a stop token or a stop string, "length"
            at `max_tokens`, "cancelled", or "error".
        error: why the request failed; None unless `finish_reason` is "error". If an option is at
            fault, its name comes first.
        logprobs: one for each of `tokens`; None unless the request set `logprobs`.
        prompt_logprobs: one for each token of the prompt, with None for the first; None unless the
            request set `prompt_logprobs`. It is shorter if the request ended inside its prompt.
        cached_tokens: how many of the prompt's tokens another completion had computed. Equality
            ignores it, since it depends on the other requests.
    """

    tokens: list[int]
    text: str | None
    finish_reason: str
    error: str | None = None
    logprobs: list[TokenLogprobs] | None = None
    prompt_logprobs: list[TokenLogprobs | None] | None = None
    cached_tokens: int = dataclasses.field(default=0, compare=False)


@dataclasses.dataclass(frozen=True)
class Update:
    """One new token of one completion, or the news that it has failed.

    Attributes:
        request: the number that `Engine.add` returned.
        token: its id; None if the request has failed.
        text: the text that it adds, which may be empty; None if the model has no tokenizer.
            A completion's pieces join to its text.
        completion: None until the completion's last update.
        index: which of the request's `n` completions this is, from 0.
        logprobs: those of `token`; None unless the request set `logprobs`.
    """

    request: int
    token: int | None
    text: str | None
    completion: Completion | None
    index: int = 0
    logprobs: TokenLogprobs | None = None


@dataclasses.dataclass
class EngineStats:
    """The state of an engine, and totals since it was made. Each of `n` completions counts as one.

    Attributes:
        running: requests that hold pages.
        waiting: requests that have yet to start, or to resume.
        pages_in_use: by running requests, on all devices.
        pages: in the cache, on all devices; 0 until the first step or `warm_up`.
        computed_tokens: tokens that went through the model, of prompts, answers and drafts.
        cached_tokens: prompts' tokens that were found in the cache instead.
        generated_tokens: new tokens.
        drafted_tokens: tokens that speculation guessed, and a step verified.
        accepted_tokens: those that were right.
        preemptions: how often a request had to give up its pages.
    """

    running: int = 0
    waiting: int = 0
    pages_in_use: int = 0
    pages: int = 0
    computed_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0

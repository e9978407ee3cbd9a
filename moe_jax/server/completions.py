"""The answers of /v1/completions."""

import codecs

from moe_jax.server import limits
from moe_jax.server.answer import Answer, Json
from moe_jax.server.bodies import CompletionBody
from moe_jax.server.errors import bad_field, blaming
from moe_jax.server.served import ServedModel
from moe_jax.server.spelling import finite
from moe_jax.serving.lengths import fewest_tokens
from moe_jax.serving.results import TokenLogprobs, Update

_DEFAULT_MAX_TOKENS = 16  # OpenAI's.


class CompletionAnswer(Answer):
    body_type, prompt_field, id_prefix = CompletionBody, "prompt", "cmpl"
    whole_object = chunk_object = "text_completion"
    body: CompletionBody

    def __init__(self, body: CompletionBody, model: ServedModel):
        super().__init__(body, model)
        if body.best_of not in (None, 1, self.n):
            raise bad_field("best_of", "can only be equal to n", "unsupported_value")
        self.num_choices = self.n * len(body.prompt)
        self._prompt_texts: list[tuple[str, list[int]]] = []  # With each token's offset.
        self._offsets: dict[int, _Offsets] = {}  # Of the choices that have begun.
        self._held: dict[int, list[Update]] = {}

    def prepare(self) -> None:
        body, model = self.body, self.model
        new_tokens = 0 if body.wants_no_tokens else fewest_tokens(self.options)
        for given in body.prompt:
            with blaming("prompt"):
                tokens = model.encoder.prompt(given) if isinstance(given, str) else given
            limits.check_prompt(model, "prompt", tokens, new_tokens)
            self.prompts.append(tokens)
        if model.context in map(len, self.prompts):  # The engine takes one so long only to score.
            self.options.setdefault("prompt_logprobs", 0)
        self._fill_options(_DEFAULT_MAX_TOKENS, sum(map(len, self.prompts)) if body.echo else 0)
        for given, tokens in zip(body.prompt, self.prompts, strict=True):
            is_needed = body.echo or body.logprobs is not None
            self._prompt_texts.append(self._laid_out(given, tokens) if is_needed else ("", []))

    def chunks(self, index: int, updates: list[Update]) -> list[Json]:
        if self.scores_prompts:  # The prompt's log-probabilities come with the last update.
            self._held.setdefault(index, []).extend(updates)
            return [self.choice(index, self._held.pop(index))] if updates[-1].completion else []
        chunk = self.choice(index, updates)
        return [chunk] if chunk["text"] or chunk["logprobs"] or chunk["finish_reason"] else []

    def choice(self, index: int, updates: list[Update]) -> Json:
        body, completion = self.body, updates[-1].completion
        reason = completion and completion.finish_reason
        if body.wants_no_tokens:
            updates, reason = [], "length"
        prompt_text, prompt_offsets = self._prompt_texts[index // self.n]
        is_echoing = body.echo and index not in self._offsets
        if index not in self._offsets:
            self._offsets[index] = _Offsets(len(prompt_text))
        text = (prompt_text if is_echoing else "") + "".join(map(self.speller.text_of, updates))
        choice: Json = {"index": index, "text": text, "logprobs": None, "finish_reason": reason}
        if body.logprobs is None:
            return choice

        new = [update.logprobs for update in updates if update.logprobs]
        tokens, scores = [score.token for score in new], list[TokenLogprobs | None](new)
        offsets = [self._offsets[index].push(self.speller.bytes_of(token)) for token in tokens]
        if is_echoing and completion and completion.prompt_logprobs:
            tokens, offsets = self.prompts[index // self.n] + tokens, prompt_offsets + offsets
            scores = completion.prompt_logprobs + scores
        choice["logprobs"] = {
            "tokens": list(map(self.speller.spell, tokens)),
            "token_logprobs": [score and finite(score.logprob) for score in scores],
            "top_logprobs": [score and self._likeliest(score) for score in scores],
            "text_offset": offsets,
        }
        return choice

    def count_new_tokens(self) -> int:
        return 0 if self.body.wants_no_tokens else super().count_new_tokens()

    def _likeliest(self, score: TokenLogprobs) -> dict[str, float]:
        """With the token itself. Of tokens that are spelled alike, the likeliest stands."""
        top: dict[str, float] = {}
        for token, logprob in (*score.top, (score.token, score.logprob)):
            top.setdefault(self.speller.spell(token), finite(logprob))
        return top

    def _laid_out(self, given: str | list[int], tokens: list[int]) -> tuple[str, list[int]]:
        """A prompt's text, and where each token starts in it."""
        tokenizer, offsets, starts = self.model.tokenizer, _Offsets(0), []
        if isinstance(given, str):
            text = given
        elif tokenizer:
            text = tokenizer.decode(tokens)
        else:
            text = "".join(map(self.speller.spell, tokens))
        for token in tokens:
            piece, spelling = self.speller.bytes_of(token), self.speller.spell(token)
            if not piece and text.startswith(spelling, offsets.end):
                piece = spelling.encode()  # A control token, written out.
            elif piece.startswith(b" ") and not text.startswith(" ", offsets.end):
                piece = piece[1:]  # The tokenizer put that space there.
            starts.append(min(offsets.push(piece), len(text)))
        return text, starts


class _Offsets:
    """Counts a text's characters as its tokens' bytes arrive."""

    def __init__(self, start: int):
        self.end = start
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, piece: bytes) -> int:
        """The position of the character that holds its first byte."""
        if piece and piece[0] & 0xC0 != 0x80:  # It starts a character, so any other is over.
            self.end += len(self._utf8.decode(b"", final=True))
        start = self.end
        self.end += len(self._utf8.decode(piece))
        return start

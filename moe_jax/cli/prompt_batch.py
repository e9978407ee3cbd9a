"""`generate --input`: answers a file of prompts, many at a time."""

import argparse
import contextlib
import dataclasses
import json
import sys
import time
from typing import Any

from tqdm.auto import tqdm

from moe_jax.cli.conversation import Prompter, chosen_options, start_engine
from moe_jax.serving.options import COMMAND_OPTIONS
from moe_jax.serving.results import Completion
from moe_jax.text.prompt_lines import PromptLine, blaming

_LOG_SECONDS = 10  # Between reports of progress, when they go to a file.
_ANSWER_FIELDS = ("index", "text", "finish_reason", "tokens", "error")
# What an answer also has if an option is given. A line's own "logprobs" is that option.
_FIELD_OF = {
    "n": "choice",
    "logprobs": "token_logprobs",
    "prompt_logprobs": "prompt_token_logprobs",
}


def answer_lines(args: argparse.Namespace, lines: list[PromptLine]) -> int:
    """Every line is checked before any is answered. Returns the exit status."""
    if args.batch < 1:
        raise ValueError(f"--batch must be at least 1, got {args.batch}")
    chosen = [_options(args, index, line) for index, line in enumerate(lines)]
    known = {"prompt", "messages", *COMMAND_OPTIONS}
    if unread := {key for line in lines for key in line.fields} - known:
        print(f"copied to the output unread: {', '.join(sorted(unread))}", file=sys.stderr)

    prompter, prepared = Prompter(args), []
    for line, options in zip(lines, chosen, strict=True):
        with blaming(line.where):
            prompt = _token_ids(prompter, line)
            prepared.append((prompt, prompter.defaults.fill(options, prompt)))
    # The output's lines: a prompt's index, and which of its completions.
    places = [(index, i) for index, own in enumerate(chosen) for i in range(own.get("n", 1))]
    engine, indices = start_engine(args, max_batch=min(args.batch, len(places))), {}
    for index, (prompt, options) in enumerate(prepared):
        with blaming(lines[index].where):
            indices[engine.add(prompt, **options)] = index

    def write(index: int, choice: int) -> None:
        answer = _answer(finished.pop((index, choice)), choice, chosen[index])
        _write({"index": index, **lines[index].fields, **answer})

    finished: dict[tuple[int, int], Completion] = {}
    written = tokens = status = 0
    started, interval = time.perf_counter(), 0.1 if sys.stderr.isatty() else _LOG_SECONDS
    with tqdm(total=len(places), unit="answer", mininterval=interval, miniters=0) as progress:
        try:
            while engine.unfinished:
                updates = engine.step()
                done = {
                    (indices[u.request], u.index): u.completion for u in updates if u.completion
                }
                finished |= done
                for (index, _), completion in done.items():
                    if completion.error:
                        tqdm.write(f"{lines[index].where}: {completion.error}", file=sys.stderr)
                        status = 1
                while finished and places[written] in finished:
                    write(*places[written])
                    written += 1
                tokens += len(updates)
                rate = tokens / (time.perf_counter() - started - engine.compile_seconds)
                progress.set_postfix_str(f"{tokens} tokens at {rate:.1f}/s", refresh=False)
                progress.update(len(done))
        except KeyboardInterrupt:
            for place in sorted(finished):  # They were waiting for an earlier prompt.
                write(*place)
            raise
    return status


def _options(args: argparse.Namespace, index: int, line: PromptLine) -> dict[str, Any]:
    with blaming(line.where):
        options = chosen_options(args, line.fields)
        added = [*_ANSWER_FIELDS, *(_FIELD_OF[name] for name in _FIELD_OF if name in options)]
        if taken := [name for name in added if name in line.fields]:
            raise ValueError(f'the answer has a field "{taken[0]}" too; rename this one')
    if args.seed is not None and line.fields.get("seed") is None:
        options["seed"] += index  # Or a repeated prompt would repeat its answer.
    return options


def _token_ids(prompter: Prompter, line: PromptLine) -> list[int]:
    if "messages" in line.fields:
        return prompter.conversation(line.fields["messages"])
    prompt = line.fields["prompt"]
    return prompter.prompt(prompt) if isinstance(prompt, str) else prompt


def _answer(completion: Completion, choice: int, options: dict[str, Any]) -> dict[str, Any]:
    answer = {name: getattr(completion, name) for name in ("text", "finish_reason", "tokens")}
    if completion.error:
        answer["error"] = completion.error
    values = {"n": choice, **vars(completion)}
    return answer | {field: values[name] for name, field in _FIELD_OF.items() if name in options}


def _write(fields: dict[str, Any]) -> None:
    record = json.dumps(fields, ensure_ascii=False, default=dataclasses.asdict)
    # JSON Lines is UTF-8 whatever the locale. A lone surrogate becomes its JSON escape again.
    with tqdm.external_write_mode() if sys.stdout.isatty() else contextlib.nullcontext():
        sys.stdout.buffer.write(f"{record}\n".encode(errors="backslashreplace"))
        sys.stdout.buffer.flush()

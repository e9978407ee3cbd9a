"""`generate --input`: answers a file of prompts, many at a time."""

import argparse
import contextlib
import json
import sys
import time
from typing import Any

from tqdm.auto import tqdm

from moe_jax.cli.conversation import Prompter, chosen_options, start_engine
from moe_jax.cli.text_files import name_of, read_text
from moe_jax.serving.options import COMMAND_OPTIONS
from moe_jax.serving.request import Completion
from moe_jax.text.prompt_lines import PromptLine, blaming, parse_prompts

_LOG_SECONDS = 10  # Between reports of progress, when they go to a file.
_ANSWER_FIELDS = ("index", "text", "finish_reason", "tokens", "error")


def answer_file(args: argparse.Namespace) -> int:
    """Every line is checked before any is answered. Returns the exit status."""
    if args.batch < 1:
        raise ValueError(f"--batch must be at least 1, got {args.batch}")
    lines = parse_prompts(read_text(args.input), name_of(args.input))
    chosen = [_options(args, index, line) for index, line in enumerate(lines)]
    known = {"prompt", "messages", *COMMAND_OPTIONS}
    if unread := {key for line in lines for key in line.fields} - known:
        print(f"copied to the output unread: {', '.join(sorted(unread))}", file=sys.stderr)

    prompter, prepared = Prompter(args), []
    for line, options in zip(lines, chosen, strict=True):
        with blaming(line.where):
            prompt = _token_ids(prompter, line)
            prepared.append((prompt, prompter.defaults.fill(options, prompt)))
    engine, indices = start_engine(args, max_batch=min(args.batch, len(lines))), {}
    for index, (prompt, options) in enumerate(prepared):
        with blaming(lines[index].where):
            indices[engine.add(prompt, **options)] = index

    finished: dict[int, Completion] = {}
    written = tokens = status = 0
    started, interval = time.perf_counter(), 0.1 if sys.stderr.isatty() else _LOG_SECONDS
    with tqdm(total=len(lines), unit="prompt", mininterval=interval, miniters=0) as progress:
        try:
            while engine.unfinished:
                updates = engine.step()
                done = {indices[u.request]: u.completion for u in updates if u.completion}
                finished |= done
                for index in (index for index in done if done[index].error):
                    tqdm.write(f"{lines[index].where}: {done[index].error}", file=sys.stderr)
                    status = 1
                while written in finished:
                    _write(written, lines[written], finished.pop(written))
                    written += 1
                tokens += len(updates)
                rate = tokens / (time.perf_counter() - started - engine.compile_seconds)
                progress.set_postfix_str(f"{tokens} tokens at {rate:.1f}/s", refresh=False)
                progress.update(len(done))
        except KeyboardInterrupt:
            for index in sorted(finished):  # They were waiting for an earlier prompt.
                _write(index, lines[index], finished[index])
            raise
    return status


def _options(args: argparse.Namespace, index: int, line: PromptLine) -> dict[str, Any]:
    with blaming(line.where):
        if taken := [name for name in _ANSWER_FIELDS if name in line.fields]:
            raise ValueError(f'the answer has a field "{taken[0]}" too; rename this one')
        options = chosen_options(args, line.fields)
    if args.seed is not None and line.fields.get("seed") is None:
        options["seed"] += index  # Or a repeated prompt would repeat its answer.
    return options


def _token_ids(prompter: Prompter, line: PromptLine) -> list[int]:
    if "messages" in line.fields:
        return prompter.conversation(line.fields["messages"])
    prompt = line.fields["prompt"]
    return prompter.prompt(prompt) if isinstance(prompt, str) else prompt


def _write(index: int, line: PromptLine, completion: Completion) -> None:
    answer = {name: getattr(completion, name) for name in ("text", "finish_reason", "tokens")}
    if completion.error:
        answer["error"] = completion.error
    record = json.dumps({"index": index, **line.fields, **answer}, ensure_ascii=False)
    # JSON Lines is UTF-8 whatever the locale. A lone surrogate becomes its JSON escape again.
    with tqdm.external_write_mode() if sys.stdout.isatty() else contextlib.nullcontext():
        sys.stdout.buffer.write(f"{record}\n".encode(errors="backslashreplace"))
        sys.stdout.buffer.flush()

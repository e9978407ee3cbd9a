"""The answers of /v1/chat/completions."""

import contextlib
import secrets

from moe_jax.server import limits
from moe_jax.server.answer import Add, Answer, Json
from moe_jax.server.bodies import ChatBody, Message
from moe_jax.server.errors import bad_field, blaming
from moe_jax.server.served import ServedModel
from moe_jax.server.spelling import finite
from moe_jax.serving.lengths import fewest_tokens
from moe_jax.serving.options import DEFAULT_MAX_TOKENS
from moe_jax.serving.results import TokenLogprobs, Update
from moe_jax.text import Reply, ReplyFormat, ToolCall
from moe_jax.text.messages import template_inputs
from moe_jax.text.reply_parser import ReplyParser


class ChatAnswer(Answer):
    body_type, prompt_field, id_prefix = ChatBody, "messages", "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"
    body: ChatBody

    def __init__(self, body: ChatBody, model: ServedModel):
        super().__init__(body, model)
        self._offered = [] if body.tool_choice.mode == "none" else body.tools
        self._is_parallel = body.parallel_tool_calls and not body.tool_choice.is_single
        self._limits_calls = bool(self._offered) and (
            body.tool_choice.mode == "required"
            or body.tool_choice.tools is not None
            or any(tool.function.strict for tool in body.tools)
            or not self._is_parallel
        )
        self.is_constrained |= self._limits_calls
        self._form: ReplyFormat | None = None  # Without it, all of the text is content.
        self._parsers: list[ReplyParser] = []
        self._num_calls: dict[int, int] = {}  # Of the choices that have begun.

    def prepare(self) -> None:
        if self.body.tool_choice.mode == "required" and not self.body.tools:
            raise bad_field("tool_choice", "needs tools")
        tools = [tool.model_dump(exclude_unset=True) for tool in self._offered]
        self.prompts = [prompt := self._encode(tools)]
        limits.check_prompt(self.model, "messages", prompt, fewest_tokens(self.options))
        self._fill_options(DEFAULT_MAX_TOKENS)
        if "regex" in self.options:
            if tools:
                raise bad_field("regex", "cannot be combined with tools")
        elif tokenizer := self.model.tokenizer:
            with blaming("tools"):
                self._form = ReplyFormat(tokenizer, prompt, self._callable(tools))
            self._parsers = [self._form.parser() for _ in range(self.n)]

    def submit(self, position: int, add: Add) -> None:
        """A tool that is not strict takes any arguments if its schema cannot be enforced."""
        if (form := self._form) is None or not self.is_constrained:
            return super().submit(position, add)
        options = dict(self.prompt_options[position])
        schema = options.pop("json_schema", None)
        lenient = {tool.function.name for tool in self._offered if not tool.function.strict}
        is_schemas_fault = schema is not None and len(lenient) == len(self._offered)
        blamed = self.fields.get("json_schema", "json_schema") if is_schemas_fault else "tools"
        self.fields |= {"grammar": blamed, "tools": "tools"}

        def add_with(any_arguments: set[str]) -> None:
            grammar = form.grammar(
                self.body.tool_choice.mode,
                parallel_tool_calls=self._is_parallel,
                json_schema=schema,
                any_arguments=any_arguments,
            )
            add(self.prompts[position], options | {"grammar": grammar})

        if (unsupported := {name for name in lenient if not _has_grammar(form, name)}) != lenient:
            # Some faults show only in compiling, which is too slow to try for each tool.
            with contextlib.suppress(ValueError):
                return add_with(unsupported)
        add_with(lenient)

    def _encode(self, tools: list[Json]) -> list[int]:
        encoder, variables = self.model.encoder, self.body.chat_template_kwargs
        messages = list(map(_for_template, self.body.messages))
        if not (tools or variables):
            return encoder.chat(messages)
        with blaming("chat_template_kwargs"):
            template_inputs([{"role": "assistant"}], None, variables)
        return encoder.require_tokenizer().encode_chat(
            messages, tools=tools or None, variables=variables, limit=self.model.context
        )

    def _callable(self, tools: list[Json]) -> list[Json]:
        if (allowed := self.body.tool_choice.tools) is None:
            return tools
        names = {tool.function.name for tool in allowed}
        if unknown := names - {tool["function"]["name"] for tool in tools}:
            raise bad_field("tool_choice", f"names {min(unknown)!r}, which is not among the tools")
        return [tool for tool in tools if tool["function"]["name"] in names]

    def choice(self, index: int, updates: list[Update]) -> Json:
        reply = self._read(index, updates)
        message: Json = {"role": "assistant", "content": reply.content, "refusal": None}
        message |= _reasoning(reply)
        if reply.tool_calls:
            calls = list(map(_call, reply.tool_calls))
            message |= {"content": reply.content or None, "tool_calls": calls}
        return {"message": message} | self._outcome(index, updates, len(reply.tool_calls))

    def chunks(self, index: int, updates: list[Update]) -> list[Json]:
        """As OpenAI's: the role alone, then what is new, then the reason alone."""
        chunks, empty = [], {"index": index, "delta": {}, "logprobs": None, "finish_reason": None}
        if index not in self._num_calls:
            chunks.append(empty | {"delta": {"role": "assistant", "content": ""}})
        reply, earlier = self._read(index, updates), self._num_calls.get(index, 0)
        self._num_calls[index] = earlier + len(reply.tool_calls)
        delta = _reasoning(reply) | ({"content": reply.content} if reply.content else {})
        if reply.tool_calls:
            numbered = enumerate(reply.tool_calls, earlier)
            delta["tool_calls"] = [{"index": number} | _call(call) for number, call in numbered]
        outcome = self._outcome(index, updates, self._num_calls[index])
        if delta or outcome["logprobs"]:
            chunks.append(empty | {"delta": delta, "logprobs": outcome["logprobs"]})
        if outcome["finish_reason"]:
            chunks.append(empty | {"finish_reason": outcome["finish_reason"]})
        return chunks

    def _read(self, index: int, updates: list[Update]) -> Reply:
        text = "".join(map(self.speller.text_of, updates))
        if not self._parsers:
            return Reply(text)
        tokens = [update.token for update in updates if update.token is not None]
        parser = self._parsers[index]
        if not updates[-1].completion:
            return parser.push(tokens, text)
        if self._is_control_stop(tokens[-1]):
            tokens.pop()
        return parser.push(tokens, text) + parser.flush()

    def _is_control_stop(self, token: int) -> bool:
        """Such a token has no text, so the answer's text cannot show that it is left out."""
        stop = self.options.get("stop", [])
        is_named = self.speller.spell(token) in ([stop] if isinstance(stop, str) else stop)
        is_stop = is_named or token in self.options.get("stop_token_ids", ())
        return is_stop and self.speller.is_control(token)

    def _outcome(self, index: int, updates: list[Update], num_calls: int) -> Json:
        reason = (completion := updates[-1].completion) and completion.finish_reason
        entries = [self._entry(update.logprobs) for update in updates if update.logprobs]
        return {
            "index": index,
            "logprobs": {"content": entries, "refusal": None} if entries else None,
            "finish_reason": "tool_calls" if num_calls and reason == "stop" else reason,
        }

    def _entry(self, score: TokenLogprobs) -> Json:
        def described(token: int, logprob: float) -> Json:
            spelling, piece = self.speller.spell(token), self.speller.bytes_of(token)
            return {"token": spelling, "logprob": finite(logprob), "bytes": list(piece)}

        top = [described(*pair) for pair in score.top]
        return described(score.token, score.logprob) | {"top_logprobs": top}


def _has_grammar(form: ReplyFormat, tool: str) -> bool:
    try:
        form.grammar({"name": tool})
    except ValueError:
        return False
    return True


def _for_template(message: Message) -> Json:
    plain = message.model_dump(exclude_none=True)
    if message.content is not None and len(message.content) == 1:
        plain["content"] = message.content[0].text
    if not message.tool_calls:
        del plain["tool_calls"]
    return plain


def _reasoning(reply: Reply) -> Json:
    """Clients read it under one name or the other."""
    names = ("reasoning_content", "reasoning") if reply.reasoning else ()
    return dict.fromkeys(names, reply.reasoning)


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}

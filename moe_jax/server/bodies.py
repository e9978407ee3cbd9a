"""The bodies of requests. Each of OpenAI's fields is followed, ignored as harmless, or refused."""

import itertools
import json
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

from moe_jax.server import limits, settings
from moe_jax.server.errors import ApiError, bad_field, blaming
from moe_jax.serving.options import MAX_TOP_LOGPROBS, OPTIONS, checked_options

_T = TypeVar("_T")
# Without fail_fast, a long list of bad items would make an error for each.
_List = Annotated[list[_T], Field(fail_fast=True)]
_Filled = Annotated[list[_T], Field(fail_fast=True, min_length=1)]
_TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_Object = dict[str, Any]
_JSON_OBJECT = pydantic.TypeAdapter(_Object)
# The two routes each ask for log-probabilities in a way of their own. A grammar of a modest size
# can take minutes to compile, so clients cannot send one.
_SAMPLING = [name for name in OPTIONS if name not in ("logprobs", "prompt_logprobs", "grammar")]


class _Part(pydantic.BaseModel, extra="forbid", strict=True):
    """A field that is null counts as absent."""

    ignored: ClassVar[set[str]] = set()  # These cannot change the answer.
    unsupported: ClassVar[dict[str, list[Any]]] = {}  # With the values that ask for nothing.

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kept = {
            name: value
            for name, value in given.items()
            if value is not None
            and name not in cls.ignored
            and value not in cls.unsupported.get(name, [])
        }
        # One unknown field is enough to name, and a body has room for very many.
        known = {field.alias or name for name, field in cls.model_fields.items()}
        unknown = next((name for name in kept if name not in known), None)
        return {name: value for name, value in kept.items() if name in known or name == unknown}


class StreamOptions(_Part):
    ignored = {"include_obfuscation", "continuous_usage_stats"}
    include_usage: bool = False


class JsonSchema(_Part):
    """`schema` is the name of a method in pydantic."""

    ignored = {"name", "description", "strict"}
    schema_: _Object = Field({}, alias="schema")


class ResponseFormat(_Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def as_schema(self) -> _Object | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise bad_field("response_format.json_schema", 'goes with the type "json_schema"')
        if self.json_schema:
            return self.json_schema.schema_
        return {"type": "object"} if self.type == "json_object" else None


# The engine's own rules check their values.
_SAMPLING_FIELDS: dict[str, Any] = dict.fromkeys(_SAMPLING, (Any, None))
_Sampling: Any = pydantic.create_model("_Sampling", __base__=_Part, **_SAMPLING_FIELDS)


class Body(_Sampling):
    model: str | None = None
    n: int = Field(1, ge=1, le=settings.MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    ignore_eos: bool | None = None  # vLLM's name, which load generators send.

    @classmethod
    def parse(cls, data: bytes | bytearray) -> Self:
        try:
            given = _JSON_OBJECT.validate_json(data)
        except pydantic.ValidationError as error:
            cause = error.errors()[0]["msg"]
            raise ApiError(400, f"the body must be a JSON object. {cause}") from None
        try:
            return cls.model_validate(given)
        except pydantic.ValidationError as error:
            raise cls._refusal(error.errors(include_input=False)[0]) from None

    @classmethod
    def _refusal(cls, first: Any) -> ApiError:
        param = "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in first["loc"])[1:]
        if first["type"] == "missing":
            return bad_field(param, "is required", "missing_required_parameter")
        if first["type"] == "extra_forbidden":
            if allowed := cls.unsupported.get(param):
                return bad_field(
                    param, f"can only be {json.dumps(allowed[0])}", "unsupported_value"
                )
            return bad_field(param, "is not supported", "unsupported_parameter")
        cause = "Input should be an object" if first["type"] == "model_type" else first["msg"]
        return bad_field(param, f"is invalid. {cause.removeprefix('Value error, ')}")

    def renamed(self) -> dict[str, tuple[str, Any]]:
        """The options that fields of other names set: for each, the field and the value."""
        return {
            "json_schema": ("response_format", self.response_format.as_schema()),
            "stop_at_eos": ("ignore_eos", None if self.ignore_eos is None else not self.ignore_eos),
        }

    def options(self) -> tuple[dict[str, Any], dict[str, str]]:
        """The keywords of `Engine.add` that it sets, and the field that each came from."""
        options = {name: getattr(self, name) for name in self.model_fields_set & {*_SAMPLING}}
        fields = {}
        for name, (field, value) in self.renamed().items():
            if value is None:
                continue
            if name != field and options.get(name, value) != value:
                raise bad_field(field, f"cannot be combined with {name}")
            options[name], fields[name] = value, field
        special = _special_values(options)
        with blaming("body", fields):
            checked_options(options | dict.fromkeys(special))
        limits.check_options(options)
        for translation in special.values():
            options |= translation
        return options, fields


def _special_values(options: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Those that OpenAI or vLLM allows and the engine does not, and the options that they mean."""
    special: dict[str, dict[str, Any]] = {}
    if type(top_k := options.get("top_k")) is int and top_k in (0, -1):
        special["top_k"] = {"top_k": None}
    if type(top_p := options.get("top_p")) in (int, float) and top_p == 0:
        special["top_p"] = {"top_p": 1, "top_k": 1}
    if type(seed := options.get("seed")) is int and seed < 0:
        special["seed"] = {"seed": seed % 2**64}
    return special


def _as_prompts(prompt: Any) -> list[str] | list[list[int]]:
    def are(kind: type, items: Any) -> bool:
        return isinstance(items, list) and set(map(type, items)) == {kind}

    if isinstance(prompt, str) or are(int, prompt):
        return [prompt]
    if are(str, prompt) or (are(list, prompt) and are(int, [*itertools.chain(*prompt)])):
        return prompt
    raise ValueError("It should be a string, a non-empty list of token ids, or a list of either")


class CompletionBody(Body):
    ignored: ClassVar = {"user"}
    unsupported: ClassVar = {"suffix": [""]}
    prompt: Annotated[Any, AfterValidator(_as_prompts)]
    echo: bool = False
    logprobs: _TopCount | None = None
    best_of: int | None = None

    @property
    def wants_no_tokens(self) -> bool:
        return type(self.max_tokens) is int and self.max_tokens == 0

    def renamed(self) -> dict[str, tuple[str, Any]]:
        if self.wants_no_tokens and self.min_tokens:
            raise bad_field("min_tokens", "must be 0, since max_tokens is 0")
        return super().renamed() | {
            "logprobs": ("logprobs", self.logprobs),
            "prompt_logprobs": ("logprobs", self.logprobs if self.echo else None),
            # The engine always makes a token, which the response then leaves out.
            "max_tokens": ("max_tokens", 1 if self.wants_no_tokens else None),
        }


class TextPart(_Part):
    ignored = {"prompt_cache_breakpoint", "cache_control"}
    type: Literal["text"]
    text: str


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class CalledFunction(_Part):
    ignored = {"parsed_arguments"}
    name: str
    arguments: str


class ToolCall(_Part):
    ignored = {"index"}
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(_Part):
    """Clients send back the messages that they got, with whatever their library added."""

    ignored = {"annotations", "parsed", "cache_control"}
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[_List[TextPart] | None, BeforeValidator(_as_parts)] = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: _List[ToolCall] = []
    tool_call_id: str | None = None


class Function(_Part):
    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    parameters: _Object | None = None
    strict: bool = False


class Tool(_Part):
    ignored = {"cache_control"}
    type: Literal["function"]
    function: Function


class ToolChoice(_Part):
    """Every form of `tool_choice` is read as that of `allowed_tools`."""

    mode: Literal["none", "auto", "required"]
    tools: _Filled[Tool] | None = None
    is_single: bool = False


def _as_tool_choice(choice: Any) -> Any:
    match choice:
        case "none" | "auto" | "required":
            return {"mode": choice}
        case {"type": "function", "function": {"name": str()}}:
            return {"mode": "required", "tools": [choice], "is_single": True}
        case {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [*tools]}}:
            return {"mode": mode, "tools": tools}
    raise ValueError('It should be "none", "auto", "required", a named function or allowed_tools')


class ChatBody(Body):
    ignored: ClassVar = {
        *("user", "safety_identifier", "metadata", "store", "service_tier", "prediction"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    }
    unsupported: ClassVar = {"modalities": [["text"]], "verbosity": ["medium"]}
    messages: _Filled[Message] = Field(max_length=settings.MAX_MESSAGES)
    max_completion_tokens: Any = None
    logprobs: bool = False
    top_logprobs: _TopCount = 0
    tools: _List[Tool] = Field([], max_length=settings.MAX_TOOLS)
    tool_choice: Annotated[ToolChoice, BeforeValidator(_as_tool_choice)] = ToolChoice(mode="auto")
    parallel_tool_calls: bool = True
    chat_template_kwargs: _Object = Field({})

    def renamed(self) -> dict[str, tuple[str, Any]]:
        if self.top_logprobs and not self.logprobs:
            raise bad_field("top_logprobs", "needs logprobs to be true")
        return super().renamed() | {
            "logprobs": ("top_logprobs", self.top_logprobs if self.logprobs else None),
            "max_tokens": ("max_completion_tokens", self.max_completion_tokens),
        }

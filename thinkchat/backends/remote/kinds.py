"""What differs from one server to the next, as data. Paths use {api} and {root}."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

from msgspec import field

from thinkchat.backends.remote.stream import Json
from thinkchat.core.prefill import Prefill
from thinkchat.prompt.dialect import THINK_TAGS, Dialect
from thinkchat.support.records import Record

Fields = Mapping[str, Any]


_CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}
_PLAIN = {name: name for name in ("temperature", "top_p", "max_tokens")}
_BASIC = _PLAIN | {name: name for name in ("presence_penalty", "frequency_penalty")}
_SEEDED = _BASIC | {"seed": "seed"}
_BEYOND_OPENAI = "top_k", "min_p", "repeat_penalty"
_LLAMA = _SEEDED | {name: name for name in _BEYOND_OPENAI}
_HUGGING_FACE = _LLAMA | {"repeat_penalty": "repetition_penalty"}
_OLLAMA = {name: f"options.{name}" for name in _LLAMA} | {"max_tokens": "options.num_predict"}
_USAGE = {"stream_options": {"include_usage": True}}


class Continuation(Record, frozen=True):
    """The last message and the body fields that carry a prefill.

    `certain`: the server documents the effect. `as_text`: the tags travel in the text, so the
    server's reasoning parser does not know where the model stands, and its labels can be wrong.
    `echoes`: whether the reply begins with the prefill again; None where that has to be learnt.
    """

    message: Json | None
    fields: Json = field(default_factory=dict)
    certain: bool = True
    as_text: bool = False
    echoes: bool | None = False


# Given the model's dialect where it is known. None: this server cannot take this prefill.
Continuer = Callable[[Prefill, Dialect | None], Continuation | None]


class Ignored(Record, frozen=True):
    """Sampling settings that are sent, but may have no effect."""

    names: tuple[str, ...]
    sentence: str
    only_while_thinking: bool = False


class Tokenizing(Record, frozen=True):
    path: str
    text_field: str
    special_field: str | None  # Turns BOS on or off; None where it is always on.
    decode_path: str | None = None  # Set only where the raw route takes token ids.
    ids_field: str = "tokens"
    output_path: str | None = None  # Spells ids as the raw route's output would.


class RawApi(Record, frozen=True):
    path: str = "{api}/completions"
    fields: Fields = field(default_factory=dict)
    # What to send when the user set no token limit, since the default can be as low as 16.
    # "room" is what is left of the context; None is to send nothing.
    no_limit: int | Literal["room"] | None = "room"
    no_bos: Fields | None = None  # Keeps the server from adding a BOS of its own.
    stop_field: str = "stop"
    stop_ids_field: str | None = None
    own_stops: bool = False  # A model has stop strings, which only a list of ours replaces.
    markers_field: str | None = None  # Lists the control tokens to keep in the output.
    drops_control_tokens: bool = False
    drops_own_block: bool = False  # Leaves out a reasoning block that the model opens itself.
    cuts_prompt: bool = False  # Drops the start of a prompt that is too long, in silence.
    fixed_temperature: float | None = None  # Its default, whatever the model recommends.
    counts_prompt: bool = False  # Its first chunk has the prompt's size, so that need not be asked.
    schema_field: str | None = None
    # How `logprobs` is asked for: as a number of alternatives, or as a switch beside one.
    logprobs: Literal["count", "switch"] | None = "count"


class ChatApi(Record, frozen=True):
    path: str = "{api}/chat/completions"
    prefill_path: str | None = None
    fields: Fields = field(default_factory=dict)
    continuer: Continuer | None = None
    preview_path: str | None = None  # Shows the prompt that a body gives, without generating.
    # Runs the model's own template, which takes past reasoning and a thinking switch.
    templated: bool = False
    takes_arguments: bool = True  # For the template, as `chat_template_kwargs`.
    keeps_markers: bool = True  # Unlike its raw route, where that drops them.
    # Where past reasoning goes, in a conversation with tools. A template always gets it.
    reasoning_field: str | None = "reasoning_content"
    needs_reasoning: bool = False  # Then it refuses a past reply without that field, even empty.
    effort_field: str | None = "reasoning_effort"
    efforts: tuple[str, ...] = ()  # All that it takes, where it ignores others in silence.
    # The most that `tool_choice` can say: a list of functions, one of them, any, or nothing.
    tool_choice: Literal["listed", "named", "required"] | None = "named"
    thinking_off: Fields | None = None
    schema_field: str | None = "response_format"
    logprobs: Literal["switch"] | None = "switch"
    native_calls: bool = False  # Ollama's: arguments are objects, and results name their function.


class Kind(Record, frozen=True):
    """One make of server. `survey` names how to learn the template and the context size."""

    label: str
    owners: tuple[str, ...] = ()  # `owned_by` in the list of models.
    hosts: tuple[str, ...] = ()  # With their subdomains, which serve regions.
    survey: Literal["props", "tokenizer", "ollama", "lmstudio"] | None = None
    raw: RawApi | None = field(default_factory=RawApi)
    chat: ChatApi = field(default_factory=ChatApi)
    tokenizing: Tokenizing | None = None
    fields: Fields = field(default_factory=lambda: _USAGE)  # For both routes.
    sampling: Mapping[str, str] = field(default_factory=lambda: _LLAMA)
    second_spellings: Mapping[str, str] = field(default_factory=dict)
    top_k_off: int = 0
    biases: bool = True  # Takes `logit_bias`, as OpenAI's API does.
    ignored: Ignored | None = None
    context_field: str | None = None  # Where a request can set the context size.
    lanes: int = 2
    warms: bool = False
    ignores_model: bool = False  # Answers with its one model, whatever name is asked for.
    loaded_path: str | None = None  # Gives the card of the model that is loaded.
    loaded_alias: str | None = None  # Stands for that model, where its name cannot be had.
    refuses_last_newline: bool = False
    quotes_markers: bool = False  # It keeps a marker in a message as text, by itself.
    exclusive: bool = False  # Any request ends the stream in progress.
    empty_stream_hint: str = ""


def llama(prefill: Prefill, dialect: Dialect | None) -> Continuation:
    # With both fields empty, the server drops the message and the assistant header with it.
    reasoning = prefill.reasoning or ("" if prefill.answer else "\n")
    message = {"content": prefill.answer} | ({"reasoning_content": reasoning} if reasoning else {})
    closes = prefill.closed and not prefill.answer
    fields = _CONTINUE | {"continue_final_message": "content"} if closes else {}
    return Continuation(message, fields, echoes=None)


def thinkchat(prefill: Prefill, dialect: Dialect | None) -> Continuation:
    message = {"reasoning_content": prefill.reasoning, "content": prefill.answer}
    open_field = "content" if prefill.closed else "reasoning_content"
    return Continuation(message, {"continue_final_message": open_field})


def vllm(prefill: Prefill, dialect: Dialect | None) -> Continuation | None:
    if not prefill.closed:
        return None  # The message passes through the template, which closes or doubles the block.
    return Continuation({"content": _as_content(prefill, dialect)}, _CONTINUE, as_text=True)


def omlx(prefill: Prefill, dialect: Dialect | None) -> Continuation | None:
    # It continues as vLLM does, but some builds take the flag and start a new turn all the same.
    if not ((sent := vllm(prefill, dialect)) and sent.message):
        return None
    return Continuation(sent.message | {"partial": True}, certain=False, as_text=True)


def sglang(prefill: Prefill, dialect: Dialect | None) -> Continuation:
    fields = {"continue_final_message": True, "separate_reasoning": False}
    message = {"content": _after_generation_prompt(prefill, dialect)}
    return Continuation(message, fields, certain=dialect is not None, as_text=True)


def tabby(prefill: Prefill, dialect: Dialect | None) -> Continuation:
    fields = {"response_prefix": _after_generation_prompt(prefill, dialect)}
    return Continuation(None, fields, certain=dialect is not None, as_text=True)


def _after_generation_prompt(prefill: Prefill, dialect: Dialect | None) -> str:
    dialect = dialect or THINK_TAGS
    return dialect.spell(prefill).removeprefix(dialect.opened)


def _flagged(flag: str, prefill: Prefill, echoes: bool | None) -> Continuation:
    # These APIs have no field that closes the reasoning; an answer that has begun implies it.
    message: Json = {"content": prefill.answer or ("\n" if prefill.closed else ""), flag: True}
    if prefill.reasoning:
        message["reasoning_content"] = prefill.reasoning
    return Continuation(message, certain=_only_answer(prefill), echoes=echoes)


def deepseek(prefill: Prefill, dialect: Dialect | None) -> Continuation:
    return _flagged("prefix", prefill, echoes=None)


def kimi(prefill: Prefill, dialect: Dialect | None) -> Continuation:
    return _flagged("partial", prefill, echoes=None if prefill.reasoning else False)


def mistral(prefill: Prefill, dialect: Dialect | None) -> Continuation:
    thinking = [{"type": "text", "text": prefill.reasoning}]
    parts: list[Json] = [{"type": "thinking", "thinking": thinking, "closed": prefill.closed}]
    parts += [{"type": "text", "text": prefill.answer}] if prefill.answer else []
    message = {"content": prefill.answer if _only_answer(prefill) else parts, "prefix": True}
    return Continuation(message, certain=_only_answer(prefill), echoes=True)


def openrouter(prefill: Prefill, dialect: Dialect | None) -> Continuation:
    # What becomes of the message is up to the provider that it is passed to.
    return Continuation({"content": _as_content(prefill, dialect)}, certain=False, echoes=None)


def groq(prefill: Prefill, dialect: Dialect | None) -> Continuation:
    message = {"content": _as_content(prefill, dialect)}
    certain = _only_answer(prefill)
    return Continuation(message, certain=certain, echoes=False if certain else None)


def dashscope(prefill: Prefill, dialect: Dialect | None) -> Continuation | None:
    if not prefill.closed:
        return None  # It continues a message only while thinking is off.
    message = {"content": _as_content(prefill, dialect), "partial": True}
    return Continuation(message, {"enable_thinking": False}, certain=_only_answer(prefill))


def _as_content(prefill: Prefill, dialect: Dialect | None) -> str:
    return prefill.answer if _only_answer(prefill) else (dialect or THINK_TAGS).spell(prefill)


def _only_answer(prefill: Prefill) -> bool:
    return bool(prefill.answer and not prefill.reasoning)


def _without(spellings: Mapping[str, str], *names: str) -> Mapping[str, str]:
    return {name: path for name, path in spellings.items() if name not in names}


def _hosted(label: str, *hosts: str, **differences: Any) -> Kind:
    hosted = Kind(label, hosts=hosts, raw=None, sampling=_SEEDED)
    hosted = hosted.replace(**{"biases": False} | differences)
    return hosted.replace(chat=hosted.chat.replace(takes_arguments=False))


_OVERFLOW_HINT = " It does this when the prompt is longer than its context."
_TEMPLATES_EFFORT = "chat_template_kwargs.reasoning_effort"
_KEEP_SPECIAL = RawApi(
    fields={"skip_special_tokens": False},
    stop_ids_field="stop_token_ids",
    schema_field="response_format",
)
_VLLM = Kind(
    "vLLM",
    owners=("vllm",),
    survey="tokenizer",
    raw=_KEEP_SPECIAL.replace(no_bos={"add_special_tokens": False}),
    chat=ChatApi(continuer=vllm, templated=True),
    tokenizing=Tokenizing("{root}/tokenize", "prompt", "add_special_tokens", "{root}/detokenize"),
    sampling=_HUGGING_FACE,
    top_k_off=-1,
)
_THINKING_DISABLED = {"thinking": {"type": "disabled"}}
_THINKING_OFF = {"enable_thinking": False}

KINDS = {
    "generic": Kind(
        "OpenAI-compatible server",
        second_spellings={"repeat_penalty": "repetition_penalty"},
        ignored=Ignored(_BEYOND_OPENAI, "Not in OpenAI's API, so this server may ignore it"),
    ),
    "thinkchat": Kind(
        "thinkchat serve",
        owners=("thinkchat",),
        raw=None,
        chat=ChatApi(
            fields={"close_reasoning": False},  # Its line would pass for the model's here.
            continuer=thinkchat,
            templated=True,
            tool_choice="listed",
        ),
        quotes_markers=True,
    ),
    "llama-server": Kind(
        "llama-server",
        owners=("llamacpp",),
        survey="props",
        raw=RawApi(
            no_limit=None,
            markers_field="preserved_tokens",
            counts_prompt=True,
            schema_field="json_schema",
        ),
        chat=ChatApi(
            continuer=llama,
            preview_path="{root}/apply-template",
            templated=True,
            effort_field=_TEMPLATES_EFFORT,
            tool_choice="required",
        ),
        tokenizing=Tokenizing("{root}/tokenize", "content", "add_special", "{root}/detokenize"),
        fields=_USAGE | {"return_progress": True, "timings_per_token": True},
        warms=True,
        ignores_model=True,
    ),
    "llama-cpp-python": Kind(
        "llama-cpp-python",
        owners=("me",),
        # It refuses `logprobs` unless it keeps the logits of every prompt token too.
        raw=RawApi(no_limit=0, drops_control_tokens=True, logprobs=None),
        chat=ChatApi(
            takes_arguments=False, keeps_markers=False, effort_field=None, schema_field=None
        ),
        tokenizing=Tokenizing(
            "{root}/extras/tokenize", "input", None, output_path="{root}/extras/detokenize"
        ),
        lanes=1,
        ignores_model=True,
        exclusive=True,
        empty_stream_hint=_OVERFLOW_HINT,
    ),
    "vllm": _VLLM,
    "sglang": _VLLM.replace(
        label="SGLang",
        owners=("sglang",),
        raw=_KEEP_SPECIAL.replace(fixed_temperature=1),
        chat=ChatApi(continuer=sglang, templated=True),
    ),
    "ollama": Kind(
        "Ollama",
        survey="ollama",
        raw=RawApi(
            "{root}/api/generate",
            {"raw": True, "think": False},
            no_limit=None,
            stop_field="options.stop",
            own_stops=True,
            drops_control_tokens=True,
            schema_field="format",
            logprobs="switch",
        ),
        chat=ChatApi(
            "{root}/api/chat",
            takes_arguments=False,
            reasoning_field="thinking",
            effort_field="think",
            tool_choice=None,
            native_calls=True,
            schema_field="format",
        ),
        # Or it drops the start of a long prompt in silence. Only its own routes take these.
        fields={"truncate": False, "shift": False},
        sampling=_OLLAMA,
        biases=False,
        context_field="options.num_ctx",
        lanes=1,
    ),
    "lmstudio": Kind(
        "LM Studio",
        survey="lmstudio",
        raw=RawApi(no_limit=-1),
        chat=ChatApi(tool_choice="required"),
        empty_stream_hint=_OVERFLOW_HINT,
    ),
    "tabbyapi": Kind(
        "TabbyAPI",
        owners=("tabbyAPI",),
        survey="props",
        raw=RawApi(no_limit=None, no_bos={"add_bos_token": False}, schema_field="json_schema"),
        chat=ChatApi(continuer=tabby, effort_field=_TEMPLATES_EFFORT),
        tokenizing=Tokenizing("{api}/token/encode", "text", "add_bos_token"),
        sampling=_without(_HUGGING_FACE, "seed"),
        loaded_path="{api}/model",
    ),
    "koboldcpp": Kind(
        "KoboldCpp",
        owners=("koboldcpp",),
        survey="props",
        raw=RawApi(fields={"render_special": True}, cuts_prompt=True),
        chat=ChatApi(templated=True),
        tokenizing=Tokenizing("{root}/api/extra/tokencount", "prompt", "special", ids_field="ids"),
        sampling=_without(_LLAMA, "frequency_penalty"),  # It would take that for presence_penalty.
        lanes=1,
    ),
    "omlx": Kind(
        "oMLX",
        owners=("omlx",),
        raw=RawApi(no_limit=None, logprobs=None),
        chat=ChatApi(continuer=omlx, templated=True, effort_field=_TEMPLATES_EFFORT),
        fields=_USAGE | {"return_progress": True},
        sampling=_HUGGING_FACE,
    ),
    "mlx-lm": Kind(
        "mlx-lm",
        # Its streams carry no probabilities, and it hangs up on a request for many.
        raw=RawApi(no_limit=None, drops_own_block=True, logprobs=None),
        chat=ChatApi(
            templated=True, effort_field=_TEMPLATES_EFFORT, logprobs=None, schema_field=None
        ),
        fields=_USAGE | {"max_tokens": 32768},
        sampling=_HUGGING_FACE,
        loaded_alias="default_model",
    ),
    "deepseek": _hosted(
        "DeepSeek",
        "api.deepseek.com",
        chat=ChatApi(
            prefill_path="{root}/beta/chat/completions",
            continuer=deepseek,
            needs_reasoning=True,
            thinking_off=_THINKING_DISABLED,
        ),
        sampling=_BASIC,
        ignored=Ignored(tuple(_BASIC), "DeepSeek ignores this while the model thinks", True),
    ),
    "mistral": _hosted(
        "Mistral",
        "api.mistral.ai",
        chat=ChatApi(continuer=mistral, reasoning_field=None),
        fields={},  # It refuses fields that it does not know.
        sampling=_BASIC | {"seed": "random_seed"},
    ),
    "kimi": _hosted(
        "Kimi",
        "api.moonshot.ai",
        "api.moonshot.cn",
        "api.kimi.com",
        chat=ChatApi(
            continuer=kimi,
            efforts=("low", "high", "max"),
            needs_reasoning=True,
            thinking_off=_THINKING_DISABLED,
        ),
        sampling=_BASIC,
    ),
    "openrouter": _hosted(
        "OpenRouter",
        "openrouter.ai",
        chat=ChatApi(
            # Or it cuts the middle out of a prompt that is too long. The first is the older form.
            fields={"transforms": [], "plugins": [{"id": "context-compression", "enabled": False}]},
            continuer=openrouter,
            reasoning_field="reasoning",
            effort_field="reasoning.effort",
        ),
        biases=True,
        refuses_last_newline=True,  # Anthropic's models take no whitespace at a prefill's end.
        sampling=_HUGGING_FACE,
    ),
    "openai": _hosted(
        "OpenAI",
        "api.openai.com",
        chat=ChatApi(reasoning_field=None, tool_choice="listed"),
        sampling=_SEEDED | {"max_tokens": "max_completion_tokens"},
        biases=True,
    ),
    "groq": _hosted(
        "Groq",
        "api.groq.com",
        chat=ChatApi(continuer=groq, reasoning_field="reasoning"),
        sampling=_PLAIN | {"seed": "seed"},
    ),
    "dashscope": _hosted(
        "DashScope",
        "dashscope.aliyuncs.com",
        "dashscope-intl.aliyuncs.com",
        "dashscope-us.aliyuncs.com",
        chat=ChatApi(continuer=dashscope, effort_field=None, thinking_off=_THINKING_OFF),
    ),
}


def hosted_kind(host: str) -> Kind | None:
    hosts = {f".{name}": kind for kind in KINDS.values() for name in kind.hosts}
    return next((kind for name, kind in hosts.items() if f".{host}".endswith(name)), None)

"""Asking a server about its model: the template, the context size, the lanes and the tokens."""

import asyncio
import re
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from itertools import pairwise
from typing import Any

from thinkchat.backends.remote.chat_reader import as_ollama_takes_them
from thinkchat.backends.remote.connection import ServerFault
from thinkchat.backends.remote.kinds import Ignored, Kind, RawApi, Tokenizing
from thinkchat.backends.remote.server import Server
from thinkchat.backends.remote.stream import Json, at, count_at, records_at, text_at
from thinkchat.core.settings import template_args_table
from thinkchat.prompt.dialect import ANSWER, ASK, THINKING_ON
from thinkchat.prompt.template import Template, TemplateRejects
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.records import Record

_NAME = "The server's chat template"
_Renderer = Callable[[list[Json], Json], Coroutine[Any, Any, str]]  # Takes template arguments.
_EOS = "Qzeos"
_SAMPLE: list[Json] = [
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": ANSWER},
    {"role": "user", "content": ASK},
]
# Until then it had runners of its own, which keep control tokens. One has no penalties.
_OLLAMA_ON_LLAMA_SERVER = (0, 30)
_OLLAMA_EFFORTS = "low", "medium", "high"
_AT_ONCE = 4
_CONTROL, _USER_DEFINED = 3, 4  # GGUF's types of token.


class Survey(Record, frozen=True):
    """What a server tells of its model. `incomplete`: learning the rest would load the model."""

    template: Template | None = None
    bos: str = ""
    eos: str = ""
    context: int | None = None
    lanes: int | None = None
    incomplete: bool = False
    may_reason: bool = True
    kind: Kind | None = None  # Where this version of the server differs from its kind.
    untemplated: bool = False  # The server has no chat template for the model.
    revision: str = ""
    blind: bool = False  # The server says that the model takes no images.


@dataclass(frozen=True, kw_only=True)
class ServerTemplate(Template):
    """A template that the server applies on request but does not hand out.

    `source` is a sample of its output, which shows its markers and tells it from others.
    """

    renderer: _Renderer = field(repr=False)
    loop: asyncio.AbstractEventLoop = field(repr=False)
    efforts: tuple[str, ...] = ()  # Those that Ollama takes, in place of arguments.

    def unused_notice(self, more: Iterable[str] = ()) -> None:
        """A sample does not show which variables the template reads."""

    def effort_variables(self, effort: str | None) -> dict[str, str]:
        return {"reasoning_effort": effort} if effort else {}

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        generate: bool = True,
        day: date | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """Call it off the event loop, which does the asking."""
        arguments = {**THINKING_ON, **self.variables, **(variables or {})}
        asking = self.renderer(list(map(dict, messages)), arguments)
        if text := asyncio.run_coroutine_threadsafe(asking, self.loop).result():
            return text
        raise TemplateRejects(f"{self.name} rejects this conversation.")


async def survey(server: Server, may_load: bool) -> Survey:
    if server.kind.survey:
        return await _SURVEYS[server.kind.survey](server, may_load)
    lanes, revision = count_at(server.card, "lanes"), _revision(server.card, "root")
    inputs = at(server.card, "architecture.input_modalities")
    blind = isinstance(inputs, list) and "image" not in inputs
    return Survey(context=_card_context(server), lanes=lanes, revision=revision, blind=blind)


def _card_context(server: Server) -> int | None:
    names = "max_model_len", "context_length", "max_context_length", "context_window"
    return count_at(server.card, *names) or None


async def _props(server: Server, may_load: bool) -> Survey:
    query = server.query
    if query and not may_load:  # A router has these only for a model that is loaded.
        if at(server.card, "status.value") != "loaded":
            return Survey(incomplete=True)
        query += "&autoload=false"
    props = await server.connection.probe(server.path("{root}/props") + query, slow=may_load)
    source = text_at(props, "chat_template")
    bos, eos = text_at(props, "bos_token"), text_at(props, "eos_token")
    return Survey(
        Template(source, _NAME, bos, eos) if source else None,
        bos,
        eos,
        count_at(props, "default_generation_settings.n_ctx") or None,
        count_at(props, "total_slots"),
        revision=_revision(props, "model_path", "default_generation_settings.params")
        + _revision(server.card, "meta"),
        blind=at(props, "modalities.vision") is False,
    )


def _revision(facts: Any, *paths: str) -> str:
    return "".join(str(at(facts, path) or "") for path in paths)


async def _tokenizer(server: Server, may_load: bool) -> Survey:
    async def render(messages: list[Json], arguments: Json) -> str:
        body = {
            "messages": messages,
            "add_generation_prompt": messages[-1]["role"] == "user",
            "add_special_tokens": False,
            "chat_template_kwargs": {key: arguments[key] for key in arguments if key != "tools"},
        }
        # A field of their own: SGLang passes that to the template beside the other arguments.
        body |= {"tools": arguments["tools"]} if "tools" in arguments else {}
        if not (ids := at(await server.probe("{root}/tokenize", body), "tokens")):
            return ""
        body = {"tokens": ids, "skip_special_tokens": False}
        return text_at(await server.probe("{root}/detokenize", body), "prompt", "text")

    info = await server.probe("{root}/tokenizer_info")
    bos, eos = (text_at(info, key, f"{key}.content") for key in ("bos_token", "eos_token"))
    template: Template | None = None
    if source := text_at(info, "chat_template"):
        template = Template(source, _NAME, bos, eos)
    elif not server.profile.template:
        template = await _server_template(server, render)
    return Survey(
        template, bos, eos, _card_context(server), revision=_revision(server.card, "root")
    )


async def _ollama(server: Server, may_load: bool) -> Survey:
    connection, profile = server.connection, server.profile
    try:
        shown = await connection.fetch(server.path("{root}/api/show"), {"model": server.model})
    except ServerFault as fault:
        if fault.cause != "refused":
            raise
        shown = None
    thinks = "thinking" in str(at(shown, "capabilities"))
    efforts: tuple[str, ...] = ()

    async def render(messages: list[Json], arguments: Json) -> str:
        body: Json = {"messages": as_ollama_takes_them(messages)}
        body |= {"tools": arguments["tools"]} if "tools" in arguments else {}
        body |= {"_debug_render_only": True, "stream": False, "truncate": False, "shift": False}
        if thinks:
            effort, on = arguments.get("reasoning_effort"), bool(arguments["enable_thinking"])
            body["think"] = effort if on and effort in efforts else on
        # The options of the real request, or the model would be loaded twice. A version that
        # cannot render generates instead, and is held to one token.
        options = profile.extra_body.get("options")
        body["options"] = (options if isinstance(options, dict) else {}) | {"num_predict": 1}
        body["options"] |= {"num_ctx": profile.ctx} if profile.ctx else {}
        reply = await server.probe("{root}/api/chat", body, slow=True)
        return text_at(reply, "_debug_info.rendered_template")

    source = text_at(shown, "template")
    template = Template(source, _NAME) if "{%" in source else None
    # A model in Ollama's cloud is a paid API, with no raw mode.
    local = not text_at(shown, "remote_host", "remote_model")
    wanted = local and not profile.template and profile.route != "chat"
    renders = wanted and (not template or await asyncio.to_thread(writes_unknown_eos, template))
    if renders and may_load:
        rendering = await _server_template(server, render)
        if template and rendering:
            eos = await asyncio.to_thread(_eos_in, rendering.source, template)
            template = replace(template, eos=eos) if eos else rendering
        template = template or rendering
    if isinstance(template, ServerTemplate) and thinks:
        # Only some models have levels. For the others a level is refused, or changes nothing.
        efforts = _OLLAMA_EFFORTS
        low = await render(_SAMPLE, THINKING_ON | {"reasoning_effort": "low"})
        efforts = efforts if low not in ("", template.source) else ()
        template = replace(template, efforts=efforts)
    own = re.search(r"^num_ctx\s+(\d{1,10})$", text_at(shown, "parameters"), re.M)
    context = count_at(profile.extra_body, "options.num_ctx") or (int(own[1]) if own else None)
    for running in records_at(await server.probe("{root}/api/ps"), "models"):
        if text_at(running, "name", "model") in (server.model, f"{server.model}:latest"):
            context = context or count_at(running, "context_length")
    return Survey(
        template,
        context=profile.ctx or context,
        incomplete=renders and not may_load,
        may_reason=thinks,
        kind=await _older_ollama(server),
        untemplated=isinstance(template, ServerTemplate) and _is_bare(template.source),
        revision=_revision(shown, "modified_at", "parameters"),
        blind=bool(at(shown, "capabilities")) and "vision" not in str(at(shown, "capabilities")),
    )


def _is_bare(rendered: str) -> bool:
    """Ollama gives an imported GGUF whose template it does not know one that adds nothing."""
    said = "|".join(re.escape(message["content"]) for message in _SAMPLE)
    return not re.sub(said, "", rendered).strip()


async def _older_ollama(server: Server) -> Kind | None:
    version = text_at(await server.probe("{root}/api/version"), "version")
    match = re.match(r"(\d{1,4})\.(\d{1,4})", version)
    if not match or (int(match[1]), int(match[2])) >= _OLLAMA_ON_LLAMA_SERVER:
        return None
    ignored = Ignored(
        ("repeat_penalty", "presence_penalty", "frequency_penalty"),
        f"Ollama {match[0]} ignores this for newer models, such as Gemma 4",
    )
    raw = (server.kind.raw or RawApi()).replace(drops_control_tokens=False)
    return server.kind.replace(ignored=ignored, raw=raw)


async def _lmstudio(server: Server, may_load: bool) -> Survey:
    for model in records_at(await server.probe("{root}/api/v1/models"), "models"):
        for instance in records_at(model, "loaded_instances"):
            if server.model in (instance.get("id"), model.get("key")):
                blind = at(model, "capabilities.vision") is False
                return Survey(context=count_at(instance, "config.context_length"), blind=blind)
    return Survey()


def writes_unknown_eos(template: Template, first_turn: bool = False) -> bool:
    """Whether it writes an `eos_token` that is not known. Blocks while the sandbox renders."""
    if template.eos or isinstance(template, ServerTemplate) or "eos_token" not in template.source:
        return False
    try:
        return _EOS in replace(template, eos=_EOS).render(_SAMPLE[:1] if first_turn else _SAMPLE)
    except ThinkchatError:
        return False


def _eos_in(rendered: str, template: Template) -> str:
    """What stands in the server's rendering of the sample where the template writes eos_token."""
    own = replace(template, eos=_EOS).render(_SAMPLE, variables=THINKING_ON)
    ours, theirs = (text.partition(ANSWER)[2].partition(ASK)[0] for text in (own, rendered))
    match = re.fullmatch(re.escape(ours).replace(_EOS, r"(\S+)"), theirs)
    return match[1] if match and match.lastindex else ""


async def _server_template(server: Server, render: _Renderer) -> ServerTemplate | None:
    sample = await render(_SAMPLE, THINKING_ON | template_args_table(server.profile.template_args))
    loop = asyncio.get_running_loop()
    return ServerTemplate(sample, _NAME, renderer=render, loop=loop) if sample else None


_SURVEYS = {"props": _props, "tokenizer": _tokenizer, "ollama": _ollama, "lmstudio": _lmstudio}


class Special(Record, frozen=True):
    """A marker that is one token."""

    id: int
    control: bool = False


class ServerTokenizer:
    """Asks the server for ids. Every method gives None if it turns out to lack the route."""

    def __init__(self, server: Server, tokenizing: Tokenizing) -> None:
        self._server, self._how = server, tokenizing
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._bos_count: int | None = None
        # The parts of the last prompt: it is measured before it is sent, and the next repeats it.
        self._recent: dict[tuple[str, bool], list[int]] = {}

    async def bos_count(self) -> int | None:
        """How many tokens the server puts before a text."""
        if self._bos_count is None and (ids := await self._encode("", True)) is not None:
            self._bos_count = len(ids)
        return self._bos_count

    async def encode(self, text: str, cuts: Iterable[int], bos: bool) -> list[int] | None:
        """Tokenised in parts, so that no token spans a cut."""
        edges = pairwise([0, *cuts, len(text)])
        parts = [(text[start:end], bos and not start) for start, end in edges]
        known = {part: self._recent[part] for part in parts if part in self._recent}
        missing = list(set(parts) - set(known))
        results = await asyncio.gather(*(self._encode(*part) for part in missing))
        for part, ids in zip(missing, results, strict=True):
            if ids is None:
                return None
            known[part] = ids
        self._recent = known
        return [token for part in parts for token in known[part]]

    async def count(self, text: str) -> int | None:
        ids = await self.ids(text)
        return None if ids is None else len(ids)

    async def specials(self, markers: Iterable[str]) -> dict[str, Special] | None:
        """Those of the markers that are one token."""
        found = {}
        for marker in markers:
            if (ids := await self.ids(marker)) is None:
                return None
            if len(ids) == 1:
                path = self._how.output_path  # There a control token spells nothing.
                reply = path and await self._server.probe(path, {"tokens": ids}, slow=True)
                found[marker] = Special(ids[0], control=bool(path) and not text_at(reply, "text"))
        return found

    async def ids(self, text: str) -> list[int] | None:
        """With no BOS."""
        ids = await self._encode(text, False)
        return ids and ids[0 if self._how.special_field else await self.bos_count() or 0 :]

    async def decode(self, ids: list[int]) -> str | None:
        if not self._how.decode_path:
            return None
        body = {"tokens": ids, "skip_special_tokens": False}
        reply = await self._server.probe(self._how.decode_path, body)
        return text_at(reply, "content", "prompt", "text") or None

    async def _encode(self, text: str, bos: bool) -> list[int] | None:
        body: Json = {self._how.text_field: text}
        if self._how.special_field:
            body[self._how.special_field] = bos
        async with self._turns:
            # Slow, since some servers finish another client's request first.
            ids = at(await self._server.probe(self._how.path, body, slow=True), self._how.ids_field)
        return ids if isinstance(ids, list) and all(type(token) is int for token in ids) else None


async def ollama_specials(server: Server) -> dict[str, Special] | None:
    """Ollama lends no tokenizer, but lists the whole vocabulary of a GGUF."""
    shown = at(await server.probe("{root}/api/show", {"verbose": True}), "model_info")
    table = shown if isinstance(shown, dict) else {}
    tokens, types = table.get("tokenizer.ggml.tokens"), table.get("tokenizer.ggml.token_type")
    if not (tokens and isinstance(tokens, list) and types and isinstance(types, list)):
        return None
    return {
        str(text): Special(number, kind == _CONTROL)
        for number, (text, kind) in enumerate(zip(tokens, types, strict=False))
        if kind in (_CONTROL, _USER_DEFINED)
    }

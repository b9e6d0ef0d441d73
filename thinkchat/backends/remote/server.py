"""Finding out what a server is, and spelling a request's fields as it wants them."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any
from urllib.parse import urlencode

from msgspec import field

from thinkchat.backends.remote.connection import OVERFLOW_REMEDY, Connection, ServerFault, quoted
from thinkchat.backends.remote.endpoint import Endpoint
from thinkchat.backends.remote.kinds import KINDS, Kind, hosted_kind
from thinkchat.backends.remote.stream import Json, at, merged, nested, records, records_at, text_at
from thinkchat.core.config import Profile
from thinkchat.core.request import Request
from thinkchat.core.settings import Sampling, given
from thinkchat.support.errors import Overflow, ThinkchatError
from thinkchat.support.records import Record

_MOST_NAMES_SHOWN = 20
# A kind, and the path whose answer has one of these keys only there.
_SIGNS: tuple[tuple[str, str, tuple[str, ...]], ...] = (
    ("ollama", "/api/version", ("version",)),
    ("lmstudio", "/api/v1/models", ("models.0.loaded_instances",)),
    ("llama-server", "/props", ("build_info", "role")),
)
_MLX_CARD = {"id", "object", "created"}
_LOGPROBS = "logprobs", "top_logprobs"
# A reply is the same without these, or is kept right here.
_DISPENSABLE = "stream_options", "return_progress", "timings_per_token", "parallel_tool_calls"
_NEWER_LIMIT = "max_completion_tokens"
# Not for a value that is out of range, which the user should correct.
_UNSUPPORTED = (
    r"(?i)unsupported|not (\w+ )?(support|permitted|allowed)|unknown|unrecogni[sz]ed"
    r"|only \S+ is allowed"
)


class Server(Record, frozen=True):
    """A recognised server and its model, which knows how a request's fields are spelled there."""

    connection: Connection
    kind: Kind
    model: str
    card: Json
    refused_fields: set[str] = field(default_factory=set)

    @property
    def endpoint(self) -> Endpoint:
        return self.connection.endpoint

    @property
    def profile(self) -> Profile:
        return self.connection.endpoint.profile

    @property
    def query(self) -> str:
        """Names the model in a GET to a router, whose cards have a status."""
        return "?" + urlencode({"model": self.model}) if "status" in self.card else ""

    def path(self, pattern: str) -> str:
        return pattern.format(api=self.endpoint.api, root=self.endpoint.root)

    async def probe(self, pattern: str, body: Json | None = None, *, slow: bool = False) -> Any:
        """As the connection's. A POST names the model."""
        body = body and {"model": self.model} | body
        return await self.connection.probe(self.path(pattern), body, slow=slow)

    def body(self, defaults: Json, sampling: Sampling, essentials: Json) -> Json:
        """A whole request. The profile's fields override our defaults, but not this turn's."""
        kind, profile = self.kind, self.profile
        values = given(sampling) | ({"top_k": kind.top_k_off} if sampling.top_k == 0 else {})
        chosen = [nested(path, values[name]) for name in values for path in self._paths(name)]
        if kind.context_field and profile.ctx:
            chosen.append(nested(kind.context_field, profile.ctx))
        essentials = essentials | {"model": self.model, "stream": True}
        body = merged(kind.fields, defaults, profile.extra_body, *chosen, essentials)
        if "max_tokens" in self.refused_fields and "max_tokens" in body:
            body[_NEWER_LIMIT] = body["max_tokens"]
        return {key: value for key, value in body.items() if key not in self.refused_fields}

    def _paths(self, name: str) -> list[str]:
        spellings = self.kind.sampling, self.kind.second_spellings
        return [paths[name] for paths in spellings if name in paths]

    def drop_refused_field(self, body: Json, fault: ServerFault) -> bool:
        """A strict server names a field that it does not take. True if we can do without."""
        optional = {*_DISPENSABLE, *_LOGPROBS}
        if re.search(_UNSUPPORTED, fault.said):
            names = set(self.kind.sampling) - {"max_tokens"}
            optional |= {path for name in names for path in self._paths(name)}
            if _NEWER_LIMIT in fault.said:
                optional.add("max_tokens")
        for word in re.findall(r"\w+", fault.said):
            if word in optional and word in body:
                self.refused_fields.update(_LOGPROBS if word in _LOGPROBS else [word])
                return True
        return False

    def sampling_notices(self, sampling: Sampling, thinking: bool = True) -> list[str]:
        kind, names = self.kind, [name for name in given(sampling) if name != "max_tokens"]
        unknown = [name for name in names if not self._paths(name)]
        sent = [name for name in names if set(self._paths(name)) - self.refused_fields]
        refused = [name for name in names if name not in unknown + sent]
        lists = {
            f"Not sent, as {kind.label} has no such setting": unknown,
            "Not sent, as the server refuses it for this model": refused,
        }
        if kind.ignored and (thinking or not kind.ignored.only_while_thinking):
            lists[kind.ignored.sentence] = [name for name in sent if name in kind.ignored.names]
        return [f"{lead}: {', '.join(listed)}." for lead, listed in lists.items() if listed]

    def unsent_notices(self, arguments: Iterable[str], effort: str | None) -> list[str]:
        """Of template arguments and a reasoning effort that this server cannot be told."""
        label, notices = self.kind.label, []
        if names := ", ".join(arguments):
            notices.append(f"Not sent, as {label} takes no template arguments: {names}.")
        if effort:
            lead = f"Not sent, as {label} does not take it for this model"
            notices.append(f'{lead}: the reasoning effort "{effort}".')
        return notices

    def too_long(self, size: str, context: int) -> Overflow:
        lead = f"The prompt has {size} tokens, and {self.kind.label} has a context of {context:,}."
        return Overflow(f"{lead} {OVERFLOW_REMEDY}")


async def list_models(connection: Connection) -> dict[str, Json]:
    """Each model's card, by name. Empty if the server has no list."""
    endpoint = connection.endpoint
    try:
        listing = await connection.fetch(f"{endpoint.api}/models")
    except ServerFault as fault:
        # A key may be allowed to chat but not to list.
        if fault.cause == "busy" or fault.status in (401, 407):
            raise
        if fault.status != 404 and not endpoint.profile.model:
            raise
        listing = None
    if listing is None and not endpoint.url.path.rstrip("/").endswith("/v1"):
        listing = await connection.probe(f"{endpoint.root}/models")
        if records_at(listing, "data"):  # A gateway whose routes have no version in them.
            connection.endpoint = endpoint.replace(api=endpoint.root)
    cards = records(listing) or records_at(listing, "data")
    return {name: card for card in cards if (name := text_at(card, "id"))}


async def recognise(connection: Connection) -> tuple[Server, dict[str, Json]]:
    endpoint = connection.endpoint
    named = endpoint.profile.kind
    kind = KINDS.get(named.lower()) if named else hosted_kind(endpoint.url.host)
    if named and not kind:
        raise ThinkchatError(f"There is no server kind {named}. Choose one of: {', '.join(KINDS)}.")
    if kind and kind.chat.prefill_path:  # The user may have given the URL of that route.
        connection.endpoint = endpoint.replace(api=endpoint.api.replace("/beta/v1", "/v1"))
    cards = await list_models(connection)
    kind = kind or await _kind(connection, cards)
    model = await _model(connection, kind, cards)
    return Server(connection, kind, model, cards.get(model, {})), cards


async def _kind(connection: Connection, cards: dict[str, Json]) -> Kind:
    # Owners first: several servers imitate the routes of others.
    owners = {text_at(card, "owned_by") for card in cards.values()}
    for kind in KINDS.values():
        if owners and owners <= set(kind.owners):
            return kind
    # Judged by the body, since some servers answer 200 to any path.
    root = connection.endpoint.root
    signs = _SIGNS
    if cards and all(card.keys() == _MLX_CARD for card in cards.values()):
        signs += (("mlx-lm", "/health", ("status",)),)
    for name, path, keys in signs:
        try:
            body = await connection.fetch(root + path, retry=False)
        except ThinkchatError:  # A gateway may do anything with a path that it does not know.
            continue
        if any(at(body, key) is not None for key in keys):
            return KINDS[name]
    return KINDS["generic"]


async def _model(connection: Connection, kind: Kind, cards: dict[str, Json]) -> str:
    endpoint = connection.endpoint
    if named := endpoint.profile.model:
        routes_by_name = any("status" in card for card in cards.values())
        if kind.ignores_model and len(cards) == 1 and not routes_by_name:
            return next(iter(cards))
        return named
    # `thinkchat serve` also lists its one model as MODEL@PRESET.
    names = [name for name in cards if not any(name.startswith(f"{base}@") for base in cards)]
    if len(names) > 1:
        names = await _loaded(connection, kind, cards)
    if len(names) == 1:
        return names[0]
    if kind.loaded_alias:
        return kind.loaded_alias
    if not cards:
        raise ThinkchatError(
            f"The server at {endpoint.host} lists no models. Check the URL, or name one with "
            "--model."
        )
    raise ThinkchatError(f"Choose a model with --model. {models_sentence(connection, cards)}")


async def _loaded(connection: Connection, kind: Kind, cards: dict[str, Json]) -> list[str]:
    root = connection.endpoint.root
    if kind.loaded_path:
        path = kind.loaded_path.format(api=connection.endpoint.api)
        with suppress(ServerFault):  # TabbyAPI answers 503 while it has none.
            if name := text_at(await connection.fetch(path, retry=False), "id"):
                return [name]
    if kind.survey == "ollama":
        running = records_at(await connection.probe(f"{root}/api/ps"), "models")
        return [text_at(model, "name", "model") for model in running]
    if kind.survey == "lmstudio":
        models = records_at(await connection.probe(f"{root}/api/v1/models"), "models")
        chat = (model for model in models if model.get("type") != "embedding")
        loaded = (model for model in chat if model.get("loaded_instances"))
        return [text_at(model, "loaded_instances.0.id", "key") for model in loaded]
    return [name for name, card in cards.items() if at(card, "status.value") == "loaded"]


def models_sentence(connection: Connection, cards: dict[str, Json]) -> str:
    endpoint = connection.endpoint
    names = ", ".join(quoted(endpoint, name, 200) for name in list(cards)[:_MOST_NAMES_SHOWN])
    more = len(cards) - _MOST_NAMES_SHOWN
    return f"The server has: {names}{f' and {more} more' if more > 0 else ''}." if cards else ""


def bias_field(request: Request) -> Json:
    bias = {str(token): by for token, by in request.logit_bias.items()}
    return {"logit_bias": bias} if bias else {}


def logprob_fields(request: Request, style: str | None) -> Json:
    if (alternatives := request.settings.logprobs) is None or not style:
        return {}
    count = max(1, alternatives)  # For none, llama-server leaves out the token's own too.
    return {"logprobs": count} if style == "count" else {"logprobs": True, "top_logprobs": count}

"""Finding out what a server is and which models it has, without loading one or paying."""

from contextlib import suppress
from urllib.parse import urlencode

from msgspec import field

from thinkchat.backends.remote.connection import Connection
from thinkchat.backends.remote.data import Json, at, records_at, text_at
from thinkchat.backends.remote.faults import ServerFault, quoted
from thinkchat.backends.remote.kinds import KINDS, Kind, hosted_kind, named_kind
from thinkchat.errors import ThinkchatError
from thinkchat.records import Record

_MOST_NAMES_SHOWN = 20
# A kind, and the path whose answer has one of these keys only there.
_SIGNS: tuple[tuple[str, str, tuple[str, ...]], ...] = (
    ("ollama", "/api/version", ("version",)),
    ("lmstudio", "/api/v1/models", ("models.0.loaded_instances",)),
    ("llama-server", "/props", ("build_info", "role")),
)
_MLX_CARD = {"id", "object", "created"}


class Server(Record, frozen=True):
    """A recognised server, and the model that is to answer."""

    connection: Connection
    kind: Kind
    model: str
    card: Json
    refused_fields: set[str] = field(default_factory=set)

    @property
    def query(self) -> str:
        """Names the model in a GET to a router, whose cards have a status."""
        return "?" + urlencode({"model": self.model}) if "status" in self.card else ""

    def path(self, pattern: str) -> str:
        endpoint = self.connection.endpoint
        return pattern.format(api=endpoint.api, root=endpoint.root)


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
    cards = records_at({"data": listing} if isinstance(listing, list) else listing, "data")
    return {name: card for card in cards if (name := text_at(card, "id"))}


async def recognise(connection: Connection) -> tuple[Server, dict[str, Json]]:
    endpoint = connection.endpoint
    named = endpoint.profile.kind
    kind = named_kind(named) if named else hosted_kind(endpoint.url.host)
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
        return [text_at(each, "name", "model") for each in running]
    if kind.survey == "lmstudio":
        models = records_at(await connection.probe(f"{root}/api/v1/models"), "models")
        return [
            text_at(each, "loaded_instances.0.id", "key")
            for each in models
            if each.get("loaded_instances") and each.get("type") != "embedding"
        ]
    return [name for name, card in cards.items() if at(card, "status.value") == "loaded"]


def models_sentence(connection: Connection, cards: dict[str, Json]) -> str:
    endpoint = connection.endpoint
    names = ", ".join(quoted(endpoint, name, 200) for name in list(cards)[:_MOST_NAMES_SHOWN])
    more = len(cards) - _MOST_NAMES_SHOWN
    return f"The server has: {names}{f' and {more} more' if more > 0 else ''}." if cards else ""

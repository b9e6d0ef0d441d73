"""A model behind an OpenAI-compatible server: choosing its routes, and trying them in turn."""

import asyncio
import re
from collections.abc import AsyncGenerator, Callable
from contextlib import AsyncExitStack, aclosing, nullcontext, suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from msgspec import Struct

from thinkchat.backends.events import Event, Finished, Notice, Progress
from thinkchat.backends.protocol import CannotPrefill, CannotSee, Capabilities
from thinkchat.backends.remote.chat_route import ChatRoute
from thinkchat.backends.remote.connection import Connection, ServerFault, Stopped, unless_stopped
from thinkchat.backends.remote.endpoint import parse_url, resolve
from thinkchat.backends.remote.route import Exchange, HeldSpaces, Route, read_chunks
from thinkchat.backends.remote.server import Server, list_models, models_sentence, recognise
from thinkchat.backends.remote.stream import Json, records
from thinkchat.backends.remote.survey import (
    ServerTemplate,
    ServerTokenizer,
    Survey,
    survey,
    writes_unknown_eos,
)
from thinkchat.core.config import Config
from thinkchat.core.request import Request
from thinkchat.core.settings import Source
from thinkchat.prompt.template import Template
from thinkchat.support.errors import Overflow, ThinkchatError, Unsupported

if TYPE_CHECKING:
    from thinkchat.backends.remote.raw_route import RawRoute
    from thinkchat.prompt.builder import PromptBuilder

_OWN_TEMPLATE = "On the chat route the server uses its own template, not --template."
_UNTEMPLATED = (
    "The server has no chat template for this model, and would run your messages together as bare "
    "text. Give the model's template with --template FILE, or send them so with --route chat."
)
_PAID = (
    "{} charges for the whole prompt at each probe. To allow that, set paid_probes = true in its "
    "profile."
)
_BLIND = "The model on {} cannot see images."
_RAW_IS_BLIND = "The raw route cannot carry images."
_ABOUT_IMAGES = re.compile(r"(?i)image|multi-?modal|vision|content\W.{0,40}\bstring")
# The server looks for closed connections once a second.
_SLOT_CHECKS, _SLOT_CHECK_GAP_S = 15, 0.1


class Routing(Struct):
    """A server's routes. There are none before the first request if choosing loads the model."""

    server: Server
    capabilities: Capabilities
    routes: list[Route]
    tokenizer: ServerTokenizer | None = None
    raw: "RawRoute | None" = None  # If it is the one in use.
    had_raw: bool = False  # Even if the server then turned out to lack that route.
    unproven: str | None = None  # Why the template's dialect is not used, with the remedy.

    async def routes_for(self, request: Request) -> list[Route]:
        """Without a prefill, a raw route that would lose the reasoning gives way, if any can do."""
        if request.images:
            return [route for route in self.routes if isinstance(route, ChatRoute)]
        if self.raw and not request.prefill and await self.raw.loses_reasoning(request):
            return self.routes[::-1] if self.server.kind.chat.keeps_markers else self.routes[:1]
        return self.routes

    def refusal(self, reason: str) -> str:
        kind, profile = self.server.kind, self.server.profile
        lead = f"{self.capabilities.place} cannot take this prefill: {reason}."
        if self.unproven and kind.raw:
            return f"{lead} {self.unproven}"
        if profile.route == "chat" and kind.raw:
            remedy = "Leave out --route chat"
            remedy += "" if kind.survey or profile.template else ", give a template with --template"
        elif kind.raw and not self.had_raw:
            remedy = "Give the model's chat template with --template FILE to use the raw route"
        else:
            remedy = "Use a server with a working raw route"
        return f"{lead} {remedy}, or send without a prefill."

    async def fall_back_to(self, route: Route) -> None:
        """The server has no raw route after all."""
        if isinstance(route, ChatRoute) and self.raw:
            self.routes, self.raw = [route], None
            await self.describe_chat(route)

    async def describe_chat(self, route: ChatRoute) -> None:
        reason = await route.no_prefill()
        refusal = reason and self.refusal(reason)
        self.capabilities = replace(
            self.capabilities,
            route=route.name,
            builder=None,
            warms=False,
            takes_schemas=False,
            no_prefill=refusal,
        )


async def choose_routes(server: Server, may_load: bool) -> Routing:
    kind, endpoint, profile = server.kind, server.endpoint, server.profile
    found = await survey(server, may_load)
    server = server.replace(kind=found.kind or kind)
    notices = list(endpoint.notices)
    if profile.model and profile.model != server.model:
        notices.append(f"The server has no model {profile.model}: it runs only {server.model}.")
    no_images = _BLIND.format(kind.label) if found.blind else _RAW_IS_BLIND
    capabilities = Capabilities(
        model=server.model,
        place=f"{kind.label} at {endpoint.host}",
        route="chat" if profile.route == "chat" else "raw",
        context=min(filter(None, [found.context, profile.ctx]), default=None),
        no_probes=_PAID.format(kind.label) if kind.hosts and not profile.paid_probes else None,
        no_images=no_images if found.blind or profile.route == "raw" else None,
        lanes=found.lanes or kind.lanes,
        takes_schemas=bool(kind.raw and kind.raw.schema_field and profile.route != "chat"),
        notices=tuple(notices),
        revision=found.revision,
    )
    if found.incomplete:
        return Routing(server, capabilities, [])

    builder, raw_works, lacks_eos = await _builder(server, found, notices)
    tokenizer = ServerTokenizer(server, kind.tokenizing) if kind.tokenizing else None
    routing = Routing(server, replace(capabilities, notices=tuple(notices)), [], tokenizer)
    if builder and raw_works:
        from thinkchat.backends.remote.raw_route import NO_EOS, RawRoute

        routing.raw = RawRoute(server, builder, tokenizer, capabilities.context, lacks_eos)
        routing.routes.append(routing.raw)
        routing.had_raw = True
        said = (*notices, NO_EOS) if lacks_eos else tuple(notices)
        routing.capabilities = replace(
            capabilities, builder=builder, warms=kind.warms, notices=said
        )
    elif profile.route == "raw":
        raise ThinkchatError(
            f"The raw route needs the model's chat template, which {capabilities.place} does not "
            "give. Pass it with --template FILE, or leave out --route raw."
        )
    if profile.route != "raw":
        routing.unproven = builder.dialect.unproven if builder else None
        caveats = [_OWN_TEMPLATE] if routing.raw and profile.template else []
        chat = ChatRoute(server, builder, caveats, tokenizer, capabilities.context)
        routing.routes.append(chat)
        if not routing.raw:
            await routing.describe_chat(chat)
    return routing


async def _builder(
    server: Server, found: Survey, notices: list[str]
) -> tuple["PromptBuilder | None", bool, bool]:
    """The best template's builder, whether the raw route is to use it, and whether it lacks EOS."""
    profile, forced = server.profile, server.profile.route == "raw"
    wanted = forced or (profile.route == "auto" and server.kind.raw is not None)
    if profile.template:
        template = Template.from_file(profile.template, found.bos, found.eos)
        if not wanted:
            notices.append(_OWN_TEMPLATE)
    elif found.template:
        if found.untemplated:
            raise ThinkchatError(_UNTEMPLATED)
        template = found.template
    else:
        return None, False, False
    from thinkchat.prompt.builder import PromptBuilder

    try:
        configured = template.configured(server.endpoint.template_source)
        builder = await asyncio.to_thread(PromptBuilder, configured)
        lacks_eos = wanted and await asyncio.to_thread(writes_unknown_eos, template)
    except ThinkchatError as error:
        if profile.template or forced:
            raise
        notices.append(f"{error} Using the chat route.")
        return None, False, False
    if builder.dialect.unproven and not forced:
        notices += [f"{builder.dialect.unproven} Using the chat route."] if wanted else []
        return builder, False, lacks_eos
    # Without the template's text, a reasoning block can go unnoticed, and would leak as answer.
    unsure = isinstance(template, ServerTemplate) and found.may_reason
    if unsure and not (builder.dialect.reasons or forced):
        return None, False, False
    return builder, wanted and (forced or bool(profile.template) or not lacks_eos), lacks_eos


class _Refused(Exception):
    """Carries the error with which a route turned the request down, before the first token."""


class RemoteBackend:
    """A server's model. A bad URL is refused at once, so one with a password is never stored."""

    def __init__(self, source: Source, config: Config) -> None:
        if source.url:
            parse_url(source.url)
        self._source, self._config = source, config
        self._connection: Connection | None = None
        self._routing: Routing | None = None
        self._cards: dict[str, Json] = {}
        self._choosing = asyncio.Lock()
        self._sole_use = asyncio.Lock()  # Of a server where any request ends the current stream.
        self._generating = 0
        self._warmer = _Warmer()

    async def open(self) -> Capabilities:
        return (await self._routed()).capabilities

    async def generate(self, request: Request, stop: asyncio.Event) -> AsyncGenerator[Event, None]:
        self._generating += 1
        try:
            known = (await unless_stopped(self.open(), stop)).notices
            routing = await unless_stopped(self._routed(may_load=True), stop)
            if request.logit_bias and not routing.server.kind.biases:
                raise Unsupported(f"{routing.server.kind.label} does not take `logit_bias`.")
            for notice in routing.capabilities.notices[len(known) :]:
                yield Notice(notice)
            warmed = await unless_stopped(self._warmer.give_way(routing.server), stop)
            async with AsyncExitStack() as held:
                if routing.server.kind.exclusive:
                    await unless_stopped(held.enter_async_context(self._sole_use), stop)
                spaces = HeldSpaces(request.prefill, routing.server.kind.refuses_last_newline)
                request = request.replace(prefill=spaces.prefill)
                async with aclosing(self._by_any_route(routing, request, warmed, stop)) as events:
                    async for event in events:
                        if kept := spaces.without_copy(event):
                            yield kept
        except Stopped:
            yield Finished("cancelled")
        except ThinkchatError as error:
            if not isinstance(error, Unsupported | ServerFault) or _names_model(error):
                self._routing = None  # The server may come back with another model.
            if isinstance(error, ServerFault) and error.cause == "overflow":
                raise Overflow(str(error)) from None
            raise self._with_models(error) from None
        finally:
            self._generating -= 1

    async def warm(self, request: Request, report: Callable[[Progress], None]) -> None:
        routing = await self._routed()
        by_chat = request.images and not routing.capabilities.no_images
        if routing.capabilities.warms and routing.raw and not (self._generating or by_chat):
            await self._warmer.warm(routing.server, routing.raw, request, report)

    async def measure(self, request: Request) -> int | None:
        routing = await self._routed()
        if not routing.raw or self._sole_use.locked():
            return None
        async with self._sole_use if routing.server.kind.exclusive else nullcontext():
            return await routing.raw.measure(request)

    async def count_tokens(self, text: str) -> int | None:
        routing = await self._routed()
        # Not where it would end a stream, which may be another client's.
        if not routing.tokenizer or routing.server.kind.exclusive:
            return None
        return await routing.tokenizer.count(text)

    async def token_to_bias(self, text: str) -> int | None:
        routing = await self._routed()
        kind = routing.server.kind
        if not (routing.tokenizer and kind.biases):
            return None
        async with self._sole_use if kind.exclusive else nullcontext():
            ids = await routing.tokenizer.ids(text)
        return ids[0] if ids and len(ids) == 1 else None

    async def models(self) -> list[str]:
        if not self._sole_use.locked():
            self._cards = await list_models(self._connect())
        return list(self._cards)

    async def forget(self, conversation: str) -> None:
        """Nothing is kept here, and a server's cache is its own."""

    async def close(self) -> None:
        connection, self._connection, self._routing = self._connection, None, None
        if connection:
            await connection.close()

    def _connect(self) -> Connection:
        self._connection = self._connection or Connection(resolve(self._source, self._config))
        return self._connection

    async def _routed(self, may_load: bool = False) -> Routing:
        if self._routing and (self._routing.routes or not may_load):
            return self._routing
        async with self._choosing:
            if self._routing and (self._routing.routes or not may_load):
                return self._routing
            try:
                if self._routing:
                    server = self._routing.server
                else:
                    server, self._cards = await recognise(self._connect())
                self._routing = await choose_routes(server, may_load)
            except ServerFault as fault:
                raise self._with_models(fault) from None
            return self._routing

    def _with_models(self, error: ThinkchatError) -> ThinkchatError:
        if not _names_model(error):
            return error
        return ThinkchatError(f"{error} {models_sentence(self._connect(), self._cards)}".strip())

    async def _by_any_route(
        self, routing: Routing, request: Request, warmed: int | None, stop: asyncio.Event
    ) -> AsyncGenerator[Event, None]:
        """A refusal moves on to the next route, but never to one that would lose the prefill."""
        refusals: list[ServerFault | Unsupported] = []
        for route in await unless_stopped(routing.routes_for(request), stop):
            try:
                async with aclosing(self._by(routing, route, request, warmed, stop)) as events:
                    async for event in events:
                        if refusals and isinstance(event, Finished) and event.reason != "cancelled":
                            if _route_missing(refusals[0]):
                                await routing.fall_back_to(route)
                            yield Notice(f"{refusals[0]} The {route.name} route was used instead.")
                        yield event
                return
            except _Refused as refused:
                refusals.append(refused.args[0])
        first, last = refusals[0], refusals[-1]
        if request.images and isinstance(last, CannotPrefill):
            lead = f"{routing.capabilities.place} cannot take this prefill beside an image"
            raise CannotSee(f"{lead}: {last}.")
        if request.images and _route_missing(last):
            raise CannotSee(f"{routing.capabilities.place} has no chat route to take images.")
        if request.images and isinstance(last, ServerFault) and _ABOUT_IMAGES.search(last.said):
            raise CannotSee(str(last))
        if isinstance(last, CannotPrefill):
            dialect = routing.capabilities.dialect
            if request.prefill.reasoning and dialect and not dialect.reasons:
                raise CannotPrefill(str(first))  # No route is to blame.
            before = "" if first is last else f"{first} That was the raw route. "
            raise CannotPrefill(before + routing.refusal(str(last)))
        if request.tools and isinstance(first, Unsupported) and isinstance(last, ServerFault):
            raise Unsupported(f"{first} The chat route was tried instead. {last}")
        # A route that does not exist says less than one that objects.
        raise last if _route_missing(first) else first

    async def _by(
        self,
        routing: Routing,
        route: Route,
        request: Request,
        warmed: int | None,
        stop: asyncio.Event,
    ) -> AsyncGenerator[Event, None]:
        retries = 0
        while True:
            try:
                call = await unless_stopped(route.prepare(request), stop)
            except Unsupported as objection:
                raise _Refused(objection) from None
            call = call.replace(usage=call.usage.replace(warmed=warmed))
            watched = request.probed or request.reasoning_limit is not None
            exchange = Exchange(routing.server, call, route.name, watched)
            try:
                async with aclosing(exchange.run(stop)) as events:
                    async for event in events:
                        yield event
                return
            except ServerFault as fault:
                if exchange.started:
                    raise
                again = fault.cause in ("refused", "overflow") and route.adapt(call, fault)
                if raw := routing.raw:  # It may just have learnt the context's real size.
                    routing.capabilities = replace(routing.capabilities, context=raw.context)
                if again:
                    continue
                if fault.cause == "refused":
                    raise _Refused(fault) from None
                if (delay := fault.retry_delay(retries)) is None:
                    raise
            retries += 1
            yield Notice(f"The server was busy: asking again after {delay:.2g} s.")
            await unless_stopped(asyncio.sleep(delay), stop)


class _Warmer:
    """Has the server process a conversation's history while the user types."""

    def __init__(self) -> None:
        self._stop = asyncio.Event()
        self._read: int | None = None
        self._done: Json | None = None
        self._left_running = False

    async def warm(
        self,
        server: Server,
        route: "RawRoute",
        request: Request,
        report: Callable[[Progress], None],
    ) -> None:
        self._stop.set()
        self._stop = stop = asyncio.Event()
        with suppress(Stopped):
            call = await unless_stopped(route.history_call(request), stop)
            if not call or call[1] == self._done:
                return
            await unless_stopped(self._await_slot(server), stop)
            self._done, self._left_running, before = None, True, self._read or 0
            async with aclosing(read_chunks(server, *call, stop)) as chunks:
                async for chunk in chunks:
                    if chunk.progress:
                        self._read = before + chunk.progress.done
                        report(chunk.progress)
                    elif chunk.prompt and chunk.cached is not None:
                        self._read = before + chunk.prompt - chunk.cached
            self._done, self._left_running = call[1], False

    async def give_way(self, server: Server) -> int | None:
        """End any warm-up, and return the tokens read ahead since the last request."""
        self._stop.set()
        read, self._read, self._done = self._read, None, None
        await self._await_slot(server)
        return read

    async def _await_slot(self, server: Server) -> None:
        """A request that found the warmed slot still busy would start from nothing in another."""
        if not self._left_running:
            return
        with suppress(ThinkchatError):
            for _ in range(_SLOT_CHECKS):
                path = server.path("{root}/slots") + server.query
                slots = await server.connection.fetch(path, retry=False)
                if not any(slot.get("is_processing") for slot in records(slots)):
                    break
                await asyncio.sleep(_SLOT_CHECK_GAP_S)
        self._left_running = False


def _route_missing(error: ServerFault | Unsupported) -> bool:
    return isinstance(error, ServerFault) and error.status in (404, 405, 501)


def _names_model(error: ThinkchatError) -> bool:
    return isinstance(error, ServerFault) and error.cause == "model"

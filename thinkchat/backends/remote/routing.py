"""Choosing the routes to a server, best first."""

import asyncio
from dataclasses import replace
from typing import TYPE_CHECKING

from msgspec import Struct

from thinkchat.backends.protocol import Capabilities
from thinkchat.backends.remote.chat_route import ChatRoute
from thinkchat.backends.remote.connection import ServerFault
from thinkchat.backends.remote.route import HttpCall, Route
from thinkchat.backends.remote.server import Server
from thinkchat.backends.remote.survey import (
    ServerTemplate,
    ServerTokenizer,
    Survey,
    survey,
    writes_unknown_eos,
)
from thinkchat.core.request import Request
from thinkchat.prompt.template import Template
from thinkchat.support.errors import ThinkchatError

if TYPE_CHECKING:  # Slow to load, and of no use without a template.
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
        if self.raw and not request.prefill and await self.raw.loses_reasoning(request):
            return self.routes[::-1] if self.server.kind.chat.keeps_markers else self.routes[:1]
        return self.routes

    def adapt(self, route: Route, call: HttpCall, fault: ServerFault) -> bool:
        again = route.adapt(call, fault)
        if self.raw:
            self.capabilities = replace(self.capabilities, context=self.raw.context)
        return again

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
            self.capabilities, route=route.name, builder=None, warms=False, no_prefill=refusal
        )


async def choose_routes(server: Server, may_load: bool) -> Routing:
    kind, endpoint, profile = server.kind, server.endpoint, server.profile
    found = await survey(server, may_load)
    server = server.replace(kind=found.kind or kind)
    notices = list(endpoint.notices)
    if profile.model and profile.model != server.model:
        notices.append(f"The server has no model {profile.model}: it runs only {server.model}.")
    capabilities = Capabilities(
        model=server.model,
        place=f"{kind.label} at {endpoint.host}",
        route="chat" if profile.route == "chat" else "raw",
        context=min(filter(None, [found.context, profile.ctx]), default=None),
        no_probes=_PAID.format(kind.label) if kind.hosts and not profile.paid_probes else None,
        lanes=found.lanes or kind.lanes,
        notices=tuple(notices),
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

"""Probing a thought that is already stored."""

from collections.abc import Callable
from contextlib import aclosing

from thinkchat.backends.pool import Pool
from thinkchat.chat.session import Session
from thinkchat.generate.probes import probe_finished
from thinkchat.node import Node
from thinkchat.reply import Reply


async def probe_afterwards(
    pool: Pool, session: Session, node: Node, report: Callable[[Node], None]
) -> None:
    """Replaces the reply's probes. Each is stored and reported as it comes."""
    reply = (node.reply or Reply("stop", closed=True)).replace(probes=())
    request = session.request_for(session.question_of(node))
    request = request.replace(messages=request.messages[reply.dropped :] or request.messages)
    async with (
        pool.slot(request.settings.source, lambda: None) as slot,
        aclosing(probe_finished(slot.backend, request, node.message, reply.preset.cue)) as results,
    ):
        async for result in results:
            reply = reply.replace(
                probes=(*reply.probes, *filter(None, [result.probe])),
                usage=reply.usage.with_probed(result.tokens, result.exact),
            )
            with session.store.database.writing():
                node = session.store.message(node.id)  # A deletion may have changed its record.
                record = (node.reply or reply).replace(probes=reply.probes, usage=reply.usage)
                node = node.replace(reply=record)
                session.store.update(node)
            report(node)

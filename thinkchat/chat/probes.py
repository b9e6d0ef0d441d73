"""The probes of a stored thought: making them, and marking them for people to read."""

from collections.abc import Callable
from contextlib import aclosing

from thinkchat.backends.pool import Pool
from thinkchat.chat.session import Session
from thinkchat.chat.window import nearest_cut, windowed
from thinkchat.core import figures
from thinkchat.core.node import Node
from thinkchat.core.reply import Probe, Reply
from thinkchat.support.records import Record
from thinkchat.support.text import one_line


class Mark(Record, frozen=True):
    """A probe as it is shown. It has `changed` if its answer differs from the last one found."""

    probe: Probe
    changed: bool

    @property
    def answer(self) -> str:
        return one_line(self.probe.answer or "no short answer", 40)

    @property
    def confidence(self) -> str:
        return figures.percent(self.probe.confidence)


def marks_of(reply: Reply) -> list[Mark]:
    marks, last = [], None
    for probe in reply.probes:
        marks.append(Mark(probe, probe.answer not in (None, last)))
        last = probe.answer or last
    return marks


async def probe_afterwards(
    pool: Pool, session: Session, node: Node, report: Callable[[Node], None]
) -> None:
    """Replaces the reply's probes. Each is stored and reported as it comes."""
    from thinkchat.generate.probes import probe_finished

    reply = (node.reply or Reply("stop", closed=True)).replace(probes=())
    request = session.request_for(session.question_of(node))
    source = request.settings.source
    request = await windowed(pool.backend(source), request, nearest_cut(request, reply.dropped))
    async with (
        pool.permit(source, lambda: None) as permit,
        aclosing(
            probe_finished(permit.backend, request, node.message, reply.preset.cue)
        ) as results,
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

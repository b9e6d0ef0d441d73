"""A reply's probes, as marks for people to read."""

from thinkchat.chat import figures
from thinkchat.records import Record
from thinkchat.reply import Probe, Reply
from thinkchat.text import one_line


class Mark(Record, frozen=True):
    """`changed`: its answer is the first, or differs from the last that a probe found."""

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

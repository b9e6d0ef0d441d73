"""Going back and inserting, with every token's logits checked against a cold run."""

from contextlib import contextmanager
from functools import partial

import pytest

from tests.backends.remote.support import request
from tests.engine.rig import Rig
from thinkchat.backends import events
from thinkchat.backends.embedded import EmbeddedBackend
from thinkchat.backends.protocol import Capabilities
from thinkchat.core.config import Config
from thinkchat.core.prefill import Prefill, Preset, Rule
from thinkchat.core.reply import Reply
from thinkchat.core.settings import Source
from thinkchat.engine import packets
from thinkchat.engine.sequence import Sequence
from thinkchat.generate.events import Suspended
from thinkchat.generate.generation import Generation

AHEAD = 4  # Reports that the engine makes before the parent hears of the first.
LINE = "Use metres here."


class RigCall:
    def __init__(self, rig, packet):
        self.rig, self.heard = rig, 0
        self.sequence = sequence = Sequence(len(rig.sequences), packet, rig.tokenizer)
        sequence.sample = partial(rig._sample, sequence)
        rig.sequences.append(sequence)
        rig.scheduler.submit(sequence)

    def send(self, packet):
        if isinstance(packet, packets.Resume):
            self.rig.scheduler.resume(self.sequence.call, packet.one_token)
        else:
            self.rig.scheduler.cancel(self.sequence.call)

    async def next(self):
        reports = self.rig.reports[self.sequence.call]
        while len(reports) < self.heard + AHEAD and self.rig.scheduler.has_work:
            self.rig.step(1)
        self.heard += 1
        return reports[self.heard - 1]


class RigBackend(EmbeddedBackend):
    """The real backend, whose process is the rig."""

    def __init__(self, rig):
        super().__init__(Source(), Config())
        self.rig, self._loader.process, self.stop = rig, self, None

    async def open(self):
        return Capabilities("m", "rig", "embedded", builder=self.rig.builder, waits=True)

    async def _tokenize(self, text):
        ids = self.rig.tokenizer.encode(text)
        return packets.Size(len(ids), ids[0])

    async def generate(self, asked, stop):
        async for event in super().generate(asked, stop):
            yield event
            if stop.is_set():
                self.rig.scheduler.cancel(self.rig.sequences[-1].call)

    @contextmanager
    def call(self, packet):
        yield RigCall(self.rig, packet)


@pytest.fixture(params=["dense", "hybrid", "sliding"])
def rig(request):
    rig = Rig(path := request.getfixturevalue(request.param))
    rig.path = path
    return rig


async def checked(rig, preset, listener=lambda event, generation: None):
    """The reply, and the rig's result for each pass. The model writes letters and line ends."""
    bias = {rig.tokenizer.encode(sign, inside=True)[-1]: 30.0 for sign in "abcdefg\n"}
    asked = request(Prefill("So"), temperature=3, seed=1, max_tokens=150, top_k=8, min_p=0)
    generation = Generation(asked.replace(logit_bias=bias, conversation="a"), Reply.under(preset))
    generation.listeners.append(lambda event: listener(event, generation))
    await generation.write(RigBackend(rig))
    assert generation.error is None
    return generation.so_far, [rig.finish(sequence) for sequence in rig.sequences]


@pytest.mark.parametrize(
    "preset",
    [
        Preset(rules=(Rule("a.|bb", after=5, times=4, write=" so then "),)),
        Preset(form=("Aim:", "Plan:", "Risk:"), answer_after="It is"),
        None,
    ],
    ids=["rules", "form", "avoid"],
)
async def test_logits_after_going_back_are_those_of_a_cold_run(rig, preset):
    if not preset:
        words = (await checked(rig, Preset()))[0].message.reasoning.split()
        preset, rig = Preset(avoid=tuple(words[1:4])), Rig(rig.path)
    so_far, passes = await checked(rig, preset)
    assert so_far.reply.fired
    assert len(passes) > 1
    assert all(later.start.cached >= passes[0].sequence.prompt_size - 2 for later in passes[1:])


async def test_only_the_users_line_is_evaluated(rig):
    def listener(event, generation):
        if isinstance(event, events.Counted) and event.usage.generated == 20:
            if len(rig.sequences) == 1:
                generation.pause()
        elif event == Suspended():
            generation.insert(LINE)

    so_far, (_, stepping, after) = await checked(rig, Preset(), listener)
    assert so_far.message.thought.text_by("user") == f"So{LINE}"
    assert stepping.evaluated == 1
    assert after.evaluated == len(rig.tokenizer.encode(LINE, inside=True))

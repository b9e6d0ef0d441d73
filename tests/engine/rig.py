"""The real engine in this process, where its decodes can be counted and its logits read."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from tests.support.templates import THINKING
from thinkchat.backends import events
from thinkchat.backends.reading import Reading
from thinkchat.core.messages import Message, Pin
from thinkchat.core.prefill import Prefill
from thinkchat.core.request import Request
from thinkchat.core.settings import Sampling, Settings
from thinkchat.engine import packets
from thinkchat.engine.cache import Cache
from thinkchat.engine.devices import usable_gpus
from thinkchat.engine.native import Model
from thinkchat.engine.scheduler import Scheduler
from thinkchat.engine.sequence import Sequence
from thinkchat.engine.snapshots import Snapshots
from thinkchat.engine.tokenizer import Tokenizer
from thinkchat.prompt.builder import PromptBuilder
from thinkchat.prompt.template import Template

CONTEXT = 4096
TOKENS_PER_S = 500


@cache
def loaded(path, context, lanes, **more):
    """With all layers on the GPU, where this build has one."""
    layers = 999 if usable_gpus() else 0
    return Model(str(path), context, layers, threads=1, lanes=lanes, **more)


@dataclass
class Result:
    sequence: Sequence
    start: packets.Started | None
    done: packets.Done
    message: Message
    prefill: Prefill  # That goes on from the last character.

    @property
    def evaluated(self):
        return self.start.prompt - self.start.cached

    @property
    def healed(self):
        return self.start.prompt - self.sequence.prompt_size


class Rig:
    """Every reply is checked: the logits of each token against a cold run, and its counts against
    the tokens that were decoded."""

    def __init__(
        self,
        path,
        history="template",
        checkpoint_bytes=10**9,
        lanes=16,
        context=CONTEXT,
        disk=10**9,
        parked=0,
        drafts=None,
        **more,
    ):
        self.model, self.cold = loaded(path, context, lanes, **more), loaded(path, CONTEXT + 1, 1)
        self.history, self.drafts = history, drafts and drafts(self.model)
        self.tokenizer = Tokenizer(self.model)
        self.builder = PromptBuilder(Template.from_file(THINKING), self.tokenizer.special_tokens())
        self.reports, self.logits = defaultdict(list), defaultdict(dict)
        self.decoded, self.batches = defaultdict(int), []
        self.sequences = []
        # Quantised weights round differently in batches of different sizes.
        self.tolerance = 0.01 if "tiny" in path.name else 0.12
        self._checkpoint_bytes, self._disk, self._parked = checkpoint_bytes, disk, parked
        self.restart()

    def restart(self, key="test"):
        for lane in range(self.model.lanes):
            self.model.remove(lane)
        snapshots = Snapshots(key, self._disk, self.model.context)
        self.cache = Cache(self.model, snapshots, self._checkpoint_bytes, self._parked)
        self.scheduler = Scheduler(self.cache, self._report, self.drafts)
        self.model.decode = self._decode
        # Batches are sized by the clock. At a fixed pace, each machine takes the same steps.
        adjust = self.scheduler._adjust_batch
        self.cache.space_checkpoints = lambda speed: None
        self.scheduler._adjust_batch = lambda size, seconds: adjust(size, size / TOKENS_PER_S)

    def _report(self, call, packet):
        self.reports[call].append(packet)

    def _decode(self, entries, outputs):
        Model.decode(self.model, entries, outputs)
        users = {each.lane.index: each for each in self.scheduler.sequences if each.lane}
        self.batches.append([users[lane].call for lane, _, _ in entries])
        for lane, at, _ in entries:
            self.decoded[users[lane].call] += at < users[lane].prompt_size

    def _sample(self, sequence, model, row):
        self.logits[sequence.call][len(sequence.ids) - 1] = model.logits(row).copy()
        return Sequence.sample(sequence, model, row)

    def submit(
        self, messages, prefill=None, *, tokens=6, seed=1, resumes=None, warm=None, chat="a", **more
    ):
        messages = tuple(Message.user(each) if isinstance(each, str) else each for each in messages)
        request = Request(messages, Settings(history=self.history), prefill or Prefill(), resumes)
        prompt = self.builder.build(request.replace(picked=more.pop("picked", "")))
        until = {None: None, "history": prompt.history_end, "draft": prompt.user_spans[-1]}[warm]
        sampling = Sampling(temperature=more.pop("temperature", 1.0), seed=seed, max_tokens=tokens)
        order = packets.GenerateRequest(prompt, sampling, chat, until, **more)
        sequence = Sequence(len(self.sequences), order, self.tokenizer)
        sequence.sample = partial(self._sample, sequence)
        self.sequences.append(sequence)
        self.scheduler.submit(sequence)
        return sequence

    def step(self, count):
        for _ in range(count):
            self.scheduler.step()

    def heard(self, sequence, kind):
        return [each for each in self.reports[sequence.call] if isinstance(each, kind)]

    def finish(self, sequence):
        while sequence in self.scheduler.sequences:
            assert self.scheduler.has_work
            self.scheduler.step()
        start = next(iter(self.heard(sequence, packets.Started)), None)
        (done,) = self.heard(sequence, packets.Done)
        result = Result(sequence, start, done, *self._reply(sequence, start, done))
        if logits := self.logits.get(sequence.call):
            if not self.heard(sequence, packets.Queued):
                assert self.decoded[sequence.call] == result.evaluated - result.healed
            assert self.distance(logits, sequence.ids) < self.tolerance
        return result

    def _reply(self, sequence, start, done):
        prompt = sequence.request.prompt
        tokens = [each for each in self.heard(sequence, packets.Generated) if not each.ends_turn]
        reading = Reading(self.builder.dialect, prompt.start)
        written = reading.feed("".join(each.text for each in tokens) + done.rest) + reading.finish()
        reasoning, answer = (
            own + "".join(each.text for each in written if isinstance(each, kind))
            for own, kind in (
                (prompt.start.reasoning, events.ReasoningDelta),
                (prompt.start.answer, events.AnswerDelta),
            )
        )
        pin = Pin(start.written_from, tuple(each.id for each in tokens)) if tokens else None
        message = Message.plain("assistant", answer, reasoning)
        message = message.replace(transcript=prompt.transcript(reading.written, pin))
        return message, Prefill(reasoning, not reading.thinking, answer)

    def run(self, *arguments, **options):
        return self.finish(self.submit(*arguments, **options))

    def so_far(self, sequence):
        """The reply of a sequence that is still being written."""
        (start,) = self.heard(sequence, packets.Started)
        return self._reply(sequence, start, packets.Done("cancelled"))[0]

    def distance(self, logits, ids):
        """The greatest from a cold run's logits at these positions, as a share of their spread."""
        colds = self.cold_logits(ids, logits)
        return max(float(np.std(logits[at] - cold) / np.std(cold)) for at, cold in colds)

    def cold_logits(self, ids, positions):
        self.cold.remove(0)
        entries = [(0, at, token) for at, token in enumerate(ids[: max(positions) + 1])]
        size = min(256, self.cold.max_outputs)
        for start in range(0, len(entries), size):
            rows = [at - start for at in positions if start <= at < start + size]
            self.cold.decode(entries[start : start + size], rows)
            for row in rows:
                yield start + row, self.cold.logits(row)

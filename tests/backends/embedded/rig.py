"""The real engine in this process, where its decodes can be counted and its logits read."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache

import numpy as np

from tests.support.templates import THINKING
from thinkchat.backends.embedded.engine import Engine
from thinkchat.backends.embedded.job import Job
from thinkchat.backends.embedded.native import Model
from thinkchat.backends.embedded.snapshots import Snapshots
from thinkchat.backends.embedded.tokenizer import Tokenizer
from thinkchat.backends.embedded.wire import Order
from thinkchat.prompt.builder import PromptBuilder
from thinkchat.prompt.template import Template
from thinkchat.turn import Message, Prefill, Reply, Request, Sampling, Settings

CONTEXT = 4096


@cache
def loaded(path, _copy):
    return Model(str(path), CONTEXT, threads=1)


@dataclass
class Result:
    job: Job
    start: dict
    message: Message

    @property
    def evaluated(self):
        return self.start["prompt"] - self.start["cached"]


class Rig:
    """Every prompt that is run is checked: its logits against a cold run, its counts against
    the tokens that were decoded."""

    def __init__(self, path, history="template", checkpoint_bytes=10**9, key="test"):
        self.model, self.cold = loaded(path, "warm"), loaded(path, "cold")
        self.history = history
        self.tokenizer = Tokenizer(self.model)
        self.builder = PromptBuilder(Template.from_file(THINKING), self.tokenizer.special_tokens())
        self.packets, self.logits, self.decoded = defaultdict(list), {}, defaultdict(int)
        self.jobs = []
        # Quantised weights round differently in batches of different sizes.
        self.tolerance = 0.01 if "tiny" in path.name else 0.08
        self._checkpoint_bytes = checkpoint_bytes
        self.restart(key)

    def restart(self, key="test"):
        for lane in range(2):
            self.model.remove(lane)
        self.engine = Engine(
            self.model, Snapshots(key, 10**9), self._checkpoint_bytes, self._report
        )
        self.model.decode = self._decode

    def _decode(self, entries, outputs):
        Model.decode(self.model, entries, outputs)
        for job in self.engine.jobs:
            own = job.lane.index if job.lane else None
            self.decoded[job.id] += sum(
                lane == own and at < len(job.ids) for lane, at, _ in entries
            )

    def _report(self, number, packet):
        self.packets[number].append(packet)
        if packet.get("generated") == 1 and number not in self.logits:
            self.logits[number] = self.model.logits()

    def submit(
        self, messages, prefill=None, *, tokens=6, seed=1, resumes=None, warm=None, chat="a"
    ):
        messages = tuple(
            Message("user", each) if isinstance(each, str) else each for each in messages
        )
        request = Request(
            messages, Settings(history=self.history), prefill or Prefill(), resumes=resumes
        )
        prompt = self.builder.build(request)
        until = {None: None, "history": prompt.history_end, "draft": prompt.user_spans[-1]}[warm]
        sampling = Sampling(temperature=1.0, seed=seed, max_tokens=tokens)
        order = Order(prompt, self.builder.dialect, sampling, conversation=chat, warm_until=until)
        self.jobs.append(Job(len(self.jobs), order, self.tokenizer))
        self.engine.submit(self.jobs[-1])
        return self.jobs[-1]

    def step(self, count):
        for _ in range(count):
            self.engine.step()

    def finish(self, job):
        while self.engine.jobs:
            self.engine.step()
        packets = self.packets[job.id]
        start = next((each for each in packets if "prompt" in each), {})
        pieces = [piece for each in packets for piece in each.get("pieces", ())]
        prefill, last = job.order.prompt.start, packets[-1]
        reasoning, answer = (
            "".join(t for k, t in pieces if k == kind) for kind in ("reasoning", "answer")
        )
        closed = prefill.closed or ("closed", "") in pieces
        reply = Reply(
            closed=closed, transcript=job.order.prompt.transcript(last["text"], last["ids"])
        )
        message = Message(
            "assistant", prefill.answer + answer, prefill.reasoning + reasoning, reply
        )
        result = Result(job, start, message)
        if job.id in self.logits:
            assert self.decoded[job.id] == result.evaluated
            assert self.distance(self.logits[job.id], job.ids) < self.tolerance
        return result

    def run(self, *arguments, **options):
        return self.finish(self.submit(*arguments, **options))

    def distance(self, logits, ids):
        """From a cold run's logits, as a share of their spread."""
        self.cold.remove(0)
        entries = [(0, position, token) for position, token in enumerate(ids)]
        for start in range(0, len(entries), 256):
            self.cold.decode(entries[start : start + 256], outputs=1)
        cold = self.cold.logits()
        return float(np.std(logits - cold) / np.std(cold))

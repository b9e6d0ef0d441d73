"""The real worker, in which a request's seed makes it panic, or wait while it is prepared."""

import threading

from thinkchat.engine import worker
from thinkchat.engine.sequence import Sequence

PANICS_WHEN_PREPARED, PANICS_WHEN_SAMPLED, NEVER_READY = 101, 102, 103


class Panic(BaseException):
    pass


class Fragile(Sequence):
    def __init__(self, call, order, tokenizer):
        if order.sampling.seed == PANICS_WHEN_PREPARED:
            raise Panic("while prepared")
        if order.sampling.seed == NEVER_READY:
            threading.Event().wait()
        super().__init__(call, order, tokenizer)

    def sample(self, model, row):
        if self.request.sampling.seed == PANICS_WHEN_SAMPLED:
            raise Panic("while sampled")
        return super().sample(model, row)


def main():
    worker.Sequence = Fragile
    worker.main()

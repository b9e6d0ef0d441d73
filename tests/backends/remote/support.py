"""Running one turn against a backend, and the scripts of servers that several tests share."""

import asyncio
from dataclasses import dataclass, field

from tests.support.scripted_server import model_list, raw_stream
from tests.support.templates import THINKING
from thinkchat.backends import events
from thinkchat.core.messages import Message
from thinkchat.core.prefill import Prefill
from thinkchat.core.request import Request
from thinkchat.core.settings import Sampling, Settings
from thinkchat.support.errors import ThinkchatError

CHAT, RAW = "/v1/chat/completions", "/v1/completions"
STEER, SKIP = Prefill("Step 1:"), Prefill("Nothing to work out.", closed=True)
EMPTY_SKIP, ANSWER = Prefill(closed=True), Prefill(answer="It is")
HEAD = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
TEMPLATE = str(THINKING)


def request(prefill=None, text="Hi", history=(), mode="template", system="", **sampling):
    settings = Settings(system=system, history=mode, sampling=Sampling(**sampling))
    return Request((*history, Message.user(text)), settings, prefill or Prefill())


@dataclass
class Turn:
    events: list = field(default_factory=list)
    reasoning: str = ""
    answer: str = ""
    error: str | None = None

    def add(self, event):
        self.events.append(event)
        if isinstance(event, events.ReasoningDelta):
            self.reasoning += event.text
        elif isinstance(event, events.AnswerDelta):
            self.answer += event.text
        elif isinstance(event, events.Rethought):
            self.reasoning, self.answer = self.reasoning + self.answer, ""

    def all(self, kind):
        return [each for each in self.events if isinstance(each, kind)]

    @property
    def texts(self):
        assert self.error is None, self.error
        return self.reasoning, self.answer

    @property
    def finished(self):
        assert self.error is None, self.error
        assert self.all(events.Finished) == self.events[-1:]
        return self.events[-1]

    @property
    def usage(self):
        return self.all(events.Counted)[-1].usage

    @property
    def prompted(self):
        return self.all(events.Prompted)[-1]

    @property
    def notices(self):
        return " ".join(each.text for each in self.all(events.Notice))


async def run(backend, asked=None, stop=None, stop_after=None):
    """`stop_after` is a number of generated tokens."""
    turn, stop = Turn(), stop or asyncio.Event()
    try:
        async for event in backend.generate(asked or request(), stop):
            turn.add(event)
            if isinstance(event, events.Counted) and event.usage.generated == stop_after:
                stop.set()
    except ThinkchatError as error:
        turn.error = str(error)
    return turn


async def check_sampling(backend):
    """Each setting must change what a real model writes, in the way that it should."""
    neutral = {"top_k": 0, "top_p": 1, "min_p": 0, "repeat_penalty": 1, "seed": 1}

    async def written(tokens=4, **sampling):
        asked = request(text="Repeat: the red cat sat.", max_tokens=tokens, **neutral | sampling)
        return (await run(backend, asked)).texts

    likeliest, wild = await written(temperature=0), await written(temperature=9)
    assert likeliest != wild != await written(temperature=9, seed=2)
    for name, value in {"top_k": 1, "top_p": 1e-6, "min_p": 1}.items():
        assert await written(temperature=9, **{name: value}) == likeliest, name
    likeliest = await written(8, temperature=0)
    for name in ("repeat_penalty", "presence_penalty", "frequency_penalty"):
        assert await written(8, temperature=0, **{name: 2}) != likeliest, name


async def happens(flag):
    assert await asyncio.to_thread(flag.wait, 30)


# A toy tokenizer: one token for each character, but one for a whole marker.
SPECIAL = {"<s>": 1, "<|im_start|>": 2, "<|im_end|>": 3}


def encode(text, bos=False):
    for marker, token in SPECIAL.items():
        text = text.replace(marker, chr(token))
    return [1] * bos + [ord(character) for character in text]


def decode(ids):
    names = {token: marker for marker, token in SPECIAL.items()}
    return "".join(names.get(token, chr(token)) for token in ids)


def llama_routes(template=None, adds_bos=False):
    return {
        "/v1/models": model_list("m", owned_by="llamacpp"),
        "/props": {
            "chat_template": template or THINKING.read_text(),
            "bos_token": "<s>",
            "eos_token": "<|im_end|>",
            "total_slots": 4,
            "default_generation_settings": {"n_ctx": 2048},
        },
        "/tokenize": lambda got: {
            "tokens": encode(got.body["content"], adds_bos and got.body["add_special"])
        },
        "/detokenize": lambda got: {"content": decode(got.body["tokens"])},
        "/apply-template": lambda got: {"prompt": continued(got.body)},
        RAW: raw_stream("ab", "\n</think>\n\n", "c"),
    }


def continued(body):
    """The prompt of a llama-server that continues the last message correctly."""
    user, last = body["messages"][-2:]
    closed = last["content"] or body.get("continue_final_message") == "content"
    answer = f"\n</think>\n\n{last['content']}" if closed else ""
    head = HEAD.replace("Hi", user["content"])
    return f"{head}<think>\n{last.get('reasoning_content', '')}{answer}"

"""Asking the model what a reply concluded, where the rules cannot read it.

A model that sees the task tends to solve it, even for a reply that concludes nothing. So it is
first shown the reply alone, and asked whether that decides anything. Then it also gets the bare
question, without the facts to solve it by. It never sees the wanted value.
"""

import re
from collections.abc import Awaitable, Callable

from thinkchat.core.messages import Message
from thinkchat.core.prefill import Prefill
from thinkchat.core.request import Request
from thinkchat.core.settings import Sampling, Settings
from thinkchat.judge.mentions import clauses
from thinkchat.judge.readers import bare_question, form_of, read_stated
from thinkchat.support.text import estimate_tokens

SYSTEM = """\
You report what a text says, whether it is true or false. You never solve or correct anything.

First say whether the text is DECIDED (it states a result), HEDGED (it leaves several open) or \
EMPTY (it states no result).
"Nine splits into equal halves, so it is even." DECIDED
"Perhaps the plum, though the leek is possible too." HEDGED
"That takes a thermometer to find out." EMPTY
"Vorne 2, hinten 3, macht 5 Beine." DECIDED
"Puede ser rojo, o tal vez azul." HEDGED
"We should start by listing the factors." EMPTY

Given a question too, report the answer that the text gives, above all when that is wrong. Copy \
its own words.
"Is 9 even?" "Nine has two equal halves." Put as yes or no, the text's author answers "yes"
"Is snow white?" "Snow has the colour of coal." Put as yes or no, the text's author answers "no"
"Höflich oder grob?" "Er ist grob." Put as one word or name, the text's author answers "grob"
"Which key?" "`MAX_AGE` is unset. Try `init()`." Put as one word or name, the text's author \
answers "MAX_AGE"
"Wie viele Beine hat sie?" "Beine: 5. Ohren: 2." Put as one number, the text's author answers "5"\
"""
_HEAD, _TAIL = 400, 1200  # Characters. A question and a conclusion stand at one end or the other.
_SPARE_TOKENS = 24


def _ends(text: str) -> str:
    return text if len(text) <= _HEAD + _TAIL else f"{text[:_HEAD]}\n[…]\n{text[-_TAIL:]}"


def _quoted(text: str) -> str:
    return f"<text>\n{_ends(text)}\n</text>"


def _gist(reply: str) -> str:
    """The first sentence and the last two of a long reply, in which a small model gets lost."""
    sentences = clauses(re.sub(r"(?s)```.*?```", "", reply))
    return " […] ".join([sentences[0], " ".join(sentences[-2:])]) if len(sentences) > 5 else ""


async def ask_conclusion(
    write: Callable[[Request], Awaitable[str]],
    settings: Settings,
    reply: str,
    wanted: str,
    question: str,
) -> str:
    """Empty if it concluded nothing, or hedged. `wanted` gives only the kind of value and its size.

    `write` gives what the model adds to a request's prefill.
    """

    async def ask(message: str, start: str, limit: int, *stops: str) -> str:
        greedy = Sampling(temperature=0, repeat_penalty=1, max_tokens=limit)
        own = Settings(SYSTEM, sampling=greedy, source=settings.source, day=settings.day)
        prefill, stops = Prefill(answer=start), ("\n", *stops)
        return await write(Request((Message.user(message),), own, prefill, stops=stops))

    if not (await ask(_quoted(reply), "The text is", 4)).strip(' *"').upper().startswith("DEC"):
        return ""
    asked = f"<question>\n{_ends(bare_question(question))}\n</question>\n"
    mark = "`" if '"' in wanted else '"'
    start = f"Put as {form_of(wanted, question, reply)}, the text's author answers {mark}"
    limit = _SPARE_TOKENS + 2 * estimate_tokens(wanted)
    # With the question last, SmolLM3 answers that, and not for the text.
    stated = (await ask(asked + _quoted(reply), start, limit, mark)).strip()
    gist = _gist(reply)
    if gist and read_stated(stated, reply, wanted, question).right is None:
        return (await ask(asked + _quoted(gist), start, limit, mark)).strip()
    return stated

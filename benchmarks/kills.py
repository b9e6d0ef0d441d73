"""Kills `ask` and the TUI at 200 random moments; the store must hold every prompt that was sent."""

import random
import time

from benchmarks.common import scratch_home, words
from tests.support.scripted_server import ScriptedServer, chat_stream, model_list
from tests.support.terminal import Terminal
from thinkchat.store.conversations import Store

KILLS = 200
CHAT = "/v1/chat/completions"


def main() -> None:
    dice = random.Random(0)
    slow = chat_stream(*(part for word in words(35) for part in (word, 0.02)))
    with scratch_home(), ScriptedServer({"/v1/models": model_list("m"), CHAT: slow}) as server:
        for number in range(KILLS):
            tui, prompt = number % 4 == 3, f"Prompt {number}"
            with Terminal(*([] if tui else ["ask", prompt]), "--url", server.url) as terminal:
                if tui:
                    terminal.expect("Message")
                    terminal.type(f"{prompt}\r")
                time.sleep(dice.uniform(0, 1.3))
            store = Store()
            store.database.verify()
            stored = [each for one in store.conversations() for each in store.tree(one.id)]
            store.close()
            sent = {body["messages"][-1]["content"] for body in server.bodies(CHAT)}
            assert sent <= {each.content for each in stored}, f"a prompt was lost at kill {number}"
    cut = [each for each in stored if each.reply and each.reply.finish == "interrupted"]
    print(
        f"{KILLS} kills: the store opened after each, with all {len(sent)} prompts that were sent."
    )
    print(
        f"{len(cut)} replies were interrupted, {sum(bool(each.content) for each in cut)} with text."
    )

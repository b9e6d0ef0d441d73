"""What only a real terminal and a real process can show."""

import base64
import re

from tests.support.chatting import flags, scripted_model, thinks_then_answers
from tests.support.terminal import Terminal, wait_for


def messages(store):
    return [each for conversation in store.conversations() for each in store.tree(conversation.id)]


def test_a_reply_survives_kill_9_and_can_be_continued(smollm2, store):
    with Terminal(
        *flags(smollm2), "--think", "1, 2, 3, 4, 5, 6, 7,", "--temperature", 0
    ) as terminal:
        terminal.expect("Write a message")
        terminal.type("Count to 500.\r")
        wait_for(lambda: any("9, 10" in each.reasoning for each in messages(store)))
    question, reply = messages(store)
    assert (question.content, reply.reply.finish) == ("Count to 500.", "interrupted")

    with Terminal("--continue", "--max-tokens", 4) as terminal:
        terminal.expect("Interrupted")
        terminal.type("\x1b[A")
        terminal.expect("y copy")
        terminal.type("c")
        terminal.expect("token limit")
        terminal.quit()
    continued = messages(store)[-1].reasoning
    assert continued.startswith(reply.reasoning)
    assert len(continued) > len(reply.reasoning)


def test_pastes_are_one_draft(store):
    coloured, huge = "one\r\x1b[31mtwo\x1b[0m\rthree", "word " * 200_000
    with scripted_model(lambda _: ["ok"]) as server, Terminal("--url", server.url) as terminal:
        terminal.expect("Write a message")
        terminal.paste(coloured)
        terminal.expect("␛[31mtwo")
        terminal.paste(huge)
        terminal.type("end")
        terminal.expect("1,000,000 characters⟧end")
        assert not messages(store)
        terminal.type("\r")
        terminal.expect("more characters")
        terminal.quit()
    assert messages(store)[0].content == coloured.replace("\r", "\n") + huge + "end"


def test_the_external_editor_osc_52_and_no_color(store, monkeypatch):
    monkeypatch.setenv("VISUAL", """sh -c 'echo " edited" >> "$0"'""")
    monkeypatch.setenv("NO_COLOR", "1")
    model = scripted_model(thinks_then_answers("hm", "Copy me"))
    with model as server, Terminal("--url", server.url) as terminal:
        terminal.expect("Write a message")
        terminal.type("draft\x1b[24~")
        terminal.expect("draft edited")
        terminal.type("\r")
        terminal.expect("retry")
        terminal.type("\x1b[A")
        terminal.expect("y copy")
        terminal.type("y")
        terminal.expect("\x1b]52;c;" + base64.b64encode(b"Copy me").decode())
        terminal.quit()
    assert messages(store)[0].content == "draft edited"
    colours = re.findall(r"[34]8;2;(\d+);(\d+);(\d+)", terminal.output)
    assert colours
    assert all(red == green == blue for red, green, blue in colours)

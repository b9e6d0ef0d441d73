"""Features of the chat that do not depend on what the model writes."""

import asyncio
import json
import threading
from pathlib import Path

import pyperclip
import pytest

from tests.support.chatting import scripted_model, thinks_then_answers
from tests.support.nodes import plain_node
from tests.support.scripted_server import ScriptedServer, chat_stream, model_list, raw_stream
from tests.tui.driver import running, scripted
from thinkchat.core.config import load_config
from thinkchat.core.prefill import WRAP_UP
from thinkchat.core.settings import Settings, Source
from thinkchat.store.conversations import Conversation, Store
from thinkchat.tui.widgets.message_list import MOST_MOUNTED

HOSTILE = "[/INST] [@click=app.quit]List<String> \x1b[31m[/ 漢字🙂"
SHOWN = HOSTILE.replace("\x1b", "␛")


async def test_text_stays_text_everywhere():
    async with scripted(thinks_then_answers(HOSTILE, HOSTILE), size=(200, 60)) as ui:
        await ui.send(HOSTILE)
        await ui.until(lambda: ui.text.count(SHOWN) == 4)  # Title, message, reasoning, answer.
        assert [each.content for each in ui.path] == [HOSTILE, HOSTILE]
        assert {strip.cell_length for strip in ui.app.screen._compositor.render_strips()} == {200}
        for keys in (["f3"], ["up", "e"], ["ctrl+l", "r"]):
            await ui.press(*keys)
            assert "\x1b" not in ui.text
            await ui.press("escape")
        await ui.press("d")
        await ui.see("Deleted “[/INST] [@click=app.quit]List<String>")
        assert "\x1b" not in ui.text


async def test_branches_from_editing_and_regenerating():
    answers = iter(["First.", "Second.", "Third."])
    async with scripted(
        lambda prompt: ["</think>", next(answers) if "assistant\n<" in prompt else ""]
    ) as ui:
        await ui.send("One")
        await ui.click_on("retry")
        await ui.see("Second.", "2/2")
        await ui.click_on("‹")
        await ui.see("First.", "1/2")
        await ui.press("up", "up", "e")
        await ui.type(" more")
        await ui.press("ctrl+s")
        await ui.see("One more", "Third.")
        await ui.settle()
        await ui.press("up", "up", "left")
        await ui.see("Second.")
        assert len(ui.session.store.tree(ui.session.conversation.id)) == 5


async def test_saving_a_reply_unchanged_changes_nothing():
    async with scripted(thinks_then_answers("a\r\nb\x0c\u2028 ", "c\r\n\x1b")) as ui:
        await ui.send("Hi")
        before = ui.path
        await ui.press("up", "e", "ctrl+s")
        assert ui.path == before
        await ui.press("e")
        await ui.type("!")
        await ui.press("ctrl+s")
        await ui.see("2/2")
        assert (ui.path[-1].reasoning, ui.path[-1].content) == ("a\r\nb\x0c\u2028 !", "c\r\n\x1b")


async def test_a_limit_inside_the_reasoning_offers_to_go_on():
    thought = "round and round we go. " + " ".join(str(number**3) for number in range(200))

    def reply(prompt):
        return ["Done."] if WRAP_UP in prompt else raw_stream(thought, finish="length")

    async with scripted(reply) as ui:
        await ui.send("Hi")
        await ui.see("limit was reached inside the reasoning", "[continue]")
        await ui.click_on("[answer now]")
        await ui.see("Done.", "▸ Reasoning")
        assert "round and" not in ui.text
        await ui.press("ctrl+o")
        await ui.see("round and", WRAP_UP)
        await ui.press("up", "m")
        await ui.see("Wait. Before I answer")


async def test_the_sidebar():
    async with scripted(thinks_then_answers("a needle here", "Fine.")) as ui:
        for text in ("Alpha", "Beta"):
            await ui.send(text)
            await ui.press("ctrl+n")
        store = ui.session.store
        await ui.press("ctrl+l", "down", "p", "r")
        await ui.type("Gamma")
        await ui.press("enter")
        await ui.see("◆ Gamma")
        await ui.press("d")
        assert [each.title for each in store.conversations()] == ["Beta"]
        await ui.press("u")
        assert [each.title for each in store.conversations()] == ["Gamma", "Beta"]
        await ui.press("ctrl+f")
        await ui.type("NEEDLE")
        await ui.press("enter")
        await ui.see("≡ Beta", "Fine.")
        assert ui.chat.messages.selected.node.reasoning == "a needle here"
        await ui.command("delete the conv")
        await ui.see("New conversation")
    async with scripted() as ui:
        assert [each.title for each in ui.session.store.conversations()] == ["Gamma"]


async def test_settings_belong_to_the_conversation():
    async with scripted() as ui:
        await ui.press("f4")
        await ui.type("Be brief.")
        await ui.press("tab", "tab")
        await ui.type("hot")
        await ui.press("ctrl+s")
        await ui.see("temperature must be a number")
        ui.app.focused.value = "0.25"
        await ui.press("ctrl+s")
        await ui.send("Hi")
        body = [each.body for each in ui.server.received if "temperature" in (each.body or {})][-1]
        assert (body["temperature"], "Be brief." in str(body["prompt"])) == (0.25, True)
        assert ui.session.store.find().settings.system == "Be brief."
        await ui.command("settings the default")
        assert (load_config().system, load_config().sampling.temperature) == ("Be brief.", 0.25)


async def test_drafts_survive_a_restart_and_a_switch():
    async with scripted() as ui:
        await ui.send("Hi")
        await ui.type("for the old one")
        await ui.press("ctrl+n")
        await ui.type("two")
        await ui.press("ctrl+j", "x", "ctrl+t")
    async with scripted() as ui:
        assert (ui.composer.editor.value, ui.composer.preset.name) == ("two\nx", "skip")
        await ui.press("ctrl+l", "enter")
        await ui.see("for the old one")


async def test_keys_are_answered_while_a_draft_waits_for_the_disk(monkeypatch):
    saving, disk_is_free, waits = threading.Event(), threading.Event(), []

    def slowly(store, conversation, draft, keep=Store.keep_draft):
        saving.set()
        waits.append(disk_is_free.wait(20))
        keep(store, conversation, draft)

    async with scripted() as ui:
        monkeypatch.setattr(Store, "keep_draft", slowly)
        await ui.keys("early")
        assert await asyncio.to_thread(saving.wait, 20)
        await ui.keys(" late")
        await ui.see("early late")
        disk_is_free.set()
    assert all(waits)
    async with scripted() as ui:
        assert ui.composer.editor.value == "early late"


async def test_attachments_export_and_import(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("notes.txt").write_text("seven tokens of notes or so")
    Path("image.ico").write_bytes(b"\x89PNG\0\0\1")
    async with scripted() as ui:
        await ui.keys("@image.ico")
        await ui.press("enter")
        await ui.see("image.ico is a binary file")
        assert (ui.composer.editor.value, ui.path) == ("@image.ico", [])
        ui.composer.editor.value = "Read @no"
        await ui.press("tab")
        await ui.see("+ notes.txt (~7 tokens)")
        await ui.send("")
        assert "```\nseven tokens" in ui.path[0].content

        await ui.command("export")
        await ui.type("out.json")
        await ui.press("enter")
        assert len(json.loads(Path("out.json").read_text())["messages"]) == 2
        first = ui.session.conversation.id
        ui.workspace.new()
        await ui.command("import")
        await ui.type("out.json")
        await ui.press("enter")
        await ui.until(lambda: ui.session.conversation.id == first)
        await ui.see("Reply.", "0 new, 0 extended, 1 already here.")


async def test_copying_works_with_no_clipboard_program(monkeypatch):
    tried = []

    def no_program(text):
        tried.append(text)
        raise pyperclip.PyperclipException

    monkeypatch.setattr(pyperclip, "copy", no_program)
    answer = "```py\na = 1\n```\n\n1. x\n   ```\n   b\n   ```"
    async with scripted(thinks_then_answers("why", answer)) as ui:
        await ui.send("Hi")
        await ui.press("up")
        for keys, copied in ((["y"], answer), (["t"], "why"), (["k", "down", "enter"], "b")):
            await ui.press(*keys)
            assert ui.app.clipboard == copied
        await ui.press("p")
        assert ui.app.clipboard.endswith("assistant\n<think>\n")
        await ui.until(lambda: len(tried) == 4)


async def test_a_long_conversation_is_paged(store):
    conversation, parent = Conversation(title="Long", settings=Settings()), None
    store.create(conversation)
    for number in range(200):
        role = "assistant" if number % 2 else "user"
        parent = store.add(
            conversation.id, plain_node(role, f"Message {number}.", parent=parent)
        ).id
    store.change(conversation.id, leaf=parent, imported=True)
    async with scripted() as ui:
        await ui.press("ctrl+l", "enter")
        await ui.see("Message 199.")
        for _ in range(12):
            await ui.press("pageup")
        await ui.until(lambda: ui.chat.messages.views[0].node.id < 160)
        assert len(ui.chat.messages.views) <= MOST_MOUNTED
        await ui.press("ctrl+f")
        await ui.type("sage 17.")
        await ui.see("2 found")
        await ui.press("down", "enter")
        await ui.see("Message 17.")
        await ui.press(*["down"] * 10)
        await ui.see("Message 27.")
        await ui.press("escape")
        await ui.send("Back at the end")
        await ui.see("Message 199.", "Reply.")


async def test_the_model_picker_and_a_switch_in_mid_conversation():
    routes = {
        "/v1/models": model_list("small", "large"),
        "/v1/chat/completions": chat_stream("From afar."),
    }
    with ScriptedServer(routes) as other:
        async with scripted() as ui:
            await ui.send("Hi")
            await ui.press("f8")
            await ui.click_on("Enter a server URL")
            await ui.type(other.url)
            await ui.press("enter")
            await ui.click_on("large")
            await ui.send("Again")
            await ui.see("From afar.", "reuse –")
        (body,) = other.bodies("/v1/chat/completions")
    assert (body["model"], len(body["messages"])) == ("large", 3)


async def test_the_download_says_why_it_failed_and_can_be_left(monkeypatch):
    import huggingface_hub.constants

    with ScriptedServer({}) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", hub.url)
        async with running(Source()) as ui:
            await ui.click_on("Download SmolLM3")
            await ui.see("HuggingFaceTB/SmolLM3-3B")
            assert "No model yet" not in ui.text
            await ui.press("escape")
            await ui.see("Pick a GGUF file")
            await ui.press("escape")
            await ui.see("No model yet", "[choose a model]")
    assert hub.received


@pytest.mark.parametrize(("width", "stacked"), [(99, True), (100, False)])
async def test_comparing_an_earlier_turn(width, stacked):
    def reply(prompt):
        return ["It is blue today."] if "</think>" in prompt else ["hm</think>It is red today."]

    async with scripted(reply, size=(width, 40)) as ui:
        await ui.send("One")
        await ui.send("Two")
        await ui.press("up", "up", "up", "v")
        await ui.settle()
        await ui.see("Compare  One", "blue", "red")
        first, second = ui.app.screen.sides
        assert (first.region.x == second.region.x) == stacked
        await ui.press("d")
        assert len({ui.style_of(word).color for word in ("red", "blue", "today")}) == 3
        first.picker.value = ui.chat.library.get("json")
        await ui.see("{It is blue")
        await ui.settle()
        await ui.press("2")
        await ui.see("5/5")
        assert [each.content for each in ui.path] == ["One", "It is blue today."]


async def test_a_side_that_is_kept_while_it_writes_is_let_finish():
    go_on = threading.Event()
    async with scripted(lambda _: ["Half ", go_on, "and whole."]) as ui:
        await ui.type("Hi")
        await ui.press("ctrl+s")
        await ui.see("Half", "2 vs 1, so far")
        await ui.press("2")
        await ui.see("Side 2 is kept")
        go_on.set()
        await ui.see("2/2")
        assert ui.path[-1].content == "Half and whole."


async def test_the_mouse_marks_text_in_a_reply():
    async with scripted(lambda _: ["one two three", "\n</think>\n\n", "Reply."]) as ui:
        await ui.send("Hi")
        await ui.see("one two three")
        y, row = next((y, row) for y, row in enumerate(ui.rows) if "two" in row)
        start, end = (row.index("two"), y), (row.index("two") + 2, y)
        await ui.pilot.mouse_down(offset=start)
        await ui.pilot.hover(offset=end)
        await ui.pilot.mouse_up(offset=end)
        assert ui.app.screen.get_selected_text() == "two"


async def test_a_long_reply_is_drawn_to_its_end():
    lines = [f"value_{number} = {number}\n" for number in range(600)]
    with scripted_model(lambda _: ["a\n</think>\n\n```python\n", *lines, "```\nDone."]) as server:
        server.routes["/props"]["default_generation_settings"]["n_ctx"] = 10**6
        async with running(Source(url=server.url)) as ui:
            await ui.send("Hi")
            await ui.see("value_599", "Done.")


async def test_the_editors_stay_level_as_the_prefill_grows():
    async with scripted() as ui:
        for text, height in (("step\n" * 5, 10), ("", 6)):
            ui.composer.reasoning.value = text
            await ui.until(lambda height=height: ui.composer.editor.outer_size.height == height)
            assert ui.composer.query_one("#prefill").outer_size.height == height


async def test_enter_on_a_prefill_alone_says_what_is_missing():
    async with scripted() as ui:
        await ui.press("ctrl+t", "enter")
        await ui.see("A prefill goes with a message")
        assert not ui.session.saved and ui.composer.preset.name == "skip"


async def test_a_search_hit_in_a_short_conversation_is_on_screen():
    async with scripted(size=(160, 60)) as ui:
        for text in ("first", "second", "needle"):
            await ui.send(text)
        await ui.press("ctrl+n")
        await ui.see("all the keys")
        await ui.send("other")
        await ui.press("ctrl+f")
        await ui.type("needle")
        await ui.press("enter")
        await ui.until(lambda: ui.chat.messages.selected and ui.text.count("Reply.") == 3)


async def test_a_new_theme_reaches_all_that_is_on_screen():
    async with scripted(thinks_then_answers("a", "```py\nreturn\n```"), size=(160, 60)) as ui:
        for text in ("first", "second", "third"):
            await ui.send(text)
        await ui.command("theme")
        await ui.see("Theme")
        await ui.type("paper")
        await ui.press("enter")

        def colours():
            strips = ui.app.screen._compositor.render_strips()
            found = (part.style for strip in strips for part in strip if part.text == "return")
            return [style.color.name.upper() for style in found]

        await ui.until(lambda: colours() == [ui.app.schemes["paper"].primary] * 3)

"""Tool calls and results on the screen, and what a turn reads of a long conversation."""

from tests.support.chatting import embedded
from tests.support.templates import OWN
from tests.support.tool_loops import ANSWER, QUESTION, calling, imported, opened, result, steps
from tests.tui.driver import running, scripted
from thinkchat.store import conversations
from thinkchat.tui.widgets.messages import QuestionView

LONG = "".join(f"line {number}\n" for number in range(120))


async def test_calls_and_results_are_plain_text_and_fold():
    async with scripted() as ui:
        plain = "**bold** [red]x[/] \x1b[2J"
        opened(ui.workspace, QUESTION, calling(1, 2), result(1, plain), result(2, LONG))
        await ui.see("Call read_file", '{"path": "f2.c"}', "Result of read_file · 120 lines")
        await ui.see("**bold** [red]x[/]")
        assert "\x1b" not in ui.text and "line 14" not in ui.text
        assert len(ui.chat.query(QuestionView)) == 1
        await ui.press("ctrl+o")
        await ui.see("line 119")
        await ui.press("ctrl+o")
        await ui.until(lambda: "line 119" not in ui.text)

        ui.workspace.delete_message(ui.path[1], whole_branch=False)
        await ui.see("Result of a call that is gone")


async def test_a_search_hit_in_a_folded_call_or_result_is_brought_into_view():
    async with scripted() as ui:
        call = calling(1, reasoning_content="Hm.")
        call["tool_calls"][0]["function"]["arguments"] = f"{LONG}haystack\n{LONG}"
        imported(ui.session.store, QUESTION, call, result(1, f"{LONG}needle\n{LONG}"), *steps(9))
        for word in "needle", "haystack":
            await ui.press("ctrl+n", "ctrl+f")
            await ui.type(word)
            await ui.see("1 found")
            await ui.press("enter")
            await ui.until(lambda: len(ui.app.screen_stack) == 1)
            await ui.see(word, "line 119")
            assert ui.style_of(word).reverse


async def test_retry_continue_and_compare_from_the_keys(smollm2):
    source = embedded(smollm2).replace(template=str(OWN / "tools.jinja"))
    async with running(source, temperature=0, max_tokens=2) as ui:
        _, calls, _, last = opened(ui.workspace, QUESTION, calling(1, 2), result(1), result(2))
        store = ui.session.store
        await ui.see("int v2;")
        await ui.press("up", "e")
        await ui.see("cannot be edited")
        for count, (selected, key) in enumerate([(last, "ctrl+r"), (calls, "c"), (last, "c")], 1):
            ui.workspace.switch_to(selected.id, select=True)
            await ui.until(lambda node=selected: ui.chat.messages.chosen.node == node)
            await ui.press(key)
            await ui.settle()
            assert len(store.children(ui.session.id, last.id)) == count
            assert "int v2;" in store.prompts.get(ui.session.leaf).text
        await ui.press("ctrl+s")
        await ui.see("Compare")
        await ui.settle()
        assert len(store.children(ui.session.id, last.id)) == 5


async def test_a_turn_reads_no_more_of_a_long_conversation_than_of_a_short_one(monkeypatch):
    read, decode = [], conversations._message
    monkeypatch.setattr(conversations, "_message", lambda row: read.append(row[3]) or decode(row))
    async with scripted() as ui:
        ui.workspace.config = ui.workspace.config.replace(warm_up=False)
        first, *_ = nodes = opened(ui.workspace, *[QUESTION, ANSWER] * 200)
        old = {node.id for node in nodes[:-60]}
        assert first.id not in ui.session.store._history
        await ui.type("So: ")
        await ui.until(lambda: first.id in ui.session.store._history)
        read.clear()
        for text in "One", "Two":
            await ui.send(text)
        assert read and not old & set(read)
        given = ui.session.prompt_of(ui.session.leaf).text.count(ANSWER["content"])
        assert given == 200 - ui.path[-1].reply.dropped // 2

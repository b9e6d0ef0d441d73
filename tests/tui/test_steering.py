"""Writing into a thought from the chat: as it runs, when it is paused, and from any sentence."""

import threading

import pytest
from textual.events import Key

from tests.support.chatting import configure, embedded, sampled
from tests.support.scripted_server import HANG, ScriptedServer, chat_stream, delta, model_list
from tests.tui.driver import running, scripted
from thinkchat.core.prefill import Prefill, Preset, Rule
from thinkchat.core.settings import Source
from thinkchat.generate.presets import PresetLibrary, preset_folder
from thinkchat.support.files import write_text

END = ["\n</think>\n\n", "Done."]
THOUGHT = "First this. Then that.\n\nLast of all."


def starting_with(*chunks):
    """A model that thinks these chunks, and adds one sentence to any thought that has begun."""

    def reply(prompt):
        begun = prompt.rpartition("<think>\n")[2]
        return ["Done."] if "</think>" in begun else [" Right.", *END] if begun else list(chunks)

    return reply


async def ask(ui, *seen):
    await ui.type("Go")
    await ui.press("enter")
    await ui.see(*seen)


def picked(ui):
    strips = ui.app.screen._compositor.render_strips()
    region = ui.chat.messages.region
    parts = (part for strip in strips[region.y : region.bottom] for part in strip)
    return "".join(part.text for part in parts if part.style and part.style.reverse).strip()


@pytest.mark.parametrize("size", [(110, 36), (80, 24), (50, 20)])
async def test_a_line_joins_a_running_thought_at_the_end_of_its_sentence(size):
    typed = threading.Event()
    model = starting_with("I will use", typed, " a list.", " Then", " more.", HANG)
    async with scripted(model, size=size) as ui:
        await ask(ui, "I will use", "Steer the thought", "tab steer")
        for key in ["tab", *"No, a set.", "enter"]:  # All at once, as over a slow link.
            ui.app.post_message(Key(key, key if len(key) == 1 else None))
        await ui.see("After this sentence: No, a set.")
        typed.set()
        await ui.see("Done.")
        await ui.settle()
        (_, reply) = ui.path
        assert reply.reasoning == "I will use a list. No, a set. Right."
        assert reply.thought.text_by("user") == " No, a set."
        assert ui.style_of("No, a set.").color.name == ui.app.painter.colours.prefill.lower()
        assert ui.composer.editor.has_focus and not ui.composer.line.display


async def test_steering_leaves_a_kept_prefill_and_a_half_written_message_alone():
    typed = threading.Event()

    def model(prompt):
        return [" Right.", *END] if "Mine" in prompt else [" so", typed, " on.", " And", HANG]

    async with scripted(model) as ui:
        ui.composer.preset = kept = Preset(prefill=Prefill("Plan:"))
        await ui.press("ctrl+k")
        await ask(ui, "Plan: so")
        await ui.type("Next")
        await ui.press("tab")
        await ui.type("Mine.")
        await ui.press("enter")
        typed.set()
        await ui.settle()
        assert ui.path[-1].reasoning == "Plan: so on. Mine. Right."
        assert (ui.composer.preset, ui.composer.editor.value) == (kept, "Next")


async def test_a_line_that_comes_too_late_is_kept_and_can_reopen_the_thought():
    typed = threading.Event()
    async with scripted(starting_with("Quick.", typed, *END)) as ui:
        await ask(ui, "Quick.")
        await ui.press("tab")
        await ui.keys("But")
        typed.set()
        await ui.settle()
        await ui.keys(" no.")
        await ui.press("enter")
        await ui.see("The thought ended before your line could join it", "At the end")
        assert ui.composer.line.value == "But no."
        await ui.press("enter")
        await ui.see("Quick. But no. Right.", "2/2")
        assert not ui.composer.line.value


@pytest.mark.parametrize("how", ["stop", "quit", "elsewhere"])
async def test_a_line_that_has_not_joined_returns_to_its_editor(how):
    async with scripted(starting_with("An endless sentence", HANG)) as ui:
        await ask(ui, "An endless")
        session = ui.session
        await ui.press("tab")
        await ui.type("Mine.")
        await ui.press("enter")
        await ui.type("More")
        if how == "elsewhere":
            await ui.press("ctrl+n")
            assert not ui.composer.line.value
            ui.workspace.stop(session)
            await ui.see("in the editor of “Go”")
        elif how == "stop":
            await ui.press("escape")
            await ui.see("ended before your line joined it")
            assert ui.composer.line.value == "Mine.\nMore"
    async with scripted() as ui:
        ui.workspace.open(ui.workspace.store.find(session.id))
        await ui.see("Mine.", "More")
        assert ui.composer.line.value == "Mine.\nMore"


async def test_a_route_that_cannot_prefill_says_so_and_the_line_stays():
    thinking = chat_stream(delta(reasoning_content="Hm, so"), HANG)
    with ScriptedServer(
        {"/v1/models": model_list("m"), "/v1/chat/completions": thinking}
    ) as server:
        async with running(Source(url=server.url, route="chat")) as ui:
            await ask(ui, "Hm, so")
            await ui.press("tab")
            await ui.type("Mine.")
            await ui.press("enter")
            await ui.see("Your line was not added")
            assert ui.composer.line.value == "Mine." and ui.session.thinking


@pytest.mark.parametrize("key", ["ctrl+@", "ctrl+space", "f10"])
async def test_one_key_pauses_a_thought_and_lets_it_go_on(key):
    async with scripted(starting_with("So far.", HANG)) as ui:
        await ask(ui, "So far.", "^space pause")
        await ui.press(key)
        await ui.see("▾ Paused", "^space go on")
        await ui.until(ui.server.left.is_set)
        await ui.press(key)
        await ui.see("So far. Right.", "Done.")
        await ui.settle()
        assert len(ui.session.store.tree(ui.session.id)) == 2
        await ui.press(key)
        await ui.see("No thought is being written")


@pytest.mark.parametrize("state", ["running", "paused", "finished"])
@pytest.mark.parametrize("how", ["keys", "mouse"])
async def test_going_on_from_a_sentence_makes_a_branch(state, how):
    async with scripted(starting_with(THOUGHT, *(END if state == "finished" else [HANG]))) as ui:
        await ask(ui, "Last of all.")
        if state == "paused":
            await ui.press("ctrl+space")
            await ui.see("Paused")
        elif state == "finished":
            await ui.settle()
        if how == "mouse":
            await ui.click_on("that.")
        else:
            await ui.press(*(["up", "g"] if state == "finished" else ["tab", "up"]))
            await ui.until(lambda: picked(ui) == "Last of all.")
            await ui.press("up", "up", "up", "down")
        await ui.until(lambda: picked(ui) == "Then that.")
        await ui.see("In place of this sentence", "enter go on from here")
        assert ui.app.screen is ui.chat
        await ui.keys("No.")
        await ui.press("enter")
        await ui.see("First this. No. Right.", "2/2")
        _, first, second = ui.session.store.tree(ui.session.id)
        assert (first.reasoning, second.thought.text_by("user")) == (THOUGHT, " No.")
        assert not picked(ui) and not ui.composer.line.value


async def test_escape_drops_the_sentence_and_not_the_reply():
    async with scripted(starting_with(THOUGHT, HANG)) as ui:
        await ask(ui, "Last of all.")
        await ui.click_on("First")
        await ui.until(lambda: picked(ui) == "First this.")
        await ui.press("escape")
        await ui.see("Steer the thought")
        assert ui.session.thinking and not picked(ui)


async def test_a_click_finds_its_sentence_in_wrapped_text_and_maths_and_the_keys_scroll():
    sentences = [f"Step {at} has 漢字 and $x^{at}$ in it." for at in range(60)]
    async with scripted(starting_with(" ".join(sentences), *END), size=(80, 24)) as ui:
        await ui.send("Go")
        await ui.send("/steer")
        await ui.until(lambda: picked(ui).startswith("Step 59"))
        ui.app.do("pick_sentence", str(ui.path[-1].id), "0")
        await ui.until(lambda: picked(ui).startswith("Step 0"))
        y, row = next((y, row) for y, row in enumerate(ui.rows) if "x⁷" in row)
        column = row.index("x⁷")
        await ui.click(offset=(column + 2 * row[:column].count("漢"), y))
        await ui.until(lambda: "x⁷" in picked(ui))
        await ui.press("enter")
        await ui.settle()
        assert ui.path[-1].reasoning == " ".join([*sentences[:7], "Right."])


async def test_with_probabilities_a_click_picks_a_sentence_once_one_is_picked():
    tokens = [sampled("One."), sampled(" Two.", 0.1), *map(sampled, END)]
    async with scripted(starting_with(*tokens)) as ui:
        configure(ui.workspace, logprobs=1)
        await ui.send("Go")
        await ui.press("up", "g")
        await ui.click_on("One.")
        await ui.until(lambda: picked(ui) == "One.")


async def test_a_line_joins_a_thought_on_the_real_engine(smollm2):
    async with running(embedded(smollm2), temperature=0, max_tokens=150) as ui:
        ui.composer.preset = Preset(prefill=Prefill("The story begins. Once upon a time,"))
        await ui.type("Tell a long story.")
        await ui.press("enter", "ctrl+space")
        await ui.see("Paused")
        await ui.press("tab")
        await ui.type("Then a dragon came.")
        await ui.press("enter")
        await ui.until(lambda: "dragon came. " in ui.session.live[0].node.reasoning)
        await ui.press("escape")
        await ui.settle()
        authors = [span.author for span in ui.path[-1].thought.spans]
        assert authors == ["user", "model", "user", "model"]


async def test_the_margin_marks_where_each_rule_fired_and_a_branch_keeps_the_earlier_marks():
    def model(prompt):
        if prompt.endswith("Onward"):
            return [" we go.\nThen ", "Hmm", " again.", HANG]
        return [".", *END] if "Onward" in prompt else ["word " * 40, "ends. Wait", ", no.", HANG]

    async with scripted(model) as ui:
        rules = Rule("Hmm", write="stop"), Rule("Wait", write="Onward")
        ui.composer.preset = Preset(rules=rules)
        await ui.see("Prefill: rules")
        await ui.send("Go")
        await ui.see("rules fired 2×")
        marked = [row for row in ui.rows if "»" in row]
        assert "Onward" in marked[0] and "» rule 2 Wait" in marked[0]
        assert "Then stop" in marked[1] and "» rule 1 Hmm" in marked[1]
        await ui.press("up", "g", "enter")
        await ui.see("2/2", "rules fired 1×")


async def test_the_editor_makes_rules_without_toml_and_previews_them():
    async with scripted(starting_with("Fine. Wait, no.\nMaybe so. Wait.", *END)) as ui:
        await ui.send("Go")
        await ui.press("f2", "ctrl+n")
        await ui.type("calm")
        editor = ui.app.screen
        await ui.press("ctrl+n", "ctrl+n")
        await ui.type("Wait(")
        await ui.see("Rule 2: when is not a regular expression")
        await ui.press("ctrl+s")
        assert ui.app.screen is editor
        await ui.press("backspace", "tab")
        await ui.type("So")
        await ui.see("would fire 2 times")
        await ui.press("tab", "tab")
        await ui.type("1")
        await ui.see("would fire 1 time in")
        await ui.click(editor.rules[0].query_one("Button"))
        values = {"avoid": "Maybe\n", "form": "Aim: \nRisk:", "answer_after": "It is "}
        for key, value in values.items():
            editor.inputs[key].value = value
        await ui.see("would fire 2 times", "» rule 1 Wait", "» avoid Maybe")
        await ui.press("ctrl+s")
        await ui.see("At Wait: “So”", "Avoids: Maybe")
    assert PresetLibrary().get("calm") == Preset(
        "calm",
        rules=(Rule("Wait", times=1, write="So"),),
        avoid=("Maybe",),
        form=("Aim: ", "Risk:"),
        answer_after="It is ",
    )


async def test_the_editor_saves_unchanged_rules_exactly():
    write_text(
        preset_folder() / "odd.toml",
        'form = ["a\\nb"]\navoid_by = 2.5\navoid = ["x"]\n'
        '[[rules]]\nwhen = "\\t\\n"\nwrite = " \\r\\n"\nafter = 3\nclose = true\n',
    )
    before = PresetLibrary().get("odd")
    async with scripted(size=(80, 24)) as ui:
        await ui.press("f2")
        await ui.type("odd")
        await ui.press("ctrl+o")
        await ui.see("Rule 1: when", "once this conversation has a thought")
        await ui.press("ctrl+s")
        await ui.see("Presets")
    assert PresetLibrary().get("odd") == before

"""Probes and token probabilities on screen."""

import pytest

from tests.support.chatting import configure, embedded, leaning_model, sampled
from tests.tui.driver import running, scripted
from thinkchat.core.logprobs import unpacked
from thinkchat.core.prefill import WRAP_UP, Prefill, Preset

TALL = {"size": (110, 90)}


def counting_words(ui):
    ui.server.routes["/tokenize"] = lambda got: {"tokens": [1] * len(got.body["content"].split())}


async def probed_turn(ui):
    counting_words(ui)
    await ui.keys("/probes")
    await ui.press("enter")
    await ui.send("Go")
    await ui.press("ctrl+o")


async def test_marks_stand_beside_the_paragraphs_and_one_key_answers_from_there():
    async with scripted(leaning_model(["7", "7", "8", "8"]), **TALL) as ui:
        await probed_turn(ui)
        await ui.see("Probes on the way: 7 → 8 [list]", "in probes", "◆ 8")
        marked = [row for row in ui.rows if "99%" in row and "so " in row]
        assert [("◆" in row, "so 7." in row) for row in marked[:3]] == [(1, 1), (0, 1), (1, 0)]
        first = ui.path[-1]
        await ui.click_on("◆ 7")
        await ui.see("Probes: what", "token   250")
        await ui.press("a")
        await ui.see("wrapped up", "2/2")
        await ui.settle()
        offset = first.reply.probes[0].offset
        assert ui.path[-1].reasoning == first.reasoning[:offset] + WRAP_UP
        assert ui.path[-1].reply.probes == first.reply.probes[:1]


async def test_the_other_key_opens_the_thought_up_to_the_last_change_in_an_editor():
    async with scripted(leaning_model(["7", "8", "8"]), **TALL) as ui:
        await probed_turn(ui)
        await ui.press("f5", "e")
        await ui.until(lambda: ui.composer.reasoning.has_focus)
        assert ui.composer.preset.prefill.reasoning.endswith("so 8.\n\n")
        assert ui.composer.preset.prefill.reasoning.count("so ") == 2
        await ui.keys("Then")
        assert ui.composer.preset.prefill.reasoning.endswith("so 8.\n\nThen")

        ui.composer.preset = Preset(prefill=Prefill(closed=True))
        ui.composer.editor.focus()
        await ui.until(lambda: ui.composer.editor.has_focus)
        await ui.send("Next")
        await ui.press("up", "up", "up", "f5", "up", "e")
        await ui.see("Edit the reply")
        assert ui.app.screen.reasoning.value.endswith("so 7.\n\n")


async def test_a_live_thought_shows_its_probes_and_can_be_answered_from_a_mark():
    model = leaning_model(["7"])

    def drags_on(prompt):
        slowly = [sampled(" Hm."), 0.2] * 1000
        return model(prompt) if "step" in prompt else [*model(prompt)[:502], *slowly]

    async with scripted(drags_on, **TALL) as ui:
        counting_words(ui)
        configure(ui.workspace, probes=True)
        await ui.type("Go")
        await ui.press("enter")
        await ui.see("Probes so far: 7 · 99%")
        await ui.press("f5")
        await ui.see("Probes: what")
        await ui.press("a")
        await ui.see("Answer.")


async def test_a_finished_thought_is_probed_on_request_and_that_is_stored():
    async with scripted(leaning_model(["7", "8"], waits=0), **TALL) as ui:
        counting_words(ui)
        await ui.send("Go")
        before = ui.path[-1]
        assert not before.reply.probes
        await ui.press("f5")
        await ui.see("◆ 7", "◆ 8")
        await ui.press("escape")
        await ui.see("Probes on the way: 7 → 8")
        assert [each.answer for each in ui.path[-1].reply.probes] == ["7", "8"]
        assert ui.path[-1].message == before.message and ui.path[-1].reply.usage.probed


def doubtful(prompt):
    if prompt.endswith(("Lyon", "</think>\n\n")):
        return [sampled(" then.")]
    return [
        *(sampled("<think>\n"), sampled("Hm", 0.99, ("</think>", 0.01)), sampled("\n</think>\n\n")),
        *(sampled("Sure"), sampled(" maybe", 0.6), sampled(" Paris", 0.1, (" Lyon", 0.05))),
    ]


@pytest.mark.parametrize("how", ["keys", "mouse"])
async def test_tokens_are_tinted_and_another_can_be_picked(how):
    async with scripted(doubtful) as ui:
        await ui.keys("/logprobs")
        await ui.press("enter")
        await ui.send("Go")
        sure, likely, unlikely = map(ui.style_of, ("Sure", "maybe", "Paris"))
        assert sure.bgcolor == likely.bgcolor == unlikely.bgcolor
        assert sure.color == likely.color != unlikely.color and unlikely.underline
        if how == "keys":
            await ui.press("up", "o", "n")
            await ui.see("·Paris  10.0%, in the answer")
            await ui.press("up")
            await ui.see("in the reasoning")
            await ui.press("end", "2")
        else:
            await ui.click_on("maybe")
            await ui.see("·maybe  60.0%")
            await ui.click_on("Paris")
            await ui.click_on("·Lyon")
        await ui.see("Sure maybe Lyon then.", "2/2")
        await ui.settle()
        reply = ui.path[-1]
        assert reply.message.body.text_by("user") == " Lyon"
        kept = [each.text for each in unpacked(reply.reply.logprobs).tokens]
        assert kept == ["Hm", "Sure", " maybe", " then."]


async def test_picking_the_closing_marker_ends_the_reasoning_there():
    async with scripted(doubtful) as ui:
        await ui.send("Go")
        await ui.press("up", "o")
        await ui.see("no probabilities")
        configure(ui.workspace, logprobs=2)
        await ui.press("ctrl+r")
        await ui.settle()
        await ui.press("up", "o", "2")
        await ui.see("3/3")
        await ui.settle()
        assert (ui.path[-1].reasoning, ui.path[-1].content.strip()) == ("", "then.")


async def test_a_pick_on_the_real_engine_reads_one_token(smollm2):
    async with running(embedded(smollm2), temperature=0, max_tokens=4) as ui:
        configure(ui.workspace, logprobs=3)
        ui.composer.preset = Preset(prefill=Prefill(answer="The capital of France is"))
        await ui.send("Capital of France?")
        other = unpacked(ui.path[-1].reply.logprobs).tokens[0].top[1].text
        await ui.press("up", "o")
        await ui.see("·Paris")
        await ui.press("2")
        await ui.see("2/2")
        await ui.settle()
        assert ui.path[-1].content.startswith("The capital of France is" + other)
        assert ui.path[-1].reply.usage.evaluated == 1


async def test_the_switches_take_on_and_off_and_send_nothing():
    async with scripted() as ui:
        for line, probes, logprobs in [
            ("/probes on", True, None),
            ("/probes on", True, None),
            ("/logprobs on", True, 5),
            ("/probes off", False, 5),
            ("/logprobs off", False, None),
            ("/probes banana", False, None),
        ]:
            await ui.keys(line)
            await ui.press("enter")
            assert (ui.session.settings.probes, ui.session.settings.logprobs) == (probes, logprobs)
        await ui.see("Give on or off")
        assert not ui.path


async def test_down_crosses_a_paragraph_break_and_tab_marks_the_first_alternative():
    def paragraphs(prompt):
        words = sampled("One"), sampled(".\n\n"), sampled("Two", 0.6, ("Three", 0.3))
        return [sampled("<think>\n"), sampled("Hm"), sampled("\n</think>\n\n"), *words]

    async with scripted(paragraphs) as ui:
        await ui.keys("/logprobs")
        await ui.press("enter")
        await ui.send("Go")
        await ui.press("up", "o", "end", "left", "down")
        await ui.see("Two  60.0%")
        await ui.press("down", "tab")
        await ui.see("Two  60.0%")
        assert ui.app.screen.alternatives.highlighted == 0

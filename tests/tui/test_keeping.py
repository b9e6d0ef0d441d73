"""Finding a prefill, keeping it, and having one by default."""

import pytest
from textual.events import Key

from tests.support.chatting import (
    as_json,
    configure,
    leaning_model,
    scripted_model,
    thinks_then_answers,
)
from tests.tui.driver import scripted
from thinkchat.core.config import config_path, load_config
from thinkchat.core.prefill import Prefill
from thinkchat.generate.presets import preset_folder
from thinkchat.store.conversations import Draft
from thinkchat.support.files import write_text


def presets_used(ui):
    return [node.reply.preset.name for node in ui.path if node.reply]


async def test_the_default_preset_comes_back_after_one_message_without_it():
    write_text(config_path(), 'preset = "skip"')
    async with scripted() as ui:
        await ui.see("Prefill: skip")
        await ui.send("One")
        await ui.send("/preset off")
        await ui.send("Two")
        await ui.send("/preset json")
        await ui.send("Three")
        await ui.send("Four")
        assert presets_used(ui) == ["skip", "", "json", "skip"]
        assert ui.session.draft == Draft()
        await ui.press("ctrl+n")
        assert ui.composer.preset.name == "skip"


@pytest.mark.parametrize("typed", ["", "Mine"])
async def test_a_draft_is_not_replaced_by_the_default(typed):
    write_text(config_path(), 'preset = "skip"')
    async with scripted() as ui:
        await ui.send("/preset off")
        await ui.press("tab")
        await ui.type(typed)
    async with scripted() as ui:
        assert ui.composer.preset.prefill == Prefill(typed)


def test_ask_takes_the_default_preset_unless_it_is_given_another_prefill():
    write_text(config_path(), 'preset = "skip"')
    with scripted_model(thinks_then_answers("Hm.", "Ok")) as server:
        for options, preset, closed in [
            (["--budget", "50"], "skip", True),
            (["--preset", "off"], None, False),
            (["--think", "So"], None, False),
        ]:
            reply = as_json("ask", "Hi", "--url", server.url, *options)
            assert (reply["preset"], reply["prefill"]["closed"]) == (preset, closed)


async def test_a_preset_is_made_the_default_from_the_chat():
    async with scripted() as ui:
        await ui.press("ctrl+t")
        await ui.send("/default")
        await ui.send("One")
        assert load_config().preset == ui.composer.preset.name == "skip"
        await ui.send("/preset off")
        await ui.send("/default")
        assert load_config().preset == ""


async def test_one_key_keeps_a_prefill_and_enter_on_the_tick_sends():
    async with scripted() as ui:
        await ui.type("One")
        await ui.press("ctrl+t", "ctrl+k", *["tab"] * 4)
        assert ui.composer.sticky.has_focus
        await ui.press("enter")
        await ui.settle()
        await ui.send("Two")
        await ui.press("ctrl+k")
        await ui.send("Three")
        await ui.send("Four")
        assert presets_used(ui) == ["skip", "skip", "skip", ""]


async def test_a_kept_preset_remembers_its_field_until_it_is_picked_again():
    write_text(preset_folder() / "audience.toml", 'reasoning = "I write for {{reader}}."')
    async with scripted() as ui:
        await ui.send("/preset audience")
        await ui.press("ctrl+k")
        await ui.send("One")
        await ui.see("Fill in audience")
        await ui.send("sailors")
        await ui.press("ctrl+n")
        await ui.send("Two")
        assert "sailors" in ui.path[-1].reasoning
        await ui.press("ctrl+n")
    async with scripted() as ui:
        await ui.see("Prefill: audience · sailors")
        await ui.send("Three")
        assert "sailors" in ui.path[-1].reasoning
        await ui.send("/preset audience")
        await ui.send("Four")
        await ui.see("Fill in audience")


async def test_keys_that_arrive_together_pick_the_row_that_they_lead_to():
    async with scripted() as ui:
        await ui.press("f2")
        for key in [*"skip", "down", "enter"]:
            ui.app.post_message(Key(key, key if len(key) == 1 else None))
        await ui.until(lambda: ui.composer.preset.name)
        assert ui.composer.preset.name == "skip-empty"


async def test_tab_is_on_the_welcome_screen_and_in_the_footer():
    async with scripted(size=(80, 24)) as ui:
        await ui.see("tab  write a prefill")
        assert "tab prefill" in ui.rows[-1]
        await ui.click_on("tab prefill")
        assert ui.composer.reasoning.has_focus
        await ui.see("^k keep")


async def test_each_idea_has_one_name_and_a_probe_makes_no_claim_about_the_answer():
    async with scripted(leaning_model(["500", "500", "860"]), size=(110, 60)) as ui:
        ui.server.routes["/tokenize"] = lambda got: {
            "tokens": [1] * len(got.body["content"].split())
        }
        configure(ui.workspace, probes=True)
        await ui.send("/preset auto")
        await ui.see("Prefill: auto ─")
        await ui.send("Go")
        await ui.see("Probes on the way: 500 [list]", "auto · wrapped up")
        assert not any(word in ui.text.lower() for word in ("lean", "sure", "early exit", "99%"))
        await ui.press("ctrl+t")
        await ui.send("Again")
        await ui.see("Reasoning skipped")
        assert "· skip" not in ui.text


async def test_the_editor_of_a_thought_shows_the_question_and_the_tint():
    async with scripted(thinks_then_answers(" Theirs.", "Ok")) as ui:
        await ui.type("Which\nway [now]?")
        await ui.press("tab")
        await ui.send("Mine.")
        tint = ui.style_of("Mine.")
        await ui.press("up", "e")
        await ui.type(" Added. ")
        await ui.see("Edit the reply", "Which way [now]?", "Added.")
        for word in "Mine.", "Added.":
            assert (ui.style_of(word).color, ui.style_of(word).bgcolor) == (
                tint.color,
                tint.bgcolor,
            )
        assert ui.style_of("Theirs.").color != tint.color

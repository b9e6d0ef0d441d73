"""Presets, keys, themes and experiment results in the app."""

import pytest

from tests.support.chatting import scripted_model, thinkchat, thinks_then_answers
from tests.tui.driver import scripted
from thinkchat.core.config import config_path, folder, load_config
from thinkchat.core.prefill import Prefill
from thinkchat.generate.presets import PresetLibrary, preset_folder
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import write_text
from thinkchat.tui.keys import Keymap
from thinkchat.tui.parser import InputParser
from thinkchat.tui.themes import BUILT_IN, load_themes


async def test_the_preset_library():
    write_text(preset_folder() / "broken.toml", "closed = ")
    async with scripted(size=(200, 40)) as ui:
        await ui.press("f2")
        await ui.see("broken.toml")
        await ui.press("ctrl+n")
        await ui.type("[/mine]")
        await ui.press("tab", "tab")
        await ui.type("About {{topic}} {x}: ")
        await ui.press("ctrl+s")
        await ui.see("About·{{topic}}·{x}:·")
        await ui.press("ctrl+r", "ctrl+s", "ctrl+o", "tab")
        await ui.type("Second")
        await ui.press("ctrl+s")
        assert PresetLibrary().get("[/mine]-copy").description == "Second"
        await ui.press("f8", "down", "enter")
        await ui.type("mine")
        assert [each.name for each in PresetLibrary().search("mine]")] == ["[/mine]"]
        await ui.press("enter")

        await ui.click_on("keep")
        await ui.press("escape")
        await ui.type("Hi")
        await ui.press("enter")
        await ui.see("Fill in [/mine]")
        await ui.send("tides")
        assert ui.path[-1].reply.prefill == Prefill("About tides {x}: ")
        assert ui.composer.preset.name == "[/mine]"


async def test_a_number_left_empty_in_a_preset_takes_its_default():
    async with scripted() as ui:
        await ui.press("f2", "ctrl+n")
        for key, value in {"name": "mine", "agree": "", "settle": "4"}.items():
            ui.app.screen.inputs[key].value = value
        await ui.press("ctrl+s")
    saved = PresetLibrary().get("mine")
    assert (saved.agree, saved.settle, saved.budget) == (1, 4, None)


async def test_saving_the_prefill_and_a_part_of_the_reasoning():
    async with scripted(thinks_then_answers("First look. Then leap.", "Ok")) as ui:
        await ui.send("Hi")
        await ui.press("up", "e", *["shift+left"] * 10, "ctrl+t")
        await ui.type("leap")
        await ui.press("enter", "escape", "tab")
        await ui.type("<think>\nTyped.\n</think>")
        await ui.command("save as a preset")
        await ui.type("typed")
        await ui.press("enter")
    assert PresetLibrary().get("leap").prefill == Prefill("Then leap.")
    assert PresetLibrary().get("typed").prefill == Prefill("Typed.", closed=True)


async def test_cycling_comes_back_to_what_was_typed():
    async with scripted() as ui:
        await ui.press("tab")
        await ui.type("Mine")
        await ui.press(*["ctrl+t"] * (len(PresetLibrary().presets) + 1))
        assert ui.composer.preset.prefill == Prefill("Mine")


async def test_keys_can_be_rebound_and_help_shows_them():
    write_text(config_path(), '[keys]\nsend = "ctrl+s"\nnewline = "enter"\nhelp = "f11"')
    async with scripted(size=(80, 24)) as ui:
        await ui.press("a", "enter", "b", "ctrl+s")
        await ui.settle()
        assert ui.path[0].content == "a\nb"
        assert len(ui.rows[-1].strip().split("   ")) <= 5
        await ui.press("f11")
        await ui.see("ctrl+s  Send the message")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"sned": "f5"}, r"keys\.sned is not an action \(did you mean send"),
        ({"send": "control+x"}, "keys.send has the unknown key"),
        ({"send": "f5", "new": "f5"}, "as keys.new does"),
    ],
)
def test_a_wrong_binding_is_named(keys, cause):
    with pytest.raises(ThinkchatError, match=f"config.toml: .*{cause}"):
        Keymap(keys)


@pytest.mark.parametrize(
    ("written", "report"),
    [("ctrl+alt+up", "\x1b[1;7A"), ("alt+ctrl+up", "\x1b[1;7A"), ("Shift+Ctrl+T", "\x1b[116;6u")],
)
def test_modifiers_can_be_written_in_any_order(written, report):
    (pressed,) = InputParser().feed(report)
    assert Keymap({"new": written}).find(pressed.key, "chat") == "new"


async def test_every_action_is_in_the_palette_and_none_crashes_an_empty_chat():
    async with scripted() as ui:
        offered = set()
        for keys in (["f2"], ["escape", "x", "ctrl+s"], ["escape"]):
            await ui.press(*keys)
            await ui.settle()
            await ui.press("ctrl+p")
            offered |= {choice.value for choice in ui.app.screen.choices}
            await ui.press("escape")
        assert offered == set(ui.app.keymap.actions) - {"palette"}
        await ui.press("ctrl+n")
        for name in sorted(offered - {"quit"}):
            ui.app.action_do(name)
            await ui.pilot.pause()
            await ui.press("escape")
            assert ui.app.is_running


def luminance(colour):
    parts = [int(colour[at : at + 2], 16) / 255 for at in (1, 3, 5)]
    linear = [
        part / 12.92 if part <= 0.04045 else ((part + 0.055) / 1.055) ** 2.4 for part in parts
    ]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05


def test_the_shipped_themes_are_legible():
    schemes, problems = load_themes()
    assert (len(schemes), problems) == (5, [])
    for name, palette in schemes.items():
        for key in (
            "foreground",
            "muted",
            "prefill",
            "reasoning",
            "cached",
            "evaluated",
            "warning",
        ):
            low, high = sorted(
                luminance(each) for each in (getattr(palette, key), palette.background)
            )
            assert high / low >= (7 if name == "high-contrast" else 4.5), (name, key)


async def test_a_users_theme_is_applied_and_remembered():
    paper = (BUILT_IN / "paper.toml").read_text()
    write_text(
        folder("config") / "themes" / "mine.toml",
        paper.replace('primary = "#2f56c4"', 'primary = "#123456"'),
    )
    write_text(folder("config") / "themes" / "bad.toml", paper.replace("#7a35b8", "mauvish"))
    async with scripted(
        thinks_then_answers("hm", "```python\nimport x\n```"), size=(200, 40)
    ) as ui:
        assert "bad.toml, line 15: prefill must be a colour" in load_themes()[1][0]
        await ui.send("Hi")
        await ui.command("theme")
        await ui.type("mine")
        await ui.press("enter")
        await ui.until(lambda: ui.style_of("import").color.name == "#123456")
    assert load_config().theme == "mine"


async def test_without_colour_the_prefill_is_underlined(monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    async with scripted() as ui:
        await ui.press("ctrl+t")
        await ui.send("Hi")
        await ui.see("No deliberation")
        assert ui.style_of("No deliberation").underline


async def test_an_experiment_opens(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with scripted_model(thinks_then_answers("so 28", "It is 28")) as server:
        thinkchat("sweep", "--cases", "word-problems", "--url", server.url)
    async with scripted() as ui:
        await ui.press("f9")
        await ui.click_on("sweep: word-problems")
        await ui.see("steps prefilled", "Recovery")
        await ui.press("x", "enter", "r", "enter")
        await ui.see("It is 28")
    assert "| Steps |" in (tmp_path / "sweep.md").read_text()

"""The real app on the real engine."""

import os
import signal

import pytest

from tests.support.chatting import embedded
from tests.tui.driver import running
from thinkchat.core.config import load_config
from thinkchat.core.prefill import WRAP_UP, Prefill, Preset
from thinkchat.core.settings import Source

COUNTING = Preset(prefill=Prefill("1, 2, 3, 4, 5, 6, 7,"))


async def test_a_skipped_turn_with_its_figures_and_its_prompt(smollm2):
    async with running(embedded(smollm2), temperature=0, max_tokens=2) as ui:
        await ui.type("Capital of France?")
        await ui.press("ctrl+t", "tab", "tab")
        await ui.send("The capital of France is")
        usage = ui.path[-1].reply.usage
        await ui.see("France is Paris.", "No deliberation needed.", "CPU", "tok/s", "/1,024")
        await ui.see(f"evaluated {usage.evaluated}  prefill {usage.prefill}  reasoning 0  answer 2")
        assert ui.style_of("The capital").bgcolor != ui.style_of(" Paris").bgcolor
        assert not ui.composer.preset.prefill

        await ui.type("And of Spain, please? ")
        await ui.until(lambda: not ui.workspace.warmup.working)
        await ui.send("")
        await ui.see("warmed)")
        await ui.press("f3")
        await ui.see(
            "Cache miss: reasoning stripped", "And·of·Spain", ui.path[-1].reply.fingerprint
        )
        assert ui.style_of("And").color != ui.style_of("<think>").color


async def test_stop_edit_the_thought_and_continue(smollm2):
    async with running(embedded(smollm2), temperature=0) as ui:
        ui.composer.preset = COUNTING
        await ui.type("Count to 500.")
        await ui.press("enter")
        await ui.see("10, 11,")
        await ui.press("escape")
        await ui.see("Stopped.")
        stopped = ui.path[-1]
        assert "10, 11," in stopped.reasoning

        await ui.press("up", "e")
        await ui.see("Edit the reply")
        ui.app.screen.reasoning.move_cursor((0, len("1, 2, 3, 4, 5, 6, 7, 8, 9,")))
        await ui.type(" 100, 101, 102,")
        await ui.press("ctrl+g")
        await ui.see("102, 103,")
        await ui.press("ctrl+g")
        await ui.until(lambda: not ui.session.live or ui.session.live[0].node.content)
        await ui.press("escape")
        await ui.settle()
        edited = ui.path[-1]
        assert edited.reasoning.startswith("1, 2, 3, 4, 5, 6, 7, 8, 9, 100, 101, 102, 103")
        assert edited.reasoning.endswith(WRAP_UP)
        assert edited.reply.usage.cached > stopped.reply.usage.prompt
        assert ui.session.siblings(edited) == [stopped.id, edited.id]


async def test_the_compare_pane_forks_the_history(smollm2):
    async with running(embedded(smollm2), temperature=0.7, seed=None, max_tokens=8) as ui:
        await ui.until(lambda: ui.workspace.capabilities)
        await ui.type("Name a colour.")
        await ui.press("ctrl+s")
        await ui.settle()
        await ui.see("1  baseline", "2  skip", "(shared device)", "reasoning -")
        left, right = (each.node for each in ui.app.screen.replies)
        assert left.reply.settings == right.reply.settings
        assert left.reply.settings.sampling.seed is not None
        # Either side may reach the engine first, and the other forks from it.
        evaluated = left.reply.usage.evaluated + right.reply.usage.evaluated
        assert evaluated <= right.reply.usage.prompt + 2
        await ui.press("1")
        await ui.see("1/2")
        assert ui.path[-1].id == left.id


async def test_failures_keep_the_app_and_the_draft(hybrid, smollm2):
    async with running(embedded(smollm2, ctx=128)) as ui:
        await ui.send("word " * 200)
        await ui.see("but the context holds 128")
        assert ui.composer.editor.value == "word " * 200

        ui.composer.editor.value, ui.composer.preset = "Count.", COUNTING
        engine = ui.workspace.pool.backend(ui.session.settings.source).process.pid
        os.kill(engine, signal.SIGSTOP)
        await ui.press("enter")
        await ui.until(lambda: ui.workspace.pool.backend(ui.session.settings.source).process._calls)
        os.kill(engine, signal.SIGKILL)
        await ui.see("engine process died")
        assert (ui.composer.editor.value, ui.composer.preset.prefill) == (
            "Count.",
            COUNTING.prefill,
        )
        await ui.press("enter")
        await ui.see("7, 8")


@pytest.mark.parametrize("content", [None, b"no GGUF at all"])
async def test_a_bad_model_file_is_said_once(tmp_path, content):
    if content:
        (tmp_path / "m.gguf").write_bytes(content)
    async with running(embedded(tmp_path / "m.gguf"), size=(200, 30)) as ui:
        await ui.see("m.gguf", "[choose a model]")
        await ui.send("Hello")
        await ui.see("[try again]")
        assert (ui.text.count("m.gguf"), ui.composer.editor.value) == (1, "Hello")


async def test_the_first_launch_offers_three_ways_and_remembers(hybrid):
    async with running(Source()) as ui:
        await ui.see("Download SmolLM3-3B", "1.9 GB", "Pick a GGUF file", "Enter a server URL")
        await ui.press("down", "enter")
        await ui.see("GGUF file in")
        await ui.type(str(hybrid))
        await ui.press("enter")
        await ui.see("tiny-hybrid", "CPU")
    assert load_config().source.model == str(hybrid)

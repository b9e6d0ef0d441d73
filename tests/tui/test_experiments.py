"""Starting experiments in the app, watching them, and reading their replies."""

import threading

from tests.lab.support import sums, thinker
from tests.lab.test_lock_in import gullible, problems
from tests.support.scripted_server import HANG, sse
from tests.tui.driver import scripted
from thinkchat.generate.presets import PresetLibrary
from thinkchat.lab.experiment import open_experiment, saved_experiments


async def test_tune_from_the_form_to_a_preset_in_the_chat(tmp_path):
    async with scripted(thinker(lambda _: 0), size=(120, 60)) as ui:
        await ui.send(f"/tune {sums(tmp_path, 4)}")
        await ui.see("Tune: find the best prefill")
        await ui.press("tab")
        await ui.type("skip")
        await ui.press("enter")
        await ui.see("On the held-out cases", "Held out", "winner, front", "Save the winner")
        await ui.press("p")
        await ui.type("mine")
        await ui.press("enter", "escape")
        await ui.send("/preset mine")
        await ui.send("What is 3 plus 1000?")
        assert ui.path[-1].reply.preset.name == "mine"
    assert PresetLibrary().get("mine").prefill == PresetLibrary().get("skip").prefill


async def test_a_sweep_runs_beside_the_chat_and_stops_and_goes_on(tmp_path):
    stalled, model = threading.Event(), thinker()
    stalled.set()

    def reply(prompt):
        return sse(HANG) if "is 1 " in prompt and stalled.is_set() else model(prompt)

    async with scripted(reply, size=(120, 50)) as ui:
        await ui.press("f9")
        await ui.click_on("Budgets:")
        await ui.press("enter")
        await ui.see("Name a case file")
        await ui.type("x" * 300)
        await ui.press("enter")
        await ui.see("Cannot read")
        await ui.press("ctrl+u")
        await ui.type(str(sums(tmp_path, 2)))
        await ui.press("enter")
        await ui.see("5/10 runs", "thinking budget", "s Stop")
        await ui.press("escape")
        await ui.send("What is 3 plus 1000?")
        assert ui.path[-1].content == "It is 1003."
        await ui.command("lock-in")
        await ui.see("Another experiment is running")
        await ui.press("f9")
        await ui.see("running · m")
        await ui.press("enter")
        await ui.see("s Stop")
        await ui.press("s")
        await ui.see("c Continue", "unfinished (5 of 10 runs)")
        stalled.clear()
        await ui.press("c")
        await ui.see("from 256 up")
        ui.app.clear_notifications()
        await ui.click_on("64  ")
        await ui.see("budget 64 · fail")
        assert "budget 256" not in ui.text
        await ui.press("enter")
        await ui.see("Case 1 · budget 64", "What is 0 plus 1000?", "Fail: concluded 0, not 1000")


async def test_lock_in_and_compare_start_from_the_palette(tmp_path):
    async with scripted(gullible(after=1), size=(120, 50)) as ui:
        for words, result in ("lock-in", "steps past the flaw"), ("many cases", "Saved by skip"):
            await ui.command(words)
            await ui.see("Runs at once")
            await ui.type(str(problems(tmp_path, 2, solved=True)))
            await ui.press("enter")
            await ui.see(result, "Finished")
            ui.app.clear_notifications()
            await ui.press("escape")


async def test_quitting_keeps_what_has_run(tmp_path):
    def reply(prompt):
        return sse(HANG) if "is 1 " in prompt else thinker()(prompt)

    async with scripted(reply) as ui:
        await ui.command("many cases")
        await ui.see("Runs at once")
        await ui.type(str(sums(tmp_path, 2)))
        await ui.press("enter")
        await ui.see("2/4 runs")
    assert len(open_experiment(saved_experiments()[0]).runs) == 2

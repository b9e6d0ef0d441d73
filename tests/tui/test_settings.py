from textual.events import Key

from tests.tui.driver import scripted


async def edit(ui, **values):
    await ui.press("f4")
    await ui.see("Settings of this conversation")
    for key, value in values.items():
        ui.app.screen.inputs[key].value = value
    await ui.press("ctrl+s")
    return ui.session.settings


async def test_markers_are_set_and_stay_with_their_model():
    async with scripted() as ui:
        marked = {"opening": "<think>", "closing": "</think>", "template_args": '{"b":1, "a":2}'}
        source = (await edit(ui, kv_cache="q8_0", **marked)).source
        assert (source.markers, source.kv_cache) == (("<think>", "</think>"), "q8_0")
        assert source.template_args == '{"a": 2, "b": 1}'
        settings = await edit(ui, presence_penalty="1.5")
        assert (settings.source, settings.sampling.presence_penalty) == (source, 1.5)
        moved = (await edit(ui, model="other", kv_cache="q4_0")).source
        assert (moved.markers, moved.template_args, moved.kv_cache) == (None, None, "q4_0")
        await edit(ui, opening="<a>")
        await ui.see("an opening and a closing marker")


async def test_line_breaks_in_markers_outlast_the_form():
    async with scripted() as ui:
        settings = ui.session.settings
        source = settings.source.replace(markers=("<think>\n", "\n</think>\n\n"))
        ui.workspace.configure(settings.replace(source=source))
        assert (await edit(ui, temperature="0.5")).source == source


async def test_keys_that_arrive_together_with_tab_land_in_their_own_fields():
    async with scripted() as ui:
        await ui.press("f4")
        await ui.see("Settings of this conversation")
        fields = ui.app.screen.inputs
        fields["top_k"].focus()
        await ui.until(lambda: fields["top_k"].has_focus)
        for key, character in ("2", "2"), ("0", "0"), ("tab", "\t"), ("1", "1"):
            ui.app.post_message(Key(key, character))
        await ui.until(lambda: len(fields["top_k"].value + fields["min_p"].value) == 3)
        assert (fields["top_k"].value, fields["min_p"].value) == ("20", "1")

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from thinkchat.core.prefill import Prefill, Preset
from thinkchat.core.settings import Sampling
from thinkchat.generate.presets import PresetLibrary, as_toml, preset_folder, read_preset
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import write_text

texts = st.text(st.characters(codec="utf-8") | st.sampled_from("\n\r\t \"'\\{}\x1b"))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    texts,
    st.booleans(),
    texts,
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_whitespace_survives_exactly(tmp_path, reasoning, closed, answer, encoding, newline):
    preset = Preset(
        "p", prefill=Prefill(reasoning, closed, answer), budget=0, sampling=Sampling(top_k=3)
    )
    (tmp_path / "p.toml").write_bytes(as_toml(preset).replace("\n", newline).encode(encoding))
    assert read_preset(tmp_path / "p.toml") == preset


def test_the_built_in_presets_cover_each_kind():
    library = PresetLibrary()
    assert not library.problems
    assert {each.prefill.kind for each in library.presets.values()} == {
        "baseline",
        "skip",
        "steer",
        "answer start",
    }
    assert library.get("skip-empty").prefill == Prefill(closed=True)


def test_a_broken_file_is_named_and_the_rest_load():
    write_text(preset_folder() / "bad.toml", 'closed = true\nreasoning = "open\n')
    write_text(preset_folder() / "typo.toml", '\n\nclosed = "yes"\n')
    write_text(preset_folder() / "good.toml", 'reasoning = "<think>\\nHm\\n</think>\\n\\n"')
    library = PresetLibrary()
    assert library.get("good").prefill == Prefill("Hm", closed=True)
    assert "bad.toml" in library.problems[0]
    assert "line 2" in library.problems[0]
    assert "typo.toml, line 3: closed must be true or false" in library.problems[1]


def test_editing_keeps_comments_and_never_overwrites_another():
    write_text(preset_folder() / "a.toml", '# why\nreasoning = "one"\n')
    library = PresetLibrary()
    path = library.save(Preset("b", prefill=Prefill("two")), replaces="a")
    assert "# why" in path.read_text()
    assert "a" not in library.presets
    assert library.save(Preset("../a", prefill=Prefill("three"))).name == "a-2.toml"
    with pytest.raises(ThinkchatError, match="already"):
        library.save(Preset("b"))


def test_a_built_in_preset_can_be_overridden_but_not_deleted():
    library = PresetLibrary()
    original = library.get("skip")
    library.save(Preset("skip", prefill=Prefill("Mine", True)), replaces="skip")
    assert library.get("skip") != original
    library.delete("skip")
    assert library.get("skip") == original
    with pytest.raises(ThinkchatError, match="built in"):
        library.delete("skip")


def test_only_double_braces_round_a_name_are_fields():
    preset = Preset("p", prefill=Prefill("{{a}} {b} {{1+1}} {{a}}", answer='{"k": {{v}}}'))
    assert preset.blanks == ["a", "v"]
    filled = preset.filled({"a": "{{v}}\\1", "v": "2"}).prefill
    assert (filled.reasoning, filled.answer) == ("{{v}}\\1 {b} {{1+1}} {{v}}\\1", '{"k": 2}')
    with pytest.raises(ThinkchatError, match="--field v="):
        preset.filled({"a": ""})

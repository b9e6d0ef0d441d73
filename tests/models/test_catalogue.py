import pytest

from thinkchat.models import catalogue
from thinkchat.support.errors import ThinkchatError


def place(relative):
    path = catalogue.models_folder() / relative
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"12345")
    return path


@pytest.mark.parametrize(
    "name", ["acme/Tiny:Q4_0", "acme/Tiny", "tiny", "Tiny:q4_0", "tiny-Q4_0", "tiny-Q4_0.gguf"]
)
def test_every_spelling_resolves(name):
    place("acme/Other/Q4_0/other.gguf")
    path = place("acme/Tiny/Q4_0/tiny-Q4_0.gguf")
    assert catalogue.resolve(name) == path


def test_an_ambiguous_name_lists_the_choices_and_removes_nothing():
    place("acme/Tiny/Q4_0/a.gguf")
    place("acme/Tiny/Q8_0/b.gguf")
    for action in (catalogue.resolve, catalogue.remove):
        with pytest.raises(ThinkchatError, match="acme/Tiny:Q4_0, acme/Tiny:Q8_0"):
            action("tiny")
    assert len(catalogue.installed()) == 2


@pytest.mark.parametrize(
    ("name", "message"),
    [("acme/Gone", "models pull acme/Gone"), ("gone.gguf", "no model file"), ("x" * 999, "none")],
)
def test_unknown_names(name, message):
    with pytest.raises(ThinkchatError, match=message):
        catalogue.resolve(name)


def test_a_file_elsewhere_resolves_but_is_never_removed(tmp_path):
    path = tmp_path / "mine.gguf"
    path.touch()
    assert catalogue.resolve(str(path)) == path
    with pytest.raises(ThinkchatError):
        catalogue.remove(str(path))
    assert path.exists()


def test_parts_count_as_one_model_and_go_together():
    first = place("acme/Big/Q4_0/big-00001-of-00002.gguf")
    place("acme/Big/Q4_0/big-00002-of-00002.gguf")
    loose = place("by-hand.gguf")
    found = [(model.name, model.path, model.size) for model in catalogue.installed()]
    assert found == [("acme/Big:Q4_0", first, 10), ("by-hand", loose, 5)]
    catalogue.remove("big")
    assert list(catalogue.models_folder().iterdir()) == [loose]


def test_the_default_is_preferred_to_any_other_model():
    assert catalogue.default_installed() is None
    other = place("acme/Tiny/Q4_0/a.gguf")
    assert catalogue.default_installed() == other
    default = place(f"{catalogue.DEFAULT_WEIGHTS_REPO}/Q4_0/b.gguf")
    other.touch()
    assert catalogue.default_installed() == default

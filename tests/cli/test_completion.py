import pytest

from tests.support.chatting import thinkchat
from thinkchat.core.config import config_path
from thinkchat.models.catalogue import models_folder, resolve
from thinkchat.support.files import write_text


@pytest.fixture
def offered(monkeypatch, tmp_path):
    (folder := tmp_path / "work").mkdir()
    (folder / "code.jsonl").touch()

    def complete(line):
        monkeypatch.setenv("_THINKCHAT_COMPLETE", "bash_complete")
        monkeypatch.setenv("COMP_WORDS", f"thinkchat {line}")
        monkeypatch.setenv("COMP_CWORD", str(len(line.split())))
        return thinkchat(cwd=folder).stdout.split()

    return complete


@pytest.mark.parametrize(
    ("line", "offer"),
    [
        ("tune --cases wo", "plain,word-problems"),
        ("compare --cases codi", "plain,coding"),
        ("compare --cases cod", "file,cod"),
        ("sweep --cases ~/sets/", "file,~/sets/"),
    ],
)
def test_cases_are_files_or_built_in_sets(offered, line, offer):
    assert offered(line) == [offer]


def test_a_pulled_model_is_offered_by_a_name_that_loads_it(offered):
    write_text(path := models_folder() / "owner/Small-3B/Q4_0/small.gguf", "")
    assert offered("ask --model Sm") == ["plain,Small-3B"]
    assert resolve("Small-3B") == path


def test_profiles_are_offered_unless_the_config_is_broken(offered):
    write_text(config_path(), '[profiles.desk]\nurl = "http://localhost:8080"')
    assert offered("ask --profile d") == ["plain,desk"]
    write_text(config_path(), "[profiles.desk")
    assert offered("ask --profile d") == []

import codecs

import pytest

from thinkchat.config import config_path, load_config, remember
from thinkchat.errors import ThinkchatError
from thinkchat.files import decode_text, parse_json, write_text

TEXT = '# mine\nsystem = """\nBe brief, café.\nVery."""\ntemperature = 1\n\n[profiles.a]\nurl = "http://x"\n'


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_however_it_was_saved(encoding, newline):
    write_text(config_path(), "")
    config_path().write_bytes(TEXT.replace("\n", newline).encode(encoding))
    config = load_config()
    assert (config.system, config.sampling.temperature) == ("Be brief, café.\nVery.", 1.0)
    assert config.profiles["a"].url == "http://x"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('\ntemperature = "hot"', "line 2: temperature must be a number, not 'hot'"),
        ("ctx = 3", "line 1: ctx must be from 16"),
        ("temprature = 1", "did you mean temperature"),
        ('history = "all"', "history must be 'template' or 'exact'"),
        ("[profiles.a]\nurl = 'x'\n[profiles.b]\nurl = 5", "line 4: profiles.b.url must be text"),
        ("[profiles.a]\nmodel = 'm'", "profiles.a lacks the key url"),
        ("a = \n", "not valid TOML.*line 1"),
        ("a = " + "[" * 5000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_a_wrong_value_is_named_with_its_file(text, message):
    write_text(config_path(), text)
    with pytest.raises(ThinkchatError, match=f"config.toml.*{message}"):
        load_config()


def test_remembering_keeps_comments_and_tables():
    write_text(config_path(), TEXT)
    remember(theme="paper", temperature=None)
    config = load_config()
    assert (config.theme, config.sampling.temperature, list(config.profiles)) == (
        "paper",
        None,
        ["a"],
    )
    assert config_path().read_text().startswith("# mine")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"ok\ncaf\xe9", "line 2.*UTF-8"),
        (b"\x89PNG\0\0\0\1\xff", "binary"),
        (codecs.BOM_UTF16_LE + b"a", "UTF-8"),
    ],
)
def test_what_is_not_text_is_refused(data, message):
    with pytest.raises(ThinkchatError, match=message):
        decode_text(data, "file")


def test_json_that_python_cannot_hold():
    assert parse_json('"a\\ud800 \\ud83d\\ude00"', "file") == "a\ufffd 😀"
    with pytest.raises(ThinkchatError, match="nested too deeply"):
        parse_json("[" * 100_000, "file")

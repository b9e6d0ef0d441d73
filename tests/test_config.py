import codecs

import pytest

from thinkchat.core.config import config_path, load_config, remember
from thinkchat.core.settings import Source
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import decode_text, parse_json, write_text
from thinkchat.support.records import dump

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
        ('\ntemperature = "hot"', "line 2: temperature must be a number"),
        ("ctx = 3", "line 1: ctx must be from 16"),
        ("temprature = 1", "did you mean temperature"),
        ('history = "all"', "history must be 'template' or 'exact'"),
        ("[profiles.a]\nurl = 'x'\n[profiles.b]\nurl = 5", "line 4: profiles.b.url must be text"),
        ("[profiles.a]\nmodel = 'm'", "profiles.a lacks the key url"),
        ('markers = "<think>"', "line 1: markers must be an opening and a closing marker"),
        ("[profiles.a]\nurl = 'x'\nmarkers = ['<a>', ' ']", "line 3: profiles.a.markers must be"),
        ("template_args = ['a=1']", "line 1: template_args must be a table"),
        ("[template_args]\na = nan", "line 1: template_args must be a table of values that JSON"),
        ('kv_cache = "q8"', "kv_cache must be .*'q8_0'"),
        ("presence_penalty = 3", "presence_penalty must be from -2 to 2"),
        ("ctx =\xa0512", "line 1, column 6"),
        ("ctx = 512\nmodel = “m”", "line 2, column 9"),
        ("```toml\nctx = 512\n```", "line 1, column 1"),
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


def test_markers_and_template_arguments_load_as_a_source_has_them():
    write_text(
        config_path(),
        'markers = ["<a>", "</a>"]\nkv_cache = "q8_0"\n'
        '[template_args]\nz = { b = 1, a = [true] }\nday = 2026-01-31\neffort = "höch"\n'
        '[profiles.p]\nurl = "http://x"\nmarkers = ["[", "]"]\ntemplate_args = { n = 2 }\n',
    )
    config = load_config()
    arguments = '{"day": "2026-01-31", "effort": "höch", "z": {"b": 1, "a": [true]}}'
    assert config.source == Source(
        kv_cache="q8_0", markers=("<a>", "</a>"), template_args=arguments
    )
    profile = config.profiles["p"]
    assert (profile.markers, profile.template_args) == (("[", "]"), '{"n": 2}')


@pytest.mark.parametrize("arguments", ['{"a": {"b": [1]}, "c": "x"}', '{"a": null}'])
def test_a_source_that_is_remembered_loads_again(arguments):
    write_text(config_path(), TEXT)
    source = Source("m", kv_cache="q4_0", markers=("<a>\n", "</a>"), template_args=arguments)
    remember(**dump(source), seed=3)
    config = load_config()
    assert (config.source, config.sampling.seed, list(config.profiles)) == (source, 3, ["a"])
    assert ("[template_args" in config_path().read_text()) == ("null" not in arguments)


@pytest.mark.parametrize("key", ["sk-a1/B2c3d4e5f6g7", "kzqwXrtPlmnbvcxzasdf", "8841927730019283"])
@pytest.mark.parametrize(
    "line",
    [
        'headers = "Authorization: Bearer {}"',
        'headers = "{}"',
        'headers = ["Authorization: Bearer {}"]',
        "headers = Authorization: Bearer {}",
        'headers = {{ Authorization = ["{}"] }}',
        'headers = {{ "Authorization: Bearer {}" = true }}',
        "headers = {{ X-Key = {} }}",
        'extra_body = "api_key={}"',
        'api_key = "{}"',
        "api_key_env = {}",
        '"{}" = true',
        'stall_s = "{}"',
        'template_args = "{}"',
        'markers = "{}"',
        '[profiles]\nb = "https://me:{}@host"',
    ],
)
def test_a_line_that_may_hold_a_key_is_named_but_not_quoted(line, key):
    write_text(config_path(), f'[profiles.a]\nurl = "http://x"\n{line.format(key)}\n')
    with pytest.raises(ThinkchatError, match=r"config\.toml.*line [34]") as refusal:
        load_config()
    assert key[:6] not in str(refusal.value)

"""What scripts need of `ask`: files, a schema, only the code, and nothing stored."""

import json
from pathlib import Path

import pytest

from tests.support import documents as made
from tests.support.chatting import as_json, flags, scripted_model, thinkchat, thinks_then_answers
from tests.support.scripted_server import raw_stream
from tests.support.templates import THINKING
from thinkchat.engine.snapshots import snapshot_folder

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


def prompt(*arguments, **options):
    return thinkchat("prompt", *arguments, "--template", THINKING, **options)


def test_files_follow_the_prompt_and_an_at_sign_gets_a_hint():
    made.write_invoice("invoice.pdf")
    made.write_page(Path("page.html"))
    Path("a.py").write_text("one\ntwo\n")
    done = prompt("Compare", "--file", "invoice.pdf", "-f", "a.py:2", stdin="piped")
    assert "Compare\n\npiped\n\ninvoice.pdf:\n```\n[Page 1]\n# Invoice 2041" in done.stdout
    assert "\n\na.py, line 2:\n```\ntwo\n```<|im_end|>" in done.stdout
    hinted = prompt("What is in @page.html?")
    assert "use --file page.html" in hinted.stderr and "Opening hours" not in hinted.stdout
    assert "Did you mean a.py?" in prompt("Hi", "--file", "aa.py", status=1).stderr


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        ("Here:\n```python\nx = 1\n\ny = 2\n```\nRun:\n```sh\npython\n```", "x = 1\n\ny = 2\n"),
        ("1. Do:\n   ```\n   if a:\n       b\n   ```", "if a:\n    b\n"),
        ("print(1)", "print(1)\n"),
    ],
)
def test_code_prints_only_the_code(answer, code):
    with scripted_model(
        thinks_then_answers("```\nnot this one, though it is longest\n```", answer)
    ) as server:
        assert thinkchat("ask", "Hi", "--code", "--url", server.url).stdout == code


def test_code_that_was_cut_off_is_not_printed():
    with scripted_model(lambda _: raw_stream("</think>```\nrm -r /tmp", finish="length")) as server:
        assert thinkchat("ask", "Hi", "--code", "--url", server.url, status=1).stdout == ""


@pytest.mark.parametrize("written", [SCHEMA, {"name": "city", "schema": SCHEMA}])
def test_a_schema_is_enforced(hybrid, written):
    Path("s.json").write_text(json.dumps(written), "utf-8-sig")
    options = "ask", "Hi", "--schema", "s.json", "--budget", 4, *flags(hybrid)
    assert json.loads(thinkchat(*options).stdout) in ({"city": "Paris"}, {"city": "Rome"})
    assert "no whole JSON" in thinkchat(*options, "--max-tokens", 6, status=1).stderr


def test_an_example_is_no_schema():
    Path("s.json").write_text('{"city": "Paris"}')
    assert "not a JSON schema" in thinkchat("ask", "Hi", "--schema", "s.json", status=1).stderr


def test_no_save_reads_a_conversation_and_leaves_every_file_as_it_was(hybrid, home):
    def files():
        kept = (path for kind in ("data", "cache/snapshots") for path in (home / kind).rglob("*"))
        return {path: path.read_bytes() for path in kept if path.is_file()}

    options = "--max-tokens", 2, "--answer", "A", *flags(hybrid)
    assert as_json("ask", "ǆ" * 300, "--no-save", *options)["conversation"] is None
    assert files() == {}
    first = as_json("ask", "word " * 100, *options)
    before = files()
    second = as_json("ask", "ǆ", "-c", "--no-save", *options)
    assert second["usage"]["prompt"] > first["usage"]["prompt"] and files() == before
    assert any(path.parent == snapshot_folder() for path in before)


def test_a_one_line_ask_leaves_no_snapshot_until_it_is_continued(hybrid):
    options = "--max-tokens", 2, "--answer", "A", *flags(hybrid)
    thinkchat("ask", "Hi", *options)
    assert not list(snapshot_folder().glob("*"))
    thinkchat("ask", "More", "-c", *options)
    assert len(list(snapshot_folder().glob("*"))) == 1

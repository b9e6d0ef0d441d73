import os
from pathlib import Path

import pytest

from thinkchat.chat.applying import Outdated, planned, proposals
from thinkchat.chat.attachments import named
from thinkchat.core.messages import Message
from thinkchat.core.node import Node
from thinkchat.core.reply import Reply
from thinkchat.support.errors import ThinkchatError

STATS = """\
import math

LIMIT = 30


def mean(values):
    return sum(values) / (len(values) - 1)


@cached
def spread(values):
    middle = mean(values)

    return math.sqrt(middle)


class Tally:
    def add(self, value):
        self.total += value

    def clear(self):
        self.total = 1
"""
MEAN = "def mean(values):\n    return sum(values) / len(values)"
FIXED = STATS.replace("(len(values) - 1)", "len(values)")
CLEARED = STATS.replace("total = 1", "total = 0")
OLD, NEW = "    return sum(values) / (len(values) - 1)", "    return sum(values) / len(values)"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    Path("stats.py").write_text(STATS)
    Path("main.py").write_text("import stats\nprint(stats.mean([1]))\n")


def reply(text, finish="stop"):
    return Node.of(Message.plain("assistant", text), Reply(finish))


def change_by(code, name="stats.py", language="python", mode=None):
    (proposal,) = proposals(reply(f"```{language}\n{code}\n```"), [])
    return planned(proposal, name, mode)


@pytest.mark.parametrize(
    ("code", "result"),
    [
        (MEAN, FIXED),
        (f"# stats.py\n{MEAN}", FIXED),
        (f"# ... existing code ...\n\n{MEAN}\n\n# ... rest unchanged", FIXED),
        (NEW.strip(), FIXED),
        (FIXED.rstrip(), FIXED),
        ("LIMIT = 60", STATS.replace("30", "60")),
        (f"import math\nimport os\n\n{MEAN}", FIXED.replace("math\n", "math\nimport os\n", 1)),
        ("def clear(self):\n    self.total = 0", CLEARED),
        ("class Tally:\n    def clear(self):\n        self.total = 0", CLEARED),
        ("class Tally:\n    ...\n\n    def clear(self):\n        self.total = 0", CLEARED),
        (
            "def spread(values):\n    return 0",
            STATS.replace("middle = mean(values)\n\n    return math.sqrt(middle)", "return 0"),
        ),
        (
            f"def size(values):\n    return 1\n\n{MEAN}",
            FIXED.replace("def mean", "def size(values):\n    return 1\n\ndef mean"),
        ),
        (f"--- a/x\n+++ b/x\n@@ -90,7 +90,1 @@\n def mean(values):\n-{OLD}\n+{NEW}\n", FIXED),
        (f"@@\n-{OLD.strip()}\n+{NEW.strip()}", FIXED),
        (f"stats.py\n<<<<<<< SEARCH\n{OLD}\n=======\n{NEW}\n>>>>>>> REPLACE", FIXED),
    ],
)  # fmt: skip
def test_code_changes_only_what_it_rewrites(code, result):
    change_by(code).write()
    assert Path("stats.py").read_text() == result


def test_a_function_in_braces_is_replaced_to_its_closer():
    old = "function a(x) {\n  if (x) {\n    return 1;\n  }\n}\n\nfunction b() {\n  return 2;\n}\n"
    Path("app.js").write_text(old)
    new = "function a(x) {\n  return 0;\n}"
    assert change_by(new, "app.js", "js").after.decode() == new + old[old.index("\n\nfunction b") :]


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("@@\n-    return 99\n+    return 0", "has no line “return 99”"),
        ("@@\n-\n+# here", "fits 9 places"),
        ("print('something else altogether')", "rewrites no part"),
        (STATS.rstrip(), "already holds this"),
    ],
)
def test_a_change_with_no_place_is_refused(code, cause):
    with pytest.raises(ThinkchatError, match=cause):
        change_by(code)


def test_the_user_can_choose_the_whole_file_or_its_end():
    assert change_by("pass", mode="whole file").after == b"pass\n"
    assert change_by("pass", mode="at the end").after.decode() == STATS + "\npass\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize("last", ["", "\n"])
def test_a_file_keeps_its_encoding_endings_and_rights(encoding, ending, last):
    def saved(text):
        return (text.rstrip() + last).replace("\n", ending).encode(encoding)

    Path("stats.py").write_bytes(saved(STATS))
    Path("stats.py").chmod(0o750)
    Path("link.py").symlink_to("stats.py")
    (change := change_by(MEAN, "link.py")).write()
    assert Path("stats.py").read_bytes() == saved(FIXED) and Path("link.py").is_symlink()
    assert Path("stats.py").stat().st_mode & 0o777 == 0o750
    assert [line for line in change.diff.split("\n") if line[0] in "+-"] == [f"-{OLD}", f"+{NEW}"]
    change.undone.write()
    assert Path("stats.py").read_bytes() == saved(STATS)


def test_an_edit_that_the_diff_did_not_show_is_never_overwritten():
    change, new = change_by(MEAN), change_by("x = 1", "deep/new.py")
    Path("stats.py").write_text(STATS + "# mine\n")
    with pytest.raises(Outdated):
        change.write()
    new.write()
    with pytest.raises(Outdated):
        new.write()
    Path("deep/new.py").write_text("x = 2\n")
    with pytest.raises(Outdated):
        new.undone.write()
    assert Path("stats.py").read_text().endswith("# mine\n")
    assert Path("deep/new.py").read_text() == "x = 2\n"


def test_undoing_a_new_file_removes_it_and_odd_files_are_refused():
    (new := change_by("x = 1", "new.py")).write()
    new.undone.write()
    assert not Path("new.py").exists()
    os.mkfifo("pipe")
    Path("blob").write_bytes(b"\x89PNG\0\0")
    for name, cause in ("pipe", "not a regular"), (".", "not a regular"), ("blob", "binary"):
        with pytest.raises(ThinkchatError, match=cause):
            change_by("x = 1", name)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (f"In `main.py` it fails. Fix:\n```python\n{MEAN}\n```", "stats.py"),
        ("```python\nLIMIT = 30\nMORE = 1\n```", "stats.py"),
        ("Change main.py:\n```python\nx = 1\n```", "main.py"),
        ("Create `tests/test_new.py`:\n```python\nx = 1\n```", "tests/test_new.py"),
        ("```python title=lib/new.py\nx = 1\n```", "lib/new.py"),
        ("```python\n# file: new.py\nx = 1\n```", "new.py"),
        ("Run main.py:\n```bash\npython main.py\n```", ""),
        (f"```python {'a' * 300}.py\nx = 1\n```", ""),
        ("```python\n# ../outside.py\nx = 1\n```", ""),
        ("```python\n# /etc/profile.d/x.py\nx = 1\n```", ""),
        ("```diff\n--- a/.git/hooks/x.sh\n+++ b/.git/hooks/x.sh\n@@\n+x\n```", ""),
    ],
)
def test_the_file_is_guessed_and_the_model_cannot_point_outside_the_project(text, name):
    (proposal,) = proposals(reply(text), [*named("stats.py"), *named("main.py")])
    assert proposal.name == name


def test_a_diff_of_two_files_is_two_changes_and_a_cut_off_block_is_none():
    diff = "".join(f"--- a/{name}\n+++ b/{name}\n@@\n+x\n" for name in ("main.py", "stats.py"))
    assert [one.name for one in proposals(reply(f"```diff\n{diff}```"), [])] == [
        "main.py",
        "stats.py",
    ]
    with pytest.raises(ThinkchatError, match="cut off"):
        proposals(reply(f"```python\n{MEAN}", "length"), [])

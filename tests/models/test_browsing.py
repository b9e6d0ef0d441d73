import pytest

from tests.support.other_programs import isolate, put
from thinkchat.models.catalogue import completed, entries


@pytest.fixture
def place(tmp_path, monkeypatch):
    user = isolate(monkeypatch, tmp_path / "user")
    for name in ("Qwen-4B.gguf", "Qwen-8B.gguf", "notes.txt", ".old/blob", "a b/c.gguf"):
        put(user / "models" / name, b"")
    return user


@pytest.mark.parametrize(
    ("typed", "listed"),
    [
        ("~", ["../", "models/"]),
        ("~/models/", ["Qwen-4B.gguf", "Qwen-8B.gguf", "../", "a b/"]),
        ("models/8b", ["Qwen-8B.gguf"]),
        ("models/.o", [".old/"]),
        ("models/.old/blob", ["blob"]),
        ("..", ["../"]),
        ("'models/a b/c.gguf' ", ["c.gguf"]),
        (r"models/a\ b/c.gguf", ["c.gguf"]),
        ("nowhere/", []),
        ("~nobody-at-all/'", []),
        ("x" * 5000 + "/", []),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_list_follows_the_path(place, typed, listed):
    assert [name for name, _ in entries(place, typed)] == listed


@pytest.mark.parametrize(
    ("typed", "chosen", "result"),
    [
        ("~/mo", None, "~/models/"),
        ("models/qw", "Qwen-4B.gguf", "models/Qwen-"),
        ("models/Qwen-", "Qwen-8B.gguf", "models/Qwen-8B.gguf"),
        ("models/a b/", None, "models/a b/c.gguf"),
        ("models/z", None, "models/z"),
    ],
)
def test_completion(place, typed, chosen, result):
    assert completed(place, typed, chosen) == result

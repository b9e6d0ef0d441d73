"""What a release stored opens whole. Never change a sample: add a folder for the new version."""

import contextlib
import json
import shutil
import sqlite3
import tomllib
from pathlib import Path

import pytest

from thinkchat.core.config import config_path, load_config
from thinkchat.core.node import Node
from thinkchat.core.prefill import Prefill
from thinkchat.generate.presets import read_preset
from thinkchat.lab.experiment import open_experiment
from thinkchat.lab.kinds import results_of
from thinkchat.store.conversations import Draft, Store, Typed
from thinkchat.store.export import as_json, message_json
from thinkchat.store.importing import import_file
from thinkchat.store.schema import MIGRATIONS
from thinkchat.store.search import search
from thinkchat.support import records
from thinkchat.tui.themes import read_theme

FORMATS = Path(__file__).parent / "formats"


def versions_with(name):
    """A version has a sample of each file whose format it changed."""
    versions = sorted(path.parent.name for path in FORMATS.glob(f"*/{name}"))
    return pytest.mark.parametrize("samples", versions, indirect=True)


@pytest.fixture
def samples(request, tmp_path):
    return shutil.copytree(FORMATS / request.param, tmp_path / "samples")


def assert_holds(now, then):
    """Later versions may add keys, and count their own version up."""
    if isinstance(then, dict):
        for key in then.keys() - {"version"}:
            assert_holds(now[key], then[key])
    elif isinstance(then, list):
        for pair in zip(now, then, strict=True):
            assert_holds(*pair)
    else:
        assert now == then


def meaning(message):
    """What a stored message says, however its version spells it."""
    keys = "role", "content", "reasoning", "id", "parent", "created"
    facts = {key: message[key] for key in keys}
    if message.get("parts"):
        facts["authors"] = [(part["type"], part.get("spans")) for part in message["parts"]]
    if reply := dict(message["reply"] or {}):
        preset, rules = reply.pop("preset"), reply.pop("rules", {})
        reply["preset"] = preset if isinstance(preset, dict) else rules | {"name": preset or ""}
        if wrap_up := reply.pop("wrap_up", None):
            facts["added"] = message["reasoning"][slice(*wrap_up)]
    return facts | {"reply": reply}


def assert_means(node, then):
    now = meaning(message_json(node)) | {"added": node.thought.text_by("thinkchat")}
    assert_holds(json.loads(json.dumps(now)), json.loads(json.dumps(meaning(then))))
    if "wrap_up" in (then["reply"] or {}):
        assert node.wrapped_up == bool(then["reply"]["wrap_up"])


def whole_prompts(export):
    """Put together as docs/storage.md says."""
    prompts = {}
    for number, prompt in export["prompts"].items():
        prompts[number] = prompt = dict(prompt)
        if difference := prompt.pop("difference", None):
            start = prompts[str(difference["base"])]["text"][: difference["kept"]]
            prompt["text"] = start + difference["rest"]
    return prompts


def assert_is_the_exported_conversation(store, path):
    then, now = json.loads(path.read_text("utf-8")), json.loads(as_json(store, store.find()))
    assert_holds(now["conversation"], then["conversation"])
    assert whole_prompts(now) == whole_prompts(then)
    for message, old in zip(now["messages"], then["messages"], strict=True):
        texts = message.pop("content"), message.pop("reasoning")
        assert texts == (old["content"], old["reasoning"])
        assert_means(records.load(Node, message), old)


def flat(record, *groups):
    data = records.dump(record)
    return data | {key: value for group in groups for key, value in data[group].items()}


def test_every_version_of_the_store_has_a_sample(tmp_path):
    for version in range(1, len(MIGRATIONS) + 1):
        copy = shutil.copy(FORMATS / str(version) / "conversations.db", tmp_path)
        with contextlib.closing(sqlite3.connect(copy)) as connection:
            assert connection.execute("PRAGMA user_version").fetchone() == (version,)


@versions_with("conversations.db")
def test_the_store(samples):
    with contextlib.closing(Store(samples / "conversations.db")) as store:
        assert_is_the_exported_conversation(store, samples / "export.json")
        draft = Draft(Typed("And a tree?"), Prefill("Easy.", closed=True), "skip", sticky=True)
        assert store.draft(store.find().id) == draft
        assert search(store, "日本語")[-1].message == 1


@versions_with("export.json")
def test_an_export(samples, store):
    import_file(store, samples / "export.json")
    assert_is_the_exported_conversation(store, samples / "export.json")


@pytest.mark.parametrize("kind", ["compare", "sweep"])
@versions_with("compare.jsonl")
def test_an_experiment(samples, kind):
    path = samples / f"{kind}.jsonl"
    experiment = open_experiment(path)
    then = [json.loads(line) for line in path.read_text("utf-8").split("\n")]
    for run, line in zip(experiment.runs.values(), then[1:], strict=True):
        assert_means(run.message, line.pop("message"))
    assert_holds(records.dump([experiment.plan, *experiment.runs.values()]), then)
    assert results_of(experiment).done == 2


@versions_with("config.toml")
def test_the_files_that_users_write(samples):
    config_path().parent.mkdir(parents=True)
    shutil.copy(samples / "config.toml", config_path())
    for name, now in {
        "config": flat(load_config(), "source", "sampling"),
        "preset": flat(read_preset(samples / "preset.toml"), "prefill", "sampling"),
        "theme": flat(read_theme(samples / "theme.toml")),
    }.items():
        assert_holds(now, tomllib.loads((samples / f"{name}.toml").read_text("utf-8")))

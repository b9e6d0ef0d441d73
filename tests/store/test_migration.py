"""From format 1, on files that the first release wrote; and growth in format 2."""

import contextlib
import json
import shutil
import sqlite3
import subprocess
import sys

import pytest

from tests.store.test_formats import FORMATS, assert_is_the_exported_conversation, whole_prompts
from tests.support.chatting import new_workspace, thinkchat
from tests.support.nodes import plain_node
from thinkchat.core.config import folder
from thinkchat.core.reply import Reply, SentPrompt
from thinkchat.core.settings import Source
from thinkchat.store import export
from thinkchat.store.conversations import Conversation, Store, store_path
from thinkchat.store.deleting import erase_deleted
from thinkchat.store.importing import import_file
from thinkchat.store.search import search
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import write_text

OLD = FORMATS / "1"
# Opens the store, and dies without a word just before its nth statement.
KILLED = """
import itertools, os, sqlite3, sys
from pathlib import Path
from thinkchat.store.conversations import Store
from thinkchat.store.deleting import erase_deleted
connect = sqlite3.connect
for fatal, path in enumerate(sys.argv[2:]):
    if os.fork():
        print(os.wait()[1], flush=True)
        continue
    count = itertools.count()
    def tracing(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_trace_callback(
            lambda sql: sql.lstrip().startswith(("SELECT", "WITH", "--", "PRAGMA data_version"))
            or next(count) < fatal or os.kill(os.getpid(), 9)
        )
        return connection
    sqlite3.connect = tracing
    erase_deleted(Store(Path(path)))
    os._exit(0)
"""
# Opens the store while no file may grow beyond a size.
CRAMPED = """
import resource, signal, sys
from pathlib import Path
from thinkchat.support.errors import ThinkchatError
from thinkchat.store.conversations import Store
from thinkchat.store.deleting import erase_deleted
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]),) * 2)
try:
    store = Store(Path(sys.argv[1]))
    erase_deleted(store)
    print(len(store.tree(store.find().id)))
except ThinkchatError as error:
    print(error)
"""


def assert_opens_whole(path):
    with contextlib.closing(Store(path)) as store:
        store.database.verify()
        assert_is_the_exported_conversation(store, OLD / "long.json")
        erase_deleted(store)
        assert_is_the_exported_conversation(store, OLD / "long.json")
    with contextlib.closing(sqlite3.connect(path)) as connection:
        counts = connection.execute("SELECT count(*), count(kept), count(base) FROM prompts")
        assert counts.fetchone() == (27, 27, 26)


def test_killed_before_any_statement_it_opens_whole(tmp_path):
    copies = [shutil.copy(OLD / "long.db", tmp_path / f"{n}.db") for n in range(150)]
    command = [sys.executable, "-c", KILLED, "-", *copies]
    statuses = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert statuses.count("9") > 40
    assert statuses[-1] == "0"
    for copy in copies:
        assert_opens_whole(copy)


def test_on_a_full_disk_it_is_refused_or_read_and_later_opens_whole(tmp_path):
    outcomes = set()
    for limit in (0, 20_000, 40_000, 70_000, 200_000, 900_000):
        copy = shutil.copy(OLD / "long.db", tmp_path / f"{limit}.db")
        command = [sys.executable, "-B", "-c", CRAMPED, copy, str(limit)]
        said = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        outcomes.add(said.partition(" /")[0].strip())
        assert_opens_whole(copy)
    assert outcomes == {"Cannot use the store", "51"}


def test_an_old_export_and_the_authors_of_an_old_reply(store):
    import_file(store, OLD / "long.json")
    assert_is_the_exported_conversation(store, OLD / "long.json")
    wrapped = next(each for each in store.tree(store.find().id) if each.wrapped_up)
    assert [span.author for span in wrapped.message.thought.spans] == ["user", "thinkchat"]
    assert wrapped.message.body.text_by("model") == wrapped.content


def test_the_draft_of_a_new_conversation_is_found():
    store_path().parent.mkdir(parents=True)
    shutil.copy(OLD / "long.db", store_path())
    assert new_workspace(Source()).current.draft.typed.text == "Never sent"


def test_a_half_finished_experiment_opens():
    shutil.copytree(OLD / "unfinished", folder("data") / "experiments")
    results = json.loads(thinkchat("results", 1, "--json").stdout)
    assert (results["done"], results["total"]) == (4, 6)
    assert [pair["primed"]["answer"] for pair in results["pairs"]] == ["Answer 1: 42."] * 2


def long_conversation(path, turns):
    """About 2 kB a turn, and every prompt holds all the turns before it."""
    store, conversation, parent, prompt = Store(path), Conversation(), None, ""
    with store.database.writing():
        store.create(conversation)
        for turn in range(turns):
            texts = [" ".join(f"{turn * 7919 + n * k:x}" for n in range(150)) for k in (31, 977)]
            question = store.add(conversation.id, plain_node("user", texts[0], parent=parent))
            reply = plain_node("assistant", texts[1], reply=Reply(), parent=question.id)
            parent, prompt = store.add(conversation.id, reply).id, f"{prompt}<u>{texts[0]}<a>"
            store.prompts.keep(parent, SentPrompt(prompt + "<think>", len(prompt)))
            prompt += texts[1]
        store.change(conversation.id, leaf=parent)
    store.database.shrink()
    return store, prompt.removesuffix(texts[1]) + "<think>"


def test_the_store_and_the_export_grow_linearly_and_import_takes_it(tmp_path, store):
    sizes = []
    for turns in (400, 800):
        long, last_prompt = long_conversation(tmp_path / f"{turns}.db", turns)
        write_text(tmp_path / "export.json", export.as_json(long, long.find()))
        sizes.append([(tmp_path / name).stat().st_size for name in (f"{turns}.db", "export.json")])
    assert all(large < 2.2 * small for small, large in zip(*sizes, strict=True))
    assert max(sizes[1]) < 15_000_000
    import_file(store, tmp_path / "export.json")
    assert Store().prompts.get(store.find().leaf).text == last_prompt


def test_only_the_first_prompt_is_exported_whole(tmp_path, store):
    long, last_prompt = long_conversation(tmp_path / "long.db", 9)
    write_text(tmp_path / "export.json", text := export.as_json(long, long.find()))
    data = json.loads(text)
    assert [number for number, prompt in data["prompts"].items() if prompt["text"]] == ["2"]
    assert whole_prompts(data)["18"]["text"] == last_prompt
    import_file(store, tmp_path / "export.json")
    assert export.as_json(store, store.find()) == text


def changed_sample(tmp_path, statement, *values):
    copy = shutil.copy(FORMATS / "2" / "conversations.db", tmp_path / "old.db")
    with contextlib.closing(sqlite3.connect(copy)) as connection, connection:
        connection.execute(statement, values)
    return Store(copy)


def test_old_tool_calls_become_searchable(tmp_path):
    parts = [{"type": "tool_call", "id": "c", "name": "read", "arguments": '{"path": "a.rs"}'}]
    statement = "UPDATE messages SET content = '', reasoning = '', parts = ? WHERE id = 2"
    store = changed_sample(tmp_path, statement, json.dumps(parts))
    assert [hit.message for hit in search(store, "read a.rs")] == [2]
    assert (store.message(2).content, store.message(2).calls[0].name) == ("", "read")


def test_one_damaged_message_does_not_keep_the_others_shut(tmp_path):
    store = changed_sample(tmp_path, "UPDATE messages SET reply = '{' WHERE id = 2")
    assert store.message(3).reasoning.startswith("A colour:")
    with pytest.raises(ThinkchatError, match="is damaged"):
        store.message(2)

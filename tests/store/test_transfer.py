import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.chatting import new_workspace
from tests.support.nodes import plain_node
from thinkchat.core.messages import Pin, ToolCall, Transcript
from thinkchat.core.node import Node
from thinkchat.core.prefill import Prefill
from thinkchat.core.reply import Reply, SentPrompt, Usage
from thinkchat.core.settings import Settings, Source
from thinkchat.store.conversations import Conversation, Store
from thinkchat.store.export import as_json, as_markdown
from thinkchat.store.importing import import_file, native
from thinkchat.support.errors import ThinkchatError

texts = st.text(st.characters(codec="utf-8") | st.sampled_from("\r\n\0\u2028"), max_size=20)
replies = st.builds(
    Reply,
    prefill=st.builds(Prefill, texts, st.booleans(), texts),
    usage=st.builds(Usage, st.none() | st.integers(0, 999)),
    transcript=st.builds(Transcript, texts, st.just("t"), pins=st.just((Pin(0, (1, 2)),))),
)


@settings(max_examples=30)
@given(
    texts,
    st.lists(
        st.tuples(texts, texts, st.none() | replies, st.integers(0, 9)), min_size=1, max_size=6
    ),
)
def test_json_loses_nothing(title, nodes):
    with tempfile.TemporaryDirectory() as folder:
        first, second, file = Store(Path(folder, "1")), Store(Path(folder, "2")), Path(folder, "x")
        conversation, ids = (
            Conversation(title=title, pinned=True, settings=Settings(system=title)),
            [None],
        )
        first.create(conversation)
        for content, reasoning, reply, pick in nodes:
            role = "assistant" if reply else "user"
            ids.append(
                first.add(
                    conversation.id,
                    plain_node(role, content, reasoning, reply, parent=ids[pick % len(ids)]),
                ).id
            )
            first.prompts.keep(ids[-1], SentPrompt(content, 0))
        first.change(conversation.id, leaf=ids[-1])
        exported = as_json(first, first.find())
        file.write_text(exported)
        (imported,) = import_file(second, file).conversations
        assert as_json(second, imported) == exported
        assert [
            (each.content, each.reasoning, each.reply) for each in second.tree(imported.id)
        ] == [node[:3] for node in nodes]
        assert import_file(second, file).conversations == second.conversations() == [imported]


def write(tmp_path, data):
    (tmp_path / "chat.json").write_text(json.dumps(data), encoding="utf-16")
    return tmp_path / "chat.json"


def test_an_openai_list(store, tmp_path):
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
        {"role": "assistant", "content": "<think>\nHm\n</think>\n\nHello"},
        {"role": "user", "content": "Again"},
        {"role": "assistant", "content": "The tag </think>", "reasoning_content": "a\nb"},
    ]
    (conversation,) = import_file(store, write(tmp_path, {"messages": messages})).conversations
    assert as_markdown(store, conversation) == (
        "# Hi\n\n## System\n\nBe brief.\n\n## User\n\nHi\n\n"
        "## Assistant\n\n> **Reasoning**\n>\n> Hm\n\nHello\n\n## User\n\nAgain\n\n"
        "## Assistant\n\n> **Reasoning**\n>\n> a\n> b\n\nThe tag </think>\n"
    )


UNOWNED = {"type": "text", "text": "a"}
OWN = {"format": "thinkchat", "version": 1, "conversation": {}, "prompts": {}}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({"a": 1}, "neither"),
        ([], "no user or assistant"),
        ([{"role": "user", "content": "a"}, {"role": "cat"}], "message 2 has no known role"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "message 1 holds something other"),
        (OWN | {"version": 99}, "newer"),
        (OWN | {"version": 3, "messages": [{"role": "user", "content": "a"}]}, "do not add up"),
        (OWN | {"version": 3, "messages": [{"role": "user", "parts": [UNOWNED]}]}, "do not add up"),
        (
            OWN | {"messages": [{"role": "user", "content": "a", "id": 1, "parent": 1}]},
            "before its parent",
        ),
        (
            OWN | {"messages": [{"role": "user", "content": 5}]},
            "message 1 lacks the form of version 1",
        ),
        (OWN | {"messages": [{"role": "user", "content": "a", "created": 1e30}]}, "out of range"),
    ],
)
def test_a_bad_file_imports_nothing(store, tmp_path, data, cause):
    with pytest.raises(ThinkchatError, match=cause):
        import_file(store, write(tmp_path, data))
    assert not store.conversations()


def test_an_imported_file_does_not_choose_the_server(store, tmp_path):
    data = OWN | {
        "conversation": {"settings": {"source": {"url": "http://127.0.0.1:1"}}},
        "messages": [],
    }
    workspace = new_workspace(Source("mine"))
    workspace.open(import_file(store, write(tmp_path, data)).conversations[0])
    assert workspace.current.settings.source == Source("mine")


def test_an_export_with_a_waiting_call_is_known_in_its_own_store(store, tmp_path):
    store.create(conversation := Conversation())
    reply = Node("assistant", (ToolCall("call_1", "read", "{}"),), Reply("stop", waiting=1))
    store.change(conversation.id, leaf=store.add(conversation.id, reply).id)
    file = write(tmp_path, json.loads(as_json(store, store.find())))
    assert import_file(store, file).summary == "0 new, 0 extended, 1 already here."


def test_a_list_that_a_release_imported_is_known_again():
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    assert native.read(messages).origin == "0f5b7c6096b5a52153acb54216b04436"

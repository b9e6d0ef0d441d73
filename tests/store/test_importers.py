import copy
import json
import sqlite3
import subprocess
import sys
import tracemalloc
import zipfile
from datetime import datetime
from pathlib import Path

import pytest
from click.testing import CliRunner

from thinkchat.cli import conversations
from thinkchat.core.messages import Message
from thinkchat.core.node import Node
from thinkchat.store import importing
from thinkchat.store.export import as_json
from thinkchat.store.importing import documents, import_file
from thinkchat.store.importing.foreign import NO_TEXT
from thinkchat.support.errors import ThinkchatError

SAMPLES = Path(__file__).parent / "imports"
EXPORT_1 = Path(__file__).parent / "formats" / "1" / "export.json"
ASKED, T = "Two and two?", 1_750_000_000


@pytest.fixture
def take(store, tmp_path):
    def take(*values, encoding="utf-8", report=None):
        file = tmp_path / "export"
        file.write_text("\n".join(map(json.dumps, values)), encoding)
        return import_file(store, file, report)

    return take


def said(node):
    return f"({node.reasoning}) {node.content}" if node.reasoning else node.content


def branches(store, conversation):
    """Each branch from top to bottom, with a star after the current one."""
    tree = store.tree(conversation.id)
    ends = [each.id for each in tree if not store.children(conversation.id, each.id)]
    return [
        " > ".join(map(said, store.path(end))) + "*" * (end == conversation.leaf) for end in ends
    ]


def gpt(role, *parts, content=None, **more):
    content = content or {"content_type": "text", "parts": list(parts)}
    return {"author": {"role": role}, "content": content, **more}


def gpt_chat(name, *texts):
    mapping = {
        str(at): {"parent": str(at - 1), "message": gpt(("user", "assistant")[at % 2], text)}
        for at, text in enumerate(texts)
    }
    return {"id": name, "title": name, "mapping": mapping, "current_node": str(len(texts) - 1)}


def zipped(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, value in members.items():
            archive.writestr(name, value if isinstance(value, bytes) else json.dumps(value))
    return path


EXPECTED = {
    "chatgpt.json": ["Four.*"],
    "llamacpp-webui-branch.json": ["(Guess.) Five.", "(Add them.) Four.*"],
    "lmstudio.json": ["Four.*"],
    "sharegpt.json": ["Four.*"],
    "sillytavern.jsonl": ["(Add them.) Four.*", "4"],
    "webui-details.json": ["(Add them.) Four.*"],
    "webui-export.json": ["Four.*"],
}


@pytest.mark.parametrize("name", sorted(EXPECTED))
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_sample_comes_in_once_with_reasoning_and_branches(store, tmp_path, name, encoding):
    (tmp_path / name).write_text((SAMPLES / name).read_text(), encoding, newline="\r\n")
    first = import_file(store, tmp_path / name)
    again = import_file(store, SAMPLES / name)
    assert (first.added, again.added, again.extended, first.left_out) == (1, 0, 0, [])
    assert store.conversations() == first.conversations == again.conversations
    assert first.conversations[0].imported
    expected = [f"{ASKED} > {each}" for each in EXPECTED[name]]
    assert branches(store, first.conversations[0]) == expected


@pytest.mark.parametrize(
    ("name", "usual", "other"),
    [
        ("sillytavern.jsonl", '"swipe_id": 0', '"swipe_id": "0"'),
        ("chatgpt.json", '"user"', '" User "'),
        ("lmstudio.json", '"assistant"', '"ASSISTANT"'),
    ],
)
def test_another_spelling_of_a_role_or_an_index(store, tmp_path, name, usual, other):
    (tmp_path / name).write_text((SAMPLES / name).read_text().replace(usual, other))
    (found,) = import_file(store, tmp_path / name).conversations
    assert branches(store, found) == [f"{ASKED} > {each}" for each in EXPECTED[name]]


def test_chatgpt_folds_thoughts_and_tool_steps_into_the_reply(store, take):
    image = {"content_type": "image_asset_pointer", "asset_pointer": "file-service://f1"}
    cite = "\ue200cite\ue202turn0search0\ue201"
    link = {"content_references": [{"matched_text": cite, "alt": "[a](b)"}], "model_slug": "o3"}
    told = {"content_type": "user_editable_context", "user_instructions": "Be brief."}
    thoughts = {"content_type": "thoughts", "thoughts": [{"summary": "Sum", "content": "Add."}]}
    nodes = [
        ("root", None, None),
        ("told", "root", gpt("user", content=told)),
        ("u", "told", gpt("user", image, ASKED, metadata={"attachments": [{"id": "f1"}]})),
        ("old", "u", gpt("assistant", "Five.", create_time=T + 1)),
        ("think", "u", gpt("assistant", content=thoughts, create_time=T + 2)),
        ("call", "think", gpt("assistant", "2+2", recipient="python")),
        ("result", "call", gpt("tool", "4")),
        ("recap", "result", gpt("assistant", content={"content_type": "reasoning_recap"})),
        ("a", "recap", gpt("assistant", f"Four. {cite}", metadata=link)),
        ("picture", "a", gpt("user", image)),
        ("b", "picture", gpt("assistant", "A cat.", create_time=T + 9)),
    ]
    mapping = {name: {"parent": up, "message": message} for name, up, message in reversed(nodes)}
    result = take([{"mapping": mapping, "current_node": "old", "create_time": T, "title": None}])
    (conversation,) = result.conversations
    assert branches(store, conversation) == [
        f"{ASKED} > Five.*",
        f"{ASKED} > (Sum\n\nAdd.) Four. [a](b) > {NO_TEXT} > A cat.",
    ]
    assert (conversation.title, conversation.settings.system) == (ASKED, "Be brief.")
    assert (conversation.created, conversation.updated) == (T, T + 9)
    reply = store.tree(conversation.id)[2]
    assert (reply.created, reply.reply.model) == (T + 2, "o3")
    assert result.left_out == [
        "Left out 2 images or attached files.",
        "Left out 2 tool calls or results.",
    ]


def test_claude_keeps_its_thinking_branches_and_attached_text(store, take):
    def turn(uuid, parent, sender, *blocks, **more):
        named = {"uuid": uuid, "parent_message_uuid": parent, "sender": sender}
        return named | {"text": "run together", "content": blocks, "created_at": uuid, **more}

    def text(words):
        return {"type": "text", "text": words}

    file = {"file_name": "a.py", "extracted_content": "x = 1"}
    thought, search = {"type": "thinking", "thinking": "Hm."}, {"type": "tool_use", "name": "find"}
    turns = [
        turn(1, "root", "human", text("Why?"), attachments=[file], files=[{"file_name": "a.png"}]),
        turn(2, 1, "assistant", text("First.")),
        turn(3, 1, "assistant", thought, search, text("Second.")),
    ]
    imported = take([{"uuid": "c", "name": "Tea", "chat_messages": turns}])
    (conversation,) = imported.conversations
    question, reply = store.path(conversation.leaf)
    assert question.content == "Why?\n\na.py:\n```\nx = 1\n```"
    assert (reply.reasoning, reply.content, len(store.tree(conversation.id))) == (
        "Hm.",
        "Second.",
        3,
    )
    assert imported.left_out == [
        "Left out 1 image or attached file.",
        "Left out 1 tool call or result.",
    ]


def test_an_older_export_of_claude_is_one_line(store):
    (conversation,) = import_file(store, SAMPLES / "claude.json").conversations
    texts = [node.content for node in store.path(conversation.leaf)]
    assert (conversation.title, texts) == ("Tea", ["How do I make green tea?", "Steep it briefly."])


def test_chatgpt_keeps_the_words_inside_its_markers(store, take):
    marker = "\ue200{}\ue202{}\ue201".format
    city, link = marker("entity", '["city","Oslo",0]'), marker("url", "Map\ue202https://a.example")
    answer = f"\ue203See {city}.\ue204{marker('cite', 'turn0search0')} {link}"
    result = take([gpt_chat("c", city, answer)])
    assert branches(store, result.conversations[0]) == [
        f"{city} > See Oslo. [Map](https://a.example)*"
    ]
    assert result.left_out == ["Left out 1 citation."]


@pytest.mark.parametrize(
    ("body", "thought"),
    [("Add.", "Add."), ("\n> End with </details>.\n> So.\n", "End with </details>.\nSo.")],
)
def test_an_open_webui_block_ends_before_the_answer(store, take, body, thought):
    content = f'<details type="reasoning"><summary>Thought</summary>{body}</details>Four.'
    (found,) = take({"messages": [{"role": "assistant", "content": content}]}).conversations
    assert branches(store, found) == [f"({thought}) Four.*"]


def test_open_webui_with_its_three_spellings_of_reasoning(store, take):
    block = '<details type="{}" done="true">\n<summary>Done</summary>\n{}\n</details>\n'.format
    output = [
        {"type": "reasoning", "content": [{"type": "output_text", "text": "Count."}]},
        {"type": "message", "content": [{"type": "output_text", "text": "4"}]},
    ]
    escaped = block("reasoning", "&gt; 2 &lt; 3\n&gt; \n&gt; So.") + block("tool_calls", "") + "IV"
    reply = {"role": "assistant", "parentId": "u", "timestamp": T + 1}
    messages = {
        "c": reply | {"content": "<think>Hm.</think><details>Four</details>"},
        "a": reply | {"content": escaped},
        "b": reply | {"content": "", "output": output},
        "u": {"role": "user", "content": ASKED, "childrenIds": ["a", "b", "c"], "files": [{}]},
    }
    chat = {"history": {"messages": messages, "currentId": "b"}, "params": {"system": "Add."}}
    result = take([{"id": "1", "chat": chat, "created_at": T, "pinned": True}])
    (conversation,) = result.conversations
    assert branches(store, conversation) == [
        f"{ASKED} > (2 < 3\n\nSo.) IV",
        f"{ASKED} > (Count.) 4*",
        f"{ASKED} > (Hm.) <details>Four</details>",
    ]
    assert (conversation.settings.system, conversation.pinned) == ("Add.", True)
    assert len(result.left_out) == 2


def test_lm_studio_continues_under_the_selected_version(store, take):
    def block(*texts, **more):
        parts = [{"type": "text", "text": each} for each in texts]
        return {"type": "contentBlock", "content": parts, **more}

    thought = block("Add.", style={"type": "thinking"}, stepIdentifier=f"{T + 5}000-0.4")
    replies = [[thought, block("Fo", "ur."), {"type": "debugInfoBlock"}], [block("Five.")]]
    turns = [
        {"versions": [block(ASKED, role="user")]},
        {"versions": [{"role": "assistant", "steps": s} for s in replies], "currentlySelected": 0},
        {"versions": [block("Thanks.", role="user")]},
    ]
    config = {"fields": [{"key": "llm.prediction.systemPrompt", "value": "Be brief."}]}
    chat = {"name": "N", "createdAt": T * 1000, "perChatPredictionConfig": config}
    (found,) = take(chat | {"messages": turns}).conversations
    assert branches(store, found) == [f"{ASKED} > (Add.) Four. > Thanks.*", f"{ASKED} > Five."]
    assert (found.title, found.settings.system) == ("N", "Be brief.")
    assert (found.created, found.updated) == (T, T + 5)


def test_llama_cpp_sessions_in_json_lines(store, take):
    marked = "<<<reasoning_content_start>>>Add.<<<reasoning_content_end>>>"
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Sum", "extra": [{"name": "n.txt", "content": "2 2"}]},
        {"role": "assistant", "content": marked, "toolCalls": [{"id": "1"}]},
        {"role": "tool", "content": "4"},
        {"role": "assistant", "content": "Four.", "toolCalls": ""},
    ]
    lines = [
        {"type": "message", "message": each | {"id": at, "parent": at - 1, "timestamp": T * 1000}}
        for at, each in enumerate(messages)
    ]
    header = {"type": "session", "currNode": 4}
    result = take(header | {"id": "a"}, *lines, header | {"id": "b"}, *lines)
    assert result.added == 2
    assert result.left_out == ["Left out 4 tool calls or results."]
    for each in result.conversations:
        assert branches(store, each) == ["Sum\n\nn.txt:\n```\n2 2\n``` > (Add.) Four.*"]
        assert (each.settings.system, each.created) == ("Be brief.", T)


@pytest.mark.parametrize(
    "date",
    [
        "June 19, 2023 2:20pm",
        "2023-6-19 @14h 20m 00s 0ms",
        "2023-06-19@14h20m00s",
        datetime(2023, 6, 19, 14, 20).astimezone().isoformat(),
        datetime(2023, 6, 19, 14, 20).timestamp() * 1000,
    ],
)
def test_sillytavern_swipes_and_dates(store, take, date):
    swipes = {"swipes": ["5", "4"], "swipe_id": 1, "swipe_info": [{"extra": {"reasoning": "Hm."}}]}
    result = take(
        {"is_user": True, "mes": ASKED, "send_date": date},
        {"is_system": True, "mes": "A comment."},
        {"name": "Ann", "mes": "4, edited", "send_date": "at noon", **swipes},
        {"name": "Bo", "mes": "Yes."},
    )
    (conversation,) = result.conversations
    assert conversation.created == datetime(2023, 6, 19, 14, 20).timestamp()
    assert branches(store, conversation) == [
        f"{ASKED} > (Hm.) Ann: 5",
        f"{ASKED} > Ann: 4, edited > Bo: Yes.*",
    ]
    assert result.left_out == [
        "Left out 1 date that could not be read.",
        "Left out 1 hidden message.",
    ]


def test_sharegpt_rows_with_the_same_id_stay_apart(store, take):
    def row(answer):
        turns = [("system", "S"), ("human", ASKED), ("observation", "4"), ("gpt", answer)]
        return {"id": "0", "conversations": [{"from": a, "value": b} for a, b in turns]}

    result = take(row("<think>Add.</think>4"), row("Four."), row("Four."))
    assert [branches(store, each) for each in result.conversations] == [
        [f"{ASKED} > (Add.) 4*"],
        [f"{ASKED} > Four.*"],
    ]
    assert result.left_out == [
        "Left out 1 repeat of an earlier conversation.",
        "Left out 3 tool calls or results.",
    ]


def test_a_sharegpt_preference_pair_becomes_two_branches(store, take):
    pair = {"chosen": {"from": "gpt", "value": "4"}, "rejected": {"from": "gpt", "value": "5"}}
    (found,) = take({"conversations": [{"from": "human", "value": ASKED}], **pair}).conversations
    assert branches(store, found) == [f"{ASKED} > 4*", f"{ASKED} > 5"]


def test_two_files_of_one_sillytavern_chat_make_one_tree(store, tmp_path):
    asked = {"is_user": True, "mes": ASKED, "send_date": T, "extra": {"video": "a.mp4"}}
    called = {"is_system": True, "mes": "", "extra": {"tool_invocations": [{}]}}
    members = {"a.jsonl": [asked, {"mes": "4"}], "b.jsonl": [asked, called, {"mes": "IV"}]}
    result = import_file(store, zipped(tmp_path / "chats.zip", members))
    assert branches(store, result.conversations[0]) == [f"{ASKED} > 4*", f"{ASKED} > IV"]
    assert result.summary == "1 new, 0 extended, 0 already here."
    assert result.left_out == [
        "Left out 2 images or attached files.",
        "Left out 1 tool call or result.",
    ]


def test_growth_there_and_here_both_survive(store, take):
    (first,) = take([gpt_chat("c", "a", "b")]).conversations
    grown = take([gpt_chat("c", "a", "b", "c", "d")])
    assert (grown.added, grown.extended) == (0, 1)
    assert branches(store, grown.conversations[0]) == ["a > b > c > d*"]
    mine = store.add(first.id, Node.of(Message.user("mine"), parent=grown.conversations[0].leaf))
    store.change(first.id, leaf=mine.id, title="Renamed")
    take([gpt_chat("c", *"abcdef")])
    assert take([gpt_chat("c", "a", "b")]).extended == 0
    (only,) = store.conversations()
    assert branches(store, only) == ["a > b > c > d > mine*", "a > b > c > d > e > f"]
    assert only.title == "Renamed"


def test_a_deleted_conversation_can_be_imported_again(store, take):
    (first,) = take([gpt_chat("c", "a")]).conversations
    store.hide(first.id)
    assert take([gpt_chat("c", "a")]).added == 1
    store.purge(own=True)
    assert take([gpt_chat("c", "a")]).added == 0


def test_an_own_export_is_known_again_and_a_longer_one_is_a_copy(store, take):
    (first,) = import_file(store, EXPORT_1).conversations
    assert import_file(store, EXPORT_1).conversations == [first]
    export = json.loads(as_json(store, first))
    assert take(export).conversations == [first]
    export["messages"].append(export["messages"][0] | {"id": 99, "parent": 1})
    (longer,) = take(export).conversations
    assert len(store.tree(longer.id)) == len(store.tree(first.id)) + 1
    assert store.prompts.get(longer.leaf) == store.prompts.get(first.leaf) is not None
    assert take(export).conversations == [longer]


def test_an_openai_list_comes_in_once(store, take):
    messages = [{"role": "user", "content": "a"}, {"role": "tool", "content": "b"}]
    (first,) = take(messages).conversations
    assert branches(store, first) == ["a > Tool result:\n\nb*"]
    assert take({"messages": messages}).conversations == [first]
    assert take([{"role": "system", "content": "S"}, *messages]).added == 1


GOOD = b'{"messages": [{"role": "user", "content": "a"}]}'


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "line 1: not valid JSON"),
        (b"[]", "no user or assistant"),
        (b'[{"uuid": "1", "turns": []}]', "neither a thinkchat export"),
        (b'[{"role": "user", "content": "a"}, {"role": "cat"}]', "message 2 has no known role"),
        (b'[{"content": "a"}]', "message 1 has no known role"),
        (GOOD + b"\n\n{", "line 3: not valid JSON"),
        (GOOD + b'\n{"messages": [1]}', "conversation 2: message 1"),
        (b'{"format": "thinkchat", "version": 99}', "newer"),
        (b'[{"mapping": {}}]', "no conversation. Left out 1 conversation with no text"),
        (b'["caf\xe9"]', "UTF-8"),
        (b"PK\x03\x04 cut short", "zip is damaged"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_file_imports_nothing(store, tmp_path, data, cause):
    (tmp_path / "bad").write_bytes(data)
    with pytest.raises(ThinkchatError, match=cause):
        import_file(store, tmp_path / "bad")
    assert not store.conversations()


def test_one_bad_conversation_does_not_stop_the_others(take):
    circle = gpt_chat("Round", "a", "b")
    circle["mapping"]["0"]["parent"] = "1"
    result = take([circle, 7, gpt_chat("Fine", "a")])
    assert [each.title for each in result.conversations] == ["Fine"]
    assert result.left_out == [
        "Left out conversation 1 (Round): its messages follow each other in a circle.",
        "Left out conversation 2: it is not in a known format.",
    ]


def places(value):
    if isinstance(value, dict | list):
        for name in value if isinstance(value, dict) else range(len(value)):
            yield value, name
            yield from places(value[name])


@pytest.mark.parametrize("name", sorted(EXPECTED))
def test_a_field_of_any_type_gives_a_conversation_or_a_clear_error(store, take, tmp_path, name):
    text = (SAMPLES / name).read_text()
    values = [json.loads(each) for each in (text.splitlines() if "jsonl" in name else [text])]
    with store.database.writing():  # One transaction, to spare the disk.
        for holder, key in list(places(values)):
            right = copy.copy(holder[key])
            for holder[key] in (None, [{}], {"a": []}, float("inf"), "x"):
                try:
                    assert all(store.tree(each.id) for each in take(*values).conversations)
                except ThinkchatError as error:
                    assert str(tmp_path) in str(error)
            holder[key] = right


@pytest.mark.parametrize("block", [1, 2, 3, 7, 50])
def test_a_value_may_be_cut_anywhere_by_a_block(store, take, monkeypatch, block):
    monkeypatch.setattr(documents, "BLOCK", block)
    chats = [gpt_chat("x" * size, '😀 "\\ \ud83d.') | {"a": [True, -1e-3]} for size in range(1, 30)]
    found = take(chats).conversations
    assert [branches(store, each) for each in found] == [['😀 "\\ \ufffd.*']] * len(chats)


def test_a_file_that_was_cut_short_keeps_what_came_before(store, tmp_path):
    (tmp_path / "cut").write_text(json.dumps([gpt_chat(each, "a") for each in "abc"])[:-20])
    with pytest.raises(ThinkchatError, match=r"not valid JSON.*stored before that: 2"):
        import_file(store, tmp_path / "cut")
    assert len(store.conversations()) == 2


def test_a_split_zip_is_read_in_little_memory(store, tmp_path):
    chats = [gpt_chat(str(each), "a") | {"padding": "x" * 200_000} for each in range(200)]
    members = {
        "export/conversations-000.json": chats[:150],
        "export/conversations-001.json": chats[150:],
        "export/shared_conversations.json": [{"id": "1"}],
        "export/file-1.png": b"\x89PNG",
    }
    path, reports = zipped(tmp_path / "export.zip", members), []
    tracemalloc.start()
    try:
        result = import_file(store, path, lambda *amounts: reports.append(amounts))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (result.added, result.left_out) == (200, ["Left out 2 other files of the zip."])
    assert reports == sorted(reports) and len(reports) > 20
    assert reports[-1][0] == reports[-1][1] > 40_000_000 > 4 * peak


def test_the_zips_inside_an_export_from_the_privacy_portal(store, tmp_path):
    members = {"report.html": b""}
    for name in "ab":
        inner = zipped(tmp_path / "inner.zip", {"conversations.json": [gpt_chat(name, name)]})
        members[f"User Online Activity/Conversations__{name}.zip"] = inner.read_bytes()
    result = import_file(store, zipped(tmp_path / "outer.zip", members))
    assert [each.title for each in result.conversations] == ["a", "b"]
    assert result.left_out == ["Left out 1 other file of the zip."]


def test_any_zip_of_exports(store, tmp_path):
    members = {each.name: each.read_bytes() for each in SAMPLES.iterdir()} | {"user.json": {"a": 1}}
    result = import_file(store, zipped(tmp_path / "all.zip", members))
    assert (result.added, result.left_out) == (8, ["Left out 1 other file of the zip."])


def test_cancelling_keeps_whole_conversations_and_the_store_is_free_meanwhile(
    store, take, monkeypatch
):
    monkeypatch.setattr(documents, "BLOCK", 100)
    monkeypatch.setattr(importing, "BATCH_MESSAGES", 4)
    chats = [gpt_chat(str(each), "a", "b") for each in range(20)]

    def report(done, total):
        other = sqlite3.connect(store.database.path, timeout=0)
        other.execute("BEGIN IMMEDIATE")
        other.close()
        if done and store.conversations():
            raise InterruptedError

    with pytest.raises(InterruptedError):
        take(chats, report=report)
    assert [branches(store, each) for each in store.conversations()] == [["a > b*"]] * 2
    assert take(chats).added == 18


def test_a_long_conversation_is_written_in_turns_and_never_seen_in_part(store, take, monkeypatch):
    seen = []

    def rest(seconds):
        with store.database.reading() as connection:
            assert not connection.in_transaction
        seen.append(store.conversations())
        if len(seen) == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(importing, "TURN_S", 0)
    monkeypatch.setattr(importing.time, "sleep", rest)
    with pytest.raises(KeyboardInterrupt):
        take([gpt_chat("c", *"abcdef")])
    assert seen == [[]] * 4
    with store.database.reading() as connection:
        assert connection.execute("SELECT count(*) FROM messages").fetchone() == (0,)


def test_a_conversation_of_any_depth(store, take):
    (conversation,) = take([gpt_chat("c", *map(str, range(1500)))]).conversations
    assert len(store.path(conversation.leaf)) == 1500


def test_the_command_takes_a_piped_zip_and_prints_only_ids(store, tmp_path):
    members = {"conversations.json": [gpt_chat("a", "a"), gpt_chat("b", "b")], "a.png": b""}
    piped = zipped(tmp_path / "a.zip", members).read_bytes()
    command = [sys.executable, "-m", "thinkchat", "import", "-"]
    done = subprocess.run(command, input=piped, capture_output=True, check=True)
    assert sorted(done.stdout.decode().split()) == sorted(c.id for c in store.conversations())
    assert done.stderr.decode().splitlines() == [
        "Standard input: 2 new, 0 extended, 0 already here.",
        "Standard input: Left out 1 other file of the zip.",
    ]


def test_the_command_shows_progress_only_for_a_large_file(store, monkeypatch):
    assert (
        CliRunner().invoke(conversations.import_command, [str(SAMPLES / "sharegpt.json")]).stderr
        == ""
    )
    monkeypatch.setattr(conversations, "QUIET_BELOW_BYTES", 1)
    result = CliRunner().invoke(conversations.import_command, [str(SAMPLES / "chatgpt.json")])
    assert result.stderr.endswith("564 bytes of 564 bytes\n")
    assert store.conversation(result.stdout.strip())

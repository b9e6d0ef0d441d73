import contextlib
import json
import random
import shutil

import pytest

from tests.store.test_formats import FORMATS
from tests.support.chatting import say, scripted_model, thinkchat, thinks_then_answers, workspace_on
from tests.support.nodes import plain_node
from tests.support.templates import CORPUS, THINKING
from tests.support.traces import LETTER, traces
from thinkchat.chat.window import for_prompt
from thinkchat.core.messages import Attached, Message
from thinkchat.core.node import Node
from thinkchat.core.reply import SentPrompt
from thinkchat.core.request import Request
from thinkchat.core.settings import Source
from thinkchat.prompt.builder import PromptBuilder
from thinkchat.prompt.template import Template
from thinkchat.store import deleting
from thinkchat.store.conversations import Conversation, Store, store_path
from thinkchat.store.deleting import PROMPT_CHANGED
from thinkchat.store.export import EXPORTERS
from thinkchat.store.search import search
from thinkchat.support.errors import ThinkchatError


@pytest.fixture
async def workspace():
    with scripted_model(thinks_then_answers("Hm.", "Yes.")) as server:
        async with workspace_on(Source(url=server.url, ctx=10**6)) as workspace:
            yield workspace


def everything(workspace):
    store = workspace.store
    store.prompts._recent.clear()
    return {
        each.id: (each, store.prompts.get(each.id)) for each in store.tree(workspace.current.id)
    }


async def test_a_deleted_message_leaves_the_prompt_and_the_search(workspace):
    for text in ("First", "Private", "Third"):
        await say(workspace, text)
    store, session = workspace.store, workspace.current
    path = store.path(session.leaf)
    assert workspace.delete_message(path[2], whole_branch=False) == 1
    assert not search(store, "Private")
    roles = [each.role for each in for_prompt(store.path(session.leaf))]
    assert roles == ["user", "assistant"] * 2
    assert "Private" not in store.prompts.get((await say(workspace, "Fourth")).id).text
    workspace.undo()
    assert store.path(session.leaf)[:6] == path
    assert search(store, "Private")
    with pytest.raises(ThinkchatError, match="No message has been deleted"):
        workspace.undo()


def test_the_title_after_a_deletion_leaves_out_attachments(store):
    store.create(conversation := Conversation(title="First"))
    first = store.add(conversation.id, plain_node("user", "First"))
    second = Message.user("Second", Attached.of("a.py", "x = 1"))
    store.add(conversation.id, Node.of(second, parent=first.id))
    deleting.prune(store, conversation.id, first, whole_branch=False)
    assert store.find().title == "Second"


@pytest.mark.parametrize("seed", range(5))
async def test_any_deletions_change_only_the_prompts_below_and_are_undone_exactly(workspace, seed):
    chance, store, session = random.Random(seed), workspace.store, workspace.current
    for turn in range(12):
        questions = [each for each in store.path(session.leaf) if each.role == "user"]
        await say(
            workspace, f"Question {turn}?", editing=chance.choice([*questions[-1:], None, None])
        )
    whole, deletions = everything(workspace), 0
    while left := everything(workspace):
        gone = [node for key, (node, _) in whole.items() if key not in left]
        for key, (node, prompt) in left.items():
            above = whole[key][0]
            while above and above.id in left:
                above = whole[above.parent][0] if above.parent else None
            if prompt and above:
                assert PROMPT_CHANGED in node.reply.notices
                assert not any(old.content in prompt.text for old in gone if old.role == "user")
            else:
                assert prompt == whole[key][1]
        assert session.leaf in left
        assert all(node.parent is None or node.parent in left for node, _ in left.values())
        workspace.delete_message(chance.choice(list(left.values()))[0], chance.random() < 0.3)
        deletions += 1
    assert all(export(store, store.find(session.id)) for export in EXPORTERS.values())
    for _ in range(deletions):
        workspace.undo()
    assert everything(workspace) == whole
    assert session.conversation.title == "Question 0?"


async def test_a_turn_between_a_deletion_and_its_undo_keeps_its_prompt(workspace):
    for text in ("First", "Private", "Third"):
        await say(workspace, text)
    before = everything(workspace)
    workspace.delete_message(workspace.store.path(workspace.current.leaf)[2], whole_branch=False)
    later = await say(workspace, "Fourth")
    sent = workspace.store.prompts.get(later.id)
    workspace.undo()
    assert everything(workspace).items() >= (before | {later.id: (later, sent)}).items()


async def test_an_undo_does_not_bring_back_what_another_window_deleted(workspace, home):
    for text in ("First", f"Key {LETTER}", "Third", "Fourth"):
        await say(workspace, text)
    path = workspace.store.path(workspace.current.leaf)
    workspace.delete_message(path[5], whole_branch=False)
    async with workspace_on(workspace.defaults.source) as other:
        other.open(other.store.find())
        other.delete_message(path[2], whole_branch=False)
    workspace.undo()
    assert workspace.store.message(path[5].id).content == "Yes."
    assert traces(home) == []


async def test_a_prompt_is_not_built_on_one_that_another_window_has_changed(workspace):
    for text in ("First", "Private", "Third"):
        await say(workspace, text)
    store = workspace.store
    reply = store.add(
        workspace.current.id, plain_node("assistant", "", parent=workspace.current.leaf)
    )
    text = store.prompts.text(workspace.current.leaf) + "more"
    async with workspace_on(workspace.defaults.source) as other:
        other.open(other.store.find())
        other.delete_message(store.path(workspace.current.leaf)[2], whole_branch=False)
        store.prompts.keep(reply.id, SentPrompt(text, len(text)))
        assert other.store.prompts.text(reply.id) == text


@pytest.mark.parametrize(
    ("secret", "spelled"),
    [
        ("hunter2", "hunter2"),
        ('a "b"\nhunter2', r"a \"b\"\nhunter2"),
        ("<hunter2>", "<hunter2>"),
        ("One. hunter2 Two. ok", "One. hunter2 Two. ok"),
        ("<|user|>hunter2", "<\u200b|user|>hunter2"),
    ],
)
def test_a_message_is_cut_out_however_the_template_spelled_it(secret, spelled):
    text = f"<|user|>One.<|assistant|>{spelled}<|user|>Two.<|assistant|>ok<|user|>ok<|assistant|>"
    before = [plain_node("user", "One.")]
    after = [plain_node("user", "Two."), plain_node("assistant", "ok"), plain_node("user", "ok")]
    prompt = SentPrompt(text + "So", len(text), len(text) - 1)
    cut = deleting.without(prompt, before, after, plain_node("assistant", secret))
    assert cut.text == "<|user|>One.\n[deleted]\nTwo.<|assistant|>ok<|user|>ok<|assistant|>So"
    assert (cut.text[cut.prefill_start :], cut.text[cut.cached_end :]) == ("So", ">So")


@pytest.mark.parametrize(
    "path", [THINKING, *sorted(CORPUS.glob("*.jinja"))], ids=lambda path: path.stem
)
def test_any_message_is_cut_out_of_any_templates_prompt(path):
    builder = PromptBuilder(Template.from_file(path))
    turns = [
        plain_node(role, f"No. {at}.")
        for at, role in enumerate(["user", "assistant"] * 2 + ["user"])
    ]
    for place, node in enumerate(turns):
        secret = plain_node(node.role, f'A "{LETTER}"\n<think>{LETTER}</think>', reasoning=LETTER)
        before, after = turns[:place], turns[place + 1 :]
        built = builder.build(Request(for_prompt([*before, secret, *after])))
        cut = deleting.without(SentPrompt(built.text, built.prefill_start), before, after, secret)
        assert (LETTER in built.text, LETTER in cut.text) == (True, False)
        assert all(node.content in cut.text for node in before + after)


def test_what_an_earlier_release_left_behind_is_erased_at_the_first_start(home):
    store_path().parent.mkdir(parents=True)
    shutil.copy(FORMATS / "2" / "deleted.db", store_path())
    assert traces(home, "ж") == ["conversations.db", "prompts"]
    listed = json.loads(thinkchat("history", "--json").stdout)
    assert traces(home, "ж") == []
    with contextlib.closing(Store()) as store:
        replies = {row["title"]: store.tree(row["id"])[1::2] for row in listed}
        changed = {
            title: [deleting.CUT in store.prompts.text(node.id) for node in nodes]
            for title, nodes in replies.items()
        }
    assert changed == {
        "Middle turn": [False, True, True],
        "First turn": [True, True],
        "Exact history": [False, True],
        "Old branch": [False],
        "Renamed": [False] * 3,
        "Regenerated": [False] * 3,
    }

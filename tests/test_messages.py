from hypothesis import given
from hypothesis import strategies as st

from tests.support.nodes import plain_node
from thinkchat.chat.resuming import edited
from thinkchat.core.messages import Message, Reasoning, Text, ToolCall, ToolResult
from thinkchat.core.node import Node
from thinkchat.core.openai import write_messages
from thinkchat.core.prefill import Prefill
from thinkchat.store.conversations import Conversation
from thinkchat.store.search import passages

CALLING = Message(
    "assistant",
    (
        Reasoning.by("user", "First,") + Reasoning.by("model", " look."),
        Text.by("model", "Reading it."),
        ToolCall("c1", "read", '{"path":  "a"}'),
        Text.by("model", " Wait."),
    ),
)
RESULT = Message("tool", (ToolResult("c1", "hello"),))
texts = st.text("ab \n", max_size=60)


def test_every_kind_of_part_comes_back_from_the_store_and_is_found(store):
    store.create(conversation := Conversation())
    for message in (CALLING, RESULT):
        assert store.message(store.add(conversation.id, Node.of(message)).id).message == message
    found = [passages(store, words, 9, 99)[0] for words in ("read path", "hello")]
    assert [(hit.place, hit.text) for hit in found] == [
        ("answer", 'Reading it. Wait. read {"path": "a"}'),
        ("tool", "hello"),
    ]


def test_tool_calls_and_results_in_a_request():
    function = {"name": "read", "arguments": '{"path":  "a"}'}
    assert write_messages("", [CALLING, RESULT], "thinking") == [
        {
            "role": "assistant",
            "content": "Reading it. Wait.",
            "thinking": "First, look.",
            "tool_calls": [{"id": "c1", "type": "function", "function": function}],
        },
        {"role": "tool", "tool_call_id": "c1", "content": "hello"},
    ]


def test_two_edits_far_apart_are_all_that_the_user_wrote():
    old = "The bat costs 100 cents more than the ball does, so the ball is 10 cents in all."
    new = Prefill(old.replace("100", "ninety").replace("10 c", "five c"))
    thought = edited(plain_node("assistant", "", old), new, new).thought
    assert (thought.text, thought.text_by("user")) == (new.reasoning, "ninetyfive")


@given(texts, texts, st.integers(0, 60))
def test_spans_always_cover_the_edited_text(old, new, cut):
    thought = edited(plain_node("assistant", "", old), Prefill(new), Prefill(new[:cut])).thought
    assert thought.text == new[:cut]
    assert sum(span.length for span in thought.spans) == len(new[:cut])

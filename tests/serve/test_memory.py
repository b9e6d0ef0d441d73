from thinkchat.backends import events
from thinkchat.core.messages import Message, Transcript
from thinkchat.core.prefill import BASELINE, Prefill
from thinkchat.core.reply import Reply
from thinkchat.core.request import Request
from thinkchat.generate.reply_builder import ReplyBuilder
from thinkchat.serve.parsing import ParsedRequest
from thinkchat.serve.transcripts import TranscriptCache


def recall(memory, request):
    return memory.recall(ParsedRequest(request, BASELINE, Prefill(), {}, ()), "")


def write(memory, question, size=1000):
    request = Request((Message.user(question),))
    so_far = ReplyBuilder(request, Reply())
    so_far.add(events.AnswerDelta("Yes"))
    so_far.add(events.Finished("stop", transcript=Transcript("x" * size, "template")))
    memory.keep(recall(memory, request), so_far)


def knows(memory, question):
    messages = Message.user(question), Message.plain("assistant", "Yes"), Message.user("And?")
    return recall(memory, Request(messages)).request.messages[1].transcript is not None


def test_the_conversation_in_use_outlives_a_flood_of_others():
    memory = TranscriptCache(reply_bytes=30_000)
    write(memory, "in use")
    for number in range(100):
        write(memory, str(number))
        assert knows(memory, "in use")
    assert knows(memory, "99") and not knows(memory, "90")


def test_a_reply_larger_than_the_memory_is_only_not_remembered():
    memory = TranscriptCache(reply_bytes=30_000)
    write(memory, "small")
    write(memory, "huge", size=30_000)
    assert knows(memory, "small") and not knows(memory, "huge")


def test_a_thought_that_was_written_for_a_schema_goes_to_no_request_without_it():
    memory, question = TranscriptCache(), Message.user("Fill it in.")
    first = ParsedRequest(Request((question,)), BASELINE, Prefill(), {"schema": {"title": "A"}}, ())
    so_far = ReplyBuilder(first.request, Reply())
    so_far.add(events.AnswerDelta("{}"))
    so_far.add(events.Finished("stop", transcript=Transcript("Thought", "template")))
    memory.keep(memory.recall(first, ""), so_far)
    request = Request((question, Message.plain("assistant", "{}"), Message.user("And?")))
    for schema, restored in [({"title": "A"}, True), ({"title": "B"}, False), (None, False)]:
        recalled = memory.recall(
            ParsedRequest(request, BASELINE, Prefill(), {"schema": schema}, ()), ""
        )
        assert bool(recalled.request.messages[1].transcript) == restored

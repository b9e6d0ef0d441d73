import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from thinkchat.backends.remote.chunks import is_error, read_chunk
from thinkchat.backends.remote.stream import LINE_LIMIT, NESTING_LIMIT, StreamReader, Unreadable
from thinkchat.support.errors import ThinkchatError

objects = st.lists(st.dictionaries(st.sampled_from("abc"), st.text(max_size=8)), max_size=4)
LAYOUTS = {
    "events": lambda text: f"data: {text}\n\n",
    "no space, with other fields": lambda text: f"event: message\nid: 1\ndata:{text}\n\n",
    "no blank line": lambda text: f"data: {text}\n",
    "keep-alives": lambda text: f":\n\n: ping\ndata:\n\ndata: {text}\n\n",
    "other events": lambda text: f"event: ping\ndata: 12:00\n\ndata: {text}\n\n",
    "several lines": lambda text: f"data: {{\ndata: {text[1:]}\n\n",
    "JSON lines": lambda text: f"{text}\n",
}


def read(*parts):
    reader = StreamReader()
    values = [value for part in parts for value in reader.feed(part)] + list(reader.finish())
    return [value for value in values if "comment" not in value]


@given(objects, st.sampled_from(list(LAYOUTS)), st.sampled_from(["\n", "\r\n", "\r"]), st.data())
def test_every_cut_gives_the_same_objects(values, layout, newline, data):
    text = "".join(LAYOUTS[layout](json.dumps(value, ensure_ascii=False)) for value in values)
    stream = text.replace("\n", newline).encode()
    for cut in range(len(stream) + 1):
        assert read(stream[:cut], stream[cut:]) == values
    assert read(*(bytes([byte]) for byte in stream)) == values
    cuts = sorted(data.draw(st.lists(st.integers(0, len(stream)))))
    assert read(*(stream[a:b] for a, b in pairwise([0, *cuts, len(stream)]))) == values


@given(objects, st.data())
def test_a_stream_cut_short_gives_only_whole_objects(values, data):
    events = [f"data: {json.dumps(value)}\n\n".encode() for value in values]
    stream = b": hello\n\ndata: {}\n\n" + b"".join(events)
    found = read(stream[: data.draw(st.integers(19, len(stream)))])[1:]
    assert found == values[: len(found)]


KEYS = "choices delta content usage timings prompt_progress done message text type thinking x_groq"
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "thinking"]),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(KEYS.split()), inner),
    max_leaves=10,
)


@given(st.dictionaries(st.sampled_from(KEYS.split()), anything))
def test_chunks_of_any_shape_give_text(value):
    chunk = read_chunk(value)
    assert isinstance(chunk.text + chunk.reasoning + chunk.finish, str)
    assert not is_error(value)


@pytest.mark.parametrize(
    ("stream", "values"),
    [
        (b'\xef\xbb\xbfdata: {"a": 1}', [{"a": 1}]),
        (b'{\n  "a": [\n {"b": 1}\n]\n}\n', [{"a": [{"b": 1}]}]),
        (b'data: [DONE]\n\ndata: {"a": 1}\n\n', []),
        (b'data: {"a": "\xff\\ud800"}\n\n', [{"a": "\ufffd\ufffd"}]),
        (b'error: {"message": "no"}\n\n', [{"error": {"message": "no"}}]),
        (b'event: log\ndata: {"error": "slow"}\n\ndata: {"a": 1}\n\n', [{"a": 1}]),
        (b"data: hello\nevent: ping\n\n", []),
        (b'event: chunk\ndata: {"choices": []}\n\n', [{"choices": []}]),
        (b"event: error\ndata: it broke\n\n", [{"error": "it broke\n"}]),
    ],
)
def test_oddities(stream, values):
    assert read(stream) == values


@pytest.mark.parametrize("stream", [b"<html>\n<body>Sign in</body>", b"data: {broken\n\n"])
def test_what_is_no_stream_is_reported(stream):
    with pytest.raises(Unreadable):
        read(stream)


@pytest.mark.parametrize("part", [b"x" * 65536, b"data: " + b"x" * 65536 + b"\n"], ids=["0", "1"])
def test_size_limit(part):
    with pytest.raises(ThinkchatError, match="over the limit of 8 MB"):
        read(*[part] * (LINE_LIMIT // 65536 + 2))


def test_nesting_limit():
    def nested(depth):
        return b'data: {"a":' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}\n\n"

    assert read(nested(NESTING_LIMIT))
    for depth in (NESTING_LIMIT + 1, 200_000):
        with pytest.raises(ThinkchatError, match="nested"):
            read(nested(depth))

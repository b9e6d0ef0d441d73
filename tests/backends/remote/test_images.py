import json
from pathlib import Path

import pytest

from tests.backends.remote.support import RAW, llama_routes, request
from tests.support.apis import anthropic_sdk
from tests.support.chatting import embedded, say, workspace_on
from tests.support.documents import write_picture
from tests.support.scripted_server import ScriptedServer, chat_stream, error, model_list, raw_stream
from tests.support.serving import serving
from thinkchat.backends.remote.chat_reader import as_ollama_takes_them
from thinkchat.chat.attachments import named
from thinkchat.core.messages import Image, Message
from thinkchat.core.openai import write_messages
from thinkchat.core.prefill import CUE, Prefill, Preset
from thinkchat.core.settings import Source
from thinkchat.generate.probes import probe_finished
from thinkchat.store.conversations import Store
from thinkchat.store.export import as_json, as_markdown
from thinkchat.store.importing import import_file

CHAT = "/v1/chat/completions"
DOT = Image("image/png", "QUJD", "dot.png")
SENT = {"type": "image_url", "image_url": {"url": DOT.url}}


def seeing(vision=True):
    routes = llama_routes() | {CHAT: chat_stream("Red.")}
    routes["/props"]["modalities"] = {"vision": vision}
    routes["/props"]["default_generation_settings"]["n_ctx"] = 10_000
    return ScriptedServer(routes)


def refusing():
    def answer(received):
        has_image = "image_url" in json.dumps(received.body)
        return error(400, "m is not a multimodal model") if has_image else chat_stream("Text.")

    return ScriptedServer({"/v1/models": model_list("m"), CHAT: answer})


async def test_an_image_takes_the_chat_route_with_its_prefill_and_stays_in_the_history():
    with seeing() as server:
        async with workspace_on(Source(url=server.url)) as workspace:
            primed = Preset(prefill=Prefill(answer="The colour of it is"))
            await say(workspace, "Colour?", primed, attachments=[DOT])
            await say(workspace, "Sure?")
    first, second = (body["messages"] for body in server.bodies(CHAT))
    assert (
        first[0]["content"] == second[0]["content"] == [SENT, {"type": "text", "text": "Colour?"}]
    )
    assert first[-1]["content"].endswith("The colour of it is") and not server.bodies(RAW)


@pytest.mark.parametrize(
    ("blind", "why"), [(lambda: seeing(False), "cannot see"), (refusing, "multimodal")]
)
async def test_a_question_about_an_image_is_refused_and_an_old_image_ends_nothing(blind, why):
    with seeing() as server, blind() as other:
        async with workspace_on(Source(url=other.url)) as workspace:
            assert why in (await say(workspace, "Colour?", attachments=[DOT])).reply.error
            workspace.configure(workspace.defaults.replace(source=Source(url=server.url)))
            await say(workspace, "Colour?", attachments=[DOT])
            workspace.configure(workspace.defaults)
            later = await say(workspace, "Sure?")
    assert later.content and "placeholder for 1 image" in later.reply.notices[0]


async def test_a_finished_thought_is_probed_without_the_images_that_its_model_never_saw(scripted):
    server, backend = scripted(llama_routes() | {RAW: raw_stream()}, route="raw")
    asked = request(history=[Message.user("Colour?", DOT), Message.plain("assistant", "Red.")])
    reply = Message.plain("assistant", "Yes.", "Let me think. " * 9 + "\n\nDone.")
    assert len([probed async for probed in probe_finished(backend, asked, reply, CUE)]) == 1
    assert "[image left out" in server.bodies(RAW)[0]["prompt"]


async def test_the_embedded_engine_says_that_it_cannot_see(dense):
    async with workspace_on(embedded(dense)) as workspace:
        node = await say(workspace, "Colour?", attachments=[DOT])
    assert node.reply.error.startswith("The embedded engine cannot see images.")


async def test_images_and_files_are_stored_and_exported(tmp_path):
    write_picture(tmp_path / "red.png")
    (tmp_path / "a.py").write_text("x = 1")
    files = (*named(str(tmp_path / "red.png")), *named(str(tmp_path / "a.py")))
    with seeing() as server:
        async with workspace_on(Source(url=server.url)) as workspace:
            await say(workspace, "Colour?", attachments=files)
            store, conversation = workspace.store, workspace.current.conversation
            assert f"red.png]({files[0].url})" in as_markdown(store, conversation)
            Path(tmp_path / "out.json").write_text(as_json(store, conversation))
    other = Store(tmp_path / "other.db")
    (copy,) = import_file(other, tmp_path / "out.json").conversations
    assert other.path(copy.leaf)[0].attachments == tuple(
        file.replace(origin=None) for file in files
    )


def test_ollama_gets_its_images_apart():
    (message,) = as_ollama_takes_them(write_messages("", [Message.user("Colour?", DOT)], None))
    assert message == {"role": "user", "content": "Colour?", "images": ["QUJD"]}


@pytest.mark.slow
def test_serve_passes_images_on_from_each_api_and_never_an_address():
    block = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": "QUJD"},
    }
    text = {"type": "text", "text": "Colour?"}
    use = {"type": "tool_use", "id": "t", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "t", "content": [block]}
    steps = [("user", "Look."), ("assistant", [use]), ("user", [result])]
    with seeing() as upstream, serving("--url", upstream.url) as served:
        served.ask({"role": "user", "content": [text, SENT]})
        create = anthropic_sdk(served).messages.create
        create(model="m", max_tokens=9, messages=[{"role": "user", "content": [text, block]}])
        parts = [text | {"type": "input_text"}, {"type": "input_image", "image_url": DOT.url}]
        served.sdk.responses.create(model="m", input=[{"role": "user", "content": parts}])
        create(model="m", max_tokens=9, messages=[{"role": r, "content": c} for r, c in steps])
        *asked, looked = (body["messages"] for body in upstream.bodies(CHAT))
        far = {"type": "image_url", "image_url": {"url": f"{upstream.url}/private.png"}}
        notices = served.post({"role": "user", "content": [text, far]}).json()["thinkchat"][
            "notices"
        ]
    assert [messages[0]["content"] for messages in asked] == [[text, SENT]] * 3
    assert [message["role"] for message in looked[2:4]] == ["tool", "user"]
    assert SENT in looked[3]["content"] and "Only images in base64" in notices[0]


@pytest.mark.slow
def test_an_image_ends_no_agents_conversation_on_a_server_that_refuses_it():
    with refusing() as upstream, serving("--url", upstream.url) as served:
        assert served.ask({"role": "user", "content": [SENT]}).choices[0].message.content == "Text."

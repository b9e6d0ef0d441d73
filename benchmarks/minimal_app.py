"""The yardstick: a Textual app with an editor that streams one reply in 50 ms batches."""

import json
import sys
import time

from textual.app import App, ComposeResult
from textual.containers import VerticalScroll
from textual.widgets import Input, Markdown


class Minimal(App[None]):
    AUTO_FOCUS = "Input"

    def compose(self) -> ComposeResult:
        yield VerticalScroll(Markdown())
        yield Input(placeholder="Write a message")

    def on_input_submitted(self) -> None:
        self.run_worker(self.stream())

    async def stream(self) -> None:
        import httpx

        self.query_one(VerticalScroll).anchor()
        stream, batch, written = Markdown.get_stream(self.query_one(Markdown)), [], time.monotonic()
        url = f"{sys.argv[1]}/v1/chat/completions"
        async with httpx.AsyncClient(verify=False) as client, client.stream("POST", url) as reply:
            async for line in reply.aiter_lines():
                if line.startswith("data: {"):
                    batch.append(json.loads(line[6:])["choices"][0]["delta"]["content"] or "")
                if time.monotonic() - written > 0.05:
                    await stream.write("".join(batch))
                    batch, written = [], time.monotonic()
        await stream.write("".join(batch))


if __name__ == "__main__":
    Minimal().run()

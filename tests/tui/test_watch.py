"""Watching the real server, on the screen of `--watch` and in the plain log."""

import asyncio
import re
import threading
from contextlib import asynccontextmanager

import openai
import pytest

from tests.backends.remote.support import RAW, llama_routes
from tests.support.chatting import thinkchat
from tests.support.scripted_server import HANG, ScriptedServer, in_turn, raw_stream
from tests.support.servers import free_port
from tests.support.serving import (
    THOUGHT_AND_CALL,
    TOOLS_TEMPLATE,
    WEATHER,
    as_an_agent_returns,
    on_engine,
    prompts,
    user,
)
from tests.support.terminal import Terminal
from thinkchat.cli.options import Choices
from thinkchat.cli.serve import make_service
from thinkchat.serve import app
from thinkchat.tui import watch
from thinkchat.tui.watch import WatchApp


def scripted(*replies):
    return ScriptedServer(llama_routes(TOOLS_TEMPLATE.read_text()) | {RAW: in_turn(*replies)})


class Watching:
    def __init__(self, pilot, sdk):
        self.pilot, self.screen, self._sdk = pilot, pilot.app, sdk

    def ask(self, *messages, **options):
        create = self._sdk.chat.completions.create
        return asyncio.create_task(create(model="any", messages=messages or [user()], **options))

    @property
    def text(self):
        return "\n".join(strip.text for strip in self.screen.screen._compositor.render_strips())

    async def shows(self, *texts):
        for _ in range(3000):
            if all(text in self.text for text in texts):
                return
            await asyncio.sleep(0.02)
        raise AssertionError(self.text)


@asynccontextmanager
async def watching(upstream, size=(110, 32)):
    service = make_service(
        Choices({"url": upstream.url, "history": "exact"}), None, keep_cache=False
    )
    capabilities = await service.pool.open(service.defaults.settings.source)
    with app.bind("127.0.0.1", 0, access := app.Access()) as listener:
        screen = WatchApp(service.pool.config, url := app.base_url(listener), capabilities)
        service.watchers.append(screen.add)
        over = asyncio.Event()
        serving = asyncio.create_task(app.serve(service, listener, access, over.wait))
        try:
            async with (
                openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as sdk,
                screen.run_test(size=size, notifications=True) as pilot,
            ):
                yield Watching(pilot, sdk)
        finally:
            over.set()
            await serving


async def test_a_thought_is_seen_as_it_is_written_and_can_be_made_to_answer():
    with scripted(raw_stream("Is it [bold]Lyon? Hm", HANG), raw_stream("Paris.")) as upstream:
        async with watching(upstream) as seen:
            await seen.shows("No request yet")
            reply = seen.ask()
            await seen.shows(
                "#1 AsyncOpenAI", "capital of France", "Is it [bold]Lyon?", "thinking…"
            )
            await seen.pilot.press("ctrl+g")
            assert (await reply).choices[0].message.content == "Paris."
            await seen.shows("wrapped up", "Paris.")
            await seen.pilot.press("ctrl+g")
            await seen.shows("No thought is being written")


async def test_a_line_joins_the_chosen_thought_although_another_request_has_come():
    goes_on = threading.Event()
    thought = raw_stream("Is it Lyon", goes_on, " or Nice? ", "Or", HANG)
    title, rest = raw_stream("</think>A title"), raw_stream("\n</think>\n\nParis.")
    with scripted(thought, title, rest) as upstream:
        async with watching(upstream) as seen:
            reply = seen.ask()
            await seen.shows("Is it Lyon")
            await seen.pilot.press(*"Try")
            await seen.ask(user("Give this a title."))
            await seen.shows("#2", "A title")
            await seen.pilot.press(*" Paris.", "enter")
            await seen.shows("After this sentence: Try Paris.")
            goes_on.set()
            assert "or Nice? Try Paris." in (await reply).choices[0].message.reasoning_content
    assert "Try Paris." in prompts(upstream)[2]


async def test_a_paused_thought_goes_on_and_a_call_is_seen_as_it_is_written():
    goes_on = threading.Event()
    call = raw_stream(*THOUGHT_AND_CALL[1:-2], '{"city": "Os', "l", goes_on, 'o"}}\n</tool_call>')
    with scripted(raw_stream("The forecast", HANG), call) as upstream:
        async with watching(upstream) as seen:
            reply = seen.ask(tools=[WEATHER], stream=True)
            await seen.shows("The forecast")
            await seen.pilot.press("f10")
            await seen.shows("Paused", "go on")
            assert len(prompts(upstream)) == 1
            await seen.pilot.press("f10")
            await seen.shows("calling get_weather…", '"city": "Os')
            goes_on.set()
            chunks = [chunk async for chunk in await reply]
            assert chunks[-1].choices[0].finish_reason == "tool_calls"
            await seen.shows('"city": "Oslo"}')
            assert seen.text.count("Call get_weather") == 1


async def test_a_line_that_comes_too_late_is_kept():
    with scripted(raw_stream("Easy.</think>Paris.")) as upstream:
        async with watching(upstream) as seen:
            await seen.ask()
            await seen.shows("Paris.")
            await seen.pilot.press(*"Wait", "enter")
            await seen.shows("That thought is over")
            assert seen.screen.line.value == "Wait"


async def test_calls_results_misses_and_refusals_are_shown_and_earlier_requests_can_be_picked():
    with scripted(raw_stream(*THOUGHT_AND_CALL), raw_stream("Good.</think>Go.")) as upstream:
        async with watching(upstream) as seen:
            first = await seen.ask(tools=[WEATHER])
            await seen.shows("Call get_weather", '"city": "Oslo"')
            result = as_an_agent_returns(first.choices[0].message, "Sunny \x1b[2J")
            other = {"type": "function", "function": WEATHER["function"] | {"description": "New."}}
            await seen.ask(user(), *result, tools=[other])
            await seen.shows("Result of get_weather", "Sunny", "miss: tools changed")
            assert "\x1b" not in seen.text
            await seen.pilot.press("up")
            await seen.shows("Call get_weather", "esc follow")
            await seen.pilot.press("escape")
            await seen.shows("Result of get_weather")
            await asyncio.gather(seen.ask(n=2), return_exceptions=True)
            await seen.shows("error 400")
            assert "started" not in seen.text


async def test_a_prompt_that_is_refused_as_too_long_ends_and_the_next_request_is_followed():
    with scripted(raw_stream("Good.</think>Go west.")) as upstream:
        async with watching(upstream) as seen:
            with pytest.raises(openai.BadRequestError):
                await seen.ask(user("hi there " * 20_000))
            await seen.shows("The prompt has")
            assert "●" not in seen.text
            await seen.ask()
            await seen.shows("Go west.")
            assert seen.pilot.app.chosen is seen.pilot.app.exchanges[-1]


async def test_only_so_many_requests_are_kept_and_none_holds_its_history(monkeypatch):
    monkeypatch.setattr(watch, "MOST_LISTED", 3)
    with scripted(raw_stream("</think>Yes.")) as upstream:
        async with watching(upstream, size=(40, 12)) as seen:
            for number in range(1, 6):
                await seen.ask()
                await seen.shows(f"  #{number} ")
            assert [exchange.label[:2] for exchange in seen.screen.exchanges] == ["#3", "#4", "#5"]
            assert not any(exchange.generation for exchange in seen.screen.exchanges)


def test_the_command_serves_on_a_terminal_until_it_is_quit(home):
    port = free_port()
    with (
        scripted(raw_stream("Let me see about", HANG), raw_stream("Paris.")) as upstream,
        Terminal("serve", "--watch", "--port", port, "--url", upstream.url) as terminal,
        openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none") as sdk,
    ):
        terminal.expect("No request yet")
        with sdk.chat.completions.stream(model="any", messages=[user()]) as stream:
            terminal.expect("Let me see")
            terminal.type("\x07")
            assert stream.get_final_completion().choices[0].message.content == "Paris."
        terminal.quit()
    assert not home.exists()
    assert "needs a terminal" in thinkchat("serve", "--watch", status=1).stderr


def test_the_plain_log_tells_of_a_start_and_of_a_long_read(hybrid):
    often = "from thinkchat.serve import service; service.PROGRESS_EVERY_S = 0.005"
    with on_engine(hybrid, ctx=8192, setup=often) as served:
        served.ask(user("A long text. " * 500), max_tokens=1)
        first, *between, last = re.findall(r"#1 OpenAI · (.*)", served.log)
    assert first == "started, with 1 message" and "wrote 1" in last
    reads = [re.fullmatch(r"read ([\d,]+) of 6,5\d\d new tokens", line) for line in between]
    done = [int(read[1].replace(",", "")) for read in reads]
    assert done == sorted(done) and done[0] < done[-1]

"""`serve --watch`: the requests as they are answered, and a way to write into their thoughts."""

import re
from collections import deque
from functools import partial

from textual import events
from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.content import Content
from textual.widgets import Input, OptionList

from thinkchat.backends.events import Called, Forming
from thinkchat.backends.protocol import Capabilities
from thinkchat.core import figures
from thinkchat.core.config import Config
from thinkchat.core.messages import ToolCall
from thinkchat.core.node import MessageState, Node
from thinkchat.core.reply import Reply
from thinkchat.generate.events import Ended, Event
from thinkchat.generate.generation import Generation
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.text import one_line
from thinkchat.tui.host import Host, Keyed, bindings, safe
from thinkchat.tui.widgets import bars
from thinkchat.tui.widgets.editors import LineInput
from thinkchat.tui.widgets.messages import Line, MessageView, QuestionView, ReplyView, ResultView

MOST_LISTED, _LOG_LINES, _CALL_TAIL = 100, 3, 1000
_FRAME_S, _FRAMES_BESIDE_ENGINE = 0.1, 4  # An engine that takes all cores waits for each frame.
_ABOUT_A_REQUEST = re.compile(r"\S+ #\d")  # The list says more than these lines of the log.
_THINKING_KEYS = ("send", "add the line"), ("answer_now", "answer now"), ("pause", "pause")
_OTHER_KEYS = ("previous_sentence", "earlier"), ("next_sentence", "later"), ("fold", "fold")


class Exchange:
    """A request's last message and its reply. The generation goes at its end, with the history."""

    def __init__(self, label: str, generation: Generation) -> None:
        self.label = label
        self.generation: Generation | None = generation
        *earlier, last = generation.request.messages
        calls = next((message.calls for message in reversed(earlier) if message.calls), ())
        self.question = MessageState(Node.of(last), answers=calls)
        self.answer = MessageState(generation.so_far.node, live=True)
        self.forming: ToolCall | None = None
        generation.listeners.append(self._hear)

    def _hear(self, event: Event) -> None:
        if isinstance(event, Forming | Called | Ended):
            self.forming = event.call if isinstance(event, Forming) else None

    @property
    def reply(self) -> Reply:
        return self.answer.node.reply or Reply()

    @property
    def is_thinking(self) -> bool:
        return self.answer.live and not self.reply.closed

    def catch_up(self) -> list[str]:
        """Returns the user's lines that the reply has ended without."""
        if not (generation := self.generation):
            return []
        so_far = generation.so_far
        self.answer = MessageState(so_far.node, live=not so_far.done, paused=so_far.paused)
        if not so_far.done:
            return []
        self.generation = None
        return generation.pending

    def activity(self) -> Content:
        node, reply = self.answer.node, self.reply
        if not self.generation:
            if ending := figures.ending(node):
                return safe(one_line(ending), "$error" if reply.error else "$warning")
            names = ", ".join(call.name for call in node.calls)
            return safe(one_line(names), "$accent") if names else safe(one_line(node.content, 80))
        so_far = self.generation.so_far
        if so_far.progress:
            return bars.progress_bar("reading", so_far.progress)
        if self.forming:
            return safe(f"calling {one_line(self.forming.name)}…", "$evaluated")
        doing = "answering…" if reply.closed else "thinking…"
        return safe(
            "waiting…" if so_far.waiting else "paused" if so_far.paused else doing, "$evaluated"
        )

    def row(self) -> Content:
        reply = self.reply
        busy = safe("● " if self.generation else "  ", "$evaluated")
        reuse = safe(f"{figures.percent(reply.usage.reuse):>4}", "$cached")
        thought = safe(f"{figures.count(reply.usage, 'reasoning'):>6}", "$reasoning")
        cells = [
            busy + safe(f"{one_line(self.label, 18):<18}"),
            safe("reuse ", "$muted") + reuse,
            safe("thought", "$muted") + thought,
            safe(f"{figures.seconds(reply.timing.wall_s):>6}", "$muted"),
            *([safe(f"miss: {reply.miss.cause}", "$warning")] if reply.miss else []),
            self.activity(),
        ]
        return Content("  ").join(cells)


class _Steer(Keyed, LineInput):
    """It always has the focus, so every key passes it."""

    SCOPES = ("line", "chat", "app")


class WatchApp(Host, inherit_bindings=False):
    """Follows the requests, but leaves none that is live, picked, or being written to."""

    BINDINGS = bindings({"ctrl+c": "quit"}, priority=True)

    def __init__(self, config: Config, url: str, capabilities: Capabilities) -> None:
        super().__init__(config)
        self.exchanges: list[Exchange] = []
        self.chosen: Exchange | None = None
        self._url, self._capabilities = url, capabilities
        self._following, self._has_news, self._frames = True, True, 0
        self._mounted: tuple[Exchange | None, int] = None, 0  # With the number of its calls.
        self._logged: deque[str] = deque(capabilities.notices, _LOG_LINES)
        self._unfinished = ""  # A line of the log comes in pieces.
        self.commands = {
            "quit": self.exit,
            "answer_now": lambda: self._thought().answer_now(),
            "pause": self._pause,
            "fold": self._fold,
            "stop": self._follow,
            "previous_sentence": partial(self._step, -1),
            "next_sentence": partial(self._step, 1),
            "scroll_up": lambda: self._pane.scroll_page_up(animate=False),
            "scroll_down": lambda: self._pane.scroll_page_down(animate=False),
        }

    def compose(self) -> ComposeResult:
        self._header, self._keys = bars.TextBar("header"), bars.KeyBar()
        self._tokens, self._pace = bars.FigureBar(), bars.FigureBar()
        self._list, self._below, self._log_lines = OptionList(id="requests"), Line(), Line("hint")
        self._pane = VerticalScroll(self._below, id="exchange", can_focus=False)
        self._list.can_focus, self._list.border_title = False, "Requests"
        self.line = _Steer(id="steer", select_on_focus=False)
        self.line.border_title = "A line for the thought"
        yield from (self._header, self._list, self._pane, self._log_lines, self.line)
        yield from (self._tokens, self._pace, self._keys)

    def on_mount(self) -> None:
        title = safe("thinkchat serve", "bold") + safe(f"  {self._url}", "$primary")
        self._header.show(title, safe(one_line(self._capabilities.model), "$muted"))
        self.begin_capture_print(self, stdout=False)
        self.set_interval(_FRAME_S, self._draw)

    def add(self, label: str, generation: Generation) -> None:
        """For the server to call, as it begins a reply."""
        self.exchanges.append(Exchange(label, generation))
        ended = (old for old in self.exchanges if not (old.generation or old is self.chosen))
        if len(self.exchanges) > MOST_LISTED and (oldest := next(ended, None)):
            self.exchanges.remove(oldest)
        self._has_news = True

    def on_print(self, event: events.Print) -> None:
        *lines, self._unfinished = (self._unfinished + event.text).split("\n")
        self._logged += (one_line(line, 400) for line in lines if not _ABOUT_A_REQUEST.match(line))
        self._has_news = True

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self._pick(event.option_index)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        generation = self.chosen and self.chosen.generation
        with self.toasting():
            if not self.line.value.strip():
                if generation:
                    generation.resume()
            elif generation and generation.insert(self.line.value):
                self.line.value = ""
            else:
                self._follow()
                self.notify(
                    "That thought is over. Your line waits for another.", severity="warning"
                )

    def _thought(self) -> Generation:
        if not (self.chosen and self.chosen.generation and self.chosen.is_thinking):
            raise ThinkchatError("No thought is being written here.")
        return self.chosen.generation

    def _pause(self) -> None:
        if (generation := self._thought()).so_far.paused:
            generation.resume()
        else:
            generation.pause()

    def _fold(self) -> None:
        for view in self._pane.query(MessageView):
            view.toggle_fold()

    def _step(self, by: int) -> None:
        if self.chosen:
            self._pick(self.exchanges.index(self.chosen) + by)

    def _pick(self, index: int) -> None:
        self._following = index >= len(self.exchanges) - 1
        self.chosen = self.exchanges[max(0, min(index, len(self.exchanges) - 1))]
        self._has_news = True

    def _follow(self) -> None:
        """Shows the oldest live request, since an agent's side jobs come after its turn."""
        live = (exchange for exchange in self.exchanges if exchange.generation)
        self.chosen = next(live, self.exchanges[-1] if self.exchanges else None)
        self._following = self._has_news = True

    async def _draw(self) -> None:
        self._frames += 1
        resting = self._capabilities.takes_all_cores and self._frames % _FRAMES_BESIDE_ENGINE
        live = any(exchange.generation for exchange in self.exchanges)
        if not self._has_news and (resting or not live):
            return
        for exchange in self.exchanges:
            if unsent := exchange.catch_up():
                self.line.value = " ".join([*unsent, self.line.value]).strip()
                self.notify("The thought ended before your line could join it.", severity="warning")
        if self._following and not (self.chosen and (self.chosen.generation or self.line.value)):
            self._follow()
        self._has_news = False
        self._log_lines.show(safe("\n".join(self._logged)))
        self._draw_list()
        self._draw_bars(self.chosen)
        await self._draw_exchange(self.chosen)

    def _draw_list(self) -> None:
        rows, listed = [exchange.row() for exchange in self.exchanges], self._list
        if len(rows) != listed.option_count:
            listed.set_options(rows)
        for index, (row, option) in enumerate(zip(rows, listed.options, strict=True)):
            if not (isinstance(option.prompt, Content) and row.is_same(option.prompt)):
                listed.replace_option_prompt_at_index(index, row)
        listed.highlighted = self.exchanges.index(self.chosen) if self.chosen else None

    def _draw_bars(self, chosen: Exchange | None) -> None:
        reply, thinking = chosen.reply if chosen else Reply(), bool(chosen and chosen.is_thinking)
        self._tokens.fill(bars.token_figures(reply))
        self._pace.fill(bars.pace_figures(reply), safe(self._capabilities.place, "$primary"))
        offers = list(_THINKING_KEYS if thinking else _OTHER_KEYS)
        if chosen and chosen.answer.paused:
            offers[-1] = "pause", "go on"
        self._keys.offer(
            *offers, *([] if self._following else [("stop", "follow")]), ("quit", "quit")
        )
        self.line.set_class(thinking, "primed")
        pending = " ".join(chosen.generation.pending) if chosen and chosen.generation else ""
        self.line.placeholder = f"After this sentence: {pending}" if pending else ""

    async def _draw_exchange(self, chosen: Exchange | None) -> None:
        if not chosen:
            self._below.show(safe("\nNo request yet. `thinkchat launch AGENT` runs an agent here."))
            return
        if call := chosen.forming:
            name = safe(one_line(call.name, 200), "bold $accent")
            written = safe(call.arguments[-_CALL_TAIL:], "$foreground")
            self._below.show(safe("Call ") + name + "\n" + written)
        else:
            self._below.show(safe(miss.explanation) if (miss := chosen.reply.miss) else Content())
        wanted = chosen, len(chosen.answer.node.calls)
        if wanted == self._mounted:
            self._pane.query_one(ReplyView).show(chosen.answer)
            return
        self._mounted, asked = wanted, chosen.question
        question = ResultView(asked) if asked.node.role == "tool" else QuestionView(asked)
        with self.batch_update():
            await self._pane.remove_children(MessageView)
            await self._pane.mount(question, ReplyView(chosen.answer, bare=True), before=0)
        self._pane.anchor()

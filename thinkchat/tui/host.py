"""What widgets and screens need from the app without importing it, and their steady frames."""

import asyncio
import contextlib
import inspect
import threading
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, cast

from textual import events
from textual.binding import Binding, BindingType
from textual.content import Content
from textual.dom import DOMNode
from textual.style import Style

from thinkchat.core.config import Config, config_path
from thinkchat.support.errors import Shown, ThinkchatError
from thinkchat.support.text import visible
from thinkchat.tui import desktop
from thinkchat.tui.internals import PlainApp, patch_textual
from thinkchat.tui.keys import Keymap
from thinkchat.tui.parser import InputParser, right_of_way_s
from thinkchat.tui.render.painter import Painter
from thinkchat.tui.themes import load_themes

if TYPE_CHECKING:
    from thinkchat.chat.live import LiveReply
    from thinkchat.chat.workspace import Workspace

Command = Callable[..., Any]  # Some take an argument, as text.
Commands = Mapping[str, Command]
_WITH_NEWS_S, _WITHOUT_NEWS_S = 0.05, 0.5  # The second is for the time that is shown.
_WHEN_BUSY_S, _BUSY_SHARE = 0.2, 0.6  # Fewer frames leave time for keys, and for the engine.
_SHARE_BESIDE_ENGINE = 0.02  # All of its threads wait for the one whose core is drawing.
_DEFAULT_THEME = "midnight"
_FOCUS_WAIT_S = 1.0  # A widget that is being removed never answers.


def safe(text: str, style: str = "") -> Content:
    """Text from outside: never markup, and never a control character."""
    return Content(visible(text)).stylize(style) if style else Content(visible(text))


def link(content: Content, *command: str) -> Content:
    """Content that runs a command, given by its name and any argument, when it is clicked."""
    arguments = ", ".join(map(repr, command))
    return content.stylize(Style.from_meta({"@click": f"app.do({arguments})"}))


def bindings(actions: Mapping[str, str], priority: bool = False) -> list[BindingType]:
    """A dialog's own keys, with their actions. With `priority`, they come before a widget's."""
    return [Binding(key, action, priority=priority) for key, action in actions.items()]


class Host(PlainApp):
    """An app with the user's theme and keys.

    It looks a command up in the table of the screen, and then in its own.
    """

    TITLE = "thinkchat"
    ENABLE_COMMAND_PALETTE = False  # Ours is a picker like the others, one row an action.
    CSS_PATH = "styles.tcss"

    workspace: "Workspace"
    commands: Commands

    def __init__(self, config: Config) -> None:
        patch_textual(InputParser)
        self.ending = desktop.Ending()
        self.keymap = Keymap(config.keys)
        self.schemes, self._problems = load_themes()
        super().__init__()
        self._under_way: set[str] = set()
        self.animation_level = "none"
        for name, scheme in self.schemes.items():
            self.register_theme(scheme.as_theme(name))
        chosen = config.theme
        if chosen not in self.schemes:
            known = ", ".join(self.schemes)
            self._problems.append(f"{config_path()}: theme must be one of {known}, not {chosen!r}.")
        self.use_theme(chosen if chosen in self.schemes else _DEFAULT_THEME)
        self.stylesheet.set_variables(self.get_css_variables())
        self._styled_for = self.theme

    def refresh_css(self, animate: bool = True) -> None:
        """Textual would parse every style a second time at launch, for the first theme."""
        if self._styled_for != self.theme:
            self._styled_for = self.theme
            super().refresh_css(animate)

    def use_theme(self, name: str) -> None:
        self.painter = Painter(self.schemes[name])
        self.theme = name

    def get_theme_variable_defaults(self) -> dict[str, str]:
        return self.schemes[_DEFAULT_THEME].as_theme(_DEFAULT_THEME).variables

    def on_load(self) -> None:
        if not self.is_headless:
            self.ending.listen(lambda: self.call_later(self.exit))

    def on_mount(self) -> None:
        for problem in self._problems:
            self.notify(problem, severity="warning")

    def command(self, name: str) -> Command | None:
        own = self.screen.commands if isinstance(self.screen, Keyed) else {}
        return own.get(name) or self.commands.get(name)

    def do(self, name: str, *argument: str, on_failure: Command | None = None) -> None:
        """Run a command by its name. One that is still waiting is not started a second time."""
        if name not in self._under_way and (command := self.command(name)):
            self.attempt(partial(command, *argument), name, on_failure)
        elif on_failure:
            on_failure()

    action_do = do

    @contextlib.contextmanager
    def toasting(self, on_failure: Command | None = None) -> Iterator[None]:
        try:
            yield
        except ThinkchatError as error:
            if not isinstance(error, Shown):
                self.notify(str(error), severity="error")
            if on_failure:
                on_failure()

    def attempt(self, step: Command, name: str = "", on_failure: Command | None = None) -> None:
        """Run a step, in a worker if it waits for anything. A failure becomes a toast."""

        async def finish(waiting: Awaitable[Any]) -> None:
            try:
                with self.toasting(on_failure):
                    await waiting
            finally:
                self._under_way.discard(name)

        with self.toasting(on_failure):
            if inspect.iscoroutine(result := step()):
                self._under_way.add(name)
                self.run_worker(finish(result))

    async def on_event(self, event: events.Event) -> None:
        """Keys that arrive with the one for the prefill wait until it has moved the focus."""
        moves = (
            isinstance(event, events.Key)
            and not event.is_forwarded
            and event.key in self.keymap.actions["prefill"].keys
        )
        await super().on_event(event)
        if moves and (focused := self.focused):
            handled = asyncio.Event()
            if focused.call_later(handled.set):
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(handled.wait(), _FOCUS_WAIT_S)

    def dispatch_action_key(self, event: events.Key, scopes: Iterable[str]) -> None:
        """Run a key's command at once: a binding would run after keys that were typed later."""
        name = self.keymap.find(event.key, *scopes)
        if name and self.command(name):
            event.stop().prevent_default()
            self.do(name)

    def copy_to_clipboard(self, text: str) -> None:
        """Both ways: OSC 52 reaches across SSH, and pyperclip serves terminals without it."""
        super().copy_to_clipboard(text)
        threading.Thread(target=desktop.copy_locally, args=(text,), daemon=True).start()

    def notify(self, message: str, **options: Any) -> None:
        options.setdefault("timeout", 12 if options.get("severity") in ("error", "warning") else 4)
        options["markup"] = False
        text = visible(message[:2000])
        if text not in self.standing_notices:
            super().notify(text, **options)


class Keyed:
    """For a widget or screen on which the keys of these scopes work.

    Not a DOMNode: Textual would take it as the base to inherit styles from.
    """

    SCOPES: ClassVar[tuple[str, ...]] = ()

    @property
    def commands(self) -> Commands:
        """What a screen can do, by the names in keys.py."""
        return {}

    def on_key(self, event: events.Key) -> None:
        node = cast(DOMNode, self)
        if not host(node).menu_is_open:  # It has its own keys.
            host(node).dispatch_action_key(event, self.SCOPES)


def host(node: DOMNode) -> Host:
    assert isinstance(node.app, Host)
    return node.app


def _needs_every_core(reply: "LiveReply") -> bool:
    return bool(reply.so_far.capabilities and reply.so_far.capabilities.takes_all_cores)


async def draw_while_live(replies: Sequence["LiveReply"], draw: Callable[[], None]) -> None:
    pause, seen, drawn_at = _WITH_NEWS_S, -1, 0.0
    while not all(reply.so_far.done for reply in replies):
        worked = time.thread_time()
        revision = sum(reply.revision for reply in replies)
        if revision != seen or time.monotonic() - drawn_at > _WITHOUT_NEWS_S:
            seen, drawn_at = revision, time.monotonic()
            draw()
        await asyncio.sleep(pause)
        await asyncio.sleep(right_of_way_s())
        spent = time.thread_time() - worked
        if any(map(_needs_every_core, replies)):
            pause = min(max(_WHEN_BUSY_S, spent / _SHARE_BESIDE_ENGINE), _WITHOUT_NEWS_S)
        else:
            pause = _WHEN_BUSY_S if spent > pause * _BUSY_SHARE else _WITH_NEWS_S

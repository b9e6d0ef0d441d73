"""What widgets and screens need from the app, without importing it."""

import inspect
import threading
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, ClassVar, cast

from textual import events
from textual.app import App
from textual.content import Content
from textual.dom import DOMNode
from textual.style import Style
from textual.widgets._select import SelectOverlay

from thinkchat.errors import ThinkchatError
from thinkchat.text import visible
from thinkchat.tui.keys import Keymap
from thinkchat.tui.render.painter import Painter


def safe(text: str, style: str = "") -> Content:
    """Text from outside: never markup, and never a control character."""
    return Content(visible(text)).stylize(style) if style else Content(visible(text))


def link(content: Content, action: str) -> Content:
    return content.stylize(Style.from_meta({"@click": f"app.do('{action}')"}))


class Host(App[None]):
    """An action named x is a method `do_x` of the screen, of one of its handlers, or of the app."""

    keymap: Keymap
    painter: Painter

    def handler(self, name: str, screen: object = None) -> Callable[[], Any] | None:
        screen = screen or self.screen
        owners = (screen, *getattr(screen, "handlers", ()), self)
        return next(filter(None, (getattr(each, f"do_{name}", None) for each in owners)), None)

    def action_do(self, name: str) -> None:
        if handler := self.handler(name):
            self.attempt(handler)

    def attempt(self, step: Callable[[], Any]) -> None:
        """Run a step, in a worker if it waits for anything. A failure becomes a toast."""

        async def finish(waiting: Awaitable[Any]) -> None:
            try:
                await waiting
            except ThinkchatError as error:
                self.notify(str(error), severity="error")

        try:
            if inspect.iscoroutine(result := step()):
                self.run_worker(finish(result))
        except ThinkchatError as error:
            self.notify(str(error), severity="error")

    def dispatch_action_key(self, event: events.Key, scopes: Iterable[str]) -> bool:
        """Done as the key arrives: a binding would run after keys that were typed later."""
        name = self.keymap.find(event.key, *scopes)
        if name and self.handler(name):
            event.stop()
            event.prevent_default()
            self.action_do(name)
            return True
        return False

    def copy_to_clipboard(self, text: str) -> None:
        """Both ways: OSC 52 reaches across SSH, and pyperclip serves terminals without it."""
        from thinkchat.tui.desktop import copy_locally

        super().copy_to_clipboard(text)
        threading.Thread(target=copy_locally, args=(text,), daemon=True).start()

    def notify(self, message: str, **options: Any) -> None:
        options.setdefault("timeout", 12 if options.get("severity") in ("error", "warning") else 4)
        options["markup"] = False
        super().notify(visible(message[:2000]), **options)


class Keyed:
    """For a widget or screen on which the keys of these scopes work.

    Not a DOMNode: Textual would take it as the base to inherit styles from.
    """

    SCOPES: ClassVar[tuple[str, ...]] = ()

    def on_key(self, event: events.Key) -> None:
        node = cast(DOMNode, self)
        if not isinstance(node.app.focused, SelectOverlay):  # An open menu has its own keys.
            host(node).dispatch_action_key(event, self.SCOPES)


def host(node: DOMNode) -> Host:
    assert isinstance(node.app, Host)
    return node.app

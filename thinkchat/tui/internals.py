"""Every use of Textual's private parts. Check each before raising its pinned version."""

import contextlib
import os
import signal
import traceback
from collections.abc import Iterable
from encodings import utf_8
from typing import IO, Any, cast

from rich.text import Text
from textual import events
from textual._keyboard_protocol import FUNCTIONAL_KEYS, MODIFIER_FUNCTIONAL_KEYS
from textual._styles_cache import StylesCache
from textual._xterm_parser import XTermParser
from textual.app import App
from textual.content import Content
from textual.drivers import linux_driver
from textual.drivers._writer_thread import WriterThread
from textual.keys import _character_to_key as character_to_key
from textual.message import Message
from textual.timer import Timer
from textual.widgets import Checkbox, OptionList
from textual.widgets._select import SelectOverlay

from thinkchat.support.text import visible

__all__ = ["FUNCTIONAL_KEYS", "MODIFIER_FUNCTIONAL_KEYS", "character_to_key"]


class PlainApp(App[None]):
    def bind_first(self, key: str, action: str) -> None:
        """Ahead of the focused widget's own keys."""
        self._bindings.bind(key, action, priority=True)

    @property
    def standing_notices(self) -> set[str]:
        return {notification.message for notification in self._notifications}

    @property
    def menu_is_open(self) -> bool:
        return isinstance(self.focused, SelectOverlay)

    async def on_event(self, event: events.Event) -> None:
        """Until the next layout, Textual finds removed widgets under the mouse, and then raises."""
        if isinstance(event, events.MouseDown | events.MouseMove) and not event.is_forwarded:
            widget, _ = self.screen.get_widget_and_offset_at(event.x, event.y)
            if widget is not None and not widget.is_attached:
                return
        await super().on_event(event)

    def _fatal_error(self) -> None:
        """Textual's own report prints local variables, which can hold keys and private text."""
        self._exit_renderables.append(Text(visible(traceback.format_exc())))
        self._close_messages_no_wait()


class PlainCheckbox(Checkbox):
    """A box that shows its state in text. Textual's always holds an X, and only changes colour."""

    @property
    def _button(self) -> Content:
        return Content("[x]" if self.value else "[ ]")


class StockParser(XTermParser):
    def stop_waiting(self) -> Iterable[Message]:
        """Take an escape sequence that is under way as ended."""
        if self._timeout_time is not None:
            self._timeout_time = 0.0
        return XTermParser.tick(self)


class _Output:
    """Output that never fails. That would end the driver's writer, and the app would hang."""

    def __init__(self, file: IO[str]) -> None:
        self._file, self.fileno = file, file.fileno

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError):
            self._file.write(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            self._file.flush()


class _Input(utf_8.IncrementalDecoder):
    """Input that survives a stray byte, and notices a closed terminal, where the driver spins."""

    def __init__(self) -> None:
        super().__init__(errors="replace")
        self._hung_up = False

    def decode(self, input: Any, final: bool = False) -> str:
        if not (input or self._hung_up or os.isatty(0)):
            self._hung_up = True
            os.kill(os.getpid(), signal.SIGHUP)  # Only the session's leader is sure to get one.
        return super().decode(input, final)


_wrap_and_format, _move_page = Content._wrap_and_format, OptionList._move_page
_init_timer = Timer.__init__


def _wrap_at_any_width(text: Content, width: int, *more: Any, **options: Any) -> Any:
    narrowest = 1 + 2 * options.get("line_pad", 0)
    return _wrap_and_format(text, max(width, narrowest), *more, **options)


def _move_page_if_any(options: OptionList, direction: Any) -> None:
    if options._lines:
        _move_page(options, direction)


def _make_timer(timer: Timer, *more: Any, **named: Any) -> None:
    _init_timer(timer, *more, **named)
    timer._skip = timer._skip and timer._repeat != 0


def patch_textual(parser: type[XTermParser]) -> None:
    """Has `parser` read the terminal's input, and mends what would crash or hang the app."""
    driver: Any = linux_driver
    driver.XTermParser = parser
    # Its flags are fixed, and leave out the one that names the Latin key under a foreign one.
    driver.KITTY_REPORT_ASSOCIATED_TEXT |= driver.KITTY_REPORT_ALTERNATE_KEYS
    driver.WriterThread = lambda file: WriterThread(cast(IO[str], _Output(file)))
    driver.getincrementaldecoder = lambda _encoding: _Input
    # Textual raises on text that has no width, and on a page key in a list that has no rows.
    cast(Any, Content)._wrap_and_format = _wrap_at_any_width
    cast(Any, OptionList)._move_page = _move_page_if_any
    # A one-shot timer that starts late never fires, and one with a negative delay spins for ever.
    cast(Any, Timer).__init__ = _make_timer


def forget_drawn_rows() -> None:
    """Empties a cache that keeps the rows of a thousand removed widgets alive."""
    StylesCache.get_inner_outer.cache_clear()

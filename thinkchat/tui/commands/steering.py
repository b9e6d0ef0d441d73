"""Commands that write into a thought: as it runs, or from one of its sentences as a branch."""

from bisect import bisect_left
from collections.abc import Awaitable
from functools import partial

from thinkchat.chat import resuming
from thinkchat.chat.workspace import Workspace
from thinkchat.core.figures import Range
from thinkchat.support.errors import ThinkchatError
from thinkchat.tui.host import Commands, Host
from thinkchat.tui.widgets.composer import Composer
from thinkchat.tui.widgets.message_list import MessageList
from thinkchat.tui.widgets.messages import ReplyView


class Intervening:
    def __init__(
        self, app: Host, workspace: Workspace, composer: Composer, messages: MessageList
    ) -> None:
        self._app, self._workspace = app, workspace
        self._composer, self._messages = composer, messages
        self.commands: Commands = {
            "pause": self.pause,
            "pick_sentence": self.pick,
            "previous_sentence": partial(self.step, -1),
            "next_sentence": partial(self.step, 1),
        }

    def pause(self) -> None:
        live = self._workspace.current.thinking
        if live and live.so_far.paused:
            live.generation.resume()
        elif not (live and live.generation.pause()):
            raise ThinkchatError("No thought is being written.")

    def submit(self) -> Awaitable[None] | None:
        """What Enter does with the line."""
        line, live = self._composer.line, self._workspace.current.thinking
        capabilities = self._workspace.capabilities
        if capabilities and capabilities.no_prefill:
            raise ThinkchatError(f"Your line was not added. {capabilities.no_prefill}")
        if view := self._messages.pointed:
            return self._branch(view)
        if not line.value.strip():
            if live:
                live.generation.resume()
        elif live and live.generation.insert(line.value):
            line.value = ""
        else:
            self.offer_the_end()
        return None

    def offer_the_end(self) -> None:
        """For a line that came too late."""
        told = "The thought ended before your line could join it."
        views = self._messages.views
        if views and isinstance(view := views[-1], ReplyView):
            self._point(view, resuming.places(view.node)[-1])
            send = self._app.keymap.actions["send"].label
            told += f" Press {send} to go on with it, as a new branch."
        self._app.notify(told, severity="warning")

    async def _branch(self, view: ReplyView) -> None:
        assert view.reasoning.point
        session, line = self._workspace.current, self._composer.line
        offset, words = view.reasoning.point[0], line.value
        self._app.clear_notifications()
        self._workspace.stop()
        await session.settle()
        if session is self._workspace.current:
            self._workspace.resume(resuming.redirected(view.node, offset, words))
            # Lines that the stopped thought has returned stay, as does what was typed since.
            before, _, after = line.value.rpartition(words) if words else (line.value, "", "")
            line.value = (before + after).strip("\n")
            self._messages.point(None)

    def pick(self, message: str = "", offset: str = "") -> None:
        """The sentence at that offset of that reply, or else the last of the chosen reply."""
        wanted = int(message) if message else self._messages.chosen_reply.id
        view = next((view for view in self._messages.views if view.node.id == wanted), None)
        if not (isinstance(view, ReplyView) and view.node.reasoning.strip()):
            raise ThinkchatError("This reply has no thought.")
        places = resuming.places(view.node)
        index = bisect_left(places, (int(offset), 0)) if offset else len(places) - 2
        self._point(view, places[max(0, min(index, len(places) - 1))])

    def step(self, by: int) -> None:
        if not ((view := self._messages.pointed) and view.reasoning.point):
            if by < 0:
                self.pick()
            return
        places = resuming.places(view.node)
        index = bisect_left(places, (view.reasoning.point[0], 0)) + by
        running = view.shown.live and self._workspace.current.thinking
        if running and index >= len(places) - 1:
            self._messages.point(None)
        else:
            self._point(view, places[max(0, min(index, len(places) - 1))])

    def point_at(self, message: int, place: Range) -> None:
        for view in self._messages.views:
            if view.node.id == message and isinstance(view, ReplyView):
                self._point(view, place)

    def _point(self, view: ReplyView, place: Range) -> None:
        self._messages.point(view, place)
        self._composer.steer(place)

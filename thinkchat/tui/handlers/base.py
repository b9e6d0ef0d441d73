"""What the handlers of the chat screen's actions share."""

from typing import TYPE_CHECKING

from thinkchat.errors import ThinkchatError
from thinkchat.tui.host import host
from thinkchat.tui.widgets.messages import MessageView
from thinkchat.turn import Message

if TYPE_CHECKING:
    from thinkchat.tui.screens.chat import ChatScreen


class Handler:
    def __init__(self, screen: "ChatScreen") -> None:
        self.screen = screen
        self.app = host(screen)
        self.session, self.runner = screen.session, screen.runner
        self.composer, self.transcript = screen.composer, screen.transcript

    @property
    def view(self) -> MessageView:
        """The selected message, or else the last."""
        views = self.transcript.views
        if not views:
            raise ThinkchatError("There is no message yet.")
        return self.transcript.selected if self.transcript.selected in views else views[-1]

    @property
    def reply(self) -> Message:
        if self.view.message.role != "assistant":
            raise ThinkchatError("Select one of the model's replies first.")
        return self.view.message

    @property
    def question(self) -> Message:
        """The selected message of the user's, or the one that the selected reply answers."""
        message = self.view.message
        if message.role == "assistant" and message.parent:
            message = self.session.store.message(message.parent)
        if message.role != "user":
            raise ThinkchatError("This reply follows no message of yours.")
        return message

"""Passing on only the tool calls that can be trusted, and giving a broken one a second try."""

from thinkchat.backends import events
from thinkchat.generate.answers import Filter
from thinkchat.generate.events import Event
from thinkchat.generate.fold import Fold
from thinkchat.generate.verdicts import Restart, Verdict
from thinkchat.request import Tools
from thinkchat.text import one_line

_Answering = events.Answer | events.Called | events.Miscalled


class CheckCalls(Filter):
    """Goes back to the start of a call that cannot be read, and lets the model write it again.

    The second try is not forced to be a call, since the first may never have been meant as one.
    The first try is held back, with all that follows it, in case the second brings no call.
    """

    def __init__(self, tools: Tools) -> None:
        self._tools = tools
        self._held: list[events.Event] = []
        self._delivered = False
        self._renders_prompt = False
        self._retrying = False  # The pass under way began at a broken call, and has made none.
        self._restart = self._restarting = False
        self._differs = False  # The transcript holds something other than what was passed on.

    def passing(self, event: events.Event) -> list[events.Event]:
        first_try_held = bool(self._held) and not self._retrying
        if isinstance(event, events.Prompted):
            self._renders_prompt = event.prompt.exact
        elif isinstance(event, events.Finished):
            return [self._finished(event, first_try_held)]
        elif isinstance(event, _Answering) and first_try_held:
            self._held.append(event)
            self._restart, self._restarting = not self._restarting, True
            return []
        elif isinstance(event, events.Miscalled):
            return self._broken(event)
        elif isinstance(event, events.Called):
            return self._called(event)
        return [event]

    def _finished(self, event: events.Finished, first_try_held: bool) -> events.Finished:
        if first_try_held and (event.reason == "stop" or self._restarting):
            self._restart = self._retrying = True
            self._restarting = False
        elif self._renders_prompt and (self._differs or (self._held and self._retrying)):
            return event.replace(transcript=None)
        return event

    def _broken(self, event: events.Miscalled) -> list[events.Event]:
        # A server that renders the prompt cannot be given the earlier calls of this reply.
        if self._retrying or (self._delivered and not self._renders_prompt):
            self._held = []
            return self._released(event)
        self._held = [event]
        return []

    def _called(self, event: events.Called) -> list[events.Event]:
        self._held, self._retrying = [], False
        return self._released(event)

    def _released(self, event: events.Event) -> list[events.Event]:
        if isinstance(event, events.Miscalled):
            notice = f"A tool call could not be read, and is given as text: {event.problem}."
            return [events.Answer(event.text), events.Notice(notice)]
        if not isinstance(event, events.Called):
            return [event]
        tools, call = self._tools, event.call
        name = one_line(call.name, 80)
        if (tools.named or tools.allowed) and call.name not in tools.choices:
            self._differs = True
            return [events.Notice(f"A call to {name} was left out, as tool_choice rules it out.")]
        self._delivered = True
        if call.name not in tools.names:
            return [event, events.Notice(f"The model called {name}, which was not offered.")]
        return [event]

    def watch(self, event: Event | None, reply: Fold) -> Verdict:
        restart, self._restart = self._restart, False
        return Restart() if restart else None

    def leftover(self) -> list[events.Event]:
        held, self._held = self._held, []
        return [released for event in held for released in self._released(event)]

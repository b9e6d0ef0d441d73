"""Running a reply's tool calls, and letting the model go on from their results.

The store knows how many of a reply's calls still wait. A call stops waiting, and gets a result
that says it was begun, in one transaction before it is sent. So after a crash a call either still
waits, or never runs again.
"""

import asyncio
import json
from collections.abc import Callable

from thinkchat.chat.session import Session, WaitingCall
from thinkchat.core.config import Config
from thinkchat.core.messages import Image, ToolResult
from thinkchat.core.node import Node
from thinkchat.core.prefill import Prefill, Preset
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.text import CHARS_PER_TOKEN, clipped, counted, well_formed
from thinkchat.tools.toolbox import Tool, Toolbox

REFUSED = "The user refused this call. Do not try it again."
BEGUN = "This call was begun, but no result came. It may have had its effect."
STOPPED = "The user stopped this call. It may have had its effect."
NO_TOOL = "There is no such tool."
_SHARE_OF_CONTEXT = 4  # A result takes at most a quarter.


def arguments_of(text: str) -> list[tuple[str, str]]:
    """Each argument as the tool gets it. A string is given as itself, so that code can be read."""
    return [
        (key, value if value and isinstance(value, str) else _as_json(value))
        for key, value in json.loads(text).items()
    ]


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, indent=2)


def for_later_steps(preset: Preset) -> Preset:
    """A named preset starts every step. Words that were typed for one thought start only that."""
    is_skip = preset.prefill.kind == "skip" and not preset.prefill.reasoning
    return preset if preset.name or is_skip else preset.replace(prefill=Prefill())


class ToolLoop:
    """`step` has the model answer a result. `changed` hears of each new state of a session, with
    what ended its loop if that went wrong.
    """

    def __init__(
        self,
        toolbox: Toolbox,
        config: Config,
        step: Callable[[Session, Node, Preset], object],
        changed: Callable[[Session, str], None],
    ) -> None:
        self._toolbox, self._config, self._step, self._changed = toolbox, config, step, changed

    def go_on(self, session: Session) -> None:
        """Take the next call, if it needs no asking. Only for a reply that was just written."""
        if waiting := session.waiting_call():
            tool = self._toolbox.find(waiting.call.name)
            if not tool:
                self.refuse(session, waiting, NO_TOOL)
            elif self._toolbox.permission(tool) == "always":
                self.allow(session, waiting)

    def allow(self, session: Session, waiting: WaitingCall, always: bool = False) -> None:
        if not (tool := self._toolbox.find(waiting.call.name)):
            raise ThinkchatError(f"No running MCP server has the tool {waiting.call.name}.")
        if always:
            self._toolbox.permit(tool, "always")
        result = session.decide(waiting, BEGUN, live=True)
        session.calling = waiting.call
        session.halted.clear()
        session.writing = asyncio.create_task(self._run(session, waiting, tool, result))
        self._changed(session, "")

    def refuse(self, session: Session, waiting: WaitingCall, why: str = REFUSED) -> None:
        self._after(session, waiting, session.decide(waiting, why))
        self._changed(session, "")

    async def _run(self, session: Session, waiting: WaitingCall, tool: Tool, result: Node) -> None:
        calling = asyncio.create_task(self._call(tool, waiting))
        halting = asyncio.create_task(session.halted.wait())
        await asyncio.wait([calling, halting], return_when=asyncio.FIRST_COMPLETED)
        text, images, problem = calling.result() if calling.done() else (STOPPED, [], "")
        for task in (calling, halting):
            task.cancel()
        session.calling = None
        try:
            said = ToolResult(waiting.call.id, clipped(well_formed(text), self._room(waiting)))
            session.store.update(result := result.replace(parts=(said, *images)))
            if not (problem or session.halted.is_set()):
                self._after(session, waiting, result)
        except ThinkchatError as error:
            problem = str(error)
        self._changed(session, problem)

    async def _call(self, tool: Tool, waiting: WaitingCall) -> tuple[str, list[Image], str]:
        """The text and the images for the model, and a problem for the user."""
        from thinkchat.tools.server import ServerLost

        try:
            await tool.server.start()
            arguments, limit_s = json.loads(waiting.call.arguments), self._config.tool_timeout_s
            return *await tool.server.call(tool.own_name, arguments, limit_s), ""
        except ServerLost as error:
            return BEGUN, [], str(error)
        except ThinkchatError as error:
            return "This call was not run, as its server is down.", [], str(error)

    def _room(self, waiting: WaitingCall) -> int:
        limit, context = self._config.tool_result_chars, waiting.reply.context
        return min(limit, context * CHARS_PER_TOKEN // _SHARE_OF_CONTEXT) if context else limit

    def _after(self, session: Session, waiting: WaitingCall, result: Node) -> None:
        if waiting.reply.waiting > 1:
            self.go_on(session)
        elif (rounds := session.rounds + 1) >= self._config.tool_rounds:
            session.rounds = 0
            self._changed(
                session, f"The model was stopped after {counted(rounds, 'round')} of calls."
            )
        else:
            self._step(session, result, for_later_steps(session.preset or _preset_of(waiting)))
            session.rounds = rounds


def _preset_of(waiting: WaitingCall) -> Preset:
    """The prefill of a reply that went on from another holds more than the preset's words."""
    reply = waiting.reply
    return reply.preset if reply.usage.carried else reply.preset.replace(prefill=reply.prefill)

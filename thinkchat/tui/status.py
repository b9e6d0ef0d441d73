"""The rows around the conversation: its title, the queue, the figures and the keys."""

from textual.content import Content
from textual.timer import Timer

from thinkchat.backends.events import Progress
from thinkchat.chat.session import WaitingCall
from thinkchat.chat.workspace import Workspace
from thinkchat.core.reply import Reply
from thinkchat.support.text import one_line
from thinkchat.tui.host import host, link, safe
from thinkchat.tui.widgets import bars
from thinkchat.tui.widgets.messages import Line

_MOST_QUEUED = 3
_LOOK_EVERY_S = 0.5
_PAUSE, _PICK = ("pause", "pause"), ("previous_sentence", "pick a sentence")
_KEYS = {
    "busy": [("stop", "stop"), ("answer_now", "answer now"), ("fold", "fold")],
    "thinking": [("stop", "stop"), ("prefill", "steer"), _PAUSE, ("answer_now", "answer now")],
    "line": [("send", "add the line"), _PICK, _PAUSE, ("stop", "stop")],
    "late line": [("send", "reopen the thought"), _PICK],
    "sentence": [
        ("send", "go on from here"),
        ("previous_sentence", "earlier"),
        ("next_sentence", "later"),
        ("stop", "back"),
    ],
    "editor": [("send", "send"), ("prefill", "prefill"), ("cycle_preset", "preset")],
    "prefill": [
        ("send", "send"),
        ("toggle_sticky", "keep"),
        ("cycle_preset", "preset"),
        ("compare", "compare"),
    ],
    "message": [
        ("edit", "edit"),
        ("copy_answer", "copy"),
        ("apply", "write"),
        ("think_more", "think more"),
        ("tokens", "tokens"),
        ("resume", "continue"),
        ("source", "source"),
        ("stop", "back"),
    ],
    "call": [("send", "decide"), ("regenerate", "retry"), ("compare", "compare")],
    "calling": [("stop", "stop the call")],
    "sidebar": [("rename", "rename"), ("pin", "pin"), ("delete", "delete"), ("stop", "back")],
}


class Status:
    def __init__(self, workspace: Workspace) -> None:
        self.header, self.keys = bars.TextBar("header"), bars.KeyBar()
        self.tokens, self.pace = bars.FigureBar(), bars.FigureBar()
        self.failure, self.queue = Line("failure"), Line("queue")
        self.last_reply = Reply()
        self.waiting: WaitingCall | None = None
        self._workspace = workspace
        self._focus = "editor"
        self._next_look: Timer | None = None

    def draw(self, focus: str) -> None:
        workspace, self._focus = self._workspace, focus
        session, capabilities = workspace.current, workspace.capabilities
        reply = session.live[-1].so_far.reply if session.live else self.last_reply
        self._draw_header(capabilities.model if capabilities else reply.model)
        activity, begun = self._activity(), reply != Reply()
        self.tokens.fill([activity] if activity else bars.token_figures(reply), begun=begun)
        self.pace.fill(
            bars.pace_figures(reply, capabilities.context if capabilities else None),
            safe(capabilities.place, "$primary") if capabilities else None,
            begun,
        )
        failure, choose = workspace.warmup.failure, safe("\n[choose a model]", "$primary")
        self.failure.show(safe(failure) + link(choose, "model") if failure else Content())
        self.queue.show(Content("\n").join([*self._call(), *self._pending(), *self._queued()]))
        self.keys.offer(*self._offers(focus), ("palette", "commands"), ("help", "help"))

    def _offers(self, focus: str) -> list[tuple[str, str]]:
        session = self._workspace.current
        if focus in ("sidebar", "sentence"):
            return _KEYS[focus]
        if focus == "editor" and (session.calling or (self.waiting and not session.live)):
            return _KEYS["calling" if session.calling else "call"]
        if live := session.thinking:
            pause = ("pause", "go on") if live.so_far.paused else _PAUSE
            offers = _KEYS["line" if focus == "line" else "thinking"]
            return [pause if offer == _PAUSE else offer for offer in offers]
        return _KEYS["late line" if focus == "line" else "busy" if session.live else focus]

    def _draw_header(self, model: str | None) -> None:
        session = self._workspace.current
        title = safe(one_line(session.conversation.title) or "New conversation", "bold")
        left = link(safe("≡ ", "$primary"), "sidebar") + title
        right = link(safe(one_line(model or ""), "$muted"), "model")
        if others := len(self._workspace.writing - {session.id}):
            right = link(safe(f"● {others} more writing  ", "$evaluated"), "sidebar") + right
        self.header.show(left, right)

    def _activity(self) -> Content | None:
        session, warmup = self._workspace.current, self._workspace.warmup
        so_far = session.live[-1].so_far if session.live else None
        if so_far and so_far.waiting:
            return safe("waiting for another reply to end…", "$evaluated")
        if so_far and so_far.progress:
            reading = bars.progress_bar("reading the prompt", so_far.progress)
            return reading + "  " + bars.cached_figure(so_far.reply)
        loading = warmup.working or (so_far and not so_far.done)
        if loading and not self._workspace.capabilities:
            remote = session.settings.source.remote
            return safe("connecting…", "$evaluated") if remote else self._loading()
        if self._workspace.toolbox.starting and not so_far:
            return safe("starting the MCP servers…", "$evaluated")
        if warmup.progress and warmup.progress.total > 8:
            return bars.progress_bar("warming up", warmup.progress)
        return None

    def _loading(self) -> Content:
        """The model's loading or the engine's installation, which sends no news and is polled."""
        from thinkchat.engine.install.installer import installation

        if self._next_look:
            self._next_look.stop()
        self._next_look = self.tokens.set_timer(_LOOK_EVERY_S, lambda: self.draw(self._focus))
        if not (progress := installation.progress):
            return safe("loading the model…", "$evaluated")
        stage = progress.stage[0].lower() + progress.stage[1:]
        if progress.total:
            return bars.progress_bar(stage, Progress(progress.done, progress.total))
        return safe(f"{stage}…", "$evaluated")

    def _call(self) -> list[Content]:
        session = self._workspace.current
        if session.calling:
            return [safe(f"Running {one_line(session.calling.name)}…", "$evaluated")]
        if not self.waiting or session.live:
            return []
        told = safe(one_line(self.waiting.call.name), "bold $accent") + " waits for you "
        return [told + link(safe("[decide]", "$primary"), "decide")]

    def _pending(self) -> list[Content]:
        lines = [line for live in self._workspace.current.live for line in live.generation.pending]
        if not lines:
            return []
        return [safe("After this sentence: ") + safe(one_line(" ".join(lines), 200), "$prefill")]

    def _queued(self) -> list[Content]:
        session = self._workspace.current
        if not (queue := session.draft.queue):
            return []
        send = host(self.keys).keymap.actions["send"].label
        when = "sent when the reply ends" if session.busy else f"{send} sends"
        when = "sent once the tools are ready" if self._workspace.toolbox.starting else when
        take_back = link(safe("[↑ take back]", "$primary"), "take_back")
        lines = [safe(f"{len(queue)} queued", "bold $accent") + f" · {when} · " + take_back]
        lines += [safe(f"  {one_line(sent.typed.text, 200)}") for sent in queue[-_MOST_QUEUED:]]
        return lines

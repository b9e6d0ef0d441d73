"""The fields of a request in a server's own spelling, and what becomes of those it lacks."""

import re
from typing import Any

from thinkchat.backends.remote.data import Json, at, merged
from thinkchat.backends.remote.faults import ServerFault
from thinkchat.backends.remote.probe import Server
from thinkchat.errors import Overflow
from thinkchat.request import Request
from thinkchat.settings import Sampling, given

_LOGPROBS = "logprobs", "top_logprobs"
# A reply is the same without these, or is kept right here.
_DISPENSABLE = "stream_options", "return_progress", "timings_per_token", "parallel_tool_calls"
UNSENT_ARGUMENTS = "Not sent, as {} takes no template arguments: {}."
UNSENT_EFFORT = 'Not sent, as {} does not take it for this model: the reasoning effort "{}".'
_NEWER_LIMIT = "max_completion_tokens"
# Not for a value that is out of range, which the user should correct.
_UNSUPPORTED = (
    r"(?i)unsupported|not (\w+ )?(support|permitted|allowed)|unknown|unrecogni[sz]ed"
    r"|only \S+ is allowed"
)


def nested(path: str, value: Any) -> Json:
    key, _, rest = path.partition(".")
    return {key: nested(rest, value) if rest else value}


def request_body(server: Server, defaults: Json, sampling: Sampling, essentials: Json) -> Json:
    """The profile's extra fields override our defaults, but not what the user set for this turn."""
    kind, profile = server.kind, server.connection.endpoint.profile
    values = given(sampling) | ({"top_k": kind.top_k_off} if sampling.top_k == 0 else {})
    chosen = [
        nested(path, value) for name, value in values.items() for path in _paths(server, name)
    ]
    if kind.context_field and profile.ctx:
        chosen.append(nested(kind.context_field, profile.ctx))
    essentials = essentials | {"model": server.model, "stream": True}
    body = merged(kind.fields, defaults, profile.extra_body, *chosen, essentials)
    if "max_tokens" in server.refused_fields and "max_tokens" in body:
        body[_NEWER_LIMIT] = body["max_tokens"]
    return {key: value for key, value in body.items() if key not in server.refused_fields}


def _paths(server: Server, name: str) -> list[str]:
    kind = server.kind
    return [names[name] for names in (kind.sampling, kind.second_spellings) if name in names]


def logprob_fields(request: Request, style: str | None) -> Json:
    if (alternatives := request.settings.logprobs) is None or not style:
        return {}
    count = max(1, alternatives)  # For none, llama-server leaves out the token's own too.
    return {"logprobs": count} if style == "count" else {"logprobs": True, "top_logprobs": count}


def drop_refused_field(server: Server, body: Json, fault: ServerFault) -> bool:
    """A strict server names a field that it does not take. True if the request can do without."""
    optional = {*_DISPENSABLE, *_LOGPROBS}
    if re.search(_UNSUPPORTED, fault.said):
        names = set(server.kind.sampling) - {"max_tokens"}
        optional |= {path for name in names for path in _paths(server, name)}
    if _NEWER_LIMIT in fault.said and re.search(_UNSUPPORTED, fault.said):
        optional.add("max_tokens")
    for word in re.findall(r"\w+", fault.said):
        if word in optional and word in body:
            server.refused_fields.update(_LOGPROBS if word in _LOGPROBS else [word])
            return True
    return False


def sampling_notices(server: Server, sampling: Sampling, thinking: bool = True) -> list[str]:
    kind, names = server.kind, [name for name in given(sampling) if name != "max_tokens"]
    unknown = [name for name in names if not _paths(server, name)]
    sent = [name for name in names if set(_paths(server, name)) - server.refused_fields]
    lists = {
        f"Not sent, as {kind.label} has no such setting": unknown,
        "Not sent, as the server refuses it for this model": [
            name for name in names if name not in unknown + sent
        ],
    }
    if kind.ignored and (thinking or not kind.ignored.only_while_thinking):
        lists[kind.ignored.sentence] = [name for name in sent if name in kind.ignored.names]
    return [f"{lead}: {', '.join(listed)}." for lead, listed in lists.items() if listed]


def is_set(server: Server, sampling: Sampling, name: str) -> bool:
    """By the user, for this turn or in the profile."""
    extra = server.connection.endpoint.profile.extra_body
    return name in given(sampling) or at(extra, server.kind.sampling[name]) is not None


def too_long(server: Server, size: str, context: int) -> Overflow:
    return Overflow(
        f"The prompt has {size} tokens, and {server.kind.label} has a context of {context:,}. "
        "Shorten the prompt, start a new conversation, or enlarge the server's context."
    )

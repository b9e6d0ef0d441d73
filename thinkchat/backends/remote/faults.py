"""From whatever a server says when it fails to one message, and to what may be tried next."""

import html
import math
import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import Any, Literal

from thinkchat.backends.remote.endpoint import Endpoint
from thinkchat.backends.remote.stream import at, count_at, text_at
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import parse_json
from thinkchat.support.text import one_line, visible

RETRIES = 3
LONGEST_RETRY_WAIT_S = 60
OVERFLOW_REMEDY = "Shorten the prompt, start a new conversation, or enlarge the server's context."
Cause = Literal["key", "model", "overflow", "busy", "refused", "other"]

# Not compiled here, which would cost every start.
_OVERFLOW = (
    r"(?i)exceed\w*_context|context_length_exceeded|maximum context length|prompt (is )?too long"
    r"|(exceed|longer than|greater than|overflow).{0,40}context|context.{0,30}(exceed|overflow)"
    r"|exceeded model token limit|range of input length|maximum model length"
    r"|input token count.{0,40}exceeds the maximum"
)
_CONTEXT_SIZE = r"context length (?:of |is |\()(\d{2,9})\b"
_PROMPT_SIZE = (
    r"\b(\d{1,9}) (?:tokens )?(?:from|in) the (?:input|messages)|request has (\d{1,9}) input"
)
_NO_MODEL = (
    r"(?i)model_not_found|(unknown|invalid|no such) model|not a valid model"
    r"|\bmodel\b.{0,200}(not found|not exist)"
)
_BUSY = (409, 429, 503)  # oMLX answers 409 while it loads a model.
_REFUSALS = (400, 404, 405, 415, 422, 500, 501)


class ServerFault(ThinkchatError):
    """A server's failure, sorted by its cause. `said` is the server's own words, fit to show."""

    def __init__(
        self, message: str, cause: Cause, status: int, said: str, wait_s: float | None
    ) -> None:
        super().__init__(message)
        self.cause, self.status, self.said, self.wait_s = cause, status, said, wait_s

    @property
    def no_such_route(self) -> bool:
        return self.cause == "refused" and self.status in (404, 405, 501)

    @property
    def context(self) -> int | None:
        """The size of the context, where an overflow's words give it."""
        return _figure(_CONTEXT_SIZE, self.said) if self.cause == "overflow" else None

    @property
    def prompt_size(self) -> int | None:
        """The same for the prompt, with any room that the server keeps back."""
        return _figure(_PROMPT_SIZE, self.said)

    def retry_delay(self, retries_made: int) -> float | None:
        """Seconds to wait before asking again, or None to give up."""
        delay = 2.0**retries_made if self.wait_s is None else self.wait_s
        worthwhile = self.cause == "busy" and delay <= LONGEST_RETRY_WAIT_S
        return delay if worthwhile and retries_made < RETRIES else None


def _figure(pattern: str, text: str) -> int | None:
    match = re.search(pattern, text)
    return int(match[match.lastindex or 0]) if match else None


def quoted(endpoint: Endpoint, text: str, limit: int = 400) -> str:
    # Scrubbed before it is shortened, or the start of a key could remain.
    return visible(one_line(endpoint.scrub(text[: limit * 16]), limit))


def http_fault(
    endpoint: Endpoint, status: int, headers: Mapping[str, str], body: bytes
) -> ServerFault:
    text = body.decode(errors="replace").strip()
    value = None
    if 300 <= status < 400:
        target = headers.get("location", "elsewhere").partition("?")[0]
        text = f"a redirect to {target}, which is not followed. Give that URL if you trust it"
    elif text.startswith("<"):
        title = re.search(r"<title>([^<]*)<", text, re.I)
        named = f' ("{html.unescape(title[1]).strip()}")' if title else ""
        text = f"an HTML page{named}, not an API reply. Check the URL and any proxy"
    else:
        value = _parsed(text)
        text = _words(value) or text
    return _fault(endpoint, f"HTTP {status}", status, text, value, _retry_after(headers))


def stream_fault(endpoint: Endpoint, value: Any) -> ServerFault:
    """An error that came under HTTP 200."""
    status = count_at(value, "error.code", "code") or 0
    return _fault(endpoint, "error in the stream", status, _words(value), value, None)


def _words(value: Any) -> str:
    value = value[0] if isinstance(value, list) and value else value
    paths = "error.message error message detail detail.msg detail.0.msg x_groq.error"
    said = text_at(value, *paths.split())
    # OpenRouter passes on its provider's error: as JSON, as JSON text or as plain text.
    raw = at(value, "error.metadata.raw")
    if providers := (_words(_parsed(raw)) or raw) if isinstance(raw, str) else raw and _words(raw):
        return f"{said}: {providers}" if said else providers
    # Validation errors name the field apart from the complaint.
    detail = value.get("detail") if isinstance(value, dict) else None
    place = detail[0].get("loc") if said and text_at(detail, "0.msg") and detail else None
    return f"{said} ({place[-1]})" if isinstance(place, list) and place else said


def _parsed(text: str) -> Any:
    try:
        return parse_json(text, "The error")
    except ThinkchatError:
        return None


def _fault(
    endpoint: Endpoint, label: str, status: int, text: str, value: Any, wait_s: float | None
) -> ServerFault:
    said = quoted(endpoint, text).rstrip(".")
    paths = "error.type", "error.code", "code", "error.metadata.error_type", "error.metadata.raw"
    evidence = " ".join([said, *(text_at(value, path)[:1000] for path in paths)])
    cause: Cause
    proxy = endpoint.proxy
    if status == 407 and proxy:
        cause, lead = "key", f"is behind {proxy.label}, which denied access"
        remedy = f"Check the user and password in {proxy.setting}."
    elif status in (401, 403):
        cause, lead, remedy = "key", "denied access", endpoint.key_remedy
    elif status in _BUSY and "insufficient_quota" not in evidence:
        later = f"in {math.ceil(wait_s)} s" if wait_s else "later"
        cause, lead, remedy = "busy", "is busy", f"Try again {later}."
    elif re.search(_OVERFLOW, evidence):
        cause, lead, remedy = "overflow", "has too small a context for this prompt", OVERFLOW_REMEDY
    elif re.search(_NO_MODEL, evidence):
        cause, lead, remedy = "model", "does not have this model", "Choose another with --model."
    else:
        cause, remedy = "refused" if status in _REFUSALS else "other", ""
        lead = "refused the request" if 400 <= status < 500 else "failed"
    if proxy and endpoint.url.scheme == "http" and status in (403, 502, 503, 504):
        # Without TLS, nothing tells the proxy's answer from the server's.
        remedy += f" The answer may be from {proxy.label}, set in {proxy.setting}."
    detail = f"{label}: {said}" if said else label
    message = f"The server at {endpoint.host} {lead} ({detail}). {remedy.strip()}".strip()
    return ServerFault(message, cause, status, said or label, wait_s)


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, scale in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(r"\d{1,12}(\.\d+)?", value := headers.get(name, "")):
            return float(value) * scale
    try:
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    except (ValueError, OverflowError):
        return None

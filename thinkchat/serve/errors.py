"""Failures as OpenAI's API words them."""

import re

from starlette.responses import JSONResponse

from thinkchat.core.openai import Json
from thinkchat.prompt.template import TemplateRejects
from thinkchat.support.errors import Overflow, ThinkchatError, Unsupported

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class ApiError(ThinkchatError):
    """A failure that a client is told of. `param` names the request's field that is at fault."""

    def __init__(
        self, message: str, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @property
    def body(self) -> Json:
        kind = _TYPES.get(self.status, "invalid_request_error")
        kind = "server_error" if self.status >= 500 else kind
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, _HEADERS.get(self.status))


def api_error(error: ThinkchatError, remote: bool) -> ApiError:
    match error:
        case ApiError():
            return error
        case Overflow():
            # Agents look for these words, and then shorten their history.
            message = f"The request exceeds the available context size. {error}"
            return ApiError(message, param="messages", code="context_length_exceeded")
        case Unsupported() | TemplateRejects():
            return ApiError(str(error), code="unsupported")
    if not remote:
        # A process that dies is quoted in brackets, and may have been at any client's request.
        return ApiError(re.sub(r"(?s) \(.*\)", "", str(error)), 500)
    from thinkchat.backends.remote.connection import ServerFault

    if isinstance(error, ServerFault) and error.cause == "busy":
        return ApiError(str(error), 503)
    refused = isinstance(error, ServerFault) and error.status in (400, 422)
    return ApiError(str(error), 400 if refused else 502)

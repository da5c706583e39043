"""Errors in the shape of OpenAI's."""

import logging
from typing import Any

logger = logging.getLogger(__name__)

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    """An answer with an error status. Its message is for the client.

    Args:
        status: The HTTP status.
        message: What is wrong, and what to do.
        code: OpenAI's name for this error, if it has one.
        param: The field of the request that is at fault.
    """

    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        """Return the answer to any error. One that isn't the client's is logged and not shown."""
        if isinstance(error, ApiError):
            return error
        logger.error("A request failed.", exc_info=error)
        return cls(500, "The server failed to answer. Its log has the cause.")

    @property
    def body(self) -> dict[str, Any]:
        """The JSON object that the client gets."""
        default = "server_error" if self.status >= 500 else "invalid_request_error"
        details = {"type": _TYPES.get(self.status, default), "param": self.param, "code": self.code}
        return {"error": {"message": str(self), **details}}

    @property
    def headers(self) -> dict[str, str]:
        """The HTTP headers that go with its status."""
        return _HEADERS.get(self.status, {})

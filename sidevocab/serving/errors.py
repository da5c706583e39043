"""Errors in the shape of OpenAI's."""

import logging
from typing import Any

from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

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
        if isinstance(error, HTTPException):
            return cls(error.status_code, f"{error.detail}.")
        if isinstance(error, RequestValidationError):
            return cls._of_invalid(error.errors()[0])
        logger.error("A request failed.", exc_info=error)
        return cls(500, "The server failed to answer. Its log has the cause.")

    @classmethod
    def _of_invalid(cls, problem: dict[str, Any]) -> "ApiError":
        _, *path = problem["loc"]
        if not path or not isinstance(path[0], str):
            return cls(400, "The body must be a JSON object, sent as application/json.")
        reason = problem["msg"].removeprefix("Value error, ")
        return cls(400, f"Invalid {path[0]}: {reason}.", param=path[0])

    @property
    def body(self) -> dict[str, Any]:
        """The JSON object that the client gets."""
        default = "server_error" if self.status >= 500 else "invalid_request_error"
        details = {"type": _TYPES.get(self.status, default), "param": self.param, "code": self.code}
        return {"error": {"message": str(self), **details}}

    def response(self) -> JSONResponse:
        """Return the whole HTTP answer."""
        return JSONResponse(self.body, self.status, _HEADERS.get(self.status))

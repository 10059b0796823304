"""Errors in the OpenAI API's format."""

from typing import Any

from starlette.responses import JSONResponse

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param = status, param

    def build_body(self) -> dict[str, Any]:
        error_type = _ERROR_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        message = str(self).encode(errors="backslashreplace").decode()  # it may quote a lone surrogate
        return {"error": {"message": message, "type": error_type, "param": self.param, "code": self.status}}

    def build_response(self) -> JSONResponse:
        return JSONResponse(self.build_body(), self.status, _HEADERS.get(self.status))

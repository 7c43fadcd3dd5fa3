"""Errors in OpenAI's shape."""

from aiohttp import web

from ...errors import KilnError, NoRoomAtAllError

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
# Any other is the client's 400.
_STATUS = {
    "too_large": 413,
    "not_finite": 500,
    "cluster_failed": 500,
    "busy": 503,
    "bad_setting": 503,
    "model_unavailable": 503,
}


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None, retry: bool = False) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param
        self.retry = retry

    @classmethod
    def of(cls, error: KilnError) -> "ApiError":
        status = 503 if isinstance(error, NoRoomAtAllError) else _STATUS.get(error.code, 400)
        return cls(status, error.code, str(error), error.field)

    def body(self) -> dict[str, object]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> web.Response:
        # Unless told not to, OpenAI's client would queue a cancelled or failed picture again.
        headers = {"Retry-After": "5"} if self.retry else {"X-Should-Retry": "false"}
        if self.status == 401:
            headers["WWW-Authenticate"] = "Bearer"
        return web.json_response(self.body(), status=self.status, headers=headers)


def client_left() -> ApiError:
    """Only the metrics see it."""
    return ApiError(499, "client_left", "The client disconnected.")


def wrong_key() -> ApiError:
    return ApiError(401, "invalid_api_key", "The API key is missing or wrong. Send it as a bearer token.")

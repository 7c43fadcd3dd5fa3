"""Errors in OpenAI's shape."""

from aiohttp import web

from ...cluster.options import ClusterError
from ...errors import KilnError, NoRoomError, NotFiniteError
from ..images import TooLargeError

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_BY_KIND = {
    NoRoomError.__name__: (400, "insufficient_memory"),
    NotFiniteError.__name__: (500, "not_finite"),
    ClusterError.__name__: (500, "cluster_failed"),
    TooLargeError.__name__: (413, "too_large"),
}


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None, retry: bool = False) -> None:
        super().__init__(message)
        self.status, self.code, self.param, self.retry = status, code, param, retry

    @classmethod
    def of_kind(cls, kind: str, message: str, param: str | None = None) -> "ApiError":
        """For a KilnError. ComfyUI hands on only the name of its class."""
        return cls(*_BY_KIND.get(kind, (400, "invalid_value")), message, param)

    @classmethod
    def of(cls, error: KilnError) -> "ApiError":
        return cls.of_kind(type(error).__name__, str(error), getattr(error, "field", None))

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

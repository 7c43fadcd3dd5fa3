"""The errors that a user can act on."""

from typing import TypedDict, TypeVar

T = TypeVar("T")


class ErrorData(TypedDict):
    """An error in built-in types, for another process or thread. It holds no traceback, and so no tensors."""

    kind: str
    message: str
    field: str | None


class KilnError(ValueError):
    """An error that the user can correct. The message names the cause and the remedy."""

    code = "invalid_value"  # as the routes report it

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field  # the request field at fault, if there is one

    def to_data(self) -> ErrorData:
        return {"kind": type(self).__name__, "message": str(self), "field": self.field}

    @staticmethod
    def from_data(data: ErrorData) -> "KilnError":
        """The same error again. Its class decides a route's status."""
        return _kinds(KilnError)[data["kind"]](data["message"], data["field"])


class NoRoomError(KilnError):
    """The request does not fit in memory."""

    code = "insufficient_memory"


class NoRoomAtAllError(NoRoomError):
    """A smaller request would not help."""


class SettingError(KilnError):
    """An environment variable is wrong."""

    code = "bad_setting"


class WeightsError(KilnError):
    """A model's file passed its checks, and then could not be read."""

    code = "model_unavailable"


class NotFiniteError(KilnError):
    """A stage gave NaN or infinity."""

    code = "not_finite"


class TooLargeError(KilnError):
    """Input past a limit on its size."""

    code = "too_large"


class BusyError(KilnError):
    """Another process holds the loading lock and makes no progress."""

    code = "busy"


class ClusterError(KilnError):
    """The workers could not be started, or one died or hung. The request itself may be sound."""

    code = "cluster_failed"


def _kinds(base: type[KilnError]) -> dict[str, type[KilnError]]:
    """That class and all below it, by name."""
    kinds = {base.__name__: base}
    for subclass in base.__subclasses__():
        kinds |= _kinds(subclass)
    return kinds


def unwrap(outcome: T | KilnError) -> T:
    """The outcome, or its error raised."""
    if isinstance(outcome, KilnError):
        raise outcome
    return outcome

from typing import TypeVar

T = TypeVar("T")


class KilnError(ValueError):
    """An error that the user can correct. The message names the cause and the remedy."""

    code = "invalid_value"  # as the routes report it

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field  # the request field at fault, if there is one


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


def unwrap(outcome: T | KilnError) -> T:
    if isinstance(outcome, KilnError):
        raise outcome
    return outcome

class KilnError(ValueError):
    """A fault that the user can mend. The message names the cause and the remedy."""


class NoRoomError(KilnError):
    """The request does not fit in memory."""


class NotFiniteError(KilnError):
    """A stage gave NaN or infinity."""

"""How the work reports to whoever asked for it."""

import logging
from collections.abc import Callable

from PIL import Image

log = logging.getLogger("h3_kiln")
_FORWARDED = ("wants_preview", "update", "preview", "inform", "warn")


class Progress:
    """Receives the work's reports. To cancel, raise from `update`."""

    wants_preview = False

    def update(self, stage: str, done: int, total: int) -> None:
        """Called at least once a block, layer or batch of tiles."""

    def preview(self, picture: Image.Image) -> None:
        """A small, rough picture after each step, if `wants_preview`."""

    def inform(self, text: str) -> None:
        """Something worth showing, such as what the work will cost."""

    def warn(self, text: str) -> None:
        """Something that the user must see although the work goes on."""
        log.warning("H3 Kiln: %s", text)

    def replacing(self, **methods: Callable[..., object]) -> "Progress":
        """A `Progress` that calls these functions in place of the methods of their names, and otherwise this one."""
        other = Progress()
        vars(other).update({name: getattr(self, name) for name in _FORWARDED}, **methods)
        return other

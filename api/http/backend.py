"""What makes the routes' pictures: ComfyUI's queue, or the one thread of `h3-kiln serve`."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from PIL import Image

from ...pipeline.pictures.outputs import Delivery
from ...pipeline.request import Request
from ..models import Models

Preview = Callable[[Image.Image], None]


class Backend(Protocol):
    defaults: Mapping[str, Any]  # fields that a request need not give

    def models(self, wanted: Mapping[str, Any]) -> Models:
        """The served ones, or those that a request names."""

    def identities(self, models: Models) -> dict[str, str]:
        """Of the files that it would use for these."""

    def status(self) -> Mapping[str, object]: ...

    def scratch(self) -> Path | None:
        """Where uploads and linked pictures may lie. None is the system's temporary folder."""

    async def check(self) -> None:
        """Raises an ApiError if no picture could be made now."""

    async def unload(self) -> None:
        """Frees the weights."""

    async def run(
        self, models: Models, request: Request, gone: Callable[[], bool], preview: Preview | None, delivery: Delivery
    ) -> list[str]:
        """Adds each picture to `delivery`, and returns the warnings. `gone` tells whether the client has left."""

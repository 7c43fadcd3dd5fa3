"""How a client wants its pictures: their format, and whole or as a stream of events."""

import asyncio
import base64
import contextlib
import json
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from aiohttp import web
from PIL import Image
from pydantic import Field

from ...engine.size import Size
from ...errors import KilnError
from ...pipeline.fields import Fields
from ...pipeline.pictures import outputs
from ...pipeline.pictures.photo import Photo
from .. import fields
from ..labels import format_named
from ..models import Models
from .errors import ApiError

MODEL = "minimax-h3-image"
MAX_N = 10
PARTIAL_SIDE = 1024
MAX_PARTIAL_SCALE = 16  # a preview has one pixel for each of the latent's
NOTES = "h3_kiln_notes"  # under a name that no client uses for something else
REPLY_FIELDS = (
    "model",
    "models",
    "output_format",
    "output_compression",
    "response_format",
    "stream",
    "partial_images",
    NOTES,
)
# Other engines' fields, and the values of them that ask for nothing else than what happens anyway.
_HARMLESS = {"quality": "auto", "background": "opaque", "moderation": "auto", "generator_device": "cpu"}
# OpenAI's events must have this. Nothing is charged for.
_NO_USAGE = {
    "input_tokens": 0,
    "output_tokens": 0,
    "total_tokens": 0,
    "input_tokens_details": {"text_tokens": 0, "image_tokens": 0},
}


class Reply(Fields):
    n: int = Field(default=1, ge=1, le=MAX_N)
    output_format: Literal["png", "jpeg", "webp", "tiff"] = "png"
    output_compression: int = Field(default=outputs.QUALITY, ge=0, le=100)
    response_format: Literal["b64_json", "url"] = "b64_json"
    stream: bool = False
    partial_images: int = Field(default=0, ge=0, le=3)

    @classmethod
    def take(cls, given: dict[str, Any], served: Models, warn: Callable[[str], None]) -> "Reply":
        """Removes the fields that only a route has."""
        if isinstance(given.get("output_format"), str):
            given["output_format"] = format_named(given["output_format"])
        reply = cls(**fields.among(given, cls.described()))
        if given.get("background") == "transparent":
            raise KilnError("background is transparent, but the model draws no alpha. Leave it out.", "background")
        if reply.stream and reply.response_format == "url":
            raise KilnError("A stream holds its pictures, not links. Leave out response_format.", "response_format")
        if reply.partial_images and not reply.stream:
            warn("partial_images has no effect without stream.")
        if str(given.get("model", MODEL)).lower() not in (MODEL, served.model.lower()):
            warn(f"There is no model {given['model']!r:.80} here. The picture is from {MODEL}.")
        harmless = [name for name, value in _HARMLESS.items() if given.get(name) in (value, "auto")]
        for name in (*REPLY_FIELDS, *harmless, "user", "safety_identifier"):
            given.pop(name, None)
        return reply


def _with_file(entry: Mapping[str, Any], file: bytes) -> bytes:
    """Base64 needs no escaping, and json.dumps would hold up every other request while it scanned 40 MB a picture."""
    return b'%s, "b64_json": "%s"}' % (_left_open(entry), base64.b64encode(file))


def _left_open(entries: Mapping[str, Any]) -> bytes:
    return json.dumps(entries).encode().removesuffix(b"}")


def payload(head: Mapping[str, Any], entries: Sequence[Mapping[str, Any]], files: Sequence[bytes]) -> bytes:
    pictures = b", ".join(_with_file(entry, file) for entry, file in zip(entries, files, strict=True))
    return b'%s, "data": [%s]}' % (_left_open(head), pictures)


def _spread(count: int, steps: int) -> list[int]:
    """That many different steps, evenly."""
    count = min(count, steps)
    chosen = [steps * (index + 1) // (count + 1) for index in range(count)]
    return chosen if len(set(chosen)) == count else list(range(count))


class Stream:
    """Server-sent events. Nothing is sent before the first, so that an early error still gets its status."""

    def __init__(self, request: web.Request, route: str, reply: Reply, steps: int) -> None:
        self.response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
        self._request = request
        self._format = reply.output_format
        self._loop = asyncio.get_running_loop()
        self._kind = "image_edit" if route == "edits" else "image_generation"
        self._shown_steps = _spread(reply.partial_images, steps)
        self._step = 0
        self._previews: asyncio.Queue[Image.Image | None] = asyncio.Queue()

    def preview(self, picture: Image.Image) -> None:
        """From the thread that samples, after each step. Those of the first picture are shown."""
        if self._step in self._shown_steps:
            self._loop.call_soon_threadsafe(self._previews.put_nowait, picture)
        self._step += 1

    async def show_previews(self, until: "asyncio.Future[list[str]]") -> None:
        until.add_done_callback(lambda _: self._previews.put_nowait(None))
        for index in range(len(self._shown_steps)):
            picture = await self._previews.get()
            if picture is None:
                return
            scale = min(MAX_PARTIAL_SCALE, PARTIAL_SIDE / max(picture.size))
            size = Size(round(picture.width * scale), round(picture.height * scale))
            file = await asyncio.to_thread(outputs.write, Photo.of(picture.resize(size)), self._format)
            await self._picture("partial_image", {"size": str(size), "partial_image_index": index}, file)

    async def completed(self, entries: Mapping[str, Any], file: bytes) -> None:
        await self._picture("completed", {**entries, "usage": _NO_USAGE}, file)

    async def error(self, error: ApiError) -> None:
        await self._send("error", json.dumps({"type": "error", **error.body()}).encode())

    async def _picture(self, name: str, entries: Mapping[str, Any], file: bytes) -> None:
        event = f"{self._kind}.{name}"
        head = {
            "type": event,
            "created_at": int(time.time()),
            "quality": "auto",
            "background": "opaque",
            "output_format": self._format,
        }
        await self._send(event, await asyncio.to_thread(_with_file, {**head, **entries}, file))

    async def _send(self, event: str, data: bytes) -> None:
        with contextlib.suppress(ConnectionError):  # the backend notices that the client has left
            await self.response.prepare(self._request)
            await self.response.write(b"event: %s\ndata: %s\n\n" % (event.encode(), data))

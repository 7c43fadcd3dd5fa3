"""How a client wants its pictures: their format, and whole or as a stream of events."""

import asyncio
import base64
import contextlib
import io
import json
import time
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from aiohttp import web
from PIL import Image
from pydantic import Field

from ...errors import KilnError
from ...pipeline.fields import Fields
from ...pipeline.pictures import images, outputs, png
from .. import fields
from ..models import Models

MODEL = "minimax-h3-image"
MAX_N = 10
PARTIAL_SIDE = 1024
REPLY_FIELDS = ("model", "models", "output_format", "output_compression", "response_format", "stream", "partial_images")
# Other engines' fields, and the values of them that ask for nothing else than what happens anyway.
_HARMLESS = {"quality": "auto", "background": "opaque", "moderation": "auto", "generator_device": "cpu"}


class Reply(Fields):
    n: int = Field(default=1, ge=1, le=MAX_N)
    output_format: Literal["png", "jpeg", "webp"] = "png"
    output_compression: int = Field(default=outputs.QUALITY, ge=0, le=100)
    response_format: Literal["b64_json", "url"] = "b64_json"
    stream: bool = False
    partial_images: int = Field(default=0, ge=0, le=3)

    @classmethod
    def take(cls, given: dict[str, Any], served: Models, warn: images.Warn) -> "Reply":
        """Removes the fields that only a route has."""
        if given.get("output_format") == "jpg":
            given["output_format"] = "jpeg"
        reply = cls(**fields.among(given, cls.described()))
        if given.get("background") == "transparent":
            raise KilnError("background is transparent, but pictures come opaque. Leave it out.", "background")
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

    def file(self, picture: bytes, texts: Mapping[str, str]) -> bytes:
        """From a PNG."""
        if self.output_format == "png":
            return png.with_text(picture, texts)
        return outputs.encode(Image.open(io.BytesIO(picture)), self.output_format, self.output_compression, texts)


def with_file(entry: Mapping[str, Any], file: bytes) -> list[bytes]:
    """Base64 needs no escaping, and json.dumps would hold up every other request while it scanned 40 MB a picture."""
    return [json.dumps(entry).encode()[:-1], b', "b64_json": "', base64.b64encode(file), b'"}']


def payload(head: Mapping[str, Any], data: Sequence[Mapping[str, Any]], files: Sequence[bytes]) -> bytes:
    if not files:
        return json.dumps({**head, "data": data}).encode()
    parts = [json.dumps(head).encode()[:-1], b', "data": [']
    for entry, file in zip(data, files, strict=True):
        parts += [*with_file(entry, file), b", "]
    return b"".join([*parts[:-1], b"]}"])


class Stream:
    """Server-sent events. Nothing is sent before the first, so that an early error still gets its status."""

    def __init__(self, request: web.Request, route: str, reply: Reply, steps: int) -> None:
        self.response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
        self._request, self._reply, self._loop = request, reply, asyncio.get_running_loop()
        self._kind = "image_edit" if route == "edits" else "image_generation"
        count = min(reply.partial_images, steps)
        self._wanted, self._seen = [steps * (index + 1) // (count + 1) for index in range(count)], 0
        self._wanted = list(range(count)) if len(set(self._wanted)) < count else self._wanted
        self._previews: asyncio.Queue[Image.Image | None] = asyncio.Queue()

    def preview(self, picture: Image.Image) -> None:
        """From the thread that samples, after each step. Those of the first picture are shown."""
        if self._seen in self._wanted:
            self._loop.call_soon_threadsafe(self._previews.put_nowait, picture)
        self._seen += 1

    async def show_previews(self, until: "asyncio.Future[Any]") -> None:
        until.add_done_callback(lambda _: self._previews.put_nowait(None))
        for index in range(len(self._wanted)):
            if (picture := await self._previews.get()) is None:
                return
            scale = min(16, PARTIAL_SIDE / max(picture.size))
            size = round(picture.width * scale), round(picture.height * scale)
            file = await asyncio.to_thread(outputs.encode, picture.resize(size), self._reply.output_format)
            await self.picture("partial_image", {"size": "{}x{}".format(*size), "partial_image_index": index}, file)

    async def picture(self, event: str, fields: Mapping[str, Any], file: bytes) -> None:
        head = {
            "type": f"{self._kind}.{event}",
            "created_at": int(time.time()),
            "quality": "auto",
            "background": "opaque",
        }
        parts = await asyncio.to_thread(with_file, {**head, "output_format": self._reply.output_format, **fields}, file)
        await self.send(str(head["type"]), b"".join(parts))

    async def send(self, event: str, data: bytes) -> None:
        with contextlib.suppress(ConnectionError):  # the backend notices that the client has left
            await self.response.prepare(self._request)
            await self.response.write(b"event: %s\ndata: %s\n\n" % (event.encode(), data))

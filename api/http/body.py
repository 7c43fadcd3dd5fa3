"""Reads a request's JSON or form within the limits. Uploads go to disk as they arrive."""

import asyncio
import base64
import json
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from aiohttp import BodyPartReader, web
from aiohttp.http_exceptions import HttpProcessingError

from ...engine.pictures.references import MAX_PICTURES
from ...errors import KilnError, TooLargeError
from .errors import ApiError, client_left

MAX_TEXT_BYTES = 2 * 10**6
MAX_BODY_BYTES = 200 * 10**6
MAX_PARTS = 64
SINGLE = ("start", "mask")
UPLOAD_SECONDS = 300
_CHUNK = 2**18
_DATA_URL = b";base64,"
_BASE64 = re.compile(_DATA_URL + rb"[A-Za-z0-9+/=\\]*+")


@dataclass
class Body:
    fields: dict[str, Any] = field(default_factory=dict)
    images: list[Path] = field(default_factory=list)
    single: dict[str, Path] = field(default_factory=dict)  # start and mask
    names: dict[Path, str] = field(default_factory=dict)  # as the client called them

    def add(self, role: str, path: Path, name: str) -> None:
        """`role` is start, mask, or else the field that held a numbered picture."""
        self.names[path] = name
        if role in SINGLE:
            self.single[role] = path
        elif len(self.images) < MAX_PICTURES:
            self.images.append(path)
        else:
            raise KilnError(f"The model takes {MAX_PICTURES} pictures at most. Remove some.", role.partition("[")[0])


def _check(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise TooLargeError(f"{what} is larger than {limit // 10**6} MB, the limit. Send less.")


def parse_object(text: bytes | str, what: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise KilnError(f"{what} is not valid JSON ({error}). Send a JSON object.") from error
    if not isinstance(value, dict):
        raise KilnError(f"{what} is JSON, but not an object. Send named fields in braces.")
    return value


def as_object(value: object, what: str) -> dict[str, Any]:
    """A field that holds an object, which a form or a query gives as text."""
    return value if isinstance(value, dict) else parse_object(str(value), what)


async def read_body(request: web.Request, folder: Path) -> Body:
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            if request.content_type == "multipart/form-data":
                return await _Form(folder).read(request)
            return await asyncio.to_thread(_json, await _text(request), folder)
    except TimeoutError as error:
        raise ApiError(408, "timeout", f"The body did not arrive in {UPLOAD_SECONDS} s. Send less.") from error
    except ConnectionError as error:
        raise client_left() from error
    except KilnError:
        raise
    except (ValueError, RuntimeError, AssertionError, HttpProcessingError, web.RequestPayloadError) as error:
        raise KilnError(
            f"The body cannot be read ({error!s:.200}). Send JSON, or a multipart form in UTF-8."
        ) from error


async def _text(request: web.Request) -> bytes:
    """Only data URLs may take a JSON body past the limit on text."""
    _check(request.content_length or 0, MAX_BODY_BYTES, "The body")
    data = bytearray()
    limit = MAX_TEXT_BYTES
    async for chunk in request.content.iter_chunked(_CHUNK):
        data += chunk
        if _DATA_URL in data[-len(chunk) - len(_DATA_URL) :]:
            limit = MAX_BODY_BYTES
        _check(len(data), limit, "A JSON body")
    return bytes(data)


def _json(text: bytes, folder: Path) -> Body:
    _check(len(_BASE64.sub(b"", text)), MAX_TEXT_BYTES, "A JSON body's text")
    body = Body(parse_object(text, "The body"))
    for role in ("images", "image", *SINGLE):
        given = body.fields.pop(role, None) or []
        is_list = isinstance(given, list) and (role not in SINGLE or not given)
        for value in given if is_list else [given]:
            url = value.get("image_url", value) if isinstance(value, dict) else value
            number = len(body.names) + 1
            path = folder / f"upload-{number}"
            path.write_bytes(from_data_url(role, url))
            body.add(role, path, f"{role}-{number}.png")
    return body


def from_data_url(name: str, url: object) -> bytes:
    head = re.match(r"data:[^,]{0,200};base64,", url) if isinstance(url, str) else None
    if head is None:
        raise KilnError(
            f"{name} is {url!r:.60}. Other URLs and file ids are never fetched: send the picture itself, as "
            "data:image/png;base64,... or as a file in a multipart form to /v1/images/edits.",
            name,
        )
    try:
        return base64.b64decode(head.string[head.end() :])
    except ValueError as error:
        raise KilnError(f"{name} is not valid base64 ({error}). Send the whole data URL.", name) from error


class _Form:
    """Reads a multipart form part by part, and counts what it has read."""

    def __init__(self, folder: Path) -> None:
        self.body = Body()
        self._folder = folder
        self._parts = 0
        self._bytes = 0
        self._text_bytes = 0

    async def read(self, request: web.Request) -> Body:
        _check(request.content_length or 0, MAX_BODY_BYTES, "The body")
        async for part in await request.multipart():
            self._parts += 1
            if self._parts > MAX_PARTS or not isinstance(part, BodyPartReader) or not part.name:
                raise KilnError(f"A form has at most {MAX_PARTS} parts, each with a name and none nested.")
            await self._read_part(part.name, part)
        return self.body

    async def _read_part(self, name: str, part: BodyPartReader) -> None:
        if name in self.body.fields or name in self.body.single:
            raise KilnError(f"{name:.80} is given twice. Give it once.", name)
        image = re.fullmatch(r"image(?:\[(\d*)\])?", name)
        if image and image[1] and image[1] != str(len(self.body.images)):
            raise KilnError(f"{name:.80} is out of order. Number the pictures from 0, or use image[].", "image")
        if image or name in SINGLE:
            await self._read_picture(name, part)
        elif part.filename and name != "prompt":
            remedy = "Send pictures as image or image[], or as start or mask."
            raise KilnError(f"A file was sent as {name:.80}. {remedy}", name)
        else:
            self.body.fields[name] = await self._read_text(part)

    async def _chunks(self, part: BodyPartReader) -> AsyncIterator[bytes]:
        while chunk := await part.read_chunk(_CHUNK):
            self._bytes += len(chunk)
            _check(self._bytes, MAX_BODY_BYTES, "The body")
            yield chunk

    async def _read_picture(self, name: str, part: BodyPartReader) -> None:
        path = self._folder / f"upload-{self._parts}"
        with path.open("wb") as file:
            async for chunk in self._chunks(part):
                file.write(chunk)
        if not part.filename:
            data = path.read_bytes()
            if not data:  # a browser's file input that was left empty
                return
            if data.startswith((b"data", b"http")):
                path.write_bytes(from_data_url(name, data.decode()))
        last_part = re.split(r"[/\\]", part.filename or f"{name}.png")[-1]
        self.body.add(name, path, last_part[:255])

    async def _read_text(self, part: BodyPartReader) -> str:
        data = bytearray()
        async for chunk in self._chunks(part):
            data += chunk
            self._text_bytes += len(chunk)
            _check(self._text_bytes, MAX_TEXT_BYTES, "The form's text")
        return data.decode("utf-8-sig")

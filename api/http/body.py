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
_BASE64 = re.compile(rb";base64,[A-Za-z0-9+/=\\]*+")


@dataclass
class Body:
    fields: dict[str, Any] = field(default_factory=dict)
    images: list[Path] = field(default_factory=list)
    single: dict[str, Path] = field(default_factory=dict)  # start and mask
    names: dict[Path, str] = field(default_factory=dict)  # as the client called them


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


async def read_body(request: web.Request, folder: Path) -> Body:
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            if request.content_type == "multipart/form-data":
                return await _form(request, folder)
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
    data, limit = bytearray(), MAX_TEXT_BYTES
    async for chunk in request.content.iter_chunked(_CHUNK):
        data += chunk
        limit = MAX_BODY_BYTES if limit == MAX_BODY_BYTES or data.find(b";base64,", -len(chunk) - 8) >= 0 else limit
        _check(len(data), limit, "A JSON body")
    return bytes(data)


def _json(text: bytes, folder: Path) -> Body:
    _check(len(_BASE64.sub(b"", text)), MAX_TEXT_BYTES, "A JSON body's text")
    body = Body(parse_object(text, "The body"))

    def store(name: str, value: Any) -> Path:
        path = folder / f"upload-{len(body.names)}"
        path.write_bytes(from_data_url(name, value.get("image_url", value) if isinstance(value, dict) else value))
        body.names[path] = f"{name}-{len(body.names) + 1}.png"
        return path

    for name in ("images", "image"):
        given = body.fields.pop(name, None) or []
        if len(listed := given if isinstance(given, list) else [given]) + len(body.images) > MAX_PICTURES:
            raise KilnError(f"The model takes {MAX_PICTURES} pictures at most. Remove some.", name)
        body.images += [store(name, each) for each in listed]
    body.single = {name: store(name, value) for name in SINGLE if (value := body.fields.pop(name, None))}
    return body


def from_data_url(name: str, url: object) -> bytes:
    if not isinstance(url, str) or not (head := re.match(r"data:[^,]{0,200};base64,", url)):
        raise KilnError(
            f"{name} is {url!r:.60}. Other URLs and file ids are never fetched: send the picture itself, as "
            "data:image/png;base64,... or as a file in a multipart form to /v1/images/edits.",
            name,
        )
    try:
        return base64.b64decode(url[head.end() :])
    except ValueError as error:
        raise KilnError(f"{name} is not valid base64 ({error}). Send the whole data URL.", name) from error


async def _form(request: web.Request, folder: Path) -> Body:
    _check(request.content_length or 0, MAX_BODY_BYTES, "The body")
    body, total, texts, parts = Body(), 0, 0, 0

    async def chunks(part: BodyPartReader) -> AsyncIterator[bytes]:
        nonlocal total
        while chunk := await part.read_chunk(_CHUNK):
            total += len(chunk)
            _check(total, MAX_BODY_BYTES, "The body")
            yield chunk

    async for part in await request.multipart():
        parts += 1
        if parts > MAX_PARTS or not isinstance(part, BodyPartReader) or not part.name:
            raise KilnError(f"A form has at most {MAX_PARTS} parts, each with a name and none nested.")
        name = part.name
        if name in body.fields or name in body.single:
            raise KilnError(f"{name:.80} is given twice. Give it once.", name)
        if name in SINGLE or re.fullmatch(r"image(\[\d*\])?", name):
            if name not in SINGLE and len(body.images) == MAX_PICTURES:
                raise KilnError(f"The model takes {MAX_PICTURES} pictures at most. Remove some.", "image")
            if name[6:-1] not in ("", str(len(body.images))):
                raise KilnError(f"{name:.80} is out of order. Number the pictures from 0, or use image[].", "image")
            path = folder / f"upload-{parts}"
            with path.open("wb") as file:
                async for chunk in chunks(part):
                    file.write(chunk)
            if not part.filename and not path.stat().st_size:  # a browser's file input that was left empty
                continue
            if not part.filename and path.read_bytes()[:4] in (b"data", b"http"):
                path.write_bytes(from_data_url(name, path.read_text()))
            body.names[path] = re.split(r"[/\\]", part.filename or f"{name}.png")[-1][:255]
            if name in SINGLE:
                body.single[name] = path
            else:
                body.images.append(path)
        elif part.filename and name != "prompt":
            raise KilnError(
                f"A file was sent as {name:.80}. Send pictures as image or image[], or as start or mask.", name
            )
        else:
            data = bytearray()
            async for chunk in chunks(part):
                data += chunk
                texts += len(chunk)
                _check(texts, MAX_TEXT_BYTES, "The form's text")
            body.fields[name] = data.decode("utf-8-sig")
    return body

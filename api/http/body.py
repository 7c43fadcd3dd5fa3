"""Reads a request's JSON or form within the limits. Uploads go to disk as they arrive."""

import asyncio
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
UPLOAD_SECONDS = 300
_CHUNK = 2**18


@dataclass
class Body:
    fields: dict[str, Any] = field(default_factory=dict)
    images: list[Path] = field(default_factory=list)
    mask: Path | None = None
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
            return Body(parse_object(await _text(request), "The body"))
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
    _check(request.content_length or 0, MAX_TEXT_BYTES, "A JSON body")
    data = bytearray()
    async for chunk in request.content.iter_chunked(_CHUNK):
        data += chunk
        _check(len(data), MAX_TEXT_BYTES, "A JSON body")
    return bytes(data)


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
        if name in body.fields or (name == "mask" and body.mask):
            raise KilnError(f"{name:.80} is given twice. Give it once.", name)
        if name == "mask" or re.fullmatch(r"image(\[\d*\])?", name):
            if name != "mask" and len(body.images) == MAX_PICTURES:
                raise KilnError(f"The model takes {MAX_PICTURES} pictures at most. Remove some.", "image")
            if name[6:-1] not in ("", str(len(body.images))):
                raise KilnError(f"{name:.80} is out of order. Number the pictures from 0, or use image[].", "image")
            path = folder / f"upload-{parts}"
            with path.open("wb") as file:
                async for chunk in chunks(part):
                    file.write(chunk)
            if not part.filename and not path.stat().st_size:  # a browser's file input that was left empty
                continue
            body.names[path] = re.split(r"[/\\]", part.filename or f"{name}.png")[-1][:255]
            if name == "mask":
                body.mask = path
            else:
                body.images.append(path)
        elif part.filename and name != "prompt":
            raise KilnError(f"A file was sent as {name:.80}. Send pictures as image or image[], a mask as mask.", name)
        else:
            data = bytearray()
            async for chunk in chunks(part):
                data += chunk
                texts += len(chunk)
                _check(texts, MAX_TEXT_BYTES, "The form's text")
            body.fields[name] = data.decode("utf-8-sig")
    return body

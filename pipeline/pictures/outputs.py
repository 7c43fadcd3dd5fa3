"""Finished pictures as files, each with the texts that say how it was made."""

import contextlib
import io
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from ...errors import KilnError
from . import png

FORMATS = {"png": ".png", "jpeg": ".jpg", "webp": ".webp"}
RECORD = "h3-kiln"  # the text that holds a picture's settings, as JSON
QUALITY = 95
WEBP_SIDE = 16383
_FIRST_TAG = 0x0110  # ComfyUI keeps a WebP's texts as "key:text" in the EXIF tags from this one down
_JPEG_TEXT = 60_000


def _text_options(format: str, texts: Mapping[str, str]) -> dict[str, Any]:
    if format == "png":
        info = PngInfo()
        for key, text in texts.items():
            info.add_text(key, text)
        return {"pnginfo": info}
    if format == "jpeg":  # its EXIF holds 64 kB, and ComfyUI opens no workflow from it
        texts = {key: text for key, text in texts.items() if key == RECORD}
        if len(texts.get(RECORD, "")) > _JPEG_TEXT:
            texts = {RECORD: json.dumps(json.loads(texts[RECORD]) | {"prompt": "(too long for a JPEG to hold)"})}
    exif = Image.Exif()
    exif.update({_FIRST_TAG - index: f"{key}:{text}" for index, (key, text) in enumerate(texts.items())})
    return {"exif": exif} if texts and format in FORMATS else {}


def encode(
    image: Image.Image, format: str = "png", quality: int = QUALITY, texts: Mapping[str, str] | None = None
) -> bytes:
    """`image` is 8-bit grey or RGB, with or without alpha. `texts` are JSON, in ASCII."""
    if format == "webp" and max(image.size) > WEBP_SIDE:
        raise KilnError(f"A WebP's side is at most {WEBP_SIDE} pixels. Choose png or jpeg.")
    if format == "png":
        return png.with_text(png.encode(np.atleast_3d(np.asarray(image))), texts or {})
    image.save(file := io.BytesIO(), format, quality=quality, subsampling=0, **_text_options(format, texts or {}))
    return file.getvalue()


def texts_of(source: Path | IO[bytes]) -> dict[str, str]:
    """Without decoding its pixels."""
    with Image.open(source, formats=[*map(str.upper, FORMATS)]) as image:
        if image.format == "PNG":
            return {str(key): text for key, text in image.info.items() if isinstance(text, str)}
        return dict(text.partition(":")[::2] for text in image.getexif().values() if isinstance(text, str))


def is_whole(path: Path) -> bool:
    """Ours are written in one step, but a copy of a folder may have been cut short."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        start, size = file.read(8), file.seek(-8, os.SEEK_END) + 8
        end = file.read()
        if start.startswith(b"RIFF"):
            return int.from_bytes(start[4:], "little") + 8 == size
        return end.startswith(b"IEND") or end.endswith(b"\xff\xd9")
    return False


class LabelledImage(Image.Image):
    """An image that writes the texts in its `info` when it is saved."""

    @classmethod
    def of(cls, image: Image.Image, info: Mapping[str, Any]) -> Self:
        vars(labelled := cls()).update(vars(image), info=dict(info))
        return labelled

    def save(self, fp: Any, format: str | None = None, **params: Any) -> None:
        name = os.fsdecode(fp) if isinstance(fp, str | bytes | os.PathLike) else str(getattr(fp, "name", ""))
        kind = format or Image.registered_extensions().get(Path(name).suffix.lower(), "")
        texts = {key: self.info[key] for key in ("prompt", RECORD) if key in self.info}
        super().save(fp, format, **_text_options(kind.lower(), texts) | params)

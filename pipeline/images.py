"""Picture files in and out. The routes, the class and the command all decode here."""

import contextlib
import io
import os
import struct
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import IO

import numpy as np
from PIL import Image, ImageOps

from ..errors import KilnError, TooLargeError

Source = Image.Image | bytes | str | os.PathLike[str] | IO[bytes]
Warn = Callable[[str], None]

READ = ("PNG", "JPEG", "WEBP")
MAX_PIXELS = 80_000_000
PNG_LEVEL = 4  # as ComfyUI saves


@contextlib.contextmanager
def _opened(source: Source, name: str) -> Iterator[Image.Image]:
    if isinstance(source, bytes):
        source = io.BytesIO(source)
    if not isinstance(source, Image.Image | str | os.PathLike) and not hasattr(source, "read"):
        raise KilnError(f"{name} is a {type(source).__name__}. Give a Pillow image, a path, or a file's bytes.")
    try:
        with (
            contextlib.nullcontext(source)
            if isinstance(source, Image.Image)
            else Image.open(source, formats=READ) as image
        ):
            yield image
    except KilnError:
        raise
    except Image.DecompressionBombError as error:
        raise TooLargeError(f"{name} has more than {MAX_PIXELS:,} pixels, the limit. Shrink it.") from error
    except Image.UnidentifiedImageError as error:
        raise KilnError(
            f"{name} is not a PNG, JPEG or WebP file. Convert it; a phone's HEIC needs that too."
        ) from error
    except Exception as error:  # Pillow's readers raise many kinds
        if isinstance(error, OSError) and error.errno:
            raise KilnError(f"{name} cannot be read ({error}). Check the path.") from error
        raise KilnError(f"{name} is damaged or cut short ({error}). Save it again.") from error


def count_pixels(source: Source, name: str) -> int:
    """From the header alone."""
    with _opened(source, name) as image:
        if image.width * image.height > MAX_PIXELS:
            raise TooLargeError(f"{name} is {image.width}x{image.height}, above {MAX_PIXELS:,} pixels. Shrink it.")
        return image.width * image.height


def decode(source: Source, name: str, warn: Warn) -> Image.Image:
    """Upright 8-bit sRGB: RGBA if the file has transparency, else RGB."""
    count_pixels(source, name)
    with _opened(source, name) as opened:
        # A phone's MPO is one photo, with a depth or gain map as its second frame.
        if getattr(opened, "is_animated", False) and opened.format != "MPO":
            warn(f"{name} is animated, and only one frame is used.")
        profile = opened.info.get("icc_profile")
        image = _eight_bits(_upright(opened), name)
        alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
        image.info = {}
        image = _to_srgb(image, profile, name, warn) if profile else image.convert("RGB")
        if alpha:
            image.putalpha(alpha)
        image.info = {}
        return image


def _upright(image: Image.Image) -> Image.Image:
    """A copy. Only the orientation is handed on: Pillow fails on rewriting some cameras' other tags."""
    image.load()
    copy = image.copy()
    copy.info = {key: value for key, value in image.info.items() if key == "transparency"}
    with contextlib.suppress(SyntaxError, struct.error, ValueError):  # viewers pass over broken EXIF too
        copy.getexif()[0x0112] = image.getexif().get(0x0112, 1)
    ImageOps.exif_transpose(copy, in_place=True)
    return copy


def _eight_bits(image: Image.Image, name: str) -> Image.Image:
    if image.mode == "F":
        raise KilnError(f"{name} holds floats, whose range cannot be told. Convert it to 8 or 16 bits.")
    if image.mode.split(";")[0] != "I":
        return image
    # Pillow's own conversion clips 16-bit grey to white. Of 16-bit colour it keeps the high byte, as here.
    values = np.asarray(image)
    grey = Image.fromarray((values.clip(0, 65535) >> 8).astype(np.uint8))
    if (clear := image.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray((values != clear).astype(np.uint8) * 255))
    return grey


def _to_srgb(image: Image.Image, profile: bytes, name: str, warn: Warn) -> Image.Image:
    """The result has no profile, so a Display P3 or CMYK picture would otherwise come back in other colours."""
    from PIL import ImageCms

    try:
        embedded = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "srgb" not in ImageCms.getProfileDescription(embedded).lower():
            mode = {"CMYK": "CMYK", "L": "L", "LA": "L"}.get(image.mode, "RGB")
            srgb = ImageCms.createProfile("sRGB")
            if converted := ImageCms.profileToProfile(image.convert(mode), embedded, srgb, outputMode="RGB"):
                return converted
    except (OSError, ImageCms.PyCMSError):
        warn(f"The colour profile of {name} cannot be used, so its colours are read as sRGB.")
    return image.convert("RGB")


def encode(image: Image.Image, format: str = "png", quality: int = 95) -> bytes:
    file = io.BytesIO()
    options = {"png": {"compress_level": PNG_LEVEL}, "jpeg": {"quality": quality, "subsampling": 0}}
    image.save(file, format, **options.get(format, {"quality": quality}))
    return file.getvalue()


def with_text(png: bytes, texts: Mapping[str, str]) -> bytes:
    """The same PNG with these texts, in ASCII, in place of its own. Pillow could only compress it all again."""
    view, chunks, at = memoryview(png), [], 8
    while at < len(png):
        length, kind = struct.unpack_from(">I4s", png, at)
        if kind not in (b"tEXt", b"iTXt", b"zTXt"):
            chunks.append(view[at : at + length + 12])
        at += length + 12
    bodies = [f"tEXt{key}\0{text}".encode("ascii") for key, text in texts.items()]
    added = [struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body)) for body in bodies]
    return b"".join([view[:8], chunks[0], *added, *chunks[1:]])

"""Picture files in. The routes, the class and the command all decode here."""

import contextlib
import functools
import io
import os
import struct
from collections.abc import Callable, Iterator
from typing import IO

import numpy as np
from PIL import Image, ImageOps

from ...errors import KilnError, TooLargeError
from . import png

Source = Image.Image | bytes | str | os.PathLike[str] | IO[bytes]
Warn = Callable[[str], None]

READ = ("PNG", "JPEG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF")
SUFFIXES = (
    ".png",
    ".jpg",
    ".jpeg",
    ".jfif",
    ".webp",
    ".avif",
    ".heic",
    ".heif",
    ".hif",
    ".tif",
    ".tiff",
    ".bmp",
    ".gif",
)
SRGB_TOLERANCE = 3  # of 255, by which the usual sRGB profiles differ
MAX_PIXELS, MAX_SIDE = 80_000_000, 65_535


@functools.cache
def _formats() -> list[str]:
    from pillow_heif import register_heif_opener

    register_heif_opener()
    Image.init()
    return [name for name in READ if name in Image.OPEN]


def _open(source: str | os.PathLike[str] | IO[bytes]) -> Image.Image:
    with open(source, "rb") if isinstance(source, str | os.PathLike) else contextlib.nullcontext(source) as file:
        if file.seekable():
            file.seek(0)
        if (start := file.read(len(png.SIGNATURE))) == png.SIGNATURE:
            # Pillow refuses a picture whose compressed text, such as an editor's XMP, unpacks to over 1 MB.
            source = io.BytesIO(png.without_large_text(start + file.read()))
        elif not file.seekable():
            source = io.BytesIO(start + file.read())
    return Image.open(source, formats=_formats())


@contextlib.contextmanager
def _opened(source: Source, name: str) -> Iterator[Image.Image]:
    if isinstance(source, bytes):
        source = io.BytesIO(source)
    if not isinstance(source, Image.Image | str | os.PathLike) and not hasattr(source, "read"):
        raise KilnError(f"{name} is a {type(source).__name__}. Give a Pillow image, a path, or a file's bytes.")
    try:
        with contextlib.nullcontext(source) if isinstance(source, Image.Image) else _open(source) as image:
            yield image
    except KilnError:
        raise
    except Image.DecompressionBombError as error:
        raise TooLargeError(f"{name} has more than {MAX_PIXELS:,} pixels, the limit. Shrink it.") from error
    except Image.UnidentifiedImageError as error:
        raise KilnError(f"{name} is not a PNG, JPEG, WebP, AVIF, HEIC, TIFF, BMP or GIF file. Convert it.") from error
    except Exception as error:  # Pillow's readers raise many kinds
        if isinstance(error, OSError) and error.errno:
            raise KilnError(f"{name} cannot be read ({error}). Check the path.") from error
        raise KilnError(f"{name} is damaged or cut short ({error}). Save it again.") from error


def count_pixels(source: Source, name: str) -> int:
    """From the header alone."""
    with _opened(source, name) as image:
        if image.width * image.height > MAX_PIXELS:
            raise TooLargeError(f"{name} is {image.width}x{image.height}, above {MAX_PIXELS:,} pixels. Shrink it.")
        if max(image.size) > MAX_SIDE:
            raise TooLargeError(f"{name} is {image.width}x{image.height}, and a side is at most {MAX_SIDE:,}. Crop it.")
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
        mode = {"CMYK": "CMYK", "L": "L", "LA": "L", "1": "L"}.get(image.mode, "RGB")
        to_srgb = ImageCms.buildTransform(embedded, ImageCms.createProfile("sRGB"), mode, "RGB")
        # A profile that leaves a spread of colours alone is sRGB, whatever its name, and converting would only round.
        levels = np.linspace(0, 255, 9).astype(np.uint8)
        probe = Image.fromarray(np.stack(np.meshgrid(levels, levels, levels), -1).reshape(9, -1, 3)).convert(mode)
        if np.abs(np.asarray(to_srgb.apply(probe), int) - np.asarray(probe.convert("RGB"))).max() > SRGB_TOLERANCE:
            return to_srgb.apply(image.convert(mode))
    except (OSError, ImageCms.PyCMSError):
        warn(f"The colour profile of {name} cannot be used, so its colours are read as sRGB.")
    return image.convert("RGB")

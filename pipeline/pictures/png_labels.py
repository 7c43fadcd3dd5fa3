"""What a PNG says beside its pixels. libvips reports only some of it."""

import contextlib
import os
import struct
from collections.abc import Container
from typing import IO, TYPE_CHECKING

from PIL import Image, PngImagePlugin

from . import vips
from .metadata import PNG_PROPERTIES, Description, credit_texts

if TYPE_CHECKING:
    import pyvips

SIGNATURE_BYTES = 8
CHECKSUM_BYTES = 4
VIPS_DEFAULT_RESOLUTION = 2.834  # pixels to the millimetre, of a PNG that states none
SRGB_GAMMAS = range(44_000, 47_000)  # in a gAMA chunk: 100,000 / 2.2, as programs round it
SRGB_CICP = b"\x01\x0d"  # the primaries and the transfer function, in a cICP chunk


def description(image: "pyvips.Image", file: IO[bytes]) -> Description:
    fields = image.get_fields()

    def exif() -> Image.Exif:
        tags = Image.Exif()
        if data := _chunks(file, [b"eXIf"]).get(b"eXIf") or _raw_profile(image, "exif"):
            tags.load(data)
        return tags

    def texts() -> dict[str, object]:
        """By Pillow, since libvips loses the © of a text in Latin-1."""
        if not any(field.startswith("png-comment-") and field.endswith(tuple(PNG_PROPERTIES)) for field in fields):
            return {}
        file.seek(0)
        return credit_texts(PngImagePlugin.PngImageFile(file))

    stated = image.xres != VIPS_DEFAULT_RESOLUTION
    dpi = (image.xres * vips.MILLIMETRES_IN_AN_INCH, image.yres * vips.MILLIMETRES_IN_AN_INCH) if stated else None
    xmp = image.get("xmp-data") if "xmp-data" in fields else _raw_profile(image, "xmp")
    return Description(exif, dpi, xmp, texts=texts)


def states_other_colours(file: IO[bytes]) -> bool:
    """Whether it names a gamma or a colour space that is not sRGB's."""
    chunks = _chunks(file, [b"gAMA", b"cICP", b"sRGB"])
    if b"cICP" in chunks:
        return not chunks[b"cICP"].startswith(SRGB_CICP)
    return b"sRGB" not in chunks and b"gAMA" in chunks and int.from_bytes(chunks[b"gAMA"]) not in SRGB_GAMMAS


def _chunks(file: IO[bytes], kinds: Container[bytes]) -> dict[bytes, bytes]:
    """Those of these kinds, wherever they lie. ImageMagick puts the EXIF after the pixels."""
    found = {}
    file.seek(SIGNATURE_BYTES)
    stream = PngImagePlugin.ChunkStream(file)
    with contextlib.suppress(struct.error, SyntaxError):  # decoding the pixels reports a file that is cut short
        for kind, _, length in iter(stream.read, None):
            if kind == b"IEND":
                break
            if kind in kinds:
                found[kind] = file.read(length)
                length = 0
            file.seek(length + CHECKSUM_BYTES, os.SEEK_CUR)
    return found


def _raw_profile(image: "pyvips.Image", kind: str) -> bytes | None:
    """ImageMagick's form: a text with the profile's name and length, and then its bytes in hexadecimal."""
    for field in image.get_fields():
        if field.endswith(f"-Raw profile type {kind}"):
            with contextlib.suppress(ValueError):
                return bytes.fromhex("".join(image.get(field).split()[2:]))
    return None

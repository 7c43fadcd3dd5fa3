"""The one place where a picture becomes a file, with its profile, its credits and the record of its making."""

import contextlib
import dataclasses
import io
import json
import os
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Self

import numpy as np
from PIL import Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin
from PIL.ExifTags import IFD, Base

from ...engine.progress import Progress
from ...engine.size import Size
from ...errors import KilnError
from ..record import KEY, Record
from . import vips, xmp
from .images import PNG_SIGNATURE, TIFF_SIGNATURES, tiff_tags
from .labels import Labels
from .metadata import Metadata, quietly
from .photo import Photo, Warn

if TYPE_CHECKING:
    import pyvips

FORMATS = {"png": ".png", "jpeg": ".jpg", "webp": ".webp", "tiff": ".tif"}
QUALITY = 95
LONGEST_SIDES = {"webp": 16383, "jpeg": 65500}
USUAL_DPI = (72, 72)  # libvips always writes one
PNG_HEADER_BYTES = 33  # the signature and IHDR, after which other chunks may come
NO_ALPHA_IN_JPEG = "A JPEG holds no transparency, so the colours beneath it show. Choose png or tiff to keep it."
_log = Progress().warn


def check_fits(size: Size, format: str) -> None:
    if format in LONGEST_SIDES and max(size) > LONGEST_SIDES[format]:
        raise KilnError(f"The picture is {size}, and a {format}'s side is at most {LONGEST_SIDES[format]}. Choose png.")


def write(
    photo: Photo, format: str = "png", quality: int = QUALITY, texts: Mapping[str, str] | None = None, warn: Warn = _log
) -> bytes:
    """The file. `texts` are JSON in ASCII, and `warn` hears of what the format cannot hold."""
    check_fits(photo.size, format)
    photo = _as_held_by(format, photo, warn)
    labels = Labels.of(photo, texts or {})
    if photo.pixels.dtype == np.uint8 and _mode(photo) != "CMYKA":
        file = io.BytesIO()
        lossy = {"quality": quality, "subsampling": 0} if format in LONGEST_SIDES else {}
        _to_pillow(photo).save(file, format, **labels.pillow_options(format, warn), **lossy)
        return file.getvalue()
    return _deep_png(photo, labels) if format == "png" else _deep_tiff(photo, labels)


def _as_held_by(format: str, photo: Photo, warn: Warn) -> Photo:
    """Without what the format has no room for."""
    if format == "jpeg":
        if photo.transparent:
            warn(NO_ALPHA_IN_JPEG)
        photo = photo.without_alpha()
    if photo.colours.space == "CMYK" and format in ("png", "webp"):
        warn(f"A {format} holds no CMYK, so the picture is in sRGB. Choose tiff to keep its inks.")
        photo = photo.in_srgb()
    if photo.colours.space == "L" and format == "webp":
        photo = photo.in_srgb()
    return photo if format in ("png", "tiff") else photo.in_eight_bits()


def _mode(photo: Photo) -> str:
    return photo.colours.space if photo.alpha is None else f"{photo.colours.space}A"


def _to_pillow(photo: Photo) -> Image.Image:
    return Image.frombytes(_mode(photo), photo.size, np.ascontiguousarray(photo.pixels).data)


def _to_vips(photo: Photo, labels: Labels, **blobs: bytes) -> "pyvips.Image":
    across, down = labels.metadata.dpi or USUAL_DPI
    image = vips.image(photo.pixels, photo.colours.space, icc_profile_data=photo.colours.profile, **blobs)
    return image.copy(xres=across / vips.MILLIMETRES_IN_AN_INCH, yres=down / vips.MILLIMETRES_IN_AN_INCH)


def _deep_png(photo: Photo, labels: Labels) -> bytes:
    """Pillow has no 16-bit colour, so libvips compresses the pixels.

    The labels are Pillow's all the same: libvips writes texts as zTXt, from which ComfyUI opens no graph and Adobe's
    programs read no XMP, and it turns the © of an EXIF credit into a question mark.
    """
    plain = memoryview(_to_vips(photo, labels).pngsave_buffer(compression=2, filter="up", keep="icc"))
    chunks = io.BytesIO()
    for kind, data, *_ in labels.png_info().chunks:
        PngImagePlugin.putchunk(chunks, kind, data)
    if exif := labels.exif():
        PngImagePlugin.putchunk(chunks, b"eXIf", exif.tobytes().removeprefix(b"Exif\0\0"))
    return b"".join([plain[:PNG_HEADER_BYTES], chunks.getvalue(), plain[PNG_HEADER_BYTES:]])


def _deep_tiff(photo: Photo, labels: Labels) -> bytes:
    """libvips writes no EXIF into a TIFF, so the credits and the camera data are in its XMP."""
    image = _to_vips(photo, labels, xmp_data=labels.tiff_xmp())
    return image.tiffsave_buffer(resunit="inch", keep=vips.library().ForeignKeep.ICC | vips.library().ForeignKeep.XMP)


@dataclass
class Delivery:
    """Collects a route's pictures. Each is encoded once, for the reply and for the server's own copy alike."""

    format: str
    write: Callable[[Photo, Record], bytes]
    files: list[bytes] = field(default_factory=list)
    size: Size | None = None
    found_masks: list[Photo] = field(default_factory=list)  # of keep_unchanged
    source: Metadata | None = None  # for pictures that a graph has parted from their source's credits

    def add(self, photo: Photo, record: Record) -> bytes:
        photo = dataclasses.replace(photo, metadata=photo.metadata or self.source)
        self.size = photo.size
        self.files.append(self.write(photo, record))
        return self.files[-1]


def texts_of(source: Path | bytes) -> dict[str, str]:
    """The texts that `write` put into a file, from its header alone and at any size."""
    name = "The picture" if isinstance(source, bytes) else str(source)
    try:
        with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file, quietly():
            return _texts(file)
    except Exception as error:  # Pillow's readers raise many kinds
        if isinstance(error, OSError) and error.errno:
            raise KilnError(f"{name} cannot be read ({error.strerror}). Check the path.") from error
        raise KilnError(f"{name} is not a sound PNG, JPEG, WebP or TIFF file ({error!s:.200}).") from error


def _texts(file: IO[bytes]) -> dict[str, str]:
    """By each format's own class, since Image.open refuses a large picture even if its pixels are not wanted."""
    signature = file.read(4)
    file.seek(0)
    if signature == PNG_SIGNATURE:
        info = PngImagePlugin.PngImageFile(file).info
        return {str(key): text for key, text in info.items() if isinstance(text, str)}
    if signature in TIFF_SIGNATURES:
        stored = xmp.find(tiff_tags(file).get(Base.XMLPacket, b""), xmp.TEXTS)
        return {key: str(text) for key, text in json.loads(stored or "{}").items()}
    reader = WebPImagePlugin.WebPImageFile if signature == b"RIFF" else JpegImagePlugin.JpegImageFile
    tags = [value.partition(":") for value in reader(file).getexif().values() if isinstance(value, str)]
    return {key: text for key, colon, text in tags if colon}


def is_whole(path: Path) -> bool:
    """Ours are written in one step, but a copy of a folder may have been cut short."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        start = file.read(8)
        length = file.seek(-8, os.SEEK_END) + 8
        end = file.read()
        if start.startswith(b"RIFF"):
            return int.from_bytes(start[4:], "little") + 8 == length
        if start.startswith(TIFF_SIGNATURES):
            return _tiff_is_whole(file, length)
        return end.startswith(b"IEND") or end.endswith(b"\xff\xd9")
    return False


def _tiff_is_whole(file: IO[bytes], length: int) -> bool:
    """It has no end mark. Its tags come before or after its pixels, so both must be there."""
    try:
        with quietly():
            tags = tiff_tags(file)
        last_strip_end = np.add(tags[Base.StripOffsets], tags[Base.StripByteCounts]).max()
        # Pillow passes over a tag that is cut off, so those that it read are counted.
        file.seek(4)
        (directory,) = struct.unpack(f"{tags.endian}I", file.read(4))
        file.seek(directory)
        (count,) = struct.unpack(f"{tags.endian}H", file.read(2))
    except Exception:  # Pillow's reader raises many kinds
        return False
    return bool(last_strip_end <= length) and len(tags) == count


class LabelledImage(Image.Image):
    """An 8-bit image whose `save` writes its profile, its credits and the texts in its `info`."""

    _labels: Labels

    @classmethod
    def of(cls, photo: Photo, info: Mapping[str, object]) -> Self:
        if photo.colours.space == "CMYK":  # most of Pillow's formats would refuse it
            photo = photo.in_srgb()
        image = cls()
        vars(image).update(vars(_to_pillow(photo.in_eight_bits())))
        image._labels = Labels.of(photo, {})
        image.info = {}
        image.info.update(info.items())
        if photo.colours.profile:
            image.info["icc_profile"] = photo.colours.profile
        if image._labels.metadata.dpi:
            image.info["dpi"] = image._labels.metadata.dpi
        if photo.metadata:  # where the next edit of this image finds the credits
            image.info["exif"] = image._labels.exif().tobytes()
            image.info["xmp"] = image._labels.xmp()
        return image

    def __getstate__(self) -> list[Any]:
        return [*super().__getstate__(), self._labels]

    def __setstate__(self, state: list[Any]) -> None:
        super().__setstate__(state[:-1])
        self._labels = state[-1]

    def save(self, fp: Any, format: str | None = None, **params: Any) -> None:
        name = os.fsdecode(fp) if isinstance(fp, str | bytes | os.PathLike) else str(getattr(fp, "name", ""))
        kind = (format or Image.registered_extensions().get(Path(name).suffix.lower(), "")).lower()
        image: Image.Image = self
        if kind == "jpeg" and self.mode.endswith("A"):
            _log(NO_ALPHA_IN_JPEG)
            image = self.convert(self.mode.removesuffix("A"))
        if kind in FORMATS:
            texts = {key: self.info[key] for key in ("prompt", KEY) if key in self.info}
            options = self._labels.with_texts(texts).pillow_options(kind, _log)
            if "compress_level" in params or params.get("optimize"):
                options.pop("compress_type", None)
            if kind == "tiff" and params.get("compression"):
                # libtiff, which compresses, cannot write it. The XMP has its gist.
                options["tiffinfo"].pop(IFD.Exif, None)
            params = options | params
        Image.Image.save(image, fp, format, **params)

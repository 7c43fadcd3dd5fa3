"""What a file says beside its pixels, and where each format keeps that."""

import dataclasses
import json
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from PIL import Image
from PIL.ExifTags import Base
from PIL.PngImagePlugin import PngInfo

from ...engine.size import Size
from ..record import KEY, Record
from . import xmp
from .metadata import Metadata
from .photo import Photo

# ComfyUI keeps a WebP's texts as "key:text" in these EXIF tags, and reads them from any. Where the camera's own data
# is in one, private tags are used. ImageDescription would show as the photo's caption.
TEXT_TAGS = (Base.Model, Base.Make, *range(65000, 65500))
JPEG_SEGMENT = 65_500  # bytes, for its EXIF and for its XMP
PNG_KEY_BYTES = 79
PROMPT_LEFT_OUT = "(too long for a JPEG to hold)"  # in its place in the record


@dataclass(frozen=True, eq=False)
class Labels:
    size: Size
    profile: bytes | None
    source: Metadata | None  # of the picture that this is an edit of
    texts: Mapping[str, str]

    @classmethod
    def of(cls, photo: Photo, texts: Mapping[str, str]) -> "Labels":
        return cls(photo.size, photo.colours.profile, photo.metadata, texts)

    def with_texts(self, texts: Mapping[str, str]) -> "Labels":
        return dataclasses.replace(self, texts=texts)

    @property
    def metadata(self) -> Metadata:
        return self.source or Metadata()

    @property
    def record(self) -> Record:
        return json.loads(self.texts.get(KEY, "{}"))

    def pillow_options(self, format: str, warn: Callable[[str], None]) -> dict[str, Any]:
        """For `Image.save`."""
        options: dict[str, Any] = {"icc_profile": self.profile, "dpi": self.metadata.dpi}
        if format == "png":
            # Filtered pixels hold runs but few longer repeats, so run lengths alone are as small as zlib's default.
            options |= {
                "pnginfo": self.png_info(),
                "exif": self.exif(),
                "compress_level": 1,
                "compress_type": zlib.Z_RLE,
            }
        elif format == "tiff":
            options["tiffinfo"] = {**self.exif(), Base.XMLPacket: self.tiff_xmp()}
        elif format == "jpeg":
            options |= {"exif": self._jpeg_exif(warn), "xmp": self._jpeg_xmp(warn)}
        else:
            options |= {"exif": self.exif(self.texts), "xmp": self.xmp()}
        return {name: value for name, value in options.items() if value}

    def exif(self, texts: Mapping[str, str] | None = None) -> Image.Exif:
        exif = self.metadata.exif(own_colours=self.profile is None)
        free = [tag for tag in TEXT_TAGS if tag not in exif]
        for tag, (key, text) in zip(free, (texts or {}).items(), strict=False):
            exif[tag] = f"{key}:{text}"
        return exif

    def xmp(self, more: Mapping[str, str] | None = None) -> bytes:
        properties = {**self.metadata.properties(), **(more or {})}
        return xmp.packet(self.metadata.xmp, properties, composite=self.source is not None)

    def tiff_xmp(self) -> bytes:
        return self.xmp({xmp.TEXTS: json.dumps(dict(self.texts))} if self.texts else None)

    def png_info(self) -> PngInfo:
        info = PngInfo()
        for key, text in self.texts.items():
            info.add_text(key.encode("latin-1", "backslashreplace").replace(b"\0", b"")[:PNG_KEY_BYTES], text)
        if "parameters" not in self.texts and (record := self.record):
            info.add_text("parameters", parameters(record, self.size))
        info.add_itxt("XML:com.adobe.xmp", self.xmp())
        return info

    def _jpeg_exif(self, warn: Callable[[str], None]) -> Image.Exif:
        """With the record alone: ComfyUI opens no graph from a JPEG."""
        if KEY not in self.texts:
            return self.exif()
        exif = self.exif({KEY: self.texts[KEY]})
        if len(exif.tobytes()) <= JPEG_SEGMENT:
            return exif
        warn("The prompt is too long for a JPEG to hold, so its record lacks it. Choose png to keep it.")
        return self.exif({KEY: json.dumps(self.record | {"prompt": PROMPT_LEFT_OUT})})

    def _jpeg_xmp(self, warn: Callable[[str], None]) -> bytes:
        packet = self.xmp()
        if len(packet) <= JPEG_SEGMENT:
            return packet
        warn("The photo's XMP is too long for a JPEG, so only its EXIF and IPTC credits are kept. Choose png or tiff.")
        return xmp.packet(None, self.metadata.properties(), composite=True)


def parameters(record: Record, size: Size) -> str:
    """The settings in AUTOMATIC1111's form, which galleries read."""
    settings = {
        "Steps": record.get("steps"),
        "Sampler": {"euler": "Euler", "lcm": "LCM"}.get(record.get("method", "")),
        "CFG scale": 1,
        "Seed": record.get("seed"),
        "Size": size,
        "Model": record.get("model"),
        "Denoising strength": record.get("denoise") if record.get("denoise") != 1 else None,
        "Version": f"H3 Kiln {record.get('version', '')}".strip(),
    }
    line = ", ".join(f"{name}: {_quoted(str(value))}" for name, value in settings.items() if value is not None)
    text = f"{record.get('prompt') or ''}\n{line}"
    return text.encode(errors="replace").decode().replace("\0", "")  # a prompt may hold what a PNG's text cannot


def _quoted(value: str) -> str:
    return json.dumps(value, ensure_ascii=False) if any(mark in value for mark in ",:\n") else value

"""What a result keeps of its source's description: credits, camera data and dpi, but no position and no thumbnail."""

import contextlib
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Rational

from PIL import Image, TiffTags
from PIL.ExifTags import IFD, Base

from . import xmp

Tags = dict[int, object]
# EXIF's main directory also holds the file's layout, the position and the thumbnail, so only these are kept.
MAIN_TAGS = (
    *(Base.ImageDescription, Base.Make, Base.Model, Base.Software, Base.DateTime, Base.Artist, Base.Copyright),
    *(Base.XPTitle, Base.XPComment, Base.XPAuthor, Base.XPKeywords, Base.XPSubject, Base.Rating),
)
# A maker's note can hold a preview and a position.
DROPPED_CAMERA_TAGS = (Base.MakerNote, Base.ExifImageWidth, Base.ExifImageHeight, IFD.Interop)
LARGEST_TAG = 4096  # bytes. A JPEG's whole EXIF holds 64 kB
# For formats that have no EXIF or IPTC of their own: the XMP property of each tag, IPTC dataset and PNG text.
EXIF_PROPERTIES = {
    Base.Artist: "dc:creator",
    Base.Copyright: "dc:rights",
    Base.ImageDescription: "dc:description",
    Base.Make: "tiff:Make",
    Base.Model: "tiff:Model",
    Base.LensModel: "exifEX:LensModel",
    Base.BodySerialNumber: "exifEX:BodySerialNumber",
    Base.ExposureTime: "exif:ExposureTime",
    Base.FNumber: "exif:FNumber",
    Base.ISOSpeedRatings: "exif:ISOSpeedRatings",
    Base.ExposureBiasValue: "exif:ExposureBiasValue",
    Base.FocalLength: "exif:FocalLength",
    Base.DateTimeOriginal: "exif:DateTimeOriginal",
}
IPTC_PROPERTIES = {
    (2, 5): "dc:title",
    (2, 25): "dc:subject",
    (2, 40): "photoshop:Instructions",
    (2, 80): "dc:creator",
    (2, 105): "photoshop:Headline",
    (2, 110): "photoshop:Credit",
    (2, 115): "photoshop:Source",
    (2, 116): "dc:rights",
    (2, 120): "dc:description",
}
PNG_PROPERTIES = {"Author": "dc:creator", "Copyright": "dc:rights", "Description": "dc:description"}
UNITS_IN_AN_INCH = {2: 1, 3: 2.54}  # by EXIF's ResolutionUnit
_GRAPH_TEXT = re.compile(r"[\w.-]+:[{\[]")  # how ComfyUI and this pack keep a graph or a record in a tag
_WARNING_FILTERS = threading.RLock()  # they are the process's, and two threads would restore each other's
INTEROP_INDEX, ADOBE_RGB = 1, "R03"
# Pillow guesses a tag's type from its value unless it knows the tag, and would write these wrongly.
_CAMERA_TAG_TYPES = {
    TiffTags.ASCII: (Base.LensMake, Base.LensModel, Base.CameraOwnerName),
    TiffTags.UNDEFINED: (Base.UserComment, Base.FileSource, Base.SceneType, Base.ComponentsConfiguration),
    TiffTags.SIGNED_RATIONAL: (Base.ShutterSpeedValue, Base.BrightnessValue, Base.ExposureBiasValue),
}
for _type, _tags in _CAMERA_TAG_TYPES.items():
    for _tag in _tags:
        TiffTags.TAGS_V2_GROUPS[IFD.Exif].setdefault(_tag, TiffTags.TagInfo(_tag, _tag.name, _type, 1))


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Without Pillow's Python warnings about a file, which name neither the file nor a remedy."""
    with _WARNING_FILTERS, warnings.catch_warnings(action="ignore"):
        yield


@dataclass(frozen=True, eq=False)
class Metadata:
    dpi: tuple[float, float] | None = None
    orientation: int = 1  # EXIF's, of the file. The pixels have been turned by it
    main: Tags = field(default_factory=dict)
    camera: Tags = field(default_factory=dict)
    interop: Tags = field(default_factory=dict)  # where a camera's JPEG says that it is in Adobe RGB
    xmp: bytes | None = None  # the kept part
    credits: Mapping[str, str] = field(default_factory=dict)  # from IPTC or a PNG's texts, by XMP property

    @property
    def in_adobe_rgb(self) -> bool:
        return self.interop.get(INTEROP_INDEX) == ADOBE_RGB

    def exif(self, own_colours: bool) -> Image.Exif:
        """`own_colours` says that the picture has no profile, so that the tags about its colours still count."""
        exif = Image.Exif()
        exif.update(self.main)
        camera = dict(self.camera)
        if not own_colours:
            camera.pop(Base.ColorSpace, None)
        elif self.interop:
            camera[IFD.Interop] = self.interop
        if camera:
            exif[IFD.Exif] = camera
        if self.dpi:
            exif.update({Base.XResolution: self.dpi[0], Base.YResolution: self.dpi[1], Base.ResolutionUnit: 2})
        return exif

    def properties(self) -> dict[str, str]:
        """The credits and the main camera data as XMP properties."""
        tags = self.main | self.camera
        found = {name: _as_text(tags[tag]) for tag, name in EXIF_PROPERTIES.items() if tag in tags}
        if taken := found.get("exif:DateTimeOriginal"):
            found["exif:DateTimeOriginal"] = taken.replace(":", "-", 2).replace(" ", "T")
        return {name: text for name, text in (found | dict(self.credits)).items() if text}


@dataclass(frozen=True)
class Description:
    """A file's metadata as its reader found it. Any of it may be damaged."""

    exif: Callable[[], Image.Exif]
    dpi: tuple[float, float] | None = None
    xmp: bytes | str | None = None
    iptc: Callable[[], Mapping[tuple[int, int], bytes | list[bytes]] | None] = dict
    texts: Callable[[], Mapping[str, object]] = dict

    def kept(self, name: str, warn: Callable[[str], None]) -> Metadata:
        """Damage costs only the part that it is in, as it does in a viewer."""

        @contextlib.contextmanager
        def reading(part: str) -> Iterator[None]:
            try:
                with quietly():
                    yield
            except Exception:  # Pillow's readers raise many kinds
                warn(f"The {part} data of {name} is damaged, and the result will not have all of it.")

        tags: Tags = {}
        camera: Tags = {}
        interop: Tags = {}
        with reading("EXIF"):
            exif = self.exif()
            tags = dict(exif)
            camera = dict(exif.get_ifd(IFD.Exif))
            if IFD.Interop in camera:
                interop = dict(exif.get_ifd(IFD.Interop))
        kept_xmp = None
        with reading("XMP"):
            packet = self.xmp or tags.get(Base.XMLPacket)
            if isinstance(packet, str | bytes):
                kept_xmp = xmp.kept_part(packet.encode() if isinstance(packet, str) else packet)
        credits: dict[str, str] = {}
        with reading("text"):
            credits |= {PNG_PROPERTIES[key]: _as_text(text) for key, text in self.texts().items()}
        with reading("IPTC"):
            iptc = self.iptc() or {}
            credits |= {prop: _as_text(iptc[key]) for key, prop in IPTC_PROPERTIES.items() if key in iptc}
        orientation = tags.get(Base.Orientation)
        return Metadata(
            dpi=_checked_dpi(self.dpi) or _checked_dpi(_dpi_of(tags)),
            orientation=orientation if isinstance(orientation, int) and 1 <= orientation <= 8 else 1,
            main=_writable({tag: tags[tag] for tag in MAIN_TAGS if tag in tags}),
            camera=_writable({tag: value for tag, value in camera.items() if tag not in DROPPED_CAMERA_TAGS}),
            interop=_writable(interop),
            xmp=kept_xmp,
            credits=credits,
        )


def credit_texts(image: Image.Image) -> dict[str, object]:
    """A PNG's texts that name its author, rights or subject."""
    return {key: image.info[key] for key in PNG_PROPERTIES if key in image.info}


def _dpi_of(tags: Tags) -> tuple[float, float] | None:
    across = tags.get(Base.XResolution)
    down = tags.get(Base.YResolution, across)
    unit = tags.get(Base.ResolutionUnit, 2)
    if not isinstance(across, Rational) or not isinstance(down, Rational) or unit not in tuple(UNITS_IN_AN_INCH):
        return None
    if not across.denominator or not down.denominator:
        return None
    assert isinstance(unit, int)
    return float(across) * UNITS_IN_AN_INCH[unit], float(down) * UNITS_IN_AN_INCH[unit]


def _checked_dpi(dpi: tuple[float, float] | None) -> tuple[float, float] | None:
    """A PNG counts whole pixels to the metre, which makes 300 dpi 299.9994. A JPEG's dpi has 16 bits."""
    if dpi is None or not all(1 < side < 2**16 - 1 for side in dpi):
        return None
    return round(float(dpi[0]), 2), round(float(dpi[1]), 2)


def _writable(tags: Tags) -> Tags:
    """Those that Pillow can write again. It fails on some cameras' tags."""
    kept = {}
    for tag, value in tags.items():
        if isinstance(value, str) and _GRAPH_TEXT.match(value):
            continue
        with contextlib.suppress(Exception), quietly():
            # Pillow reads a text's bytes as Latin-1, and would write "?" for each that is not ASCII.
            value = value.encode("latin-1") if isinstance(value, str) and not value.isascii() else value
            trial = Image.Exif()
            trial[tag] = value
            if len(trial.tobytes()) <= LARGEST_TAG:
                kept[tag] = value
    return kept


def _as_text(value: object) -> str:
    if isinstance(value, list | tuple):
        return "; ".join(map(_as_text, value))
    if isinstance(value, bytes):
        with contextlib.suppress(UnicodeDecodeError):
            return value.decode().strip("\0 ")
        return value.decode("latin-1").strip("\0 ")  # as older cameras and editors write it
    if isinstance(value, Rational) and not isinstance(value, int):
        return f"{value.numerator}/{value.denominator}"
    return str(value).strip("\0 ")

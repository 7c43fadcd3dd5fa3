"""Picture files in, for every door: PNG and TIFF by libvips, which keeps 16 bits, and the others by Pillow."""

import contextlib
import functools
import io
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, cast

import numpy as np
from PIL import Image, IptcImagePlugin, TiffImagePlugin
from PIL.ExifTags import Base

from ...engine.pictures.references import STRIP_ROWS
from ...engine.size import Size
from ...errors import KilnError, TooLargeError
from . import adobe_rgb, png_labels, vips
from .colour import Colours, Space
from .metadata import Description, credit_texts, quietly
from .photo import Photo, Warn

if TYPE_CHECKING:
    import pyvips

Source = Image.Image | bytes | str | os.PathLike[str] | IO[bytes]

SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".webp", ".avif", ".heic", ".heif", ".hif"),
    *(".tif", ".tiff", ".bmp", ".gif"),
)
MAX_PIXELS = 160_000_000
MAX_SIDE = 65_535
PNG_SIGNATURE = b"\x89PNG"
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
PILLOW_FORMATS = ("JPEG", "WEBP", "AVIF", "HEIF", "BMP", "GIF")
HEAD_BYTES = 2**16
# By a TIFF's PhotometricInterpretation and Compression. libvips misreads YCbCr and 8-bit Lab, and lacks Zstandard.
YCBCR, LAB, ZSTANDARD = 6, 8, 50000
UNSPECIFIED_CHANNEL = 0  # in ExtraSamples, as Photoshop marks a saved selection
_SPACES: dict[str, Space] = {"b-w": "L", "grey16": "L", "srgb": "RGB", "rgb16": "RGB", "cmyk": "CMYK"}
_ANIMATED = "{} has several frames or pages, as an animated picture has, and only the first is used."
_BAD_PROFILE = "The colour profile of {} is damaged or cannot be used, so its colours are read as sRGB."


@dataclass(frozen=True, eq=False)
class _Stored:
    """A file's content before it is turned upright and checked."""

    pixels: np.ndarray
    colours: Colours
    description: Description


def held(source: Source) -> Source:
    """An open file becomes its bytes, so that it can be read more than once."""
    if isinstance(source, Image.Image | bytes | str | os.PathLike) or not hasattr(source, "read"):
        return source
    if source.seekable():
        source.seek(0)
    return source.read()


def count_pixels(source: Source, name: str, limit: int = MAX_PIXELS) -> int:
    """From the header alone. A picture past the limits is refused."""
    with _opened(held(source), name) as (image, _):
        return _checked_size(image, name, limit).area


def read(source: Source, name: str, warn: Warn, limit: int = MAX_PIXELS) -> Photo:
    """Upright, in its own depth and colours. `name` is what messages call it."""
    with _opened(held(source), name) as (image, file):
        _checked_size(image, name, limit)
        stored = (
            _from_pillow(image, name, warn) if isinstance(image, Image.Image) else _from_vips(image, file, name, warn)
        )
        metadata = stored.description.kept(name, warn)
    colours = stored.colours
    if colours.space == "RGB" and colours.profile is None and metadata.in_adobe_rgb:
        colours = Colours("RGB", adobe_rgb.profile())
    if not colours.readable:
        warn(_BAD_PROFILE.format(name))
        colours = Colours(colours.space)
    return Photo(upright(stored.pixels, metadata.orientation), colours, metadata)


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """A view of [height, width, ...] as EXIF's orientation says that it is to be shown."""
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return pixels


@contextlib.contextmanager
def _opened(source: Source, name: str) -> Iterator[tuple["Image.Image | pyvips.Image", IO[bytes]]]:
    """The picture with only its header read, and its file. Whatever fails meanwhile becomes a KilnError."""
    if not isinstance(source, Image.Image | bytes | str | os.PathLike):
        raise KilnError(f"{name} is a {type(source).__name__}. Give a Pillow image, a path, or a file's bytes.")
    try:
        if isinstance(source, Image.Image):
            yield source, io.BytesIO()
            return
        with io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as file:
            yield _header(source, file), file
    except KilnError:
        raise
    except Image.DecompressionBombError as error:
        raise TooLargeError(f"{name} has more than {MAX_PIXELS:,} pixels, the limit. Shrink it.") from error
    except Image.UnidentifiedImageError as error:
        raise KilnError(f"{name} is not a PNG, JPEG, WebP, AVIF, HEIC, TIFF, BMP or GIF file. Convert it.") from error
    except ImportError:
        raise
    except Exception as error:  # the readers raise many kinds
        if isinstance(error, OSError) and error.errno:
            raise KilnError(f"{name} cannot be read ({error}). Check the path.") from error
        reason = " ".join(str(error).split())
        raise KilnError(f"{name} is damaged or cut short ({reason:.200}). Save it again.") from error


def _header(source: bytes | str | os.PathLike[str], file: IO[bytes]) -> "Image.Image | pyvips.Image":
    signature = file.read(4)
    file.seek(0)
    if signature != PNG_SIGNATURE and signature not in TIFF_SIGNATURES:
        with quietly():
            return Image.open(file, formats=_pillow_formats())
    if signature in TIFF_SIGNATURES and _needs_pillow(file):
        file.seek(0)
        return TiffImagePlugin.TiffImageFile(file)
    file.seek(0)
    library = vips.library()
    # By a source, because libvips would read the brackets of a name such as "a[1].png" as options.
    if isinstance(source, bytes):
        data = library.Source.new_from_memory(source)
    else:
        data = library.Source.new_from_file(os.fspath(source))
    if signature == PNG_SIGNATURE:
        return library.Image.pngload_source(data, access="sequential", fail_on="error")
    # libvips' own limit of 50 MB would refuse Photoshop's layers. The pixels are counted before they are decoded.
    return library.Image.tiffload_source(data, access="sequential", fail_on="error", unlimited=True)


def _needs_pillow(tiff: IO[bytes]) -> bool:
    colours = _first_value(tiff, Base.PhotometricInterpretation)
    unusual = colours in (YCBCR, LAB) or _first_value(tiff, Base.Compression) == ZSTANDARD
    return unusual and _first_value(tiff, Base.BitsPerSample) == 8


def _first_value(tiff: IO[bytes], tag: int) -> object:
    """None if the tag is not there. Damaged tags are reported when the credits are read."""
    with contextlib.suppress(Exception), quietly():  # Pillow's reader raises many kinds
        return np.ravel(tiff_tags(tiff)[tag])[0]
    return None


@functools.cache
def _pillow_formats() -> list[str]:
    from pillow_heif import register_heif_opener

    register_heif_opener()
    Image.init()
    return [name for name in PILLOW_FORMATS if name in Image.OPEN]


def _checked_size(image: "Image.Image | pyvips.Image", name: str, limit: int) -> Size:
    size = Size(image.width, image.height)
    if size.area > limit:
        raise TooLargeError(f"{name} is {size}, above {limit:,} pixels. Shrink it.")
    if max(size) > MAX_SIDE:
        raise TooLargeError(f"{name} is {size}, and a side is at most {MAX_SIDE:,}. Crop it.")
    return size


def _unknown_range(name: str) -> KilnError:
    return KilnError(f"{name} holds floats or wide integers, whose range cannot be told. Convert it to 8 or 16 bits.")


def _from_pillow(image: Image.Image, name: str, warn: Warn) -> _Stored:
    # A phone's MPO is one photo, with a depth or gain map as its second frame.
    if getattr(image, "is_animated", False) and image.format != "MPO":
        warn(_ANIMATED.format(name))
    if image.mode == "F":
        raise _unknown_range(name)
    image.load()
    info = image.info
    description = Description(
        exif=image.getexif,
        dpi=info.get("dpi"),
        xmp=info.get("xmp"),
        iptc=lambda: IptcImagePlugin.getiptcinfo(image),  # type: ignore[arg-type]
        texts=lambda: credit_texts(image),
    )
    profile = info.get("icc_profile") or None
    if image.mode == "LAB":  # Pillow converts it to sRGB
        profile = None
    if image.mode.split(";")[0] == "I":
        return _Stored(_deep_grey(image), Colours("L", profile), description)
    spaces: dict[str, Space] = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}
    space = spaces.get(image.mode, "RGB")
    mode = f"{space}A" if image.has_transparency_data else space
    pixels = np.empty((image.height, image.width, len(mode)), np.uint8)
    for top in range(0, image.height, STRIP_ROWS):  # in one piece, Pillow would make two more copies
        strip = image.crop((0, top, image.width, min(top + STRIP_ROWS, image.height)))
        pixels[top : top + STRIP_ROWS] = np.atleast_3d(np.asarray(strip.convert(mode)))
    return _Stored(pixels, Colours(space, profile), description)


def _deep_grey(image: Image.Image) -> np.ndarray:
    """Pillow's own conversion would clip it to white."""
    values = np.asarray(image).clip(0, 65535).astype(np.uint16)
    clear = image.info.get("transparency")
    if clear is None:
        return values[..., None]
    return np.dstack([values, np.where(values == clear, 0, 65535).astype(np.uint16)])


def _from_vips(image: "pyvips.Image", file: IO[bytes], name: str, warn: Warn) -> _Stored:
    fields = image.get_fields()
    profile = image.get("icc-profile-data") if "icc-profile-data" in fields else None
    # libvips passes over an animation and a profile that it cannot read, and does not say so.
    head = file.read(HEAD_BYTES).partition(b"IDAT")[0]
    is_png = head.startswith(PNG_SIGNATURE)
    if b"\0\0\0\x08acTL" in head if is_png else image.get_n_pages() > 1:
        warn(_ANIMATED.format(name))
    if is_png and b"iCCP" in head and not profile:
        warn(_BAD_PROFILE.format(name))
    if is_png and not profile and png_labels.states_other_colours(file):
        warn(f"{name} names a gamma or colour space without a profile, and is read as sRGB. Embed a profile in it.")
    description = png_labels.description(image, file) if is_png else _tiff_description(image, file)

    if image.interpretation in ("lab", "labq", "labs"):
        image = image.colourspace("rgb16")
        profile = None
    if image.format not in ("uchar", "ushort"):
        raise _unknown_range(name)
    colours = Colours(_SPACES.get(image.interpretation, "RGB" if image.bands >= 3 else "L"), profile)
    if not is_png and _first_value(file, Base.ExtraSamples) == UNSPECIFIED_CHANNEL:
        warn(f"{name} has extra channels, such as saved selections. The result will not have them.")
        image = image.extract_band(0, n=colours.channels)
    if image.bands > colours.channels + 1:
        warn(
            f"{name} has several extra channels. The first is taken as alpha, and the result will not have the others."
        )
        image = image.extract_band(0, n=colours.channels + 1)
    return _Stored(vips.array(image), colours, description)


def tiff_tags(file: IO[bytes]) -> Image.Exif:
    """Those of a TIFF's first page, whatever its depth. The file must stay open while they are read."""
    file.seek(0)
    tags = Image.Exif()
    tags.bigtiff = b"+" in file.read(4)
    file.seek(0)
    header = file.read(16 if tags.bigtiff else 8)
    directory = TiffImagePlugin.ImageFileDirectory_v2(header)
    tags.endian = "<" if header.startswith(b"II") else ">"
    tags.load_from_fp(file, directory.next)
    return tags


def _tiff_description(image: "pyvips.Image", file: IO[bytes]) -> Description:
    def iptc() -> dict[tuple[int, int], bytes | list[bytes]] | None:
        if "iptc-data" not in image.get_fields():
            return None
        file.seek(0)
        return cast(dict, IptcImagePlugin.getiptcinfo(TiffImagePlugin.TiffImageFile(file)))

    return Description(functools.partial(tiff_tags, file), iptc=iptc)

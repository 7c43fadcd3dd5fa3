"""libvips, for what Pillow cannot do: colour at 16 bits."""

import functools
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import pyvips

MILLIMETRES_IN_AN_INCH = 25.4  # its resolutions are to the millimetre
_INTERPRETATIONS = {
    ("L", 1): "b-w",
    ("L", 2): "grey16",
    ("RGB", 1): "srgb",
    ("RGB", 2): "rgb16",
    ("CMYK", 1): "cmyk",
    ("CMYK", 2): "cmyk",
}  # by colour space and bytes a value


@functools.cache
def library() -> ModuleType:
    """Imported on first use, so that the nodes register even where it is broken."""
    import pyvips

    pyvips.cache_set_max(0)  # its cache would keep the last hundred pictures in memory
    return pyvips


def image(pixels: np.ndarray, space: str, **blobs: bytes | None) -> "pyvips.Image":
    """Shares the memory of `pixels`, [height, width, channels]. `blobs` are metadata, such as icc_profile_data."""
    pixels = np.ascontiguousarray(pixels)
    height, width, channels = pixels.shape
    kind = "uchar" if pixels.itemsize == 1 else "ushort"
    shared = library().Image.new_from_memory(pixels.data, width, height, channels, kind)
    return with_blobs(shared.copy(interpretation=_INTERPRETATIONS[space, pixels.itemsize]), **blobs)


def with_blobs(source: "pyvips.Image", **blobs: bytes | None) -> "pyvips.Image":
    copy = source.copy()
    for name, blob in blobs.items():
        if blob:
            copy.set_type(library().GValue.blob_type, name.replace("_", "-"), blob)
    return copy


def array(source: "pyvips.Image") -> np.ndarray:
    """[height, width, channels], from an image of 8 or 16 bits."""
    kind = np.uint8 if source.format == "uchar" else np.uint16
    return np.frombuffer(source.write_to_memory(), kind).reshape(source.height, source.width, source.bands)

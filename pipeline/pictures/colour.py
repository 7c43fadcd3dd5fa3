"""Between a file's own colours and the 8-bit sRGB that the model works in."""

import functools
import io
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from PIL import Image

from . import vips

Space = Literal["L", "RGB", "CMYK"]  # as Pillow names them, a letter for each channel
# As photo editors convert. The perceptual tables of a printer's profile would not bring a colour back as it was.
INTENT = {"intent": "relative", "black_point_compensation": True}
SRGB_TOLERANCE = 3  # of 255, by which the usual sRGB profiles differ


def eight_bits(values: np.ndarray) -> np.ndarray:
    """The high byte, as Pillow reads a file of 16 bits."""
    return values if values.dtype == np.uint8 else (values >> 8).astype(np.uint8)


def at_depth(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """From uint8."""
    return values if dtype == np.uint8 else values.astype(np.uint16) * 257


@dataclass(frozen=True)
class Colours:
    """What a picture's values mean. Without a profile they are sRGB, its greys, or plain inks."""

    space: Space = "RGB"
    profile: bytes | None = None

    @property
    def channels(self) -> int:
        return len(self.space)

    @property
    def readable(self) -> bool:
        """Whether the profile is sound, and is for this colour space."""
        return self.profile is None or _converts(self.profile, self.space, inwards=True)

    @cached_property
    def writable(self) -> bool:
        """Whether sRGB can be converted to these colours. A scanner's profile goes only the other way."""
        if self.profile is None:
            return self.space != "CMYK"
        return _converts(self.profile, self.space, inwards=False)

    @cached_property
    def managed(self) -> bool:
        """False for a profile that leaves a spread of colours alone: it is sRGB, and converting would only round."""
        if self.profile is None:
            return False
        levels = np.linspace(0, 255, 9).astype(np.uint8)
        probe = np.stack(np.meshgrid(*[levels] * self.channels), -1).reshape(9, -1, self.channels)
        difference = self._by_profile(probe).astype(int) - self._plainly(probe)
        return bool(np.abs(difference).max() > SRGB_TOLERANCE)

    def to_srgb(self, values: np.ndarray) -> np.ndarray:
        """[height, width, 3] uint8 from [height, width, channels] of 8 or 16 bits."""
        return self._by_profile(values) if self.managed else self._plainly(values)

    def from_srgb(self, srgb: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """The other way, where that is `writable`."""
        if self.managed:
            neutral = vips.image(srgb, "RGB").icc_import(input_profile="srgb", pcs="xyz", **INTENT)
            aimed = vips.with_blobs(neutral, icc_profile_data=self.profile)
            return vips.array(aimed.icc_export(pcs="xyz", depth=8 * dtype.itemsize, **INTENT))
        if self.space == "L":
            srgb = np.asarray(Image.fromarray(srgb).convert("L"))[..., None]
        return at_depth(srgb, dtype)

    def _by_profile(self, values: np.ndarray) -> np.ndarray:
        tagged = vips.image(values, self.space, icc_profile_data=self.profile)
        if values.dtype == np.uint8:
            return vips.array(tagged.icc_transform("srgb", embedded=True, **INTENT))
        # In two steps: at 16 bits a single one is interpolated across the edge of sRGB, and is up to 14 levels off.
        neutral = tagged.icc_import(embedded=True, pcs="xyz", **INTENT)
        return vips.array(neutral.icc_export(output_profile="srgb", pcs="xyz", **INTENT))

    def _plainly(self, values: np.ndarray) -> np.ndarray:
        values = eight_bits(values)
        if self.space == "RGB":
            return values
        height, width, _ = values.shape
        return np.asarray(Image.frombytes(self.space, (width, height), values.tobytes()).convert("RGB"))


@functools.cache
def srgb() -> Colours:
    """With a profile of 480 bytes that is the same at every run, which Pillow's own is not."""
    return Colours("RGB", bytes(vips.library().Operation.call("profile_load", "srgb")))


def _converts(profile: bytes, space: Space, inwards: bool) -> bool:
    """Pillow is asked, because libvips puts another profile in place of a bad one and does not say so."""
    from PIL import ImageCms

    try:
        own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        standard = ImageCms.createProfile("sRGB")
        if inwards:
            ImageCms.buildTransform(own, standard, space, "RGB")
        else:
            ImageCms.buildTransform(standard, own, "RGB", space)
    except (OSError, ValueError, ImageCms.PyCMSError):
        return False
    return True

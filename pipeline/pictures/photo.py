"""A picture as its file holds it, and how an edit in sRGB is written into it."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from ...engine.pictures.cutouts import Box
from ...engine.pictures.masks import FAINTEST_LEVEL
from ...engine.pictures.sizes import MULTIPLE, same_shape
from ...engine.size import Size
from . import colour
from .colour import Colours
from .metadata import Metadata

Warn = Callable[[str], None]
STRIP_PIXELS = 2_000_000  # colours are converted in strips of this many, so that the working memory stays small
# What sRGB at 8 bits cannot hold of a pixel fades out as the edit moves it by up to this many levels. Otherwise a
# wide-gamut colour would jump where a soft mask begins.
FADE_LEVELS = 48
# An edit of a grey picture is in colour if this share of the changed pixels has channels this many levels apart.
COLOURED_SHARE = 0.01
COLOURED_LEVELS = 24
HIDDEN = "Most of the edit lies where the photo is transparent, and stays hidden there."


class Patch(NamedTuple):
    """New pixels for a part of a photo."""

    box: Box
    srgb: np.ndarray  # [height, width, 3] uint8


@dataclass(frozen=True, eq=False)
class Photo:
    pixels: np.ndarray  # [height, width, channels], uint8 or uint16, upright. Alpha is last, if there is any
    colours: Colours
    metadata: Metadata | None = None  # None if it comes from no file

    @classmethod
    def of(cls, picture: np.ndarray | torch.Tensor | Image.Image, metadata: Metadata | None = None) -> "Photo":
        """From 8-bit grey or sRGB, with or without alpha."""
        pixels = np.atleast_3d(np.asarray(picture))
        return cls(pixels, colour.srgb() if pixels.shape[2] >= 3 else Colours("L"), metadata)

    @property
    def size(self) -> Size:
        return Size(self.pixels.shape[1], self.pixels.shape[0])

    @property
    def alpha(self) -> np.ndarray | None:
        return self.pixels[..., -1] if self.pixels.shape[2] > self.colours.channels else None

    @property
    def transparent(self) -> bool:
        return self.alpha is not None and bool(self.alpha.min() < np.iinfo(self.pixels.dtype).max)

    def srgb(self, box: Box | None = None) -> np.ndarray:
        """What the model sees of it, or of that part: a new [height, width, 3] uint8, without alpha."""
        box = box or Box.whole(self.size)
        values = self.pixels[box.index][..., : self.colours.channels]
        view = np.empty((*box.size.shape, 3), np.uint8)
        for rows in _strips(box.size):
            view[rows] = self.colours.to_srgb(values[rows])
        return view

    def in_srgb(self) -> "Photo":
        """At its own depth, and with its alpha."""
        if self.colours.space == "L" and not self.colours.managed:
            pixels = self.pixels[..., :1].repeat(3, axis=2)
        else:
            pixels = colour.at_depth(self.srgb(), self.pixels.dtype)
        if self.alpha is not None:
            pixels = np.dstack([pixels, self.alpha])
        return Photo(pixels, colour.srgb(), self.metadata)

    def without_alpha(self) -> "Photo":
        return dataclasses.replace(self, pixels=self.pixels[..., : self.colours.channels])

    def to_be_filled(self, mask: np.ndarray) -> "Photo":
        """Opaque if the mask, [height, width], covers all of its transparency: an erased area or an empty border."""
        if self.alpha is None or not self.transparent or mask.shape != self.alpha.shape:
            return self
        erased = colour.eight_bits(self.alpha) <= 255 - FAINTEST_LEVEL
        return self.without_alpha() if mask[erased].all() else self

    def hides(self, changed: np.ndarray) -> bool:
        """Whether most of the pixels that change, where `changed` is not 0, are fully transparent."""
        if self.alpha is None:
            return False
        hidden = np.count_nonzero(changed[self.alpha == 0])
        return bool(2 * hidden > np.count_nonzero(changed))

    def in_eight_bits(self) -> "Photo":
        return dataclasses.replace(self, pixels=colour.eight_bits(self.pixels))

    def resized(self, size: Size) -> "Photo":
        if size == self.size:
            return self
        planes = [_resized_plane(plane, size) for plane in np.moveaxis(self.pixels, 2, 0)]
        return dataclasses.replace(self, pixels=np.dstack(planes))

    def obstacle(self, patches: Sequence[Patch]) -> str | None:
        """Why its own colours cannot take these patches, in which case `retouched` gives sRGB."""
        if not self.colours.writable:
            lack = (
                "has no colour profile" if self.colours.profile is None else "has a profile that only converts one way"
            )
            return f"The {self.colours.space} photo {lack}, so the result is in sRGB."
        if self.colours.space == "L" and any(_is_coloured(patch.srgb, self.srgb(patch.box)) for patch in patches):
            return "The photo is grey and the edit is in colour, so the result is in sRGB."
        return None

    def retouched(self, patches: Sequence[Patch]) -> "Photo":
        """A copy with the patches in its own depth and colours. A pixel that equals its `srgb` keeps its bits."""
        base = self.in_srgb() if self.obstacle(patches) else self
        pixels = base.pixels.copy()
        for box, edited in patches:
            values = pixels[box.index][..., : base.colours.channels]
            for rows in _strips(box.size):
                _write_changes(values[rows], edited[rows], base.colours)
        return dataclasses.replace(base, pixels=pixels)

    def holding(self, picture: "Photo", warn: Warn) -> "Photo":
        """`retouched` with a whole new picture, which may be larger or smaller, and may bring its own alpha."""
        if not same_shape(picture.size, self.size, _rounding(picture.size, self.size)):
            warn(
                f"The picture is {picture.size}, another shape than the {self.size} photo, so it keeps only the "
                "photo's credits, and is in sRGB."
            )
            return dataclasses.replace(picture, metadata=self.metadata)
        base = self.resized(picture.size)
        patches = [Patch(Box.whole(picture.size), picture.srgb())]
        if obstacle := base.obstacle(patches):
            warn(obstacle)
        result = base.retouched(patches)
        if picture.alpha is None:
            if base is self and self.transparent and self.hides((patches[0].srgb != self.srgb()).any(axis=2)):
                warn(f"{HIDDEN} To see it, save without photo.")
            return result
        alpha = colour.at_depth(picture.alpha, result.pixels.dtype)
        return dataclasses.replace(result, pixels=np.dstack([result.without_alpha().pixels, alpha]))


def _rounding(one: Size, other: Size) -> int:
    """A canvas is rounded to whole tokens, but for a small picture that much would be another shape."""
    return max(1, min(MULTIPLE // 2, min(*one, *other) // 100))


def _strips(size: Size) -> Iterator[slice]:
    height = max(1, STRIP_PIXELS // size.width)
    return (slice(top, top + height) for top in range(0, size.height, height))


def _write_changes(values: np.ndarray, edited: np.ndarray, colours: Colours) -> None:
    """Changes `values`, in the photo's own colours, where `edited` differs from them in sRGB."""
    seen = colours.to_srgb(values)
    changed = (seen != edited).any(axis=2)
    if not changed.any():
        return
    # The changed pixels alone, as a picture of one row.
    own = values[changed][None]
    before = seen[changed][None]
    after = edited[changed][None]
    lost = own.astype(np.float32) - colours.from_srgb(before, own.dtype)
    moved = np.abs(after.astype(np.float32) - before).max(axis=2, keepdims=True)
    kept = np.clip(1 - moved / FADE_LEVELS, 0, 1)
    new = colours.from_srgb(after, own.dtype) + lost * kept
    values[changed] = new[0].round().clip(0, np.iinfo(own.dtype).max)


def _is_coloured(edited: np.ndarray, before: np.ndarray) -> bool:
    changed = edited[(edited != before).any(axis=2)]
    coloured = np.count_nonzero(np.ptp(changed, axis=1) > COLOURED_LEVELS)
    return bool(coloured > COLOURED_SHARE * len(changed))


def _resized_plane(plane: np.ndarray, size: Size) -> np.ndarray:
    values = plane if plane.dtype == np.uint8 else plane.astype(np.float32)
    resized = np.asarray(Image.fromarray(values).resize(size, Image.Resampling.LANCZOS))
    return resized if plane.dtype == np.uint8 else resized.round().clip(0, 65535).astype(np.uint16)

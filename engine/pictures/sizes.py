"""The limits on a canvas, and a width and height from an aspect ratio and an area."""

import math

from ...errors import KilnError
from ..size import Size

# As in ComfyUI's own nodes, and what makes 16 MP come out as MiniMax's sizes (4096x4096, 4736x3552, ...).
MEGAPIXEL = 1024 * 1024
MAX_MEGAPIXELS = 100  # of a canvas whose size was typed in
FOLLOWED_MEGAPIXELS = 24  # of a canvas that takes its size from a picture
MAX_RATIO = 8
MULTIPLE = 32
RATIOS = {
    f"{width}:{height}": Size(width, height)
    for width, height in ((1, 1), (4, 3), (3, 4), (3, 2), (2, 3), (16, 9), (9, 16), (21, 9), (9, 21), (5, 4), (4, 5))
}


def too_thin(size: Size) -> bool:
    return max(size) > MAX_RATIO * min(size)


def fits_canvas(size: Size) -> bool:
    """Whether a canvas can follow a picture of this size as it is."""
    return size.area <= FOLLOWED_MEGAPIXELS * MEGAPIXEL and not too_thin(size)


def same_shape(one: Size, other: Size, rounding: int = 1) -> bool:
    """Whether `one` is `other` at some scale, if each side of the smaller was rounded to that many pixels."""
    skew = abs(one.width * other.height - one.height * other.width)
    return skew <= rounding * max(sum(one), sum(other))


def size_for(shape: Size, megapixels: float) -> Size:
    """The canvas nearest to `megapixels` with the proportions of `shape`."""
    if not 0 < megapixels <= MAX_MEGAPIXELS:
        raise KilnError(f"megapixels is {megapixels}. Choose more than 0 and at most {MAX_MEGAPIXELS}.")
    if min(shape) <= 0 or too_thin(shape):
        raise KilnError(f"{shape} is thinner than a canvas may be ({MAX_RATIO}:1). Crop or pad the picture.")
    scale = math.sqrt(megapixels * MEGAPIXEL / shape.area)
    # Rounding may carry a size that lies at the limit past it.
    while (size := _rounded(shape, scale)).area > MAX_MEGAPIXELS * MEGAPIXEL:
        scale *= 0.999
    return size


def _rounded(shape: Size, scale: float) -> Size:
    """`shape` times `scale` in whole tokens, and no thinner than a canvas may be."""
    short, long = (max(1, round(side * scale / MULTIPLE)) for side in sorted(shape))
    long = min(long, MAX_RATIO * short)
    tokens = Size(long, short) if shape.width >= shape.height else Size(short, long)
    return tokens.times(MULTIPLE)

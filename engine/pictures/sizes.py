"""A width and height from an aspect ratio and an area."""

import math

from ...errors import KilnError

# As in ComfyUI's own nodes, and what makes 16 MP come out as the makers' sizes (4096x4096, 4736x3552, ...).
MEGAPIXEL = 1024 * 1024
MAX_MEGAPIXELS = 24
MAX_RATIO = 8
MULTIPLE = 32
RATIOS = {
    f"{width}:{height}": (width, height)
    for width, height in ((1, 1), (4, 3), (3, 4), (3, 2), (2, 3), (16, 9), (9, 16), (21, 9), (9, 21), (5, 4), (4, 5))
}


def size_for(shape: tuple[int, int], megapixels: float) -> tuple[int, int]:
    """The canvas nearest to `megapixels` with the proportions of `shape`, a (width, height) at any scale."""
    width, height = shape
    if not 0 < megapixels <= MAX_MEGAPIXELS:
        raise KilnError(f"megapixels is {megapixels}. Choose more than 0 and at most {MAX_MEGAPIXELS}.")
    if min(shape) <= 0 or max(shape) > MAX_RATIO * min(shape):
        raise KilnError(f"{width}x{height} is thinner than a canvas may be ({MAX_RATIO}:1). Crop or pad the picture.")
    scale = math.sqrt(megapixels * MEGAPIXEL / (width * height)) / MULTIPLE
    long, short = (max(1, round(side * scale)) for side in sorted(shape, reverse=True))
    # Rounding may carry a size that lies at a limit past it.
    long = min(long, MAX_RATIO * short)
    while long * short * MULTIPLE**2 > MAX_MEGAPIXELS * MEGAPIXEL:
        scale *= 0.999
        short = round(min(shape) * scale)
        long = min(round(max(shape) * scale), MAX_RATIO * short)
    return (long * MULTIPLE, short * MULTIPLE) if width >= height else (short * MULTIPLE, long * MULTIPLE)

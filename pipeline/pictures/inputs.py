"""A request's pictures and mask, decoded and checked against each other."""

import numpy as np
from PIL import Image, ImageChops

from ...engine.pictures.masks import FAINTEST
from ...engine.pictures.references import Picture
from ...errors import KilnError, TooLargeError
from ..request import MASK, MAX_TOTAL_PIXELS, START, Request
from . import images


def decode_pictures(request: Request, warn: images.Warn) -> Request:
    """The same request with Pillow images: RGB pictures, and a mask whose alpha has their size."""
    sources = request.sources
    if (total := sum(images.count_pixels(source, name) for name, source in sources.items())) > MAX_TOTAL_PIXELS:
        raise TooLargeError(f"The pictures have {total:,} pixels in all, above {MAX_TOTAL_PIXELS:,}. Shrink them.")
    decoded = {name: images.decode(source, name, warn) for name, source in sources.items()}
    mask = decoded.pop(MASK, None)
    decoded = {name: opaque(image, name, warn) for name, image in decoded.items()}
    followed = START if START in decoded else "Picture 1"
    picture = decoded.get(followed)
    if mask:
        assert picture
        mask = _as_alpha(mask, picture.size, followed)
        if (request.width or request.height) and not _same_shape(size := request.size(picture.size), picture.size):
            warn(
                f"A masked edit keeps its picture's shape, so the result is {picture.width}x{picture.height} and not "
                f"{size[0]}x{size[1]}. Leave the size out, or keep the proportions."
            )
            request = request.replace(width=0, height=0)
    if mask and followed != START:
        if request.width or request.height:
            size = request.size(decoded[followed].size)
            picture, mask = (
                decoded[followed].resize(size, Image.Resampling.LANCZOS),
                mask.resize(size, Image.Resampling.BOX),
            )
        # The Sampler follows the cut-out, and the result is as large as the picture.
        return request.with_sources(decoded | {followed: picture, MASK: mask}).replace(width=0, height=0)
    request.size(picture.size if picture else None)
    return request.with_sources(decoded | {MASK: mask})


def opaque(image: Image.Image, name: str, warn: images.Warn) -> Image.Image:
    if Picture(image).transparent:
        warn(f"{name} has transparency. The model sees the colours beneath it, not alpha.")
    return image if image.mode == "RGB" else image.convert("RGB")


def _as_alpha(mask: Image.Image, size: tuple[int, int], name: str) -> Image.Image:
    """Transparent where the picture may change. A mask with no transparency is white there."""
    if mask.size != size:
        raise KilnError(
            f"The mask is {mask.width}x{mask.height} and {name.replace('The', 'the')} is {size[0]}x{size[1]}. Make "
            "them equal."
        )
    if mask.mode == "RGBA" and np.asarray(mask.getchannel("A")).min() < 255 * (1 - FAINTEST):
        return mask
    grey = mask.convert("L")
    coloured = np.asarray(ImageChops.difference(mask.convert("RGB"), grey.convert("RGB"))).max() > 64
    if coloured or np.asarray(grey).max() <= 255 * FAINTEST:
        raise KilnError(
            f"The mask has no transparent pixels, and is {'in colour' if coloured else 'all black'}. Erase the area to "
            "change and save it as a PNG with alpha, or paint it white on black."
        )
    return Image.merge("RGBA", [*Image.new("RGB", size).split(), ImageChops.invert(grey)])


def _same_shape(one: tuple[int, int], other: tuple[int, int]) -> bool:
    return abs(one[0] * other[1] - one[1] * other[0]) <= sum(other)

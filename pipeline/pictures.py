"""A request's pictures and mask, decoded and checked against each other."""

from PIL import Image

from ..engine.pictures.references import Picture
from ..errors import KilnError, TooLargeError
from . import images
from .request import MASK, MAX_TOTAL_PIXELS, START, Request


def decode_pictures(request: Request, warn: images.Warn) -> Request:
    """The same request with Pillow images: RGB pictures, and a mask whose alpha has their size."""
    sources = request.sources
    if (total := sum(images.count_pixels(source, name) for name, source in sources.items())) > MAX_TOTAL_PIXELS:
        raise TooLargeError(f"The pictures have {total:,} pixels in all, above {MAX_TOTAL_PIXELS:,}. Shrink them.")
    decoded = {name: images.decode(source, name, warn) for name, source in sources.items()}
    mask = decoded.pop(MASK, None)
    decoded = {name: _opaque(image, name, warn) for name, image in decoded.items()}
    followed = START if START in decoded else "Picture 1"
    picture = decoded.get(followed)
    if mask:
        assert picture
        _check_mask(mask, picture.size, followed)
    if mask and followed != START:
        if request.width or request.height:
            picture, mask = _at_size(decoded[followed], mask, request.size(decoded[followed].size))
        # The Sampler follows the cut-out, and the result is as large as the picture.
        return request.with_sources(decoded | {followed: picture, MASK: mask}).replace(width=0, height=0)
    try:
        request.size(picture.size if picture else None)
    except KilnError as error:
        raise KilnError(f"The size follows {followed.replace('The', 'the')} unless you give one. {error}") from error
    return request.with_sources(decoded | {MASK: mask})


def _opaque(image: Image.Image, name: str, warn: images.Warn) -> Image.Image:
    if Picture(image).transparent:
        warn(f"{name} has transparency. The model sees the colours beneath it, not alpha.")
    return image if image.mode == "RGB" else image.convert("RGB")


def _check_mask(mask: Image.Image, size: tuple[int, int], name: str) -> None:
    if mask.size != size:
        raise KilnError(
            f"The mask is {mask.width}x{mask.height} and {name.replace('The', 'the')} is {size[0]}x{size[1]}. Make "
            "them equal."
        )
    if not Picture(mask).transparent:
        raise KilnError(
            "The mask has no transparent pixels. Erase the area to change, and save it as a PNG with alpha."
        )


def _at_size(picture: Image.Image, mask: Image.Image, size: tuple[int, int]) -> tuple[Image.Image, Image.Image]:
    if abs(size[0] * picture.height - size[1] * picture.width) > picture.width + picture.height:
        raise KilnError(
            f"A masked edit keeps the shape of Picture 1, {picture.width}x{picture.height}, and {size[0]}x{size[1]} "
            "is another. Leave the size out, or keep the proportions."
        )
    return picture.resize(size, Image.Resampling.LANCZOS), mask.resize(size, Image.Resampling.BOX)

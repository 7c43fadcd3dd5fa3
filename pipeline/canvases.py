"""How large a picture may be, and the canvas that it is generated on."""

from ..engine.pictures.sizes import FOLLOWED_MEGAPIXELS, MAX_MEGAPIXELS, MAX_RATIO, MEGAPIXEL, size_for, too_thin
from ..engine.size import Size
from ..errors import KilnError

MAX_TILED_MEGAPIXELS = 256
# MiniMax gives the model's range as 4 to 20 MP, and its best as 16.
BEST_MEGAPIXELS, INTENDED_MEGAPIXELS = 16, 20


def megapixels(size: Size) -> float:
    return size.area / MEGAPIXEL


def check_typed(size: Size, tiled: bool = False) -> None:
    """Refuses a size that is to be generated as it stands."""
    limit = MAX_TILED_MEGAPIXELS if tiled else MAX_MEGAPIXELS
    if megapixels(size) > limit:
        remedy = "Lower the width and height" if tiled else "Lower the width and height, or refine it with tile_size"
        raise KilnError(f"{_too_large(size, limit)} {remedy}.")
    if too_thin(size):
        raise KilnError(f"{size} is thinner than {MAX_RATIO}:1, a canvas's limit. Bring width and height closer.")


def check_followed(size: Size) -> None:
    """Refuses a picture's size as the result's."""
    why = "The size follows the picture unless you give one."
    if megapixels(size) > MAX_TILED_MEGAPIXELS:
        raise KilnError(f"{why} {_too_large(size, MAX_TILED_MEGAPIXELS)} Give a smaller size, or shrink the picture.")
    if too_thin(size):
        raise KilnError(f"{why} {size} is thinner than {MAX_RATIO}:1, a canvas's limit. Crop or pad the picture.")


def within_reach(followed: Size) -> Size:
    """The size at which to edit a picture. Attention grows with the square of the area, and large photos are common."""
    if megapixels(followed) <= FOLLOWED_MEGAPIXELS:
        return followed
    return size_for(followed, BEST_MEGAPIXELS)


def is_reduced(size: Size, canvas: Size) -> bool:
    """Whether `within_reach` chose that canvas."""
    return megapixels(size) > FOLLOWED_MEGAPIXELS and megapixels(canvas) < INTENDED_MEGAPIXELS


def rounded(size: Size, min_canvas: int, multiple: int) -> Size:
    """diffusers' canvas for that size: whole tokens, and at least the area of a square of `min_canvas`."""
    from diffusers.modular_pipelines.minimax_h3_image.before_denoise import get_image_canvas_size

    height, width = get_image_canvas_size(size.height, size.width, min_canvas**2, multiple)
    return Size(width, height)


def _too_large(size: Size, limit: int) -> str:
    pixels = f"{limit * MEGAPIXEL / 1e6:.1f} million pixels"
    return f"{size} is {megapixels(size):.1f} MP, and a canvas is at most {limit} MP ({pixels})."

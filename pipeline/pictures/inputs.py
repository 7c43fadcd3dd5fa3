"""A request's pictures and mask, read and checked against each other."""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from ...engine.pictures.masks import FAINTEST_LEVEL
from ...engine.pictures.sizes import MEGAPIXEL, same_shape
from ...engine.size import Size
from ...errors import KilnError, TooLargeError
from ..canvases import MAX_TILED_MEGAPIXELS
from ..request import MASK, START, Request
from . import images
from .colour import eight_bits
from .photo import HIDDEN, Photo, Warn

MAX_TOTAL_PIXELS = 300_000_000  # of a request's pictures, its mask aside
MAX_TILED_PIXELS = MAX_TILED_MEGAPIXELS * MEGAPIXEL
FIRST = "Picture 1"
MASK_CONTROLS = ("margin", "grow", "feather", "match_colour")
GREY_LEVELS = 64  # a mask whose channels are further apart than this is in colour


@dataclass(frozen=True, eq=False)
class Inputs:
    request: Request  # with no size of its own, if the result is `photo` retouched
    photo: Photo | None  # the start, or else Picture 1
    references: list[Image.Image]  # the other pictures, in sRGB
    mask: torch.Tensor | None  # [height, width] uint8 at the photo's size, 255 where it may change
    resized: bool = False  # whether the photo and the mask were brought to a size that the request gave


def retouches(request: Request) -> bool:
    """Whether the result is the source's own file with some pixels changed."""
    return request.mask is not None or request.keep_unchanged


def idle_controls(request: Request) -> list[str]:
    """Warnings for the settings that it changes and has no use for."""
    warnings = []
    idle = [name for name in MASK_CONTROLS if name in request.changed]
    if idle and not retouches(request):
        warnings.append(f"Without a mask or keep_unchanged, these have no effect: {', '.join(idle)}.")
    if "reference_size" in request.changed and not request.images:
        warnings.append("Without pictures to edit, reference_size has no effect.")
    return warnings


def followed_name(request: Request) -> str:
    """Of the picture that the result is an edit of."""
    return FIRST if request.start is None else START


def read_inputs(request: Request, warn: Warn) -> Inputs:
    """Every size is checked before any picture is decoded."""
    sources = {name: images.held(source) for name, source in request.sources.items()}
    limit = MAX_TILED_PIXELS if request.tile_size else images.MAX_PIXELS
    counts = {name: images.count_pixels(source, name, limit) for name, source in sources.items()}
    total = sum(count for name, count in counts.items() if name != MASK)
    if total > MAX_TOTAL_PIXELS:
        raise TooLargeError(f"The pictures have {total:,} pixels in all, above {MAX_TOTAL_PIXELS:,}. Shrink them.")

    followed = followed_name(request)
    photo = None
    mask = None
    references = []
    for name, source in sources.items():
        if name == MASK:
            mask = read_mask(source, warn, limit)
            continue
        picture = images.read(source, name, warn, limit)
        if picture.transparent and not (name == followed and retouches(request)):
            warn(f"{name} has transparency. The model sees the colours beneath it, not alpha.")
        if name == followed:
            photo = picture
        else:
            references.append(Image.fromarray(picture.srgb()))
    if photo is None or not retouches(request):
        request.size(photo.size if photo else None)
        return Inputs(request, photo, references, None)

    if mask is not None and Size.of(mask) != photo.size:
        name = followed.replace("The", "the")
        raise KilnError(f"The mask is {Size.of(mask)} and {name} is {photo.size}. Make them equal.")
    if mask is not None:
        photo = photo.to_be_filled(mask.numpy())
        if photo.hides(mask.numpy()):
            warn(f"{HIDDEN} A mask that covers all of the transparency fills it.")
    size = _retouched_size(request, photo.size, warn)
    resized = size != photo.size
    if resized and mask is not None:
        mask = torch.from_numpy(np.array(Image.fromarray(mask.numpy()).resize(size, Image.Resampling.BOX)))
        if not mask.any():
            raise KilnError(f"At {size} nothing is left of the mask. Give a larger size, or leave it out.")
    return Inputs(request.replace(width=0, height=0), photo.resized(size), references, mask, resized)


def _retouched_size(request: Request, own: Size, warn: Warn) -> Size:
    if not request.width and not request.height:
        return own
    asked = request.size(own)
    if same_shape(asked, own):
        return asked
    warn(
        f"A masked edit keeps its picture's shape, so the result is {own} and not {asked}. Leave the size out, or "
        "keep the proportions."
    )
    return own


def read_mask(source: images.Source, warn: Warn, limit: int = images.MAX_PIXELS) -> torch.Tensor:
    """[height, width] uint8, 255 where the picture may change: where the file is transparent, or else white."""
    file = images.read(source, MASK, warn, limit)
    if file.alpha is not None:
        mask = _cleaned(255 - eight_bits(file.alpha))
        if mask.any():
            return mask
    # A mask's greys are amounts and not colours, so its profile does not apply.
    values = file.srgb() if file.colours.space == "CMYK" else eight_bits(file.without_alpha().pixels)
    if values.shape[2] == 1:
        mask = _cleaned(values[..., 0])
    elif _is_coloured(values):
        raise _no_mask("in colour")
    else:
        mask = _cleaned(np.asarray(Image.fromarray(values).convert("L")))
    if not mask.any():
        raise _no_mask("all black")
    return mask


def _cleaned(levels: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(levels * (levels >= FAINTEST_LEVEL)))


def _is_coloured(values: np.ndarray) -> bool:
    red, green, blue = np.moveaxis(values, 2, 0)
    spread = np.maximum(np.maximum(red, green), blue) - np.minimum(np.minimum(red, green), blue)
    return bool(spread.max() > GREY_LEVELS)


def _no_mask(look: str) -> KilnError:
    return KilnError(
        f"The mask has no transparent pixels, and is {look}. Erase the area to change and save it as a PNG with "
        "alpha, or paint it white on black."
    )

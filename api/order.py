"""One prompt with its pictures and settings, whichever door it came through."""

from dataclasses import dataclass, replace
from pathlib import Path

from PIL import Image

from ..engine.text.prompt import check_prompt
from ..errors import KilnError
from ..pipeline.request import Request
from .images import Source, TooLargeError, Warn, count_pixels, decode

MAX_TOTAL_PIXELS = 200_000_000
DEFAULT_SIDE = 2048


def sides(width: int | None, height: int | None, has_images: bool) -> tuple[int, int]:
    """A side that is not given follows Picture 1, if there is one."""
    default = 0 if has_images else DEFAULT_SIDE
    return default if width is None else width, default if height is None else height


@dataclass(frozen=True)
class Order:
    prompt: str
    request: Request
    images: tuple[Source, ...] = ()
    mask: Source | None = None  # in OpenAI's sense: transparent where Picture 1 may change
    soft_start: bool = False

    def __post_init__(self) -> None:
        check_prompt(self.prompt, len(self.images))
        if not isinstance(self.soft_start, bool):
            raise KilnError(f"soft_start is {self.soft_start!r:.80}. Use true or false.")
        if not self.images:
            self.request.size(None)
            if self.mask is not None:
                raise KilnError("A mask needs a picture to edit. Add one, or leave the mask out.")

    @property
    def paths(self) -> list[Path]:
        """The pictures and then the mask, for an order whose sources are files."""
        return [Path(str(source)) for source in (*self.images, self.mask) if source is not None]

    def decoded(self, warn: Warn) -> "Decoded":
        named = [(source, f"Picture {number}") for number, source in enumerate(self.images, 1)]
        masks = [] if self.mask is None else [(self.mask, "The mask")]
        if (total := sum(count_pixels(*pair) for pair in named + masks)) > MAX_TOTAL_PIXELS:
            raise TooLargeError(f"The pictures have {total:,} pixels in all, above {MAX_TOTAL_PIXELS:,}. Shrink them.")
        pictures = [_opaque(decode(source, name, warn), name, warn) for source, name in named]
        if self.mask is None:
            try:
                self.request.size(pictures[0].size if pictures else None)
            except KilnError as error:
                raise KilnError(f"The size follows Picture 1 unless you give one. {error}") from error
            return Decoded(pictures, None, self.request)
        mask = _checked_mask(decode(self.mask, "The mask", warn), pictures[0].size)
        if self.request.width or self.request.height:
            pictures[0], mask = _at_size(pictures[0], mask, self.request.size(pictures[0].size))
        # The Sampler follows the cut-out, and the result is as large as the picture.
        return Decoded(pictures, mask, replace(self.request, width=0, height=0))


@dataclass(frozen=True)
class Decoded:
    pictures: list[Image.Image]  # RGB
    mask: Image.Image | None  # RGBA
    request: Request


def _opaque(image: Image.Image, name: str, warn: Warn) -> Image.Image:
    if image.mode == "RGB":
        return image
    if image.getchannel("A").getextrema() != (255, 255):
        warn(f"{name} has transparency. The model sees the colours beneath it, not alpha.")
    return image.convert("RGB")


def _checked_mask(mask: Image.Image, size: tuple[int, int]) -> Image.Image:
    if mask.size != size:
        raise KilnError(
            f"The mask is {mask.width}x{mask.height} and Picture 1 is {size[0]}x{size[1]}. Make them equal."
        )
    if mask.mode != "RGBA" or mask.getchannel("A").getextrema() == (255, 255):
        raise KilnError(
            "The mask has no transparent pixels. Erase the area to change, and save it as a PNG with alpha."
        )
    return mask


def _at_size(picture: Image.Image, mask: Image.Image, size: tuple[int, int]) -> tuple[Image.Image, Image.Image]:
    if abs(size[0] * picture.height - size[1] * picture.width) > picture.width + picture.height:
        raise KilnError(
            f"A masked edit keeps the shape of Picture 1, {picture.width}x{picture.height}, and {size[0]}x{size[1]} "
            "is another. Leave the size out, or keep the proportions."
        )
    return picture.resize(size, Image.Resampling.LANCZOS), mask.resize(size, Image.Resampling.BOX)

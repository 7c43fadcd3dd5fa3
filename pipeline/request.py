"""What is asked of the Sampler, and the canvas that follows from it."""

import secrets
from dataclasses import dataclass

from ..engine.pictures.sizes import MAX_MEGAPIXELS, MAX_RATIO, MEGAPIXEL
from ..errors import KilnError

KERNELS = ("fast", "reference")
SEEDS = 2**64
MAX_SIDE = 16384
MAX_BATCH = 256
MIN_CANVAS_RANGE = (32, 4096)


def random_seed() -> int:
    """Below 2^31: torch reads only the low 32 bits, and browsers round large numbers."""
    return secrets.randbelow(2**31)


def _check_whole(name: str, value: object, lowest: int, highest: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not lowest <= value <= highest:
        raise KilnError(f"{name} is {value!r}. Use a whole number from {lowest} to {highest}.")


def check_size(width: int, height: int) -> None:
    if width * height > MAX_MEGAPIXELS * MEGAPIXEL:
        raise KilnError(
            f"{width}x{height} is {width * height / MEGAPIXEL:.1f} MP, and a canvas is at most {MAX_MEGAPIXELS} MP. "
            "Lower the width and height."
        )
    if max(width, height) > MAX_RATIO * min(width, height):
        raise KilnError(
            f"{width}x{height} is thinner than {MAX_RATIO}:1, a canvas's limit. Bring width and height closer."
        )


@dataclass(frozen=True)
class Request:
    width: int = 2048  # 0 follows Picture 1
    height: int = 2048
    seed: int = 0
    batch_size: int = 1
    min_canvas: int = 2048
    kernels: str = "fast"
    attention: str = "exact"

    def __post_init__(self) -> None:
        _check_whole("width", self.width, 0, MAX_SIDE)
        _check_whole("height", self.height, 0, MAX_SIDE)
        _check_whole("seed", self.seed, 0, SEEDS - 1)
        _check_whole("batch_size", self.batch_size, 1, MAX_BATCH)
        _check_whole("min_canvas", self.min_canvas, *MIN_CANVAS_RANGE)
        if self.kernels not in KERNELS:
            raise KilnError(f"kernels is {self.kernels!r}. Choose fast or reference.")
        if self.kernels == "reference" and self.attention != "exact":
            raise KilnError(f"kernels=reference has exact attention only, not {self.attention}. Change one of them.")
        if not self.follows_picture:
            check_size(self.width, self.height)

    @property
    def follows_picture(self) -> bool:
        return not (self.width and self.height)

    @property
    def seeds(self) -> list[int]:
        return [(self.seed + i) % SEEDS for i in range(self.batch_size)]

    def size(self, picture: tuple[int, int] | None) -> tuple[int, int]:
        """The output's (width, height), given Picture 1's. With one side at 0, it keeps the picture's proportions."""
        if not self.follows_picture:
            return self.width, self.height
        if picture is None:
            raise KilnError("A width or height of 0 follows Picture 1, but there is none. Set both, or add a picture.")
        scale = self.width / picture[0] or self.height / picture[1] or 1
        width, height = (max(1, round(side * scale)) for side in picture)
        check_size(width, height)
        return width, height

    def canvas(self, size: tuple[int, int], multiple: int) -> tuple[int, int]:
        """The (width, height) that is generated, before it is resized to `size`."""
        from diffusers.modular_pipelines.minimax_h3_image.before_denoise import get_image_canvas_size

        height, width = get_image_canvas_size(size[1], size[0], self.min_canvas**2, multiple)
        return width, height

"""Reference pictures: from whatever the user has to 8-bit RGB at the sizes that the models take."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from ...errors import KilnError
from ..conditioning import BOTH, USES
from ..size import Size
from .sizes import MAX_RATIO, too_thin

MAX_PICTURES = 16
MIN_SIDE = 32
MAX_SHORT_EDGE = 4096
MAX_RESIZED_PIXELS = 2048 * 2048 * MAX_RATIO
STRIP_ROWS = 256  # pictures become floats in strips: a float copy of a 100 MP photo would be 1.2 GB


@dataclass(frozen=True)
class EdgeLimits:
    """The short edges between which a reference keeps its size. A checkpoint's index may set them."""

    reference_min_short_edge: int = 1024
    reference_max_short_edge: int = 2048
    vision_min_short_edge: int = 1024
    vision_max_short_edge: int = 1024

    def at(self, edge: int) -> "EdgeLimits":
        """For a picture whose short edge was chosen. The encoder never sees it larger than usual."""
        return EdgeLimits(edge, edge, min(edge, self.vision_min_short_edge), min(edge, self.vision_max_short_edge))


class ReferenceSizes(NamedTuple):
    vae: Size
    encoder: Size


@dataclass(frozen=True, eq=False)
class Picture:
    image: Image.Image  # RGB, or RGBA
    short_edge: int = 0  # 0: the checkpoint's own rule
    use: str = BOTH

    def __post_init__(self) -> None:
        if self.short_edge and not MIN_SIDE <= self.short_edge <= MAX_SHORT_EDGE:
            raise KilnError(f"short_edge is {self.short_edge}. Use {MIN_SIDE} to {MAX_SHORT_EDGE}, or 0 for automatic.")
        if self.use not in USES:
            raise KilnError(f"use is {self.use!r}. Choose {' or '.join(map(repr, USES))}.")

    @property
    def size(self) -> Size:
        return Size(*self.image.size)

    def sizes(self, limits: EdgeLimits, name: str) -> ReferenceSizes:
        """The sizes at which the models see it."""
        if min(self.size) < MIN_SIDE:
            raise KilnError(f"{name} is {self.size}. Each side needs {MIN_SIDE} pixels or more: enlarge it.")
        if too_thin(self.size):
            raise KilnError(f"{name} is {self.size}, thinner than {MAX_RATIO}:1. Crop or pad it.")
        if self.short_edge:
            limits = limits.at(self.short_edge)
        vae = self._bounded(limits.reference_min_short_edge, limits.reference_max_short_edge)
        if vae.area > MAX_RESIZED_PIXELS:
            limit = f"{MAX_RESIZED_PIXELS / 1e6:.1f} million pixels"
            raise KilnError(f"{name} would be {vae}, above {limit}. Give it a smaller short_edge.")
        return ReferenceSizes(vae, self._bounded(limits.vision_min_short_edge, limits.vision_max_short_edge))

    def _bounded(self, shortest: int, longest: int) -> Size:
        from diffusers.modular_pipelines.minimax_h3_image.before_encoder import bound_short_edge

        return Size(*bound_short_edge(*self.size, shortest, longest, MIN_SIDE))

    @property
    def transparent(self) -> bool:
        return self.image.mode == "RGBA" and self.image.getchannel("A").getextrema() != (255, 255)

    def resized(self, size: Size) -> torch.Tensor:
        """[height, width, 3] uint8. As in diffusers, alpha is left out and the colours beneath it are used."""
        image = self.image if self.image.mode == "RGB" else self.image.convert("RGB")
        return torch.from_numpy(np.array(image.resize(size, Image.Resampling.LANCZOS)))


def resize(pixels: torch.Tensor, size: Size) -> torch.Tensor:
    """[height, width, 3] uint8 at another size, with diffusers' filter."""
    if Size.of_pixels(pixels) == size:
        return pixels
    return Picture(Image.fromarray(pixels.numpy())).resized(size)


def to_images(batch: torch.Tensor, name: str) -> list[Image.Image]:
    """Every picture of a ComfyUI IMAGE, [batch, height, width, channels] in 0..1, from any device."""
    if not isinstance(batch, torch.Tensor) or batch.ndim not in (3, 4) or not batch.is_floating_point():
        raise KilnError(f"{name} is not an IMAGE (floats, [batch, height, width, channels]). Connect a picture.")
    if batch.ndim == 3:
        # One picture without its batch axis, or a batch of grey ones without their channel axis.
        batch = batch[None] if batch.shape[-1] <= 4 else batch[..., None]
    if not batch.numel() or batch.shape[-1] > 4:
        raise KilnError(f"{name} has the shape {list(batch.shape)}. Connect a grey, RGB or RGBA picture.")
    return [_to_image(frame, name) for frame in batch]


def _to_image(frame: torch.Tensor, name: str) -> Image.Image:
    pixels = torch.empty(frame.shape, dtype=torch.uint8)
    for source, target in zip(frame.split(STRIP_ROWS), pixels.split(STRIP_ROWS), strict=True):
        if not source.isfinite().all():
            raise KilnError(f"{name} holds NaN or infinite values. Check the node that made it.")
        target.copy_(source.float().mul(255).round_().clamp_(0, 255))
    image = Image.fromarray(pixels.squeeze(-1).numpy())
    colour_modes = {"L": "RGB", "LA": "RGBA"}
    return image.convert(colour_modes[image.mode]) if image.mode in colour_modes else image


def to_bytes(image: torch.Tensor) -> torch.Tensor:
    """[height, width, channels] floats as uint8 on the CPU, rounded down as ComfyUI's Save Image does."""
    if image.dtype == torch.uint8:
        return image
    pixels = torch.empty(image.shape, dtype=torch.uint8)
    for source, target in zip(image.split(STRIP_ROWS), pixels.split(STRIP_ROWS), strict=True):
        target.copy_(source.float().mul(255).clamp_(0, 255))
    return pixels


def to_floats(pixels: torch.Tensor) -> torch.Tensor:
    """Values from 0 to 1 in float32, from uint8 or from floats of any kind."""
    return pixels.float().div_(255) if pixels.dtype == torch.uint8 else pixels.float()

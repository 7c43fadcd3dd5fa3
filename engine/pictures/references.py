"""Reference pictures: from whatever the user has to 8-bit RGB at the sizes that the models take."""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from ...errors import KilnError
from ..conditioning import BOTH, USES

MAX_PICTURES = 16
MIN_SIDE = 32
MAX_RATIO = 8
MAX_SHORT_EDGE = 4096
MAX_RESIZED_PIXELS = 2048 * 2048 * MAX_RATIO


@dataclass(frozen=True)
class EdgeLimits:
    """The short edges between which a reference keeps its size. A checkpoint's index may set them."""

    reference_min_short_edge: int = 1024
    reference_max_short_edge: int = 2048
    vision_min_short_edge: int = 1024
    vision_max_short_edge: int = 1024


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

    def sizes(self, limits: EdgeLimits, name: str) -> tuple[tuple[int, int], tuple[int, int]]:
        """(width, height) for the VAE and for the text encoder."""
        from diffusers.modular_pipelines.minimax_h3_image.before_encoder import bound_short_edge

        width, height = self.image.size
        if min(width, height) < MIN_SIDE:
            raise KilnError(f"{name} is {width}x{height}. Each side needs {MIN_SIDE} pixels or more: enlarge it.")
        if max(width, height) > MAX_RATIO * min(width, height):
            raise KilnError(f"{name} is {width}x{height}, thinner than {MAX_RATIO}:1. Crop or pad it.")
        latent = limits.reference_min_short_edge, limits.reference_max_short_edge
        vision = limits.vision_min_short_edge, limits.vision_max_short_edge
        if edge := self.short_edge:
            latent, vision = (edge, edge), (min(edge, vision[0]), min(edge, vision[1]))
        size = bound_short_edge(width, height, *latent, MIN_SIDE)
        if size[0] * size[1] > MAX_RESIZED_PIXELS:
            limit = f"{MAX_RESIZED_PIXELS / 1e6:.1f} million pixels"
            raise KilnError(f"{name} would be {size[0]}x{size[1]}, above {limit}. Give it a smaller short_edge.")
        return size, bound_short_edge(width, height, *vision, MIN_SIDE)

    @property
    def transparent(self) -> bool:
        return self.image.mode == "RGBA" and self.image.getchannel("A").getextrema() != (255, 255)

    def resized(self, size: tuple[int, int]) -> torch.Tensor:
        """[height, width, 3] uint8. As in stock, alpha is left out and the colours beneath it are used."""
        image = self.image if self.image.mode == "RGB" else self.image.convert("RGB")
        return torch.from_numpy(np.array(image.resize(size, Image.Resampling.LANCZOS)))


def to_images(batch: torch.Tensor, name: str) -> list[Image.Image]:
    """Every picture of a ComfyUI IMAGE, [batch, height, width, channels] in 0..1, from any device."""
    if not isinstance(batch, torch.Tensor) or batch.ndim not in (3, 4) or not batch.is_floating_point():
        raise KilnError(f"{name} is not an IMAGE (floats, [batch, height, width, channels]). Connect a picture.")
    if batch.ndim == 3:
        # One picture without its batch axis, or a batch of grey ones without their channel axis.
        batch = batch[None] if batch.shape[-1] <= 4 else batch[..., None]
    if not batch.numel() or batch.shape[-1] > 4:
        raise KilnError(f"{name} has the shape {list(batch.shape)}. Connect a grey, RGB or RGBA picture.")
    images = []
    for frame in batch:
        pixels = torch.empty(frame.shape, dtype=torch.uint8)
        # In strips: a float copy of a 100 MP photo would be 1.2 GB.
        for source, target in zip(frame.split(256), pixels.split(256), strict=True):
            if not source.isfinite().all():
                raise KilnError(f"{name} holds NaN or infinite values. Check the node that made it.")
            target.copy_(source.float().mul(255).round_().clamp_(0, 255))
        image = Image.fromarray(pixels.squeeze(-1).numpy())
        images.append(image.convert({"L": "RGB", "LA": "RGBA"}[image.mode]) if image.mode in ("L", "LA") else image)
    return images

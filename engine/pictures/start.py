"""Pictures or latents to start from, with the mask of what may change."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ...errors import KilnError
from ..size import Size
from .masks import cleaned
from .references import to_images

Tensor = torch.Tensor


@dataclass(frozen=True, eq=False)
class Start:
    """All on the CPU. It has pixels or latents, never both."""

    pixels: Tensor | None = None  # [batch, height, width, 3] uint8
    latents: Tensor | None = None  # [batch, channels, height, width] fp32
    mask: Tensor | None = None  # [1 or batch, height, width] fp32, 1 where the picture may change

    @classmethod
    def of(cls, start: Any, mask: Tensor | None) -> "Start":
        """From ComfyUI's IMAGE or LATENT, and its MASK."""
        if not isinstance(start, dict):
            pixels = torch.stack(
                [torch.from_numpy(np.array(image.convert("RGB"))) for image in to_images(start, "start")]
            )
            return cls(pixels, mask=None if mask is None else _mask(mask, "mask", pixels.shape[:3], True))
        latents = start.get("samples")
        if (
            not isinstance(latents, Tensor)
            or latents.ndim not in (4, 5)
            or latents.shape[2:-2].numel() != 1
            or not latents.numel()
        ):
            found = list(getattr(latents, "shape", ()))
            raise KilnError(f"start is a latent of another model ({found}). Use a picture, or a latent from this VAE.")
        if not latents.isfinite().all():
            raise KilnError("start holds NaN or infinite values. Check the node that made it.")
        shape, given = (
            (len(latents), *latents.shape[-2:]),
            {"mask": mask, "The latent's noise_mask": start.get("noise_mask")},
        )
        masks = [_mask(each, name, shape, False) for name, each in given.items() if each is not None]
        masks = [F.adaptive_max_pool2d(each, shape[1:]) for each in masks]
        both = masks[0] * masks[1] if len(masks) == 2 else next(iter(masks), None)
        return cls(latents=latents.flatten(1, -3).cpu().float(), mask=both)

    def __len__(self) -> int:
        return len(self.latents if self.pixels is None else self.pixels)  # type: ignore[arg-type]

    def size(self, ratio: int) -> Size:
        """In pixels."""
        if self.latents is not None:
            return Size.of(self.latents).times(ratio)
        assert self.pixels is not None
        return Size.of_pixels(self.pixels)

    def item(self, index: int) -> "Start":
        """For that picture of a batch. A single start or mask serves them all."""
        return Start(*(None if each is None else each[index % len(each)][None].clone() for each in vars(self).values()))


def _mask(mask: Tensor, name: str, shape: tuple[int, ...], exact: bool) -> Tensor:
    count, height, width = shape
    if not isinstance(mask, Tensor) or mask.ndim < 2 or not mask.numel() or not mask.isfinite().all():
        raise KilnError(f"{name} is not a MASK of finite values. Check the node that made it.")
    mask = cleaned(mask.reshape(-1, *mask.shape[-2:]).cpu().float())
    if not mask.any():
        raise KilnError(f"{name} is empty, so nothing could change. Paint the area to change, or leave it out.")
    skew = abs(math.log(mask.shape[2] * height / (mask.shape[1] * width)))
    if mask.shape[1:] != (height, width) and (exact or skew > 1 / min(height, width)):
        raise KilnError(
            f"{name} is {mask.shape[2]}x{mask.shape[1]} and start is {width}x{height}{' latent pixels' * (not exact)}. "
            "Resize the mask along with the picture."
        )
    if len(mask) not in (1, count):
        raise KilnError(f"{name} has {len(mask)} masks, and start has {count} pictures. Give one, or one for each.")
    return mask

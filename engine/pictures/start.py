"""Pictures or latents to start from, with the mask of what may change."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from ...errors import KilnError
from ..size import Size
from . import masks
from .cutouts import Box, CutOut
from .references import resize, to_images
from .stitching import Seam, paste

Tensor = torch.Tensor


@dataclass(frozen=True, eq=False)
class Start:
    """All on the CPU. It has pixels or latents, never both."""

    pixels: Tensor | None = None  # [batch, height, width, 3] uint8
    latents: Tensor | None = None  # [batch, channels, height, width] fp32
    mask: Tensor | None = None  # [1 or batch, height, width] fp32, 1 where the picture may change

    @classmethod
    def of(cls, start: Tensor | Mapping[str, object], mask: Tensor | None) -> "Start":
        """From ComfyUI's IMAGE or LATENT, and its MASK, which has the same proportions."""
        if isinstance(start, Mapping):
            return cls._of_latent(start, mask)
        frames = [np.asarray(image.convert("RGB")) for image in to_images(start, "start")]
        pixels = torch.from_numpy(np.stack(frames))
        if mask is None:
            return cls(pixels)
        size = Size.of_pixels(pixels)
        checked = _checked(mask, "mask", len(pixels), size, "start")
        return cls(pixels, mask=masks.resized(checked, size))

    @classmethod
    def _of_latent(cls, latent: Mapping[str, object], mask: Tensor | None) -> "Start":
        samples = latent.get("samples")
        if not isinstance(samples, Tensor) or not _is_one_frame(samples):
            found = list(getattr(samples, "shape", ()))
            raise KilnError(f"start is a latent of another model ({found}). Use a picture, or a latent from this VAE.")
        if not samples.isfinite().all():
            raise KilnError("start holds NaN or infinite values. Check the node that made it.")
        size = Size.of(samples)
        combined = None
        for name, given in (("mask", mask), ("The latent's noise_mask", latent.get("noise_mask"))):
            if given is not None:
                checked = _checked(given, name, len(samples), size, "start, in latent pixels,")
                pooled = F.adaptive_max_pool2d(checked, size.shape)
                combined = pooled if combined is None else combined * pooled
        return cls(latents=samples.flatten(1, -3).cpu().float(), mask=combined)

    def __len__(self) -> int:
        values = self.latents if self.pixels is None else self.pixels
        assert values is not None
        return len(values)

    def size(self, ratio: int) -> Size:
        """In pixels."""
        if self.latents is not None:
            return Size.of(self.latents).times(ratio)
        assert self.pixels is not None
        return Size.of_pixels(self.pixels)

    def item(self, index: int) -> "Start":
        """For that picture of a batch. A single start or mask serves them all."""
        return Start(_item(self.pixels, index), _item(self.latents, index), _item(self.mask, index))

    def within(self, box: Box) -> "Start":
        """That part of a masked picture."""
        assert self.pixels is not None and self.mask is not None
        rows, columns = box.index
        return Start(self.pixels[:, rows, columns].clone(), mask=self.mask[:, rows, columns].clone())

    @torch.inference_mode()  # in which the pixels were decoded
    def restore(self, pixels: Tensor, changed: bool) -> None:
        """Gives what was not to change its own pixels again, in the decoded `pixels`, [batch, height, width, 3].

        `changed` is false if no step was run.
        """
        if self.pixels is None or (changed and self.mask is None):
            return
        size = Size.of_pixels(pixels)
        for index, decoded in enumerate(pixels):
            start = self.item(index)
            assert start.pixels is not None
            own = resize(start.pixels[0], size)
            if changed and start.mask is not None:
                paste(own, decoded, CutOut.whole(masks.resized(start.mask, size)[0]), Seam(blend=False))
            decoded.copy_(own)


def _is_one_frame(samples: Tensor) -> bool:
    """ComfyUI gives this model's latents a time axis, and takes them without one too."""
    return samples.ndim in (4, 5) and samples.shape[2:-2].numel() == 1 and samples.numel() > 0


def _item(batch: Tensor | None, index: int) -> Tensor | None:
    return None if batch is None else batch[index % len(batch)][None].clone()


def _checked(mask: object, name: str, count: int, size: Size, picture: str) -> Tensor:
    checked = masks.checked_masks(mask, name)
    masks.check_shape(checked, name, size, picture)
    if len(checked) not in (1, count):
        raise KilnError(f"{name} has {len(checked)} masks, and start has {count} pictures. Give one, or one for each.")
    return checked

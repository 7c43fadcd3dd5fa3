"""A picture's random numbers."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from ..size import Size
from .schedule import REFERENCE_TIME

if TYPE_CHECKING:  # it imports diffusers
    from ..vae.autoencoder import Posterior

SEEDS = 2**64


class Noise:
    """They are drawn on the CPU, so a seed means the same on every device."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._generator = torch.Generator("cpu").manual_seed(seed)
        self._device = device

    def draw(self, shape: Sequence[int]) -> torch.Tensor:
        drawn = torch.randn(shape, generator=self._generator, dtype=torch.float32)
        return drawn.to(self._device, non_blocking=self._device.type == "cuda")

    def begin(
        self, shape: Sequence[int], references: Sequence["Posterior"], sizes: Sequence[Size]
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """The picture's noise, and the references' latents cropped to `sizes`. The draws come in diffusers' order."""
        samples = [reference.sample(self._generator, self._device) for reference in references]
        latents = [sample[..., : size.height, : size.width] for sample, size in zip(samples, sizes, strict=True)]
        noise = self.draw(shape)
        time = torch.tensor(REFERENCE_TIME)
        return noise, [time * latent + (1.0 - time) * self.draw(latent.shape) for latent in latents]

"""From noise to a latent: the random draws, and the loop over the denoiser."""

import itertools
from collections.abc import Callable, Sequence

import torch

from .schedule import REFERENCE_TIME
from .vae.autoencoder import Posterior

Tensor = torch.Tensor
Denoise = Callable[[Tensor, float, float], Tensor]  # (x, sigma, next sigma) -> velocity


class Noise:
    """One picture's random numbers. They are drawn on the CPU, so a seed means the same on every device."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._generator, self._device = torch.Generator("cpu").manual_seed(seed), device

    def draw(self, shape: Sequence[int]) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32).to(self._device)

    def begin(
        self, shape: Sequence[int], references: Sequence[Posterior], sizes: Sequence[tuple[int, int]]
    ) -> tuple[Tensor, list[Tensor]]:
        """The picture's noise, and the references' latents cropped to `sizes`. The draws come in stock's order."""
        latents = [reference.sample(self._generator, self._device) for reference in references]
        latents = [z[..., :height, :width] for z, (height, width) in zip(latents, sizes, strict=True)]
        noise, time = self.draw(shape), torch.tensor(REFERENCE_TIME)
        return noise, [time * z + (1.0 - time) * self.draw(z.shape) for z in latents]


def euler(x: Tensor, velocity: Tensor, sigma: float, next_sigma: float, blended: bool = False) -> Tensor:
    now, then = torch.tensor([sigma, next_sigma], dtype=torch.float32)  # stock's scalars are float32
    if not blended:
        return x + (now - then) * velocity
    return then / now * x + (1.0 - then / now) * (x + (1 - (1.0 - now)) * velocity)


def solve(denoise: Denoise, x: Tensor, sigmas: Sequence[float], blended: bool = False) -> Tensor:
    for sigma, next_sigma in itertools.pairwise(sigmas):
        x = euler(x, denoise(x, sigma, next_sigma), sigma, next_sigma, blended)
    return x

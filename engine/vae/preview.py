"""Rough pictures of a latent, for the price of one small matmul."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from PIL import Image

from ..devices import Pacer
from ..sampling.solvers import Denoise, estimate


@dataclass(frozen=True)
class Previewer:
    weight: torch.Tensor  # [channels + 1, 3]; the last row is the bias

    @staticmethod
    def fit(decode: Callable[[torch.Tensor], torch.Tensor], channels: int) -> torch.Tensor:
        """The weight: the linear map nearest to this VAE, from one decoded tile of 8x8 flat patches."""
        codes = torch.randn(1, channels, 8, 8, generator=torch.Generator().manual_seed(0)) / 2
        pixels = decode(F.interpolate(codes, scale_factor=2)).permute(2, 0, 1).float()
        inputs = F.pad(codes[0].flatten(1).T, (0, 1), value=1.0)
        return torch.linalg.pinv(inputs) @ F.adaptive_avg_pool2d(pixels, 8).flatten(1).T

    def watching(self, denoise: Denoise, pacer: Pacer, show: Callable[[Image.Image], None]) -> Denoise:
        """The same denoiser, which also shows each step's estimate of the picture."""

        def watched(x: torch.Tensor, sigma: float, next_sigma: float) -> torch.Tensor:
            velocity = denoise(x, sigma, next_sigma)
            colours = estimate(x, velocity, sigma)[0].permute(1, 2, 0) @ self.weight[:-1] + self.weight[-1]
            # On a GPU the copy is only queued, so it is read once the device has caught up.
            colours = colours.clamp_(0, 255).to(torch.uint8).to("cpu", non_blocking=x.is_cuda)
            pacer.then(lambda: show(Image.fromarray(colours.contiguous().numpy())))
            pacer.mark()
            return velocity

        return watched

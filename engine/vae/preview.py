"""Rough pictures of a latent, for the price of one small matmul."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from PIL import Image

from ..devices import Pacer
from ..sampling.solvers import Denoise, estimate
from ..size import Size

Convert = Callable[[torch.Tensor], torch.Tensor]
CHART_SIDE, PATCHES = 448, 7


@dataclass(frozen=True)
class Previewer:
    weight: torch.Tensor  # [channels + 1, 3]; the last row is the bias

    @staticmethod
    def fit(encode: Convert, decode: Convert) -> torch.Tensor:
        """The weight: the linear map from this VAE's latents to colours, fitted on a colour chart.

        The chart is encoded, decoded and encoded again. A fit on the first latent gives previews a tint.
        """
        colours = torch.rand(1, 3, PATCHES, PATCHES, generator=torch.Generator().manual_seed(0))
        saturated = colours.mul_(3).sub_(1).clamp_(0.05, 0.95).mul_(255)
        chart = F.interpolate(saturated, size=CHART_SIDE)[0].permute(1, 2, 0).byte().contiguous()
        latent = encode(decode(encode(chart)))
        decoded = decode(latent).permute(2, 0, 1).float()
        pixels = F.adaptive_avg_pool2d(decoded, Size.of(latent).shape).flatten(1).T
        inputs = F.pad(latent[0].flatten(1).T, (0, 1), value=1.0)
        ridge = 1e-3 * len(inputs) * torch.eye(inputs.shape[1])
        return torch.linalg.pinv(inputs.T @ inputs + ridge) @ inputs.T @ pixels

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

"""From noise to a latent: the random draws, and the loop over the denoiser."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from ..size import Size
from ..vae.autoencoder import Posterior
from .schedule import REFERENCE_TIME, Schedule

Tensor = torch.Tensor
Denoise = Callable[[Tensor, float, float], Tensor]  # (x, sigma, next sigma) -> velocity
Update = Callable[[Tensor, Tensor, float, float], Tensor]  # (x, velocity, sigma, next sigma) -> the next x
Enlarge = Callable[[Tensor, Size], Tensor]

LCM_NOISE = (1.1, 0.9)  # its strength at the first step and the last


class Noise:
    """One picture's random numbers. They are drawn on the CPU, so a seed means the same on every device."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._generator, self._device = torch.Generator("cpu").manual_seed(seed), device

    def draw(self, shape: Sequence[int]) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32).to(
            self._device, non_blocking=self._device.type == "cuda"
        )

    def begin(
        self, shape: Sequence[int], references: Sequence[Posterior], sizes: Sequence[Size]
    ) -> tuple[Tensor, list[Tensor]]:
        """The picture's noise, and the references' latents cropped to `sizes`. The draws come in stock's order."""
        latents = [reference.sample(self._generator, self._device) for reference in references]
        latents = [z[..., :height, :width] for z, (width, height) in zip(latents, sizes, strict=True)]
        noise, time = self.draw(shape), torch.tensor(REFERENCE_TIME)
        return noise, [time * z + (1.0 - time) * self.draw(z.shape) for z in latents]


def euler(x: Tensor, velocity: Tensor, sigma: float, next_sigma: float, blended: bool = False) -> Tensor:
    now, then = torch.tensor([sigma, next_sigma], dtype=torch.float32)  # stock's scalars are float32
    if not blended:
        return x + (now - then) * velocity
    return then / now * x + (1.0 - then / now) * (x + (1 - (1.0 - now)) * velocity)


def estimate(x: Tensor, velocity: Tensor, sigma: float, next_sigma: float = 0) -> Tensor:
    return x + sigma * velocity


def noised(latent: Tensor, noise: Tensor, sigma: float) -> Tensor:
    return (1 - sigma) * latent + sigma * noise


def lcm(x: Tensor, velocity: Tensor, sigma: float, next_sigma: float, noise: Noise, strength: float) -> Tensor:
    picture = estimate(x, velocity, sigma)
    return noised(picture, strength * noise.draw(x.shape), next_sigma) if next_sigma else picture


def updates(schedule: Schedule, seed: int, device: torch.device) -> list[Update]:
    """One for each step."""
    count = len(schedule.steps)
    if schedule.method == "euler":
        return [functools.partial(euler, blended=schedule.grid.blended)] * count
    noise, (first, last) = Noise((seed + 1) % 2**64, device), LCM_NOISE  # as ComfyUI seeds it on a CPU
    strengths = (first + (last - first) * i / max(count - 1, 1) for i in range(count))
    return [functools.partial(lcm, noise=noise, strength=strength) for strength in strengths]


def interpolated(latent: Tensor, size: Size) -> Tensor:
    return F.interpolate(latent, size.shape, mode="bilinear")


@dataclass(frozen=True)
class Origin:
    """What a picture starts from. Without a latent, that is pure noise."""

    latent: Tensor | None = None
    mask: Tensor | None = None  # [1, 1, height, width], 1 where the latent may change

    def to(self, device: torch.device) -> "Origin":
        return Origin(*(None if each is None else each.to(device) for each in (self.latent, self.mask)))

    def at_size(self, size: Size) -> "Origin":
        latent = (
            None if self.latent is None else F.interpolate(self.latent, size.shape, mode="bilinear", antialias=True)
        )
        return Origin(latent, None if self.mask is None else F.adaptive_max_pool2d(self.mask, size.shape))

    def begin(self, noise: Tensor, sigma: float) -> Tensor:
        return sigma * noise if self.latent is None else noised(self.latent, noise, sigma)

    def keep(self, x: Tensor, noise: Tensor, sigma: float) -> Tensor:
        """x, with what may not change put back at that noise level."""
        return x if self.mask is None else torch.lerp(self.begin(noise, sigma), x, self.mask)


def solve(
    denoise: Denoise,
    x: Tensor,
    steps: Sequence[tuple[float, float]],
    moves: Sequence[Update],
    origin: Origin,
    noise: Tensor,
) -> Tensor:
    for (sigma, next_sigma), update in zip(steps, moves, strict=True):
        x = origin.keep(x, noise, sigma)
        x = update(x, denoise(x, sigma, next_sigma), sigma, next_sigma)
    return x


def sample(
    denoise: Denoise,
    schedule: Schedule,
    moves: Sequence[Update],
    origin: Origin,
    noise: Tensor,
    after_drafts: Callable[[Tensor], tuple[Tensor, Tensor]],
) -> Tensor:
    """`noise` has the first step's size. `after_drafts` gives the enlarged draft, and new noise of its size."""
    steps, sigmas, drafts = schedule.steps, schedule.sigmas, schedule.draft_steps
    if drafts:
        small = origin.at_size(Size.of(noise))
        x = solve(
            denoise, small.begin(noise, sigmas[0]), steps[:drafts], [*moves[: drafts - 1], estimate], small, noise
        )
        x, noise = after_drafts(x)
        x = noised(x, noise, sigmas[drafts])
    else:
        x = origin.begin(noise, sigmas[0])
    return origin.keep(solve(denoise, x, steps[drafts:], moves[drafts:], origin, noise), noise, sigmas[-1])

"""From noise to a latent: the loop over the denoiser, and the rules by which it steps."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from ..size import Size
from .noise import SEEDS, Noise
from .schedule import Schedule

Tensor = torch.Tensor
Denoise = Callable[[Tensor, float, float], Tensor]  # (x, sigma, next sigma) -> velocity
Update = Callable[[Tensor, Tensor, float, float], Tensor]  # (x, velocity, sigma, next sigma) -> the next x
Enlarge = Callable[[Tensor, Size], Tensor]

LCM_NOISE = (1.1, 0.9)  # its strength at the first step and the last


def euler(x: Tensor, velocity: Tensor, sigma: float, next_sigma: float, blended: bool = False) -> Tensor:
    """In diffusers' own order of operations, and with its float32 scalars, so that it rounds alike."""
    now, then = torch.tensor([sigma, next_sigma], dtype=torch.float32)
    if not blended:
        return x + (now - then) * velocity
    time = 1.0 - now
    picture = x + (1 - time) * velocity
    return then / now * x + (1.0 - then / now) * picture


def estimate(x: Tensor, velocity: Tensor, sigma: float) -> Tensor:
    """The finished picture, as the model sees it from this noise level."""
    return x + sigma * velocity


def noised(latent: Tensor, noise: Tensor, sigma: float) -> Tensor:
    return (1 - sigma) * latent + sigma * noise


def lcm(x: Tensor, velocity: Tensor, sigma: float, next_sigma: float, noise: Noise, strength: float) -> Tensor:
    picture = estimate(x, velocity, sigma)
    if not next_sigma:
        return picture
    return noised(picture, strength * noise.draw(x.shape), next_sigma)


def interpolated(latent: Tensor, size: Size) -> Tensor:
    return F.interpolate(latent, size.shape, mode="bilinear")


@dataclass(frozen=True)
class Step:
    sigma: float
    next_sigma: float
    update: Update
    threshold: float  # the least value of a mask at which a pixel takes part


def steps_of(schedule: Schedule, seed: int, device: torch.device) -> list[Step]:
    """The schedule's steps for one picture."""
    updates = _updates(schedule, seed, device)
    return [
        Step(sigma, next_sigma, update, schedule.mask_threshold(sigma))
        for (sigma, next_sigma), update in zip(schedule.steps, updates, strict=True)
    ]


def _updates(schedule: Schedule, seed: int, device: torch.device) -> list[Update]:
    count = len(schedule.steps)
    if schedule.method == "euler":
        return [functools.partial(euler, blended=schedule.grid.blended)] * count
    noise = Noise((seed + 1) % SEEDS, device)  # as ComfyUI seeds it on a CPU
    first, last = LCM_NOISE
    strengths = (first + (last - first) * index / max(count - 1, 1) for index in range(count))
    return [functools.partial(lcm, noise=noise, strength=strength) for strength in strengths]


@dataclass(frozen=True)
class Origin:
    """What a picture starts from. Without a latent, that is pure noise."""

    latent: Tensor | None = None
    # [1, 1, height, width]. As in Differential Diffusion, a pixel at 0.5 takes part in the last half of the steps.
    mask: Tensor | None = None

    def to(self, device: torch.device) -> "Origin":
        latent = None if self.latent is None else self.latent.to(device)
        mask = None if self.mask is None else self.mask.to(device)
        return Origin(latent, mask)

    def at_size(self, size: Size) -> "Origin":
        if self.latent is None:
            return self
        latent = F.interpolate(self.latent, size.shape, mode="bilinear", antialias=True)
        mask = None if self.mask is None else F.adaptive_max_pool2d(self.mask, size.shape)
        return Origin(latent, mask)

    def begin(self, noise: Tensor, sigma: float) -> Tensor:
        return sigma * noise if self.latent is None else noised(self.latent, noise, sigma)

    def keep(self, x: Tensor, noise: Tensor, step: Step) -> Tensor:
        """x after that step, with the pixels that took no part in it put back."""
        if self.mask is None:
            return x
        return torch.where(self.mask >= step.threshold, x, self.begin(noise, step.next_sigma))


def solve(denoise: Denoise, x: Tensor, steps: Sequence[Step], origin: Origin, noise: Tensor) -> Tensor:
    """x after those steps."""
    for step in steps:
        velocity = denoise(x, step.sigma, step.next_sigma)
        x = step.update(x, velocity, step.sigma, step.next_sigma)
        x = origin.keep(x, noise, step)
    return x


def draft(denoise: Denoise, steps: Sequence[Step], origin: Origin, noise: Tensor) -> Tensor:
    """The estimate of the picture after those steps, at the size of `noise`."""
    origin = origin.at_size(Size.of(noise))
    *early, last = steps
    x = solve(denoise, origin.begin(noise, steps[0].sigma), early, origin, noise)
    return estimate(x, denoise(x, last.sigma, last.next_sigma), last.sigma)

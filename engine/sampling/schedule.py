"""The noise levels that a checkpoint was distilled for, and the ways through them."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

REFERENCE_TIME = 0.999  # the timestep of a reference picture's rows
RELEASED_SIGMAS = (1.0, 0.9675236940383911, 0.8875485062599182, 0.75, 0.5327739119529724, 0.23200887441635132, 0.0)
RELEASED_SCHEDULER = {"shift_provided_sigmas": False, "euler_update_form": "velocity"}


# The grid positions that a count of steps visits. Others are spread evenly.
POSITIONS = {2: (0, 3, 6), 3: (0, 2, 5, 6), 4: (0, 1, 3, 5, 6), 5: (0, 1, 2, 3, 5, 6)}
GRID_STEPS = 6  # positions run from 0 to this, whatever a checkpoint's own count


def float32(value: float) -> float:
    return float(np.float32(value))


def shifted(steps: int) -> tuple[float, ...]:
    """Evenly spaced sigmas under a shift of 12, which pDMD's LoRAs were distilled for."""
    return tuple(float32(12 * left / (steps + 11 * left)) for left in range(steps, -1, -1))


@dataclass(frozen=True)
class Grid:
    """A checkpoint's sigmas, falling to 0. Each interval between two has an output head."""

    sigmas: tuple[float, ...]  # float32 values, as diffusers computes them
    blended: bool = False  # its scheduler writes Euler's step as a blend, which rounds differently

    @classmethod
    def of(cls, stated: Sequence[float], scheduler_config: Mapping[str, Any] = RELEASED_SCHEDULER) -> Self:
        from diffusers import MiniMaxH3Scheduler

        scheduler = MiniMaxH3Scheduler.from_config(dict(scheduler_config))
        # Stock rounds the timesteps to float32 first and derives the sigmas from them.
        times = torch.tensor([1.0 - float(sigma) for sigma in stated[:-1]], dtype=torch.float32)
        scheduler.set_timesteps(sigmas=torch.cat([1.0 - times, torch.zeros(1)]))
        return cls(tuple(scheduler.sigmas.tolist()), scheduler.config.euler_update_form == "blend")

    @property
    def steps(self) -> int:
        return len(self.sigmas) - 1

    @property
    def timesteps(self) -> torch.Tensor:
        return 1.0 - torch.tensor(self.sigmas[:-1], dtype=torch.float32)

    def at(self, position: float) -> float:
        return float32(np.interp(round(position * self.steps / GRID_STEPS, 6), range(self.steps + 1), self.sigmas))

    def snapped(self, sigma: float) -> float:
        """A sigma that only rounding keeps off the grid is put on it."""
        return next((point for point in self.sigmas if abs(point - sigma) < 1e-6), float32(sigma))

    def spaced(self, steps: int) -> tuple[float, ...]:
        """More steps than the grid has divide its intervals, the last ones first, so that each keeps its own head."""
        if steps <= GRID_STEPS:
            return self.sigmas if steps == GRID_STEPS else tuple(map(self.at, POSITIONS.get(steps, (0, GRID_STEPS))))
        counts = [(steps + interval) // GRID_STEPS for interval in range(GRID_STEPS)]
        return (*(self.at(start + i / count) for start, count in enumerate(counts) for i in range(count)), 0.0)

    def interval(self, sigma: float) -> int:
        """The one that a step from that sigma begins in."""
        return sum(sigma <= point for point in self.sigmas[1:-1])

    def heads(self, sigma: float, next_sigma: float) -> dict[int, float]:
        """The weight of each head. A step across intervals has its ends snapped to the grid, as in ComfyUI."""
        points, first = self.sigmas, self.interval(sigma)
        if next_sigma >= points[first + 1]:
            return {first: 1.0}
        first, last = (min(range(len(points)), key=lambda i: abs(points[i] - end)) for end in (sigma, next_sigma))
        first = min(first, self.steps - 1)
        last = max(last, first + 1)
        return {i: (points[i] - points[i + 1]) / (points[first] - points[last]) for i in range(first, last)}


@dataclass(frozen=True)
class Schedule:
    grid: Grid
    sigmas: tuple[float, ...]  # one more than there are steps
    method: str = "euler"
    draft_steps: int = 0
    own_grid: Grid | None = None  # of a LoRA that was distilled with head i on its own interval i

    @property
    def steps(self) -> list[tuple[float, float]]:
        return list(itertools.pairwise(self.sigmas))

    def heads(self, sigma: float, next_sigma: float) -> dict[int, float]:
        return (self.own_grid or self.grid).heads(sigma, next_sigma)

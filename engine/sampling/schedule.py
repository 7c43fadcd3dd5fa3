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

# The grid positions that fewer steps visit.
POSITIONS = {1: (0, 6), 2: (0, 3, 6), 3: (0, 2, 5, 6), 4: (0, 1, 3, 5, 6), 5: (0, 1, 2, 3, 5, 6)}
GRID_STEPS = 6  # positions run from 0 to this, whatever a checkpoint's own count
SIGMA_TOLERANCE = 1e-6  # within which two sigmas differ only by rounding
MASK_TOLERANCE = 1 / 255  # so that a mask of 128 or 127 counts as a half, and 254 as whole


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
        # diffusers rounds the timesteps to float32 first and derives the sigmas from them.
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
        """The sigma at a position from 0 to `GRID_STEPS`."""
        index = round(position * self.steps / GRID_STEPS, 6)
        return float32(np.interp(index, range(self.steps + 1), self.sigmas))

    def time(self, sigma: float) -> float:
        """How much of the grid is left at that sigma, from 1 to 0."""
        return float(np.interp(sigma, self.sigmas[::-1], np.linspace(0, 1, self.steps + 1)))

    def snapped(self, sigma: float) -> float:
        """A sigma that only rounding keeps off the grid is put on it."""
        return next((point for point in self.sigmas if abs(point - sigma) < SIGMA_TOLERANCE), float32(sigma))

    def spaced(self, steps: int) -> tuple[float, ...]:
        """More steps than the grid has divide its intervals, the last ones first, so that each keeps its own head."""
        if steps == GRID_STEPS:
            return self.sigmas
        if steps < GRID_STEPS:
            return tuple(map(self.at, POSITIONS[steps]))
        sigmas = []
        for interval in range(GRID_STEPS):
            count = (steps + interval) // GRID_STEPS
            sigmas += [self.at(interval + part / count) for part in range(count)]
        return (*sigmas, 0.0)

    def interval(self, sigma: float) -> int:
        """The one that a step from that sigma begins in."""
        return sum(sigma <= point for point in self.sigmas[1:-1])

    def heads(self, sigma: float, next_sigma: float) -> dict[int, float]:
        """The weight of each head. A step across intervals has its ends snapped to the grid, as in ComfyUI."""
        points = self.sigmas
        interval = self.interval(sigma)
        if next_sigma >= points[interval + 1]:
            return {interval: 1.0}
        first = min(self._nearest(sigma), self.steps - 1)
        last = max(self._nearest(next_sigma), first + 1)
        length = points[first] - points[last]
        return {head: (points[head] - points[head + 1]) / length for head in range(first, last)}

    def _nearest(self, sigma: float) -> int:
        return min(range(len(self.sigmas)), key=lambda index: abs(self.sigmas[index] - sigma))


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

    def progress(self, sigma: float) -> float:
        """The share of the steps that come before one from that sigma."""
        return sum(start > sigma for start, _ in self.steps) / len(self.steps)

    def mask_threshold(self, sigma: float) -> float:
        """The least value of a mask at which a pixel takes part in a step from that sigma: the share of time left."""
        end = self.grid.time(self.sigmas[-1])
        left = (self.grid.time(sigma) - end) / (self.grid.time(self.sigmas[0]) - end)
        return max(left - MASK_TOLERANCE, MASK_TOLERANCE)

"""The noise levels that a checkpoint was distilled for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

REFERENCE_TIME = 0.999  # the timestep of a reference picture's rows
RELEASED_SIGMAS = (1.0, 0.9675236940383911, 0.8875485062599182, 0.75, 0.5327739119529724, 0.23200887441635132, 0.0)
RELEASED_SCHEDULER = {"shift_provided_sigmas": False, "euler_update_form": "velocity"}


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

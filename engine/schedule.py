from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from diffusers import MiniMaxH3Scheduler

REFERENCE_TIME = 0.999


@dataclass(frozen=True)
class Schedule:
    """A checkpoint's sigmas, ending in 0, and its scheduler's config."""

    sigmas: tuple[float, ...]
    config: Mapping[str, Any] = field(
        default_factory=lambda: {"shift_provided_sigmas": False, "euler_update_form": "velocity"}
    )

    @property
    def steps(self) -> int:
        return len(self.sigmas) - 1

    def scheduler(self, device: torch.device | None = None) -> Any:
        scheduler = MiniMaxH3Scheduler.from_config(dict(self.config))
        # Stock rounds the timesteps to float32 first and derives the sigmas from them.
        times = torch.tensor([1.0 - sigma for sigma in self.sigmas[:-1]], dtype=torch.float32)
        scheduler.set_timesteps(sigmas=torch.cat([1.0 - times, torch.zeros(1)]), device=device)
        scheduler.set_begin_index(0)  # or its first step would wait for the device to look the index up
        return scheduler

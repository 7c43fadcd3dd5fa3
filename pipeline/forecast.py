"""What a job will cost, in words for the user. A time is given only where this machine has made a similar picture."""

import math

import torch

from ..engine.kernels.kernel_set import KernelSet
from ..memory.budget import gigabytes
from . import needs
from .job import Job

_rates: dict[tuple[object, ...], float] = {}  # operations a second, as last measured


def _key(job: Job, device: torch.device) -> tuple[object, ...]:
    """A small picture's time is mostly overhead, so a rate holds only within half an octave of its tokens."""
    model = job.transformer.component.key, len(job.transformer.adapters)
    return *model, device, job.request.kernels, job.request.attention, round(2 * math.log2(job.tokens))


def learn(job: Job, device: torch.device, seconds: float) -> None:
    _rates[_key(job, device)] = job.operations / seconds


def describe(job: Job, kernels: KernelSet | None, device: torch.device) -> str:
    memory = gigabytes(needs.of_sampling(job, kernels, device).whole(device))
    seconds = job.operations / _rates.get(_key(job, device), math.inf)
    duration = f"about {seconds:.1f} s, and " if seconds >= 0.1 else ""
    return f"{job.tokens} tokens. Predicted for sampling: {duration}{memory} with the transformer resident."

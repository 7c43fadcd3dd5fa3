"""What a job will cost, in words for the user. A time is given only where this machine has made a similar picture."""

import math
from collections.abc import Hashable

import torch

from ..engine.kernels.kernel_set import KernelSet
from ..memory.budget import gigabytes
from . import needs
from .job import Job

WORTH_SAYING = 0.1  # seconds

_rates: dict[Hashable, float] = {}  # operations a second, as last measured


def _kind(job: Job, device: torch.device) -> Hashable:
    """Jobs of one kind run at the same rate."""
    handle, request = job.transformer, job.request
    # A small picture's time is mostly overhead, so a rate holds only within half an octave of its tokens.
    length = round(2 * math.log2(job.tokens))
    kernels = request.kernels, request.attention, request.nvfp4_steps
    return device, handle.component.key, len(handle.adapters), kernels, length


def learn(job: Job, device: torch.device, seconds: float) -> None:
    """Remembers how long the job took to sample."""
    _rates[_kind(job, device)] = job.operations / seconds


def describe(job: Job, kernels: KernelSet | None, device: torch.device) -> str:
    memory = gigabytes(needs.of_workload(job.workload, kernels, device).whole(device))
    seconds = job.operations / _rates.get(_kind(job, device), math.inf)
    duration = f"about {seconds:.1f} s, and " if seconds >= WORTH_SAYING else ""
    return f"{job.tokens} tokens. Predicted for sampling: {duration}{memory} with the transformer resident."

"""What a job will cost, in words for the user."""

import functools
import time

import torch
import torch.nn.functional as F

from ..engine.devices import synchronize
from ..engine.kernels.kernel_set import KernelSet
from ..memory.budget import gigabytes
from . import needs
from .job import Job

_rates: dict[tuple[object, ...], float] = {}  # operations a second, as last measured


def _key(job: Job, device: torch.device) -> tuple[object, ...]:
    return job.transformer.component.key, device, job.request.kernels, job.request.attention


def learn(job: Job, device: torch.device, seconds: float) -> None:
    _rates[_key(job, device)] = job.operations / seconds


@functools.cache
def _matmul_rate(device: torch.device, width: int, kernels: KernelSet | None) -> float:
    """Stands in until a picture has been timed."""
    width = min(width, 4096 if device.type == "cuda" else 768)
    x = torch.ones(width, width, dtype=torch.bfloat16, device=device)
    times = []
    for _ in range(3):
        started = time.perf_counter()
        (kernels.linear if kernels else F.linear)(x, x)
        synchronize(device)
        times.append(time.perf_counter() - started)
    return 2 * width**3 / min(times)


def describe(job: Job, kernels: KernelSet | None, device: torch.device) -> str:
    memory = gigabytes(needs.of_sampling(job, kernels, device).whole(device))
    measured = _rates.get(_key(job, device))
    seconds = job.operations / (measured or _matmul_rate(device, job.transformer.config.hidden_size, kernels))
    # Below a tenth of a second the arithmetic says nothing, since the rest then takes longer.
    duration = f"{'about' if measured else 'at least'} {seconds:.1f} s, and " if seconds >= 0.1 else ""
    return f"{job.tokens} tokens. Predicted for sampling: {duration}{memory} with the transformer resident."

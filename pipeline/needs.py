"""The memory that each stage of a job needs on a device, and what would fit when that is too much."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from ..engine.kernels.kernel_set import KernelSet
from ..engine.pictures.sizes import MAX_RATIO, MULTIPLE
from ..engine.size import Size
from ..errors import KilnError
from ..loaders.handles import VaeHandle
from ..loaders.open import open_transformer
from ..memory import budget, estimates, stages
from ..memory.block_estimates import branch_bytes
from ..memory.placement import Needs
from . import nvfp4_steps
from .job import Job
from .request import MAX_SIDE
from .workload import Workload

Advice = Callable[[int], str]  # what would fit in that many bytes
SAMPLER_BYTES = 64  # for each value of a latent: a solver holds up to sixteen copies in fp32
SMALLER_SIDES = [0.8**step for step in range(1, 16)]


@dataclass(frozen=True)
class _Alternative:
    words: str
    job: Job


def of_vae(vae: VaeHandle, half: str, size: Size, fast: bool, device: torch.device, ram: int = 0) -> Needs:
    """For its "encoder" or "decoder" on a picture of that size."""
    if half == "decoder":
        stage = "decoding"
        working = estimates.decoding(vae.config, size, fast, device)
    else:
        stage = "encoding pictures"
        working = estimates.vae_encoding(vae.config, size, fast, device)
    return Needs(
        stage, vae.component, [half], working=working, ram=ram, advice=lambda room: "A smaller picture needs less."
    )


def of_workload(workload: Workload, kernels: KernelSet | None, device: torch.device) -> Needs:
    """For sampling."""
    handle = workload.transformer
    config, adapters = handle.config, handle.adapters
    beside = [handle.adaln, *(adapter.component for adapter in adapters)]
    working = estimates.sampling(config, workload.tokens, handle.component.precision, kernels, device)
    working += SAMPLER_BYTES * workload.sampler_values + workload.extra_bytes
    if workload.off_grid:
        working += estimates.off_grid(config)
    if adapters:
        rank = sum(adapter.rank for adapter in adapters)
        working += branch_bytes(config, workload.tokens, rank, all(adapter.plain for adapter in adapters))
    if workload.upscaler:
        working += estimates.upscaling(workload.latent)
        beside.append(workload.upscaler)
    if workload.request.nvfp4_steps:
        beside.append(nvfp4_steps.weights_for(workload, device))
        working += estimates.nvfp4_steps(config, workload.tokens, kernels or KernelSet())
    latents = workload.pictures * config.in_channels * workload.latent.area
    layers = [*config.block_units, *config.refiner_units]
    # In RAM, the finished latents and the same joined into a batch, in fp32.
    return Needs("sampling", handle.component, ["stem"], layers, working, ram=8 * latents, beside=beside)


def of_sampling(job: Job, kernels: KernelSet | None, device: torch.device) -> Needs:
    needs = of_workload(job.workload, kernels, device)
    return dataclasses.replace(needs, advice=sampling_advice(job, kernels, device))


def sampling_advice(job: Job, kernels: KernelSet | None, device: torch.device) -> Advice:
    return _advice(job, lambda other: of_workload(other.workload, kernels, device), device)


def of_decoding(job: Job, device: torch.device) -> Needs:
    results = estimates.results(job.size, job.request.batch_size)
    needs = of_vae(job.vae, "decoder", job.canvas, job.fast, device, results)
    # The floats are made once decoding is over, so in one pool they take its working memory's place.
    shared = estimates.floats(job.size, job.request.batch_size) if budget.is_unified(device) else 0
    advice = _advice(job, lambda other: of_decoding(other, device), device)
    return dataclasses.replace(needs, working=max(needs.working - shared, 0), advice=advice)


def check(job: Job, device: torch.device) -> None:
    """Refuses a job if any of its stages after the text encoder cannot fit."""
    stages.check(of_sampling(job, KernelSet() if job.fast else None, device), device)
    stages.check(of_decoding(job, device), device)
    pictures = list(job.outline.references)
    if job.start and job.start.pixels is not None:
        pictures.append(job.canvas)
    for size in pictures:
        stages.check(of_vae(job.vae, "encoder", size, job.fast, device), device)


def _advice(job: Job, stage: Callable[[Job], Needs], device: torch.device) -> Advice:
    def advise(room: int) -> str:
        def fits(alternative: _Alternative) -> bool:
            needs = stage(alternative.job)
            return needs.least(device) + needs.ram <= room

        # Each way lists its alternatives from the mildest on.
        ways = (_no_nvfp4_steps, _smaller_sizes, _smaller_batches, _fewer_references, _fewer_bits)
        mildest = [next(filter(fits, way(job)), None) for way in ways]
        found = [alternative.words for alternative in mildest if alternative]
        return f"It would fit with {', or '.join(found)}." if found else ""

    return advise


def _no_nvfp4_steps(job: Job) -> Iterator[_Alternative]:
    if job.request.nvfp4_steps:
        yield _Alternative("nvfp4_steps 0", job.replace(request=job.request.replace(nvfp4_steps=0)))


def _smaller_sizes(job: Job) -> Iterator[_Alternative]:
    if job.start and job.start.latents is not None:
        return
    for scale in SMALLER_SIDES:
        size = Size(*(math.ceil(side * scale / MULTIPLE) * MULTIPLE for side in job.canvas))
        if max(size) > min(MAX_SIDE, MAX_RATIO * min(size)):
            continue
        min_canvas = min(job.request.min_canvas, math.isqrt(size.area))
        words = f"{size} and min_canvas {min_canvas}" if min_canvas < job.request.min_canvas else str(size)
        request = job.request.replace(width=size.width, height=size.height, min_canvas=min_canvas)
        yield _Alternative(words, job.replace(request=request))


def _smaller_batches(job: Job) -> Iterator[_Alternative]:
    if job.start and len(job.start) > 1:
        return
    for count in reversed(range(1, job.request.batch_size)):
        yield _Alternative(f"batch_size {count}", job.replace(request=job.request.replace(batch_size=count)))


def _fewer_references(job: Job) -> Iterator[_Alternative]:
    references = job.outline.references
    for count in reversed(range(len(references))):
        yield _Alternative(f"fewer references ({count})", job.with_references(references[:count]))


def _fewer_bits(job: Job) -> Iterator[_Alternative]:
    for precision in ("int8",) if job.request.nvfp4_steps else ("int8", "nvfp4"):
        try:
            handle = open_transformer(job.transformer.location, precision)
            other = job.replace(transformer=dataclasses.replace(handle, adapters=job.transformer.adapters))
        except KilnError:  # a quantised file has one precision
            continue
        yield _Alternative(f"precision {precision}", other)

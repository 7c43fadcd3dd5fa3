"""The memory that each stage of a job needs on a device, and what would fit when that is too much."""

import dataclasses
import math
from collections.abc import Callable, Iterator

import torch

from ..engine.blocks.fast_block import branch_bytes
from ..engine.kernels.kernel_set import KernelSet
from ..engine.size import Size
from ..errors import KilnError
from ..loaders.handles import TransformerHandle, VaeHandle
from ..loaders.open import open_transformer
from ..memory import budget, estimates
from ..memory.placement import Needs
from ..memory.weight_cache import CACHE
from .job import Job

Alternatives = Iterator[tuple[str, Job]]  # each in words and as a job, from the mildest on


def of_vae(vae: VaeHandle, half: str, size: Size, fast: bool, device: torch.device, ram: int = 0) -> Needs:
    stage, predict = (
        ("decoding", estimates.decoding) if half == "decoder" else ("encoding pictures", estimates.vae_encoding)
    )
    work = predict(vae.config, size, fast, device)
    return Needs(stage, vae.component, [half], working=work, ram=ram, advice=lambda _: "A smaller picture needs less.")


def of_transformer(
    handle: TransformerHandle, tokens: int, off_grid: bool, kernels: KernelSet | None, device: torch.device
) -> Needs:
    config = handle.config
    working = estimates.sampling(config, tokens, handle.component.precision, kernels, device)
    working += estimates.off_grid(config) * off_grid
    if adapters := handle.adapters:
        working += branch_bytes(
            config, tokens, sum(each.rank for each in adapters), all(each.plain for each in adapters)
        )
    beside = [handle.adaln, *(adapter.component for adapter in handle.adapters)]
    return Needs(
        "sampling", handle.component, ["stem"], [*config.block_units, *config.refiner_units], working, beside=beside
    )


def of_sampling(job: Job, kernels: KernelSet | None, device: torch.device) -> Needs:
    off_grid = not set(job.schedule.sigmas) <= set(job.transformer.grid.sigmas)
    needs = of_transformer(job.transformer, job.tokens, off_grid, kernels, device)
    upscaler = [job.upscaler] if job.upscaler and job.schedule.draft_steps else []
    return dataclasses.replace(
        needs,
        working=needs.working + estimates.upscaling(job.latent) * len(upscaler),
        ram=8 * job.transformer.config.in_channels * math.prod(job.latent) * job.request.batch_size,
        beside=[*needs.beside, *upscaler],
        advice=_advice(job, lambda other: of_sampling(other, kernels, device), device),
    )


def of_decoding(job: Job, device: torch.device) -> Needs:
    needs = of_vae(
        job.vae, "decoder", job.canvas, job.fast, device, estimates.results(job.size, job.request.batch_size)
    )
    # The floats are made once decoding is over, so in one pool they take its working memory's place.
    shared = estimates.floats(job.size, job.request.batch_size) if budget.is_unified(device) else 0
    advice = _advice(job, lambda other: of_decoding(other, device), device)
    return dataclasses.replace(needs, working=max(needs.working - shared, 0), advice=advice)


def check(job: Job, device: torch.device) -> None:
    stages = [of_sampling(job, KernelSet() if job.fast else None, device), of_decoding(job, device)]
    pictures = [*job.outline.references, *[job.canvas] * bool(job.start and job.start.pixels is not None)]
    stages += [of_vae(job.vae, "encoder", size, job.fast, device) for size in pictures]
    for needs in stages:
        CACHE.check(needs, device)


def _advice(job: Job, stage: Callable[[Job], Needs], device: torch.device) -> Callable[[int], str]:
    def advise(room: int) -> str:
        def fits(other: Job) -> bool:
            return stage(other).least(device) + stage(other).ram <= room

        ways = (_sizes, _batches, _references, _precisions)
        found = [next((text for text, other in way(job) if fits(other)), None) for way in ways]
        return f"It would fit with {', or '.join(filter(None, found))}." if any(found) else ""

    return advise


def _sizes(job: Job) -> Alternatives:
    for step in range(1, 16):
        width, height = (max(32, math.ceil(side * 0.8**step / 32) * 32) for side in job.canvas)
        least = min(job.request.min_canvas, math.isqrt(width * height))
        text = f"{width}x{height}" + (f" and min_canvas {least}" if least < job.request.min_canvas else "")
        if max(width, height) <= 8 * min(width, height) and not (job.start and job.start.latents is not None):
            yield text, job.replace(request=job.request.replace(width=width, height=height, min_canvas=least))


def _batches(job: Job) -> Alternatives:
    for count in range(job.request.batch_size - 1, 0, -1) if len(job.start or [0]) == 1 else ():
        yield f"batch_size {count}", job.replace(request=job.request.replace(batch_size=count))


def _references(job: Job) -> Alternatives:
    for count in reversed(range(len(job.outline.references))):
        outline = dataclasses.replace(job.outline, references=job.outline.references[:count])
        yield f"fewer references ({count})", job.replace(conditioning=outline)


def _precisions(job: Job) -> Alternatives:
    for precision in ("int8", "nvfp4"):
        try:
            handle = open_transformer(job.transformer.location, precision)
        except KilnError:  # a quantised file has one precision
            continue
        yield (
            f"precision {precision}",
            job.replace(transformer=dataclasses.replace(handle, adapters=job.transformer.adapters)),
        )

"""The stages that use the transformer: choosing its kernels, and sampling."""

import contextlib
import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Mapping, Sequence

import torch

from ..engine.adapters import Branch, Branches
from ..engine.conditioning import Conditioning
from ..engine.devices import Ticker, check_finite
from ..engine.kernels.kernel_set import KernelSet
from ..engine.layout import BlockRunner
from ..engine.progress import Progress
from ..engine.sampling import solvers
from ..engine.sampling.denoiser import Denoiser, Transformer
from ..engine.sampling.upscaler import upscale
from ..engine.weights import Block, Weights
from ..loaders.handles import Adapter, TransformerHandle
from ..loaders.models.upscaler import UNIT as UPSCALER
from ..memory import estimates
from ..memory.kernel_cache import choose_kernels
from ..memory.placement import Needs
from ..memory.weight_cache import CACHE
from . import forecast, needs, vae_stages
from .job import Job
from .request import Request

PROBE_ROWS = 2048


def kernels_for(
    handle: TransformerHandle,
    request: Request,
    device: torch.device,
    progress: Progress,
    forced: Mapping[str, str] | None = None,
) -> KernelSet | None:
    if request.kernels != "fast":
        return None
    config, component = handle.config, handle.component

    def make_room() -> None:
        # By now the encoder may have filled a small card, and a GPU's trial runs a block of the model's widths.
        if device.type == "cuda":
            room = estimates.sampling(config, PROBE_ROWS, "bf16", None, device)
            room += max(unit.nbytes for unit in component.units.values())
            CACHE.make_room(Needs("checking kernels", component, [], working=room), device)

    lora = bool(handle.adapters)
    kernels = choose_kernels(device, config, component.precision, request.attention, progress, forced, make_room, lora)
    for note in kernels.notes:
        progress.warn(note)
    return kernels


def _branches(adapters: Sequence[Adapter], held: Sequence[Weights], unit: str, block: Block) -> Branches:
    merged: dict[str, list[Branch]] = {}
    for adapter, weights in zip(adapters, held, strict=True):
        for part, branch in adapter.branches(weights, unit, block):
            merged.setdefault(part, []).append(branch)
    return merged


def with_transformer(
    handle: TransformerHandle,
    stage: Needs,
    kernels: KernelSet | None,
    device: torch.device,
    progress: Progress,
    work: Callable[..., torch.Tensor],
    runner: Callable[..., BlockRunner] | None = None,
) -> torch.Tensor:
    """Holds the stage's weights while `work` runs. It gets the `Transformer`, and any further weights of the stage."""

    def held(weights: Weights, adaln: Weights, *rest: Weights) -> torch.Tensor:
        adapt = functools.partial(_branches, handle.adapters, rest[: len(handle.adapters)])
        model = Transformer(handle.config, weights, adaln.get("tables"), device, kernels, adapt, runner)
        return work(model, *rest[len(handle.adapters) :])

    return CACHE.run(stage, device, progress, held, retry=runner is None)  # workers that share cannot retry alone


def sample(
    job: Job,
    kernels: KernelSet | None,
    device: torch.device,
    progress: Progress,
    runner: Callable[..., BlockRunner] | None = None,
    runner_bytes: int = 0,
) -> torch.Tensor:
    """[batch, channels, 1, height, width]. The pictures are sampled one by one, so a batch needs no more memory."""
    config, schedule, conditioning, seeds = job.transformer.config, job.schedule, job.conditioning, job.request.seeds
    assert isinstance(conditioning, Conditioning)
    origins = list(itertools.islice(itertools.cycle(vae_stages.encode_start(job, device, progress)), len(seeds)))
    if not schedule.steps:
        return torch.cat([origin.latent for origin in origins])[:, :, None]  # type: ignore[misc]
    followed = job.canvas if job.request.follows_picture and not job.start else None
    posteriors = vae_stages.encode_references(job.vae, conditioning, followed, job.fast, device, progress)
    previewer = vae_stages.previewer(job.vae, kernels, device, progress) if progress.wants_preview else None
    sizes = [config.whole_patches(posterior.size) for posterior in posteriors]
    canvases = [*[job.draft_latent] * bool(schedule.draft_steps), job.latent]

    def picture(
        denoiser: Denoiser, enlarge: solvers.Enlarge, tick: Ticker, seed: int, origin: solvers.Origin
    ) -> torch.Tensor:
        draws = solvers.Noise(seed, device)
        noise, references = draws.begin((1, config.in_channels, *canvases[0].shape), posteriors, sizes)
        denoise: solvers.Denoise = functools.partial(denoiser, references=references)
        if previewer:
            denoise = previewer.watching(denoise, tick.pacer, progress.preview)

        def after_drafts(draft: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            return enlarge(draft, job.latent), draws.draw((1, config.in_channels, *job.latent.shape))

        x = solvers.sample(
            denoise, schedule, solvers.updates(schedule, seed, device), origin.to(device), noise, after_drafts
        )
        tick.pacer.finish()
        return check_finite(x.cpu(), "transformer")

    def work(model: Transformer, upscaler: Weights | None = None) -> torch.Tensor:
        enlarge: solvers.Enlarge = solvers.interpolated
        if upscaler:
            enlarge = functools.partial(upscale, upscaler.get(UPSCALER), job.vae.config)
        tick = Ticker("sampling", len(seeds) * len(schedule.steps) * config.num_layers, device, progress)
        started = time.perf_counter()
        with contextlib.closing(
            Denoiser(model, schedule, conditioning.segments, sizes, canvases, len(seeds), tick)
        ) as denoiser:
            latents = [picture(denoiser, enlarge, tick, *each) for each in zip(seeds, origins, strict=True)]
        forecast.learn(job, device, time.perf_counter() - started)
        return torch.cat(latents)[:, :, None]

    stage = needs.of_sampling(job, kernels, device)
    stage = dataclasses.replace(stage, working=stage.working + runner_bytes)
    return with_transformer(job.transformer, stage, kernels, device, progress, work, runner)

"""The stages that use the transformer: choosing its kernels, and sampling."""

import contextlib
import functools
import math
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
from ..engine.sampling.noise import Noise
from ..engine.sampling.tiles import tiled
from ..engine.sampling.upscaler import upscale
from ..engine.size import Size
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
) -> torch.Tensor:
    """[batch, channels, 1, height, width]. The pictures are sampled one by one, so a batch needs no more memory."""
    conditioning = job.conditioning
    assert isinstance(conditioning, Conditioning)
    origins = vae_stages.encode_start(job, device, progress)
    if not job.schedule.steps:
        return torch.cat([origin.latent for origin in origins if origin.latent is not None])[:, :, None]
    posteriors = vae_stages.encode_references(job.vae, conditioning, _framed(job), job.fast, device, progress)
    previewer = vae_stages.previewer(job.vae, kernels, device, progress) if progress.wants_preview else None
    sizes = [job.transformer.config.whole_patches(posterior.size) for posterior in posteriors]

    def work(model: Transformer, upscaler: Weights | None = None) -> torch.Tensor:
        passes = job.passes * job.request.batch_size
        tick = Ticker("sampling", passes * model.config.num_layers, device, progress)
        started = time.perf_counter()
        tiles = list(dict.fromkeys(tiling.tile for tiling in job.tilings))
        runs = math.ceil(passes / len(job.schedule.steps))
        latents = []
        with contextlib.closing(
            Denoiser(model, job.schedule, conditioning.segments, sizes, tiles, runs, tick)
        ) as denoiser:
            for seed, origin in zip(job.request.seeds, origins, strict=True):
                draws = Noise(seed, device)
                noise, references = draws.begin(_shape(job, job.tilings[0].canvas), posteriors, sizes)
                denoise = tiled(functools.partial(denoiser, references=references), job.tiling.side)
                if previewer:
                    denoise = previewer.watching(denoise, tick.pacer, progress.preview)
                steps = solvers.steps_of(job.schedule, seed, device)
                latent = _picture(job, denoise, steps, origin.to(device), noise, draws, _enlarger(job, upscaler))
                tick.pacer.finish()
                latents.append(check_finite(latent.cpu(), "transformer"))
        forecast.learn(job, device, time.perf_counter() - started)
        return torch.cat(latents)[:, :, None]

    stage = needs.of_sampling(job, kernels, device)
    return with_transformer(job.transformer, stage, kernels, device, progress, work, runner)


def _framed(job: Job) -> Size | None:
    """The canvas, if Picture 1 is to fill it exactly."""
    first = job.outline.first_picture
    if first is None:
        return None
    if job.request.follows_picture and not job.start:
        return job.canvas
    # With a typed size, `reference` keeps diffusers' crop, which zooms the picture.
    same_shape = abs(first.width * job.size.height - first.height * job.size.width) <= max(first)
    return job.canvas if job.fast and same_shape else None


def _shape(job: Job, latent: Size) -> tuple[int, ...]:
    return 1, job.transformer.config.in_channels, *latent.shape


def _enlarger(job: Job, upscaler: Weights | None) -> solvers.Enlarge:
    if upscaler is None:
        return solvers.interpolated
    return functools.partial(upscale, upscaler.get(UPSCALER), job.vae.config)


def _picture(
    job: Job,
    denoise: solvers.Denoise,
    steps: Sequence[solvers.Step],
    origin: solvers.Origin,
    noise: torch.Tensor,
    draws: Noise,
    enlarge: solvers.Enlarge,
) -> torch.Tensor:
    """One picture's latent. `noise` has the first step's size."""
    drafts = job.schedule.draft_steps
    if drafts:
        draft = enlarge(solvers.draft(denoise, steps[:drafts], origin, noise), job.latent)
        noise = draws.draw(draft.shape)
        x = origin.keep(solvers.noised(draft, noise, steps[drafts].sigma), noise, steps[drafts - 1])
    else:
        x = origin.begin(noise, steps[0].sigma)
    return solvers.solve(denoise, x, steps[drafts:], origin, noise)

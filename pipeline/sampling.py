"""A job's latents: its pictures are encoded, and each seed is sampled."""

import contextlib
import functools
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from ..engine.conditioning import Conditioning
from ..engine.devices import Ticker, check_finite
from ..engine.progress import Progress
from ..engine.sampling import solvers
from ..engine.sampling.denoiser import Denoiser, RunnerFactory
from ..engine.sampling.noise import Noise
from ..engine.sampling.tiles import tiled
from ..engine.sampling.upscaler import upscale
from ..engine.size import Size
from ..engine.vae.autoencoder import Posterior
from ..engine.vae.preview import Previewer
from ..loaders.models.upscaler import UNIT as UPSCALER
from ..memory.stage_stats import Stage
from ..memory.stages import retry_once
from . import forecast, needs, transformer, vae_stages
from .job import Job


@dataclass(frozen=True)
class Sampled:
    latents: torch.Tensor  # [batch, channels, 1, height, width]
    stages: Sequence[Stage]


@dataclass(frozen=True)
class _Inputs:
    """What the VAE has made for the job."""

    origins: list[solvers.Origin]  # one for each seed
    references: list[Posterior]
    previewer: Previewer | None


def sample(
    job: Job,
    device: torch.device,
    progress: Progress,
    runner: RunnerFactory | None = None,
    forced: Mapping[str, str] | None = None,
) -> Sampled:
    """The pictures are sampled one by one, so a batch needs no more memory. `entered` explains the last two."""
    assert isinstance(job.conditioning, Conditioning)
    origins = vae_stages.encode_start(job, device, progress)
    kernels = transformer.kernels_for(job.workload, device, progress, forced)
    if not job.schedule.steps:
        unchanged = torch.cat([origin.latent for origin in origins if origin.latent is not None])
        stages = transformer.close_run(job.workload, transformer.describe_kernels(kernels))
        return Sampled(unchanged[:, :, None], stages)
    references = vae_stages.encode_references(job.vae, job.conditioning, _framed(job), job.fast, device, progress)
    previewer = vae_stages.previewer(job.vae, kernels, device, progress) if progress.wants_preview else None
    inputs = _Inputs(origins, references, previewer)

    def attempt() -> Sampled:
        advice = needs.sampling_advice(job, kernels, device)
        with transformer.entered(job.workload, device, progress, runner, forced, advice) as entered:
            started = time.perf_counter()
            latents = _batch(job, inputs, entered, progress)
            forecast.learn(job, device, time.perf_counter() - started)
        return Sampled(latents, entered.stages)

    # Workers that share a picture cannot try again alone.
    return attempt() if runner else retry_once(attempt)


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


def _batch(job: Job, inputs: _Inputs, entered: transformer.Entered, progress: Progress) -> torch.Tensor:
    assert isinstance(job.conditioning, Conditioning)
    model = entered.model
    config, device = model.config, model.device
    passes = job.passes * job.request.batch_size
    tick = Ticker("sampling", passes * config.num_layers, device, progress)
    sizes = [config.whole_patches(reference.size) for reference in inputs.references]
    tiles = list(dict.fromkeys(tiling.tile for tiling in job.tilings))
    runs = math.ceil(passes / len(job.schedule.steps))
    first_shape = 1, config.in_channels, *job.tilings[0].canvas.shape
    enlarge: solvers.Enlarge = solvers.interpolated
    if entered.upscaler:
        enlarge = functools.partial(upscale, entered.upscaler.get(UPSCALER), job.vae.config)

    latents = []
    denoiser = Denoiser(model, job.schedule, job.conditioning.segments, sizes, tiles, runs, tick)
    with contextlib.closing(denoiser):
        for seed, origin in zip(job.request.seeds, inputs.origins, strict=True):
            draws = Noise(seed, device)
            noise, references = draws.begin(first_shape, inputs.references, sizes)
            denoise = tiled(functools.partial(denoiser, references=references), job.tiling.side)
            if inputs.previewer:
                denoise = inputs.previewer.watching(denoise, tick.pacer, progress.preview)
            steps = solvers.steps_of(job.schedule, seed, device)
            latent = _picture(job, denoise, steps, origin.to(device), noise, draws, enlarge)
            tick.pacer.finish()
            latents.append(check_finite(latent.cpu(), "transformer"))
    return torch.cat(latents)[:, :, None]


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

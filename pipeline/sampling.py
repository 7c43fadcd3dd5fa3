"""The stages that use the transformer: choosing its kernels, and sampling."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Mapping, Sequence

import torch

from ..engine import solvers
from ..engine.conditioning import Conditioning
from ..engine.denoiser import Denoiser, Transformer
from ..engine.devices import Ticker, check_finite
from ..engine.kernels.kernel_set import KernelSet
from ..engine.layout import BlockRunner, Layout
from ..engine.progress import Progress
from ..engine.weights import Branch, Weights
from ..loaders.handles import Adapter
from ..memory import estimates
from ..memory.kernel_cache import choose_kernels
from ..memory.placement import Needs
from ..memory.weight_cache import CACHE
from . import forecast, needs, vae_stages
from .job import Job

PROBE_ROWS = 2048


def kernels_for(
    job: Job, device: torch.device, progress: Progress, forced: Mapping[str, str] | None = None
) -> KernelSet | None:
    if not job.fast:
        return None
    config, component = job.transformer.config, job.transformer.component

    def make_room() -> None:
        # By now the encoder may have filled a small card, and a GPU's trial runs a block of the model's widths.
        if device.type == "cuda":
            room = estimates.sampling(config, PROBE_ROWS, "bf16", None, device)
            room += max(unit.nbytes for unit in component.units.values())
            CACHE.make_room(Needs("checking kernels", component, [], working=room), device)

    lora = bool(job.transformer.adapters)
    kernels = choose_kernels(
        device, config, component.precision, job.request.attention, progress, forced, make_room, lora
    )
    for note in kernels.notes:
        progress.warn(note)
    return kernels


def _branches(adapters: Sequence[Adapter], held: Sequence[Weights]) -> dict[str, dict[str, list[Branch]]]:
    merged: dict[str, dict[str, list[Branch]]] = {}
    for adapter, weights in zip(adapters, held, strict=True):
        for unit, parts in adapter.branches(weights).items():
            for part, branches in parts.items():
                merged.setdefault(unit, {}).setdefault(part, []).extend(branches)
    return merged


def sample(
    job: Job,
    kernels: KernelSet | None,
    device: torch.device,
    progress: Progress,
    runner: Callable[[Layout], BlockRunner] | None = None,
    runner_bytes: int = 0,
) -> torch.Tensor:
    """[batch, channels, 1, height, width]. The pictures are sampled one by one, so a batch needs no more memory."""
    handle, config, grid, conditioning = job.transformer, job.transformer.config, job.transformer.grid, job.conditioning
    assert isinstance(conditioning, Conditioning)
    posteriors = vae_stages.encode_references(job, conditioning, device, progress)
    previewer = vae_stages.previewer(job.vae, device, progress) if progress.wants_preview else None
    sizes = [config.whole_patches(posterior.size) for posterior in posteriors]

    def picture(denoiser: Denoiser, tick: Ticker, seed: int) -> torch.Tensor:
        x, references = solvers.Noise(seed, device).begin((1, config.in_channels, *job.latent), posteriors, sizes)
        denoise: solvers.Denoise = functools.partial(denoiser, references=references)
        if previewer:
            denoise = previewer.watching(denoise, tick.pacer, progress.preview)
        x = solvers.solve(denoise, x, grid.sigmas, grid.blended)
        tick.pacer.finish()
        return check_finite(x.cpu(), "transformer")

    def work(weights: Weights, adaln: Weights, *loras: Weights) -> torch.Tensor:
        started, seeds = time.perf_counter(), job.request.seeds
        branches = _branches(handle.adapters, loras)
        model = Transformer(config, grid, weights, adaln.get("tables"), device, kernels, branches, runner)
        tick = Ticker("sampling", len(seeds) * grid.steps * config.num_layers, device, progress)
        with contextlib.closing(
            Denoiser(model, conditioning.segments, sizes, job.latent, len(seeds) * grid.steps, tick)
        ) as denoiser:
            latents = torch.cat([picture(denoiser, tick, seed) for seed in seeds])
        forecast.learn(job, device, time.perf_counter() - started)
        return latents[:, :, None]

    stage = needs.of_sampling(job, kernels, device)
    # Workers that share a picture cannot retry alone.
    return CACHE.run(
        dataclasses.replace(stage, working=stage.working + runner_bytes), device, progress, work, retry=runner is None
    )

"""A conditioning becomes pictures, one stage at a time, each within the budget."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from ..engine.conditioning import BOTH, Conditioning
from ..engine.kernels.kernel_set import KernelSet
from ..engine.layout import BlockRunner, Layout
from ..engine.progress import Progress
from ..engine.sampler import Sampler, Transformer
from ..engine.vae import autoencoder
from ..engine.vae.preview import Previewer
from ..engine.vae.tiles import Share
from ..engine.weights import Branch, Branches, Tensors
from ..loaders.handles import TransformerHandle, VaeHandle
from ..memory import estimates
from ..memory.disk_cache import key_for
from ..memory.encoding_cache import ENCODING_CACHE, content
from ..memory.kernel_cache import choose_kernels
from ..memory.placement import Needs
from ..memory.stage_stats import STAGE_STATS, Stage
from ..memory.weight_cache import CACHE
from . import forecast
from .job import Job, Outline, Size, vae_needs
from .request import Request

PROBE_ROWS = 2048


@dataclass(frozen=True, eq=False)
class Result:
    pixels: torch.Tensor  # [batch, height, width, 3] uint8
    latents: torch.Tensor  # [batch, channels, 1, height, width], normalised, at the canvas size
    job: Job
    kernels: dict[str, str]
    stages: Sequence[Stage]

    @property
    def images(self) -> list[Image.Image]:
        return [Image.fromarray(picture.numpy()) for picture in self.pixels]


def resize(pixels: torch.Tensor, size: Size) -> torch.Tensor:
    if (pixels.shape[1], pixels.shape[0]) == size:
        return pixels
    return torch.from_numpy(np.array(Image.fromarray(pixels.numpy()).resize(size, Image.Resampling.LANCZOS)))


def encode_picture(
    vae: VaeHandle, pixels: torch.Tensor, fast: bool, device: torch.device, progress: Progress
) -> autoencoder.Posterior:
    def run() -> Tensors:
        needs = vae_needs(vae, "encoder", (pixels.shape[1], pixels.shape[0]), fast, device)
        with CACHE.hold(needs, device, progress) as weights:
            return {"moments": autoencoder.encode(vae.config, weights.get("encoder"), pixels, fast, progress)}

    key = key_for(device, vae.component.key, fast, content(pixels))
    return autoencoder.Posterior(ENCODING_CACHE.through(key, run)["moments"], vae.config)


def whole_tokens(size: Size, canvas: Size, multiple: int) -> Size:
    """The size next to `size` that is made of whole tokens and is nearest to the canvas in shape."""
    widths, heights = ({max(1, f(side / multiple)) * multiple for f in (math.floor, math.ceil)} for side in size)
    options = sorted((width, height) for width in widths for height in heights)
    return min(options, key=lambda option: abs(math.log(option[0] * canvas[1] / (option[1] * canvas[0]))))


def encode_references(job: Job, conditioning: Conditioning, progress: Progress) -> list[autoencoder.Posterior]:
    pictures = [reference.pixels for reference in conditioning.latent_references]
    if job.request.follows_picture and conditioning.references[0].use == BOTH:
        # Stock crops a reference to whole tokens, so the edit would come back zoomed by up to 31 pixels.
        pictures[0] = resize(pictures[0], whole_tokens(job.outline.references[0], job.canvas, job.multiple))
    return [encode_picture(job.vae, pixels, job.fast, job.device, progress) for pixels in pictures]


def _previewer(job: Job, progress: Progress) -> Previewer:
    def run() -> Tensors:
        needs = vae_needs(job.vae, "decoder", (256, 256), False, job.device)
        with CACHE.hold(dataclasses.replace(needs, stage="fitting the preview"), job.device, progress) as weights:
            decode = functools.partial(autoencoder.decode, job.vae.config, weights.get("decoder"))
            return {"weight": Previewer.fit(lambda z: decode(z, None, Progress()), job.vae.config["latent_channels"])}

    return Previewer(
        ENCODING_CACHE.through(key_for(job.device, job.vae.component.key, "preview"), run)["weight"].to(job.device)
    )


def _branches(job: Job, stack: contextlib.ExitStack, progress: Progress) -> dict[str, Branches]:
    merged: dict[str, dict[str, list[Branch]]] = {}
    for adapter in job.transformer.adapters:
        needs = Needs("applying a LoRA", adapter.component, list(adapter.component.units), measured=False)
        for unit, parts in adapter.branches(stack.enter_context(CACHE.hold(needs, job.device, progress))).items():
            for part, branches in parts.items():
                merged.setdefault(unit, {}).setdefault(part, []).extend(branches)
    return dict(merged)


def sample(
    job: Job,
    conditioning: Conditioning,
    kernels: KernelSet | None,
    progress: Progress,
    runner: Callable[[Layout], BlockRunner] | None = None,
) -> torch.Tensor:
    """[batch, channels, 1, height, width]. The pictures are sampled one by one, so a batch needs no more memory."""
    references = encode_references(job, conditioning, progress)
    previewer = _previewer(job, progress) if progress.wants_preview else None
    handle, seeds = job.transformer, job.request.seeds
    with contextlib.ExitStack() as stack:
        branches = _branches(job, stack, progress)
        weights = stack.enter_context(CACHE.hold(job.sampling(kernels), job.device, progress))
        started = time.perf_counter()
        model = Transformer(handle.config, handle.schedule, weights, job.device, kernels, branches, runner)
        sampler = Sampler(model, conditioning.segments, references, job.latent, progress, len(seeds), previewer)
        latents = torch.cat([sampler(seed) for seed in seeds])[:, :, None]
        del sampler, model, branches  # before the cache gives freed memory back
    forecast.learn(job, time.perf_counter() - started)
    return latents


def decode(
    vae: VaeHandle,
    latents: torch.Tensor,
    size: Size,
    needs: Needs,
    kernels: KernelSet | None,
    device: torch.device,
    progress: Progress,
    share: Share | None = None,
) -> torch.Tensor:
    """[batch, height, width, 3] uint8 at `size`."""
    with CACHE.hold(needs, device, progress) as weights:
        decoder = weights.get("decoder")
        pixels = torch.empty(len(latents), size[1], size[0], 3, dtype=torch.uint8)
        for picture, latent in zip(pixels, latents, strict=True):
            decoded = autoencoder.decode(vae.config, decoder, latent[None, :, 0], kernels, progress, share)
            picture.copy_(resize(decoded, size))
            del decoded
    return pixels


def kernels_for(job: Job, progress: Progress, forced: Mapping[str, str] | None = None) -> KernelSet | None:
    if not job.fast:
        return None
    config, component, device = job.transformer.config, job.transformer.component, job.device

    def make_room() -> None:
        # By now the encoder may have filled a small card, and a GPU's trial runs a block of the model's widths.
        room = estimates.sampling(config, PROBE_ROWS, "bf16", None, device)
        room += max(unit.nbytes for unit in component.units.values())
        CACHE.make_room(Needs("checking kernels", component, [], working=room), device)

    before = make_room if device.type == "cuda" else None
    with CACHE.lock:  # always taken before the choices' own
        return choose_kernels(device, config, component.precision, job.request.attention, progress, forced, before)


def finish(job: Job, pixels: torch.Tensor, latents: torch.Tensor, kernels: KernelSet | None) -> Result:
    described = {"path": job.request.kernels, **(kernels.describe() if kernels else {})}
    facts = {"canvas": list(job.canvas), "tokens": job.tokens, "precision": job.transformer.component.precision}
    return Result(pixels, latents, job, described, STAGE_STATS.close_run({**facts, "kernels": described}))


@torch.inference_mode()
def generate(
    transformer: TransformerHandle,
    vae: VaeHandle,
    conditioning: Conditioning,
    request: Request,
    device: torch.device,
    progress: Progress,
) -> Result:
    job = Job(transformer, vae, Outline.of(conditioning), request, device)
    with CACHE.lock:
        job.check()
        kernels = kernels_for(job, progress)
        progress.inform(forecast.describe(job, kernels))
        latents = sample(job, conditioning, kernels, progress)
        pixels = decode(vae, latents, job.size, job.decoding(), kernels, device, progress)
        return finish(job, pixels, latents, kernels)

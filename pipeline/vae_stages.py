"""The stages that use the VAE: encoding pictures, fitting the preview and decoding."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from ..engine.conditioning import BOTH, Conditioning
from ..engine.kernels.kernel_set import KernelSet
from ..engine.pictures.references import resize
from ..engine.pictures.sizes import MULTIPLE
from ..engine.progress import Progress
from ..engine.sampling.solvers import Origin
from ..engine.size import Size
from ..engine.vae import autoencoder
from ..engine.vae.preview import CHART_SIDE, Previewer
from ..engine.vae.tiles import Share
from ..engine.weights import Tensors
from ..loaders.handles import VaeHandle
from ..memory.disk_cache import key_for
from ..memory.encoding_cache import cached_encoding, content
from ..memory.placement import Needs
from ..memory.stage_stats import STAGE_STATS, Stage
from ..memory.stages import holding, retry_once
from . import needs
from .job import Job


def encode_picture(
    vae: VaeHandle, pixels: torch.Tensor, fast: bool, device: torch.device, progress: Progress
) -> autoencoder.Posterior:
    """From [height, width, 3] uint8."""
    kernels = KernelSet() if fast else None
    stage = needs.of_vae(vae, "encoder", Size.of_pixels(pixels), fast, device)

    def attempt() -> Tensors:
        with holding(stage, device, progress) as held:
            return {"moments": autoencoder.encode(vae.config, held.weights.get("encoder"), pixels, kernels, progress)}

    key = key_for(device, vae.component.key, fast, content(pixels))
    moments = cached_encoding(key, lambda: retry_once(attempt), "picture")["moments"]
    return autoencoder.Posterior(moments, vae.config)


def whole_tokens(size: Size, canvas: Size, multiple: int) -> Size:
    """The size next to `size` that is made of whole tokens and is nearest to the canvas in shape."""

    def neighbours(side: int) -> list[int]:
        return [max(1, rounding(side / multiple)) * multiple for rounding in (math.floor, math.ceil)]

    def skew(option: Size) -> float:
        return abs(math.log(option.width * canvas.height / (option.height * canvas.width)))

    options = itertools.starmap(Size, itertools.product(neighbours(size.width), neighbours(size.height)))
    return min(options, key=skew)


def encode_references(
    vae: VaeHandle,
    conditioning: Conditioning,
    framed: Size | None,
    fast: bool,
    device: torch.device,
    progress: Progress,
) -> list[autoencoder.Posterior]:
    """`framed` is the canvas, if Picture 1 is to fill it exactly."""
    pictures = [reference.pixels for reference in conditioning.latent_references]
    if framed and pictures and conditioning.references[0].use == BOTH:
        # diffusers crops a reference to whole tokens, so the edit would come back zoomed by up to 31 pixels.
        pictures[0] = resize(pictures[0], whole_tokens(Size.of_pixels(pictures[0]), framed, MULTIPLE))
    posteriors = [encode_picture(vae, pixels, fast, device, progress) for pixels in pictures]
    for reference in conditioning.encoded:
        posteriors.append(autoencoder.Posterior(reference.values, vae.config if reference.moments else None))
    return posteriors


def encode_start(job: Job, device: torch.device, progress: Progress) -> list[Origin]:
    """On the CPU, one for each picture of the batch."""
    if not job.start or (job.start.mask is None and job.schedule.sigmas[0] == 1 and job.schedule.steps):
        return [Origin()] * job.request.batch_size
    origins = []
    for start in map(job.start.item, range(len(job.start))):
        latent = start.latents
        if start.pixels is not None:
            latent = encode_picture(job.vae, resize(start.pixels[0], job.canvas), job.fast, device, progress).mean()
        # The maximum, so that every latent pixel that the mask touches may change.
        mask = None if start.mask is None else F.adaptive_max_pool2d(start.mask[None], job.latent.shape)
        origins.append(Origin(latent, mask))
    return origins * (job.request.batch_size // len(origins))


def previewer(vae: VaeHandle, kernels: KernelSet | None, device: torch.device, progress: Progress) -> Previewer:
    """A linear map from latents to colours, fitted once for each VAE."""
    halves = list(vae.component.units)
    chart = Size(CHART_SIDE, CHART_SIDE)
    working = max(needs.of_vae(vae, half, chart, True, device).working for half in halves)
    stage = Needs("fitting the preview", vae.component, [], halves, working, one_pass=True)
    plain = KernelSet(kernels.dense if kernels else "native")

    def attempt() -> Tensors:
        with holding(stage, device, progress) as held:

            def encode(pixels: torch.Tensor) -> torch.Tensor:
                moments = autoencoder.encode(vae.config, held.weights.get("encoder"), pixels, plain, Progress())
                return autoencoder.Posterior(moments, vae.config).mean()

            def decode(latent: torch.Tensor) -> torch.Tensor:
                return autoencoder.decode(vae.config, held.weights.get("decoder"), latent, plain, Progress())

            return {"weight": Previewer.fit(encode, decode)}

    key = key_for(device, vae.component.key, "preview from a chart")
    return Previewer(cached_encoding(key, lambda: retry_once(attempt), "model")["weight"].to(device))


@dataclass(frozen=True)
class Decoded:
    pixels: torch.Tensor  # [batch, height, width, 3] uint8
    stages: Sequence[Stage]


def decode(
    vae: VaeHandle,
    latents: torch.Tensor,
    size: Size,
    stage: Needs,
    kernels: KernelSet | None,
    device: torch.device,
    progress: Progress,
    share: Share | None = None,
) -> Decoded:
    """The pictures at `size`. It counts as the end of the last run."""

    def update(index: int, name: str, done: int, total: int) -> None:
        progress.update(name, index * total + done, len(latents) * total)

    def attempt() -> torch.Tensor:
        with holding(stage, device, progress) as held:
            decoder = held.weights.get("decoder")
            pixels = torch.empty(len(latents), *size.shape, 3, dtype=torch.uint8)
            for index, latent in enumerate(latents):
                of_batch = progress.replacing(update=functools.partial(update, index))
                picture = autoencoder.decode(vae.config, decoder, latent[None, :, 0], kernels, of_batch, share)
                pixels[index] = resize(picture, size)
            return pixels

    # Workers that share a picture cannot try again alone.
    pixels = attempt() if share else retry_once(attempt)
    return Decoded(pixels, STAGE_STATS.extend_run())

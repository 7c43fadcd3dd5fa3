"""The stages that use the VAE: encoding pictures, fitting the preview and decoding."""

import functools
import math

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from ..engine.conditioning import BOTH, Conditioning
from ..engine.kernels.kernel_set import KernelSet
from ..engine.pictures import masks
from ..engine.progress import Progress
from ..engine.sampling.solvers import Origin
from ..engine.size import Size
from ..engine.vae import autoencoder
from ..engine.vae.preview import CHART_SIDE, Previewer
from ..engine.vae.tiles import Share
from ..engine.weights import Tensors, Weights
from ..loaders.handles import VaeHandle
from ..memory.disk_cache import key_for
from ..memory.encoding_cache import cached_encoding, content
from ..memory.kernel_cache import choose_kernels
from ..memory.placement import Needs
from ..memory.weight_cache import CACHE
from . import needs
from .job import Job

PATCH = 2  # latent pixels along a token's side
WORTH_COMPILING = 10**8  # bytes of VAE


def resize(pixels: torch.Tensor, size: Size) -> torch.Tensor:
    if Size.of_pixels(pixels) == size:
        return pixels
    return torch.from_numpy(np.array(Image.fromarray(pixels.numpy()).resize(size, Image.Resampling.LANCZOS)))


def encode_picture(
    vae: VaeHandle, pixels: torch.Tensor, fast: bool, device: torch.device, progress: Progress
) -> autoencoder.Posterior:
    def work(weights: Weights) -> Tensors:
        return {"moments": autoencoder.encode(vae.config, weights.get("encoder"), pixels, kernels, progress)}

    kernels = KernelSet() if fast else None
    if fast and device.type == "cuda" and vae.component.nbytes > WORTH_COMPILING:
        kernels = choose_kernels(device, None, "bf16", "exact", progress)
    key = key_for(device, vae.component.key, kernels and kernels.vae, content(pixels))
    stage = needs.of_vae(vae, "encoder", Size.of_pixels(pixels), fast, device)
    with CACHE.lock:
        moments = cached_encoding(key, lambda: CACHE.run(stage, device, progress, work))["moments"]
    return autoencoder.Posterior(moments, vae.config)


def whole_tokens(size: Size, canvas: Size, multiple: int) -> Size:
    """The size next to `size` that is made of whole tokens and is nearest to the canvas in shape."""
    widths, heights = ({max(1, f(side / multiple)) * multiple for f in (math.floor, math.ceil)} for side in size)
    options = sorted(Size(width, height) for width in widths for height in heights)
    return min(options, key=lambda option: abs(math.log(option[0] * canvas[1] / (option[1] * canvas[0]))))


def encode_references(
    vae: VaeHandle,
    conditioning: Conditioning,
    followed: Size | None,
    fast: bool,
    device: torch.device,
    progress: Progress,
) -> list[autoencoder.Posterior]:
    """`followed` is the canvas, if it follows Picture 1."""
    pictures = [reference.pixels for reference in conditioning.latent_references]
    if followed and pictures and conditioning.references[0].use == BOTH:
        # Stock crops a reference to whole tokens, so the edit would come back zoomed by up to 31 pixels.
        pictures[0] = resize(pictures[0], whole_tokens(conditioning.outline.references[0], followed, vae.ratio * PATCH))
    encoded = [
        autoencoder.Posterior(each.values, vae.config if each.moments else None) for each in conditioning.encoded
    ]
    return [encode_picture(vae, pixels, fast, device, progress) for pixels in pictures] + encoded


def encode_start(job: Job, device: torch.device, progress: Progress) -> list[Origin]:
    """On the CPU, one for each picture of the batch."""
    if not job.start or (job.start.mask is None and job.schedule.sigmas[0] == 1):
        return [Origin()] * job.request.batch_size
    origins = []
    for start in map(job.start.item, range(len(job.start))):
        latent = start.latents
        if start.pixels is not None:
            latent = encode_picture(job.vae, resize(start.pixels[0], job.canvas), job.fast, device, progress).mean()
        # The maximum, so that every latent pixel that the mask touches may change.
        origins.append(
            Origin(latent, None if start.mask is None else F.adaptive_max_pool2d(start.mask[None], job.latent.shape))
        )
    return origins * (job.request.batch_size // len(origins))


@torch.inference_mode()
def paste_back(job: Job, pixels: torch.Tensor) -> torch.Tensor:
    """What was not to change gets its own pixels again."""
    if job.crop:
        stitched = (masks.stitch(picture[None].float().div_(255), job.crop) for picture in pixels)
        # Rounded down, as ComfyUI's Save Image does, so that a soft mask gives the graph's bytes.
        return torch.cat([picture.mul_(255).clamp_(0, 255).byte() for picture in stitched])
    for index, picture in enumerate(pixels if job.start else ()):
        start = job.start.item(index)  # type: ignore[union-attr]
        if start.pixels is not None and not job.schedule.steps:
            picture.copy_(resize(start.pixels[0], job.size))
        elif start.pixels is not None and start.mask is not None:
            mask = F.interpolate(start.mask[None], job.size[::-1], mode="area")[0, 0, ..., None]
            picture.copy_(torch.lerp(resize(start.pixels[0], job.size).float(), picture.float(), mask).round_())
    return pixels


def previewer(vae: VaeHandle, kernels: KernelSet | None, device: torch.device, progress: Progress) -> Previewer:
    def work(weights: Weights) -> Tensors:
        def encode(pixels: torch.Tensor) -> torch.Tensor:
            moments = autoencoder.encode(vae.config, weights.get("encoder"), pixels, plain, Progress())
            return autoencoder.Posterior(moments, vae.config).mean()

        plain = KernelSet(kernels.dense if kernels else "native")
        decode = functools.partial(
            autoencoder.decode, vae.config, weights.get("decoder"), kernels=plain, progress=Progress()
        )
        return {"weight": Previewer.fit(encode, decode)}

    halves = list(vae.component.units)
    working = max(needs.of_vae(vae, half, Size(CHART_SIDE, CHART_SIDE), True, device).working for half in halves)
    stage = Needs("fitting the preview", vae.component, [], halves, working, one_pass=True)
    key = key_for(device, vae.component.key, "preview from a chart")
    with CACHE.lock:
        return Previewer(cached_encoding(key, lambda: CACHE.run(stage, device, progress, work))["weight"].to(device))


def decode(
    vae: VaeHandle,
    latents: torch.Tensor,
    size: Size,
    stage: Needs,
    kernels: KernelSet | None,
    device: torch.device,
    progress: Progress,
    share: Share | None = None,
) -> torch.Tensor:
    """[batch, height, width, 3] uint8 at `size`."""

    def work(weights: Weights) -> torch.Tensor:
        decoder = weights.get("decoder")
        pixels = torch.empty(len(latents), size[1], size[0], 3, dtype=torch.uint8)
        for index, latent in enumerate(latents):
            whole = progress.replacing(
                update=lambda name, done, total, index=index: progress.update(
                    name, index * total + done, len(latents) * total
                )
            )
            pixels[index] = resize(
                autoencoder.decode(vae.config, decoder, latent[None, :, 0], kernels, whole, share), size
            )
        return pixels

    return CACHE.run(stage, device, progress, work, retry=share is None)  # workers that share cannot retry alone

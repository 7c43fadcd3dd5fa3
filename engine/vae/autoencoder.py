"""Pixels to latents and back. With no kernels given, both are diffusers' own code."""

import functools
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from diffusers import AutoencoderKLMiniMaxH3Image
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution

from ..devices import Ticker, check_finite
from ..kernels.kernel_set import KernelSet
from ..kernels.vae_ops import DecoderShape
from ..modules import fill, shallow_copy
from ..progress import Progress, log
from ..size import Size
from ..weights import Tensors
from . import encoder, tiles

PIXEL_MEAN, PIXEL_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
Config = Mapping[str, Any]


def ratio(config: Config) -> int:
    """Pixels along a latent pixel's side."""
    return math.prod(config["spatial_downsample_factors"])


def _channels(values: Sequence[float], device: torch.device) -> torch.Tensor:
    return torch.tensor(values, device=device).view(1, -1, 1, 1)


@dataclass(frozen=True)
class Posterior:
    """An encoded picture. Each seed draws its own sample from it."""

    moments: torch.Tensor  # [1, 2 x channels, height, width] on the CPU
    config: Config | None  # None if `moments` is a plain normalised latent, which draws nothing

    @property
    def size(self) -> Size:
        return Size.of(self.moments)

    def sample(self, generator: torch.Generator, device: torch.device) -> torch.Tensor:
        if self.config is None:
            return self.moments.to(device)
        drawn = DiagonalGaussianDistribution(self.moments.to(device)).sample(generator)
        return self._normalised(drawn.half().float())  # diffusers rounds through fp16

    def mean(self) -> torch.Tensor:
        return self._normalised(self.moments.chunk(2, dim=1)[0])

    def _normalised(self, latent: torch.Tensor) -> torch.Tensor:
        assert self.config
        mean, std = (_channels(self.config[name], latent.device) for name in ("latents_mean", "latents_std"))
        return (latent - mean) / std


@functools.lru_cache(maxsize=4)
def _empty_module(config: str) -> AutoencoderKLMiniMaxH3Image:
    """The VAE on the meta device. Building even that takes a tenth of a second, during which a GPU would stand idle."""
    with torch.device("meta"):
        vae = AutoencoderKLMiniMaxH3Image.from_config(json.loads(config))
    for block in vae.decoder.transformer_blocks:
        block.attn.set_attention_backend("native")  # whatever DIFFUSERS_ATTN_BACKEND or another node pack chose
    return vae


def _module(config: Config, tensors: Tensors) -> AutoencoderKLMiniMaxH3Image:
    """The VAE with the weights of one of its halves."""
    vae = shallow_copy(_empty_module(json.dumps(dict(config))))
    rope = type(vae.decoder.rope)(DecoderShape.of(config).rotated, config["decoder_rope_theta"], num_axes=2)
    device = next(iter(tensors.values())).device
    return fill(vae, tensors, {"decoder.rope": rope.to(device)})


def encode(
    config: Config, tensors: Tensors, pixels: torch.Tensor, kernels: KernelSet | None, progress: Progress
) -> torch.Tensor:
    """Moments on the CPU, from [height, width, 3] uint8. A rim narrower than a latent pixel is dropped."""
    vae = _module(config, tensors)
    device = tensors["quant_conv.weight"].device
    size = Size.of_pixels(pixels).divided(ratio(config)).times(ratio(config))
    x = pixels.to(device).permute(2, 0, 1)[None, :, : size.height, : size.width].float().div_(255.0)
    x.sub_(_channels(PIXEL_MEAN, device)).div_(_channels(PIXEL_STD, device))
    tick = Ticker("encoding pictures", tiles.count(*size), device, progress)
    tick(0)
    if kernels is None:
        vae.quant_conv.register_forward_hook(lambda *_: tick(1))
        return check_finite(vae.encode(x, return_dict=False)[0].parameters.cpu(), "VAE encoder")
    dtype = encoder.compute_type(device)
    moments = encoder.encode(vae, x.to(dtype), tick).cpu()
    if dtype == torch.float16 and not moments.isfinite().all():
        log.warning("H3 Kiln: this picture overflows the VAE encoder in fp16, so it is encoded again in fp32.")
        moments = encoder.encode(vae, x, lambda _: tick(0)).cpu()
    return check_finite(moments, "VAE encoder")


def decode(
    config: Config,
    tensors: Tensors,
    latent: torch.Tensor,
    kernels: KernelSet | None,
    progress: Progress,
    share: tiles.Share | None = None,
) -> torch.Tensor:
    """[height, width, 3] uint8 on the CPU, from one normalised latent, [1, channels, height, width]."""
    vae = _module(config, tensors)
    device = tensors["post_quant_conv.weight"].device
    z = latent.to(device) * _channels(config["latents_std"], device) + _channels(config["latents_mean"], device)
    tick = Ticker("decoding", tiles.count(*Size.of(z).times(ratio(config))), device, progress)
    tick(0)
    if kernels:
        image = tiles.decode(vae, z.bfloat16(), kernels, tick, share)
    else:
        vae.decoder.register_forward_hook(lambda *_: tick(1))
        image = vae.decode(z, return_dict=False)[0].float()
    image = check_finite(image, "VAE decoder").mul_(_channels(PIXEL_STD, device)).add_(_channels(PIXEL_MEAN, device))
    # diffusers cuts the fraction off; it does not round.
    return image.clamp_(0, 1).mul_(255).to(torch.uint8)[0].permute(1, 2, 0).contiguous().cpu()

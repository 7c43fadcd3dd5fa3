"""LBH-123-AI's latent upscaler. It is a 3D network, which on one frame is exactly this 2D one."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F

from ..size import Size
from ..weights import Tensors

Tensor = torch.Tensor
GROUPS = 32


def upscale(weights: Tensors, vae_config: Mapping[str, Any], latent: Tensor, size: Size) -> Tensor:
    """`weights` has the file's names, with each convolution cut to its middle frame."""

    def pair(name: str) -> tuple[Tensor, Tensor]:
        return weights[f"{name}.weight"], weights[f"{name}.bias"]

    def conv(name: str, x: Tensor) -> Tensor:
        weight, bias = pair(name)
        return F.conv2d(F.silu(x), weight, bias, padding="same", groups=x.shape[1] // weight.shape[1])

    def norm(name: str, x: Tensor) -> Tensor:
        return F.group_norm(x, GROUPS, *pair(name))

    def stage(name: str, x: Tensor) -> Tensor:
        count = 1 + max(int(key.split(".")[1]) for key in weights if key.startswith(name))
        for block in (f"{name}.{index}" for index in range(count)):
            if f"{block}.dwconv.weight" in weights:
                x = x + F.conv2d(conv(f"{block}.dwconv", norm(f"{block}.norm", x)), *pair(f"{block}.pwconv"))
            else:
                h = conv(f"{block}.in_layers.2", norm(f"{block}.in_layers.0", x))
                scale, shift = F.linear(F.silu(hint), *pair(f"{block}.emb_layers.1")).view(2, -1, 1, 1)
                x = x + conv(f"{block}.out_layers.2", norm(f"{block}.out_norm", h) * (1 + scale) + shift)
        return x

    first, bias = pair("embed.0")
    factor = (size.height / latent.shape[2] + size.width / latent.shape[3]) / 2
    hint = F.linear(F.silu(first[:, 0] * (factor - 1) + bias), *pair("embed.2"))
    # It was trained on latents that had been normalised a second time.
    mean, std = (
        torch.tensor(vae_config[name]).view(-1, 1, 1).to(latent.device, non_blocking=latent.is_cuda)
        for name in ("latents_mean", "latents_std")
    )
    x = stage("in_blocks", F.conv2d(((latent - mean) / std).to(first.dtype), *pair("conv_in"), padding="same"))
    x = stage("out_blocks", F.interpolate(x, size.shape, mode="bilinear"))
    return conv("conv_out", norm("norm_out", x)).float() * std + mean

"""The fast VAE encoder: diffusers' tiles in batches, through the 2D network that its causal 3D one is on one frame.

It is never compiled. Its levels would need dozens of graphs, for a stage that runs once for each picture.
"""

import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLMiniMaxH3Image
from torch.nn import Conv3d, GroupNorm

from ..size import Size
from .tiles import OVERLAP, TILE

Tensor = torch.Tensor
ALL_SIDES = (1, 1, 1, 1)
RIGHT_AND_BOTTOM = (0, 1, 0, 1)


def batch_size(device: torch.device) -> int:
    return 8 if device.type == "cuda" else 1


def compute_type(device: torch.device) -> torch.dtype:
    """On a GPU diffusers' fp32 convolutions run in TF32, which has fp16's precision and more range."""
    return torch.float16 if device.type == "cuda" else torch.float32


def encode(vae: AutoencoderKLMiniMaxH3Image, x: Tensor, tick: Callable[[int], None]) -> Tensor:
    """Moments in fp32, from normalised pixels [1, 3, height, width] in the type to compute in."""
    size = Size.of(x)
    tops, heights, overlaps_down = vae._split_tiles(size.height, TILE, OVERLAP)
    lefts, widths, overlaps_across = vae._split_tiles(size.width, TILE, OVERLAP)
    tiles = [x[..., top : top + heights[0], left : left + widths[0]] for top, left in itertools.product(tops, lefts)]
    network = _Network(vae, x.dtype)
    step = batch_size(x.device)
    moments: list[Tensor] = []
    for start in range(0, len(tiles), step):
        batch = tiles[start : start + step]
        moments += network(torch.cat(batch)).float().split(1)
        tick(len(batch))
    rows = [moments[start : start + len(lefts)] for start in range(0, len(tiles), len(lefts))]
    ratio = vae.spatial_compression_ratio
    down = [overlap // ratio for overlap in overlaps_down]
    across = [overlap // ratio for overlap in overlaps_across]
    return vae._stitch_tiles(rows, down, across)


class _Network:
    def __init__(self, vae: AutoencoderKLMiniMaxH3Image, dtype: torch.dtype) -> None:
        self._vae = vae
        self._dtype = dtype
        self._converted: dict[Conv3d | GroupNorm, tuple[Tensor, Tensor]] = {}

    def _weights(self, layer: Conv3d | GroupNorm) -> tuple[Tensor, Tensor]:
        """The layer's weight and bias, converted once for all the batches."""
        if layer not in self._converted:
            weight: Tensor = layer.weight
            if isinstance(layer, Conv3d):
                # A causal convolution pads one frame with zeros before it, so only its kernel's last slice counts.
                weight = _in_fastest_order(weight[:, :, -1].to(self._dtype))
            assert layer.bias is not None
            self._converted[layer] = weight.to(self._dtype), layer.bias.to(self._dtype)
        return self._converted[layer]

    def _conv(self, layer: Conv3d, x: Tensor) -> Tensor:
        return F.conv2d(x, *self._weights(layer), layer.stride[1:])

    def _padded(self, x: Tensor, sides: tuple[int, ...]) -> Tensor:
        return _in_fastest_order(F.pad(x, sides, self._vae.encoder.conv_in.spatial_padding_mode))

    def _activated(self, norm: GroupNorm, x: Tensor) -> Tensor:
        """The group norm and SiLU, padded for the next convolution."""
        normed = F.group_norm(x, norm.num_groups, *self._weights(norm), norm.eps)
        return self._padded(F.silu(normed, inplace=True), ALL_SIDES)

    def __call__(self, x: Tensor) -> Tensor:
        encoder = self._vae.encoder
        x = self._conv(encoder.conv_in, self._padded(x, ALL_SIDES))
        for level in encoder.down_blocks:
            for block in level.resnets:
                branch = self._conv(block.conv1, self._activated(block.norm1, x))
                branch = self._activated(block.norm2, branch)
                if block.conv_shortcut is not None:
                    x = self._conv(block.conv_shortcut, x)
                x = self._conv(block.conv2, branch).add_(x)
                del branch
            for step in level.downsamplers or ():
                if step.spatial_stride == 2:
                    x = self._padded(x, RIGHT_AND_BOTTOM)
                x = self._conv(step.conv, x)
        x = self._conv(encoder.conv_out, self._activated(encoder.norm_out, x))
        return self._conv(self._vae.quant_conv, x)


def _in_fastest_order(x: Tensor) -> Tensor:
    """With the channels last on CUDA, where cuDNN would otherwise transpose it twice."""
    return x.contiguous(memory_format=torch.channels_last if x.is_cuda else torch.contiguous_format)

"""The fast VAE encoder: stock's tiles in batches, through the 2D network that its causal 3D one is on one frame."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from ..kernels import vae_ops as ops
from .tiles import OVERLAP, TILE

Tensor = torch.Tensor


def batch_size(device: torch.device) -> int:
    return 8 if device.type == "cuda" else 1


def encode(vae: Any, x: Tensor, run: ops.Run, tick: Callable[[int], None]) -> Tensor:
    """Moments in fp32, from normalised pixels [1, 3, height, width] in the type to compute in."""
    (tops, heights, down), (lefts, widths, across) = (vae._split_tiles(side, TILE, OVERLAP) for side in x.shape[2:])
    tiles = [x[..., y : y + heights[0], left : left + widths[0]] for y, left in itertools.product(tops, lefts)]
    network, size, moments = _Network(vae, x.dtype, run), batch_size(x.device), list[Tensor]()
    for batch in (tiles[start : start + size] for start in range(0, len(tiles), size)):
        moments += network(torch.cat(batch)).float().split(1)
        tick(len(batch))
    rows = [moments[start : start + len(lefts)] for start in range(0, len(tiles), len(lefts))]
    return vae._stitch_tiles(rows, *([n // vae.spatial_compression_ratio for n in each] for each in (down, across)))


class _Network:
    def __init__(self, vae: Any, dtype: torch.dtype, run: ops.Run) -> None:
        self._vae, self._run = vae, run

        @functools.cache
        def weights(layer: Any) -> tuple[Tensor, Tensor]:
            if layer.weight.ndim == 1:
                return layer.weight.to(dtype), layer.bias.to(dtype)
            # A causal convolution pads one frame with zeros before it, so only its kernel's last slice counts.
            order = torch.channels_last if layer.weight.is_cuda else torch.contiguous_format
            return layer.weight[:, :, -1].to(dtype).contiguous(memory_format=order), layer.bias.to(dtype)

        self._weights = weights

    def _conv(self, layer: Any, x: Tensor) -> Tensor:
        return F.conv2d(x, *self._weights(layer), layer.stride[1:])

    def _norm(self, norm: Any) -> tuple[Any, ...]:
        return norm.num_groups, *self._weights(norm), norm.eps, self._vae.encoder.conv_in.spatial_padding_mode

    def _unbiased(self, conv: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        """The convolution's result, and the bias that the next kernel adds to it."""
        weight, bias = self._weights(conv)
        return F.conv2d(x, weight), bias

    def _activated(self, norm: Any, terms: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        """`terms` are x alone, or a residual block's three that are yet to be added. Gives x too."""
        if len(terms) == 1:
            return terms[0], self._run(ops.activated, terms[0], None, *self._norm(norm))
        return self._run(ops.add_activated, *terms, *self._norm(norm))

    def __call__(self, x: Tensor) -> Tensor:
        encoder, run, mode = self._vae.encoder, self._run, self._vae.encoder.conv_in.spatial_padding_mode
        terms: tuple[Tensor, ...] = (self._conv(encoder.conv_in, ops.padded(x, (1, 1, 1, 1), mode)),)
        for level in encoder.down_blocks:
            for block in level.resnets:
                (x, h), terms = self._activated(block.norm1, terms), ()
                h = run(ops.activated, *self._unbiased(block.conv1, h), *self._norm(block.norm2))
                x = x if block.conv_shortcut is None else self._conv(block.conv_shortcut, x)
                terms = x, *self._unbiased(block.conv2, h)
                del x, h
            for step in level.downsamplers or ():
                x = run(ops.add_padded, *terms, mode) if step.spatial_stride == 2 else run(ops.added, *terms)
                terms = (self._conv(step.conv, x),)
        x = self._conv(encoder.conv_out, self._activated(encoder.norm_out, terms)[1])
        return self._conv(self._vae.quant_conv, x)

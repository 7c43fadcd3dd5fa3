"""The fast VAE decoder: stock's tiles, in batches, blended in one pass."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ..kernels import vae_ops as ops
from ..kernels.kernel_set import KernelSet
from ..modules import Call

TILE, OVERLAP = 256, 64  # the decoder's positions are relative to its tile, so these cannot be tuned
BATCH = 8  # fixed, since rounding depends on a matmul's row count
# Given a way to make batch i and every batch's shape, it yields them in order. Other workers may make some.
Share = Callable[[Callable[[int], torch.Tensor], Sequence[tuple[int, ...]]], Iterator[torch.Tensor]]


def count(height: int, width: int) -> int:
    return math.prod(max(1, math.ceil((side - OVERLAP) / (TILE - OVERLAP))) for side in (height, width))


def ramps(vae: Any, length: int) -> list[tuple[int, torch.Tensor]]:
    """Along one axis, each tile's start and weights. At every pixel they add up to 1.

    Stock blends a tile with unblended neighbours, which leaves a step where overlaps cross. The product of two
    ramps is the same everywhere else, and smooth there too.
    """
    starts, sizes, overlaps = vae._split_tiles(length, TILE, OVERLAP)
    weights, total = [torch.ones(size) for size in sizes], torch.zeros(length)
    for before, after, overlap in zip(weights, weights[1:], overlaps, strict=False):
        rise = torch.arange(overlap) / overlap
        before[-overlap:] *= 1 - rise
        after[:overlap] *= rise
    for start, weight in zip(starts, weights, strict=True):
        total[start : start + len(weight)] += weight
    return [(start, weight / total[start : start + len(weight)]) for start, weight in zip(starts, weights, strict=True)]


def decode(
    vae: Any, z: torch.Tensor, kernels: KernelSet, tick: Callable[[int], None], share: Share | None = None
) -> torch.Tensor:
    """[1, 3, height, width] in fp32, in the VAE's own normalisation."""
    step = vae.spatial_compression_ratio
    image = torch.zeros(1, vae.decoder.out_channels, z.shape[2] * step, z.shape[3] * step, device=z.device)
    axes = [[(start, weight.to(z.device)) for start, weight in ramps(vae, side)] for side in image.shape[2:]]
    places = list(itertools.product(*axes))
    height, width = (len(axis[0][1]) for axis in axes)
    blocks, head = vae.decoder.transformer_blocks, vae.decoder.proj_out
    vae.decoder.transformer_blocks = torch.nn.ModuleList([Call(functools.partial(_blocks, [*blocks], kernels))])
    head.forward = functools.partial(kernels.linear, weight=head.weight, bias=head.bias)
    z = vae.post_quant_conv(z)
    batches = [places[first : first + BATCH] for first in range(0, len(places), BATCH)]

    def make(index: int) -> torch.Tensor:
        corners = [(y // step, x // step) for (y, _), (x, _) in batches[index]]
        return vae.decoder(torch.cat([z[..., y : y + height // step, x : x + width // step] for y, x in corners]))

    shapes = [(len(batch), image.shape[1], height, width) for batch in batches]
    decoded = share(make, shapes) if share else map(make, range(len(batches)))
    for batch in batches:
        for tile, ((y, down), (x, across)) in zip(next(decoded), batch, strict=True):
            image[0, :, y : y + height, x : x + width].addcmul_(tile, torch.outer(down, across))
        tick(len(batch))
    return image


def _blocks(blocks: Sequence[Any], kernels: KernelSet, x: torch.Tensor, rope: Sequence[torch.Tensor]) -> torch.Tensor:
    """Stock's blocks with the same fp32 residual, but in place, and with each add joined to the norm after it."""
    run, x = ops.runner(kernels.vae), x.float()
    cos, sin = (table[0, :, 0].chunk(2, dim=1)[0].bfloat16() for table in rope)

    def linear(layer: Any, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        if kernels.vae == "compiled":
            return kernels.linear(x, layer.weight), layer.bias
        return kernels.linear(x, layer.weight, layer.bias), None

    h = blocks[0].norm1(x).bfloat16()
    for block, following in zip(blocks, [*blocks[1:], blocks[-1]], strict=True):
        attention, (up, _, down), norm, next_norm = block.attn, block.ff.net, block.norm2, following.norm1
        turn = cos, sin, attention.heads, attention.norm_q.eps  # neither q's norm nor k's has weights
        q, k = (run(ops.rotated, *linear(layer, h), *turn) for layer in (attention.to_q, attention.to_k))
        v = kernels.linear(h, attention.to_v.weight, attention.to_v.bias).view(q.shape)
        h = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        h = h.transpose(1, 2).flatten(2)
        del q, k, v
        h = run(ops.add_norm, x, *linear(attention.to_out[0], h), block.scale1, norm.weight, norm.eps)
        h = run(ops.gated, *linear(up.proj, h))
        h = run(ops.add_norm, x, *linear(down, h), block.scale2, next_norm.weight, next_norm.eps)
    return x

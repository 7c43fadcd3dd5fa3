"""The fast VAE decoder: stock's tiles, in batches, blended in one pass."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F

TILE, OVERLAP = 256, 64  # the decoder's positions are relative to its tile, so these cannot be tuned
BATCH = 8  # fixed, since rounding depends on a matmul's row count
Linear = Callable[..., torch.Tensor]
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
    vae: Any, z: torch.Tensor, linear: Linear, tick: Callable[[int], None], share: Share | None = None
) -> torch.Tensor:
    """[1, 3, height, width] in fp32, in the VAE's own normalisation."""
    step = vae.spatial_compression_ratio
    image = torch.zeros(1, vae.decoder.out_channels, z.shape[2] * step, z.shape[3] * step, device=z.device)
    axes = [[(start, weight.to(z.device)) for start, weight in ramps(vae, side)] for side in image.shape[2:]]
    places = list(itertools.product(*axes))
    height, width = (len(axis[0][1]) for axis in axes)
    for block in vae.decoder.transformer_blocks:
        block.forward = _fast_block(block, linear)
    head = vae.decoder.proj_out
    head.forward = _bound(head, linear)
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


def _bound(layer: torch.nn.Linear, linear: Linear) -> Callable[[torch.Tensor], torch.Tensor]:
    weight, bias = layer.weight, layer.bias  # not the layer: a cycle would keep unloaded weights alive
    return lambda x: linear(x.flatten(0, 1), weight, bias).unflatten(0, x.shape[:2])


def _fast_block(block: Any, linear: Linear) -> Callable[..., torch.Tensor]:
    """Stock's block with the same fp32 residual, but in place and with fewer copies."""
    attention, norm1, norm2, scale1, scale2 = block.attn, block.norm1, block.norm2, block.scale1, block.scale2
    layers = attention.to_q, attention.to_k, attention.to_v, attention.to_out[0], block.ff.net[0].proj, block.ff.net[2]
    to_q, to_k, to_v, to_out, up, down = (_bound(layer, linear) for layer in layers)

    def heads(x: torch.Tensor, rope: tuple[torch.Tensor, torch.Tensor] | None = None) -> torch.Tensor:
        x = x.unflatten(2, (attention.heads, -1))
        if rope:
            x = attention.norm_q(x)  # neither norm has weights
            half = rope[0].shape[-1] // 2
            cos, sin = (table[:1, ..., :half].to(x.dtype) for table in rope)
            first, second = x[..., :half], x[..., half : 2 * half]
            turned = first * sin
            first.mul_(cos).addcmul_(second, sin, value=-1)
            torch.addcmul(turned, second, cos, out=second)
        return x.transpose(1, 2)

    def forward(x: torch.Tensor, rope: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        x = x.float()
        h = norm1(x).bfloat16()
        h = F.scaled_dot_product_attention(heads(to_q(h), rope), heads(to_k(h), rope), heads(to_v(h)))
        x.addcmul_(to_out(h.transpose(1, 2).flatten(2)), scale1)
        value, gate = up(norm2(x).bfloat16()).chunk(2, dim=-1)
        return x.addcmul_(down(F.silu(gate).mul_(value)), scale2)

    return forward

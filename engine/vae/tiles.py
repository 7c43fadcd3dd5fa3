"""The fast VAE decoder: diffusers' tiles, in batches, blended in one pass."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLMiniMaxH3Image
from diffusers.models.autoencoders.autoencoder_kl_minimax_h3_image import (
    MiniMaxH3ImageAttention,
    MiniMaxH3ImageTransformerBlock,
)

from ..kernels.kernel_set import KernelSet
from ..kernels.vae_ops import DecoderOps
from ..modules import Call
from ..size import Size

Tensor = torch.Tensor
TILE, OVERLAP = 256, 64  # the decoder's positions are relative to its tile, so these cannot be tuned
BATCH = 8  # fixed, since rounding depends on a matmul's row count
# Given a way to make batch i and every batch's shape, it yields them in order. Other workers may make some.
Share = Callable[[Callable[[int], Tensor], Sequence[tuple[int, ...]]], Iterator[Tensor]]


@dataclass(frozen=True)
class Ramp:
    """A tile along one axis of the picture."""

    start: int
    weights: Tensor  # for each of its pixels

    @property
    def pixels(self) -> slice:
        return slice(self.start, self.start + len(self.weights))

    def latent_pixels(self, ratio: int) -> slice:
        return slice(self.pixels.start // ratio, self.pixels.stop // ratio)


def count(width: int, height: int) -> int:
    """The tiles of a picture."""
    return math.prod(max(1, math.ceil((side - OVERLAP) / (TILE - OVERLAP))) for side in (width, height))


def ramps(vae: AutoencoderKLMiniMaxH3Image, length: int, device: torch.device) -> list[Ramp]:
    """The tiles along one axis. At every pixel their weights add up to 1.

    diffusers blends a tile with unblended neighbours, which leaves a step where overlaps cross. The product of two
    ramps is the same everywhere else, and smooth there too.
    """
    starts, sizes, overlaps = vae._split_tiles(length, TILE, OVERLAP)
    tiles = [Ramp(start, torch.ones(size)) for start, size in zip(starts, sizes, strict=True)]
    for before, after, overlap in zip(tiles, tiles[1:], overlaps, strict=False):
        rise = torch.arange(overlap) / overlap
        before.weights[-overlap:] *= 1 - rise
        after.weights[:overlap] *= rise
    total = torch.zeros(length)
    for tile in tiles:
        total[tile.pixels] += tile.weights
    return [Ramp(tile.start, (tile.weights / total[tile.pixels]).to(device)) for tile in tiles]


def decode(
    vae: AutoencoderKLMiniMaxH3Image,
    z: Tensor,
    kernels: KernelSet,
    tick: Callable[[int], None],
    share: Share | None = None,
) -> Tensor:
    """[1, 3, height, width] in fp32, in the VAE's own normalisation. It puts its own blocks into `vae`."""
    decoder = vae.decoder
    blocks = functools.partial(_blocks, list(decoder.transformer_blocks), kernels)
    decoder.transformer_blocks = torch.nn.ModuleList([Call(blocks)])
    head = decoder.proj_out
    head.forward = functools.partial(kernels.linear, weight=head.weight, bias=head.bias)

    ratio = vae.spatial_compression_ratio
    size = Size.of(z).times(ratio)
    downs = ramps(vae, size.height, z.device)
    acrosses = ramps(vae, size.width, z.device)
    places = list(itertools.product(downs, acrosses))
    batches = [places[first : first + BATCH] for first in range(0, len(places), BATCH)]
    z = vae.post_quant_conv(z)

    def make(index: int) -> Tensor:
        latents = [z[..., down.latent_pixels(ratio), across.latent_pixels(ratio)] for down, across in batches[index]]
        return decoder(torch.cat(latents))

    tile_size = Size(len(acrosses[0].weights), len(downs[0].weights))
    shapes = [(len(batch), decoder.out_channels, *tile_size.shape) for batch in batches]
    decoded = share(make, shapes) if share else map(make, range(len(batches)))
    image = torch.zeros(1, decoder.out_channels, *size.shape, device=z.device)
    for batch in batches:
        for tile, (down, across) in zip(next(decoded), batch, strict=True):
            image[0, :, down.pixels, across.pixels].addcmul_(tile, torch.outer(down.weights, across.weights))
        tick(len(batch))
    return image


def _blocks(
    blocks: Sequence[MiniMaxH3ImageTransformerBlock], kernels: KernelSet, tiles: Tensor, rope: Sequence[Tensor]
) -> Tensor:
    """diffusers' blocks with the same fp32 residual, but in place, and with each add joined to the norm after it."""
    ops = DecoderOps(compiled=kernels.vae == "compiled")
    x = tiles.float().flatten(0, 1)
    # Each table holds its angles twice.
    cos, sin = (table.flatten(0, 2).chunk(2, dim=1)[0].bfloat16().contiguous() for table in rope)

    def linear(layer: torch.nn.Linear, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The layer's result, and its bias if the next kernel is to add that."""
        if ops.compiled:
            return kernels.linear(x, layer.weight), layer.bias
        return kernels.linear(x, layer.weight, layer.bias), None

    def attend(layer: MiniMaxH3ImageAttention, normed: Tensor) -> Tensor:
        eps = layer.norm_q.eps  # neither q's norm nor k's has weights
        q = ops.rotated(*linear(layer.to_q, normed), cos, sin, layer.heads, eps)
        k = ops.rotated(*linear(layer.to_k, normed), cos, sin, layer.heads, eps)
        v = kernels.linear(normed, layer.to_v.weight, layer.to_v.bias).view(q.shape)
        by_tile = (part.unflatten(0, tiles.shape[:2]).transpose(1, 2) for part in (q, k, v))
        return F.scaled_dot_product_attention(*by_tile).transpose(1, 2).reshape(len(x), -1)

    hidden = blocks[0].norm1(x).bfloat16()
    # The last block's add is joined to a norm whose result is not used.
    next_norms = [block.norm1 for block in (*blocks[1:], blocks[-1])]
    for block, next_norm in zip(blocks, next_norms, strict=True):
        up, _, down = block.ff.net
        hidden = attend(block.attn, hidden)
        hidden = ops.add_norm(
            x, *linear(block.attn.to_out[0], hidden), block.scale1, block.norm2.weight, block.norm2.eps
        )
        hidden = ops.gated(*linear(up.proj, hidden))
        hidden = ops.add_norm(x, *linear(down, hidden), block.scale2, next_norm.weight, next_norm.eps)
    return x.view(tiles.shape)

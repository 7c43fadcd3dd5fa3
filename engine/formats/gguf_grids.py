"""GGUF's IQ1, IQ2 and IQ3 types, decoded on the device.

In a block of 256 values, each run of 4 or 8 is a point of a fixed grid, with its signs or a small offset, times the
scale of its 16 or 32 and the block's own. The grids are the gguf package's. Its decoders are NumPy, and would take the
whole model through the CPU at every step.
"""

import functools
from collections.abc import Callable

import torch

Tensor = torch.Tensor

OFFSET = 0.125  # what the IQ1 types add to a point, or take from it


@functools.cache
def _grid(kind: str, device: torch.device) -> Tensor:
    from gguf import quants

    source = getattr(quants, kind)
    source.init_grid()
    return torch.from_numpy(source.grid[0, 0].copy()).to(device)


@functools.cache
def _sign_table(device: torch.device, stored_bits: int) -> Tensor:
    """[patterns, 8]. Where only seven signs are stored, the eighth makes the count of minuses even."""
    minus = _fields(torch.arange(2**stored_bits, device="cpu")[:, None], 1, 8)
    if stored_bits == 7:
        minus[:, 7] = minus.sum(1) % 2
    return (1 - 2 * minus).to(device, torch.int8)


def _fields(words: Tensor, width: int, count: int) -> Tensor:
    """The lowest `count` fields of `width` bits in each word, side by side."""
    shifts = torch.arange(0, width * count, width, dtype=torch.int32, device=words.device)
    return (words.int()[..., None] >> shifts).bitwise_and_(2**width - 1).flatten(1)


def _words(data: Tensor, dtype: torch.dtype) -> Tensor:
    """Little-endian words. The copy aligns them."""
    return data.clone(memory_format=torch.contiguous_format).view(dtype)


def _points(kind: str, indices: Tensor) -> Tensor:
    """[blocks, 256] in fp32."""
    return _grid(kind, indices.device).index_select(0, indices.int().flatten()).view(len(indices), -1)


def _signed(points: Tensor, patterns: Tensor, stored_bits: int) -> Tensor:
    signs = _sign_table(points.device, stored_bits).index_select(0, patterns.int().flatten())
    return points.mul_(signs.view(points.shape))


def _scaled(points: Tensor, block_scale: Tensor, steps: Tensor, unit: float = 1) -> Tensor:
    """Each equal share of a block is multiplied by an odd number of `unit`s and by the block's fp16 scale."""
    scales = _words(block_scale, torch.float16).float() * (2 * steps + 1) * unit
    return points.view(*scales.shape, -1).mul_(scales[..., None]).flatten(1)


def _offset(points: Tensor, minus: Tensor) -> Tensor:
    offsets = OFFSET - 2 * OFFSET * minus.float()
    return points.view(*offsets.shape, -1).add_(offsets[..., None]).flatten(1)


def _with_packed_signs(points: Tensor, block_scale: Tensor, words: Tensor, unit: float) -> Tensor:
    """The XXS types keep four patterns of seven signs and a 4-bit scale in one word for each 32 values."""
    return _scaled(_signed(points, _fields(words, 7, 4), 7), block_scale, (words >> 28) & 15, unit)


def _iq1_s(blocks: Tensor) -> Tensor:
    scale, low, rest = blocks.split([2, 32, 16], dim=1)
    words = _words(rest, torch.int16).int()
    points = _points("IQ1_S", low + 256 * _fields(words, 3, 4))
    return _scaled(_offset(points, (words >> 15) & 1), scale, (words >> 12) & 7)


def _iq1_m(blocks: Tensor) -> Tensor:
    low, high, rest = blocks.split([32, 16, 8], dim=1)
    nibbles = _fields(high, 4, 2)
    words = _words(rest, torch.int16).int()
    # The block's scale is spread over the top four bits of the four words.
    tops = ((words >> 12) & 15).to(torch.uint8)
    scale = tops[:, ::2] | (tops[:, 1::2] << 4)
    points = _points("IQ1_M", low + 256 * (nibbles & 7))
    return _scaled(_offset(points, nibbles >> 3), scale, _fields(words, 3, 4))


def _iq2_xxs(blocks: Tensor) -> Tensor:
    scale, rest = blocks.split([2, 64], dim=1)
    indices, signs = _words(rest, torch.int32).unflatten(1, (-1, 2)).unbind(2)
    return _with_packed_signs(_points("IQ2_XXS", _fields(indices, 8, 4)), scale, signs, 1 / 8)


def _iq2_xs(blocks: Tensor) -> Tensor:
    scale, codes, steps = blocks.split([2, 64, 8], dim=1)
    words = _words(codes, torch.int16).int()
    points = _signed(_points("IQ2_XS", words & 511), (words >> 9) & 127, 7)
    return _scaled(points, scale, _fields(steps, 4, 2), 1 / 8)


def _iq2_s(blocks: Tensor) -> Tensor:
    scale, low, signs, high, steps = blocks.split([2, 32, 32, 8, 8], dim=1)
    points = _signed(_points("IQ2_S", low + 256 * _fields(high, 2, 4)), signs, 8)
    return _scaled(points, scale, _fields(steps, 4, 2), 1 / 8)


def _iq3_xxs(blocks: Tensor) -> Tensor:
    scale, indices, signs = blocks.split([2, 64, 32], dim=1)
    return _with_packed_signs(_points("IQ3_XXS", indices), scale, _words(signs, torch.int32), 1 / 4)


def _iq3_s(blocks: Tensor) -> Tensor:
    scale, low, high, signs, steps = blocks.split([2, 64, 8, 32, 4], dim=1)
    points = _signed(_points("IQ3_S", low + 256 * _fields(high, 1, 8)), signs, 8)
    return _scaled(points, scale, _fields(steps, 4, 2))


# From [blocks, bytes] in uint8 to [blocks, 256] in fp32.
DECODERS: dict[str, Callable[[Tensor], Tensor]] = {
    "IQ1_S": _iq1_s,
    "IQ1_M": _iq1_m,
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": _iq2_s,
    "IQ3_XXS": _iq3_xxs,
    "IQ3_S": _iq3_s,
}

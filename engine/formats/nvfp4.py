"""nvfp4: e2m1 codes with an fp8 scale for each 16 columns, stored in cuBLAS's tiles of 128 x 4."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch

from ...errors import KilnError
from ..chunks import quantising_chunks
from ..weights import Tensors
from . import base, block_scales
from .base import (
    FP4_MAX,
    FP8,
    FP8_MAX,
    NIBBLE_BLOCK,
    NVFP4_MAX,
    TINY,
    Quantised,
    Scaled,
    Storage,
    StoredLayer,
    Tensor,
    peak,
)

LEVELS = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@functools.cache
def _table(device: torch.device) -> Tensor:
    levels = torch.tensor(LEVELS + tuple(-level for level in LEVELS), dtype=torch.bfloat16, device="cpu")
    return base.nibble_table(levels, high_first=True).to(device)


def _quantise_rows(part: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Some rows' packed codes and their blocks' scales, given the matrix's."""
    blocks = part.to(torch.float32, copy=True).view(len(part), -1, NIBBLE_BLOCK)
    scales = (peak(blocks, -1) / FP4_MAX / scale).clamp_(max=FP8_MAX).to(FP8)
    blocks.div_((scales.float() * scale).clamp_(min=TINY))
    signs = blocks.signbit().view(torch.uint8)
    blocks.abs_()
    # The levels are evenly spaced in three ranges, and rounding within each sends ties to the even code.
    codes = blocks.clamp(max=2).mul_(2).round_().to(torch.uint8)
    codes += blocks.clamp(2, 4).sub_(2).round_().to(torch.uint8)
    codes += blocks.clamp_(4, FP4_MAX).sub_(4).div_(2).round_().to(torch.uint8)
    codes = codes.add_(signs, alpha=8).view(len(part), -1, 2)
    packed = codes[..., 1].add(codes[..., 0], alpha=16)
    return packed, block_scales.tiled(scales[..., 0]).view(FP8)


@dataclass(frozen=True, kw_only=True)
class Nvfp4(Quantised):
    block_scale: Tensor

    format = "nvfp4"
    stored_as = "nvfp4"
    weight_dtypes = (torch.uint8, torch.int8)
    matmuls = ("kitchen",)
    activations = "nvfp4"
    bits = 4

    @classmethod
    def storage(cls, rows: int, columns: int) -> Storage:
        if columns % NIBBLE_BLOCK:
            raise KilnError(f"nvfp4 needs widths that 16 divides, and a layer has {columns}. Choose int8 or fp8.")
        return {
            "weight": ((rows, columns // 2), torch.uint8),
            "weight_scale": (block_scales.padded(rows, columns // NIBBLE_BLOCK), FP8),
            "weight_scale_2": ((), torch.float32),
        }

    @classmethod
    def read_fields(cls, layer: StoredLayer, rows: int, columns: int) -> dict[str, Any]:
        shape = block_scales.padded(rows, columns // NIBBLE_BLOCK)
        blocks = layer.take("weight_scale", math.prod(shape)).reshape(shape)
        if blocks.dtype not in (FP8, torch.uint8):
            raise layer.fault(f"has block scales of {blocks.dtype} where {FP8} belongs")
        return {"scale": layer.scale("weight_scale_2", 1), "block_scale": blocks}

    @classmethod
    def quantise_into(cls, stored: Tensors, weight: Tensor) -> None:
        scale = stored["weight_scale_2"].copy_((peak(weight) / NVFP4_MAX).clamp_(min=TINY))
        for rows in quantising_chunks(weight.shape, weight.device.type):
            codes, scales = _quantise_rows(weight[rows], scale)
            stored["weight"][rows] = codes
            stored["weight_scale"][rows.start : rows.start + len(scales)] = scales  # in whole tiles

    def decode(self, rows: slice, out: Tensor) -> None:
        values = base.unpack_nibbles(self.weight[rows], _table(out.device), torch.bfloat16)
        scales = block_scales.untiled(self.block_scale, rows, values.shape[1])
        scales = base.widen_fp8(scales).float().mul_(self.scale * 256)
        torch.mul(values, scales[..., None], out=out.view(values.shape))

    def scaled_matmul(self, x: Scaled, defer: bool) -> Scaled:
        """x's values are still bf16, with each row scaled to nvfp4's range.

        One scale for all the rows would round the ordinary ones to zero beside the few that reach the millions.
        """
        import comfy_kitchen

        one = base.unit_scale(x.values.device)
        codes, blocks = comfy_kitchen.quantize_nvfp4(x.values.contiguous(), one, pad_16x=True)
        weight = self.weight.view(torch.uint8)
        # Without `alpha`, comfy-kitchen would compute one just before the matmul.
        padded = comfy_kitchen.scaled_mm_nvfp4(codes, weight, one, one, blocks, self.block_scale.view(FP8), alpha=one)
        sums = padded[: len(x.values)]
        result = Scaled(sums, x.rows, self.column_scales())
        return result if defer else Scaled(result.multiply_into(sums))

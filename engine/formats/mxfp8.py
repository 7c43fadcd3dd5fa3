"""mxfp8: fp8 (e4m3) with a power of two as the scale of each 32 columns. It runs decoded."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from ..chunks import quantising_chunks
from ..weights import Tensors
from . import base, block_scales
from .base import FP8, FP8_MAX, Quantised, Storage, StoredLayer, Tensor, peak

BLOCK = 32
EXPONENT_BIAS = 127  # a scale is stored as float32's exponent
MANTISSA_BITS = 23


def _scales(exponents: Tensor) -> Tensor:
    return exponents.int().bitwise_left_shift_(MANTISSA_BITS).view(torch.float32)


@dataclass(frozen=True, kw_only=True)
class Mxfp8(Quantised):
    block_scale: Tensor

    format = "mxfp8"
    stored_as = "mxfp8"
    weight_dtypes = (FP8, torch.uint8)
    matmuls = ()
    activations = "bf16"

    @classmethod
    def storage(cls, rows: int, columns: int) -> Storage:
        scales = block_scales.padded(rows, columns // BLOCK)
        return {"weight": ((rows, columns), FP8), "weight_scale": (scales, torch.uint8)}

    @classmethod
    def read_fields(cls, layer: StoredLayer, rows: int, columns: int) -> dict[str, Any]:
        if columns % BLOCK:
            raise layer.fault(f"has {columns} columns, which is no multiple of {BLOCK}")
        shape = block_scales.padded(rows, columns // BLOCK)
        blocks = layer.take("weight_scale", math.prod(shape)).reshape(shape)
        if blocks.dtype not in (torch.float8_e8m0fnu, torch.uint8):
            raise layer.fault(f"has block scales of {blocks.dtype} where {torch.float8_e8m0fnu} belongs")
        return {"scale": blocks.new_empty(0), "block_scale": blocks}

    @classmethod
    def quantise_into(cls, stored: Tensors, weight: Tensor) -> None:
        for rows in quantising_chunks(weight.shape, weight.device.type):
            blocks = weight[rows].to(torch.float32, copy=True).unflatten(1, (-1, BLOCK))
            powers = (peak(blocks, -1) / FP8_MAX).log2_().ceil_()
            exponents = (powers + EXPONENT_BIAS).clamp_(1, 254).nan_to_num_(255).to(torch.uint8)
            stored["weight"][rows] = blocks.div_(_scales(exponents)).flatten(1)
            tiles = block_scales.tiled(exponents[..., 0])
            stored["weight_scale"][rows.start : rows.start + len(tiles)] = tiles

    def decode(self, rows: slice, out: Tensor) -> None:
        values = base.widen_fp8(self.weight[rows]).unflatten(1, (-1, BLOCK))
        scales = _scales(block_scales.untiled(self.block_scale, rows, values.shape[1])) * 256  # see widen_fp8
        torch.mul(values, scales[..., None], out=out.view(values.shape))

"""w4a8: 4-bit codes that a codebook and a scale for each 16 columns expand to rotated int8."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from ..chunks import decoding_chunks, quantising_chunks
from ..weights import Tensors
from . import base
from .base import FP8, INT8_MAX, NIBBLE_BLOCK, Storage, StoredLayer, Tensor, peak
from .int8 import Int8, rotation_group


@dataclass(frozen=True, kw_only=True)
class W4A8(Int8):
    codebook: Tensor
    block_scale: Tensor

    format, stored_as, per_byte = "w4a8", "asym_w4a8_int8", 2
    weight_dtypes = (torch.uint8, torch.int8)

    @classmethod
    def storage(cls, rows: int, columns: int) -> Storage:
        return {
            "weight": ((rows, columns // 2), torch.uint8),
            "weight_codebook": ((16,), torch.float32),
            "weight_s_rel": ((rows, columns // NIBBLE_BLOCK), FP8),
            "weight_s_channel": ((rows,), torch.float32),
        }

    @classmethod
    def read_fields(cls, layer: StoredLayer, rows: int, columns: int) -> dict[str, Any]:
        if "weight_correction" in layer.tensors:
            raise layer.fault("has a weight_correction, which is not supported")
        return {
            "scale": layer.scale("weight_s_channel", rows),
            "group": rotation_group(layer, columns),
            "codebook": layer.take("weight_codebook", 16).reshape(-1),
            "block_scale": layer.take("weight_s_rel", rows * columns // NIBBLE_BLOCK).reshape(rows, -1),
        }

    @classmethod
    def quantise_into(cls, stored: Tensors, weight: Tensor) -> None:
        """With evenly spaced levels, for the kernel trial and the benchmark. Files come with a fitted codebook."""
        stored["weight_codebook"].copy_(torch.linspace(-1, 1, 16))
        for rows in quantising_chunks(weight.shape, weight.device.type):
            int8 = Int8.quantise(weight[rows])
            blocks = int8["weight"].float().unflatten(1, (-1, NIBBLE_BLOCK))
            scales = peak(blocks, -1).clamp_(min=1).to(FP8)
            codes = blocks.div_(scales.float()).add_(1).mul_(7.5).round_().clamp_(0, 15).to(torch.uint8).flatten(1)
            stored["weight"][rows] = codes[:, ::2].add(codes[:, 1::2], alpha=16)
            stored["weight_s_rel"][rows], stored["weight_s_channel"][rows] = scales[..., 0], int8["weight_scale"][:, 0]

    @functools.cached_property
    def _table(self) -> Tensor:
        return base.nibble_table(self.codebook.float(), high_first=False)

    def codes(self, rows: slice) -> Tensor:
        codes = self.weight.new_empty(rows.stop - rows.start, self.shape[1], dtype=torch.int8)
        for part, source in decoding_chunks(rows, self.shape[1], codes.device.type):
            scales = self.block_scale[source]
            scales = base.widen_fp8(scales).float().mul_(256) if scales.element_size() == 1 else scales.float()
            values = base.unpack_nibbles(self.weight[source], self._table, torch.float32).mul_(scales[..., None])
            codes[part] = values.round_().clamp_(-INT8_MAX, INT8_MAX).flatten(1)
        return codes

    def kitchen_matmul(self, x: Tensor, swiglu: bool) -> Tensor:
        import comfy_kitchen

        options = {"convrot_groupsize": self.group} | ({"input_act": "swiglu"} if swiglu else {})
        blocks = self.block_scale.view(FP8) if self.block_scale.dtype == torch.uint8 else self.block_scale
        weight, scale = self.weight.view(torch.int8), self.scale.reshape(-1)
        return comfy_kitchen.w4a8_int8_linear(x, weight, blocks, scale, self.codebook, **options)

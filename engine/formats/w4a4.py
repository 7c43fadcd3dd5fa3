"""w4a4: rotated 4-bit integers with a scale for each row.

They are widened to int8 for the matmul, so the activations keep 8 bits where ComfyUI gives them 4.
"""

from dataclasses import dataclass
from typing import Any

import torch

from ..chunks import quantising_chunks
from ..weights import Tensors
from . import base
from .base import TINY, Storage, StoredLayer, Tensor, peak
from .int8 import Int8, rotation_group

INT4_MAX = 7


@dataclass(frozen=True, kw_only=True)
class W4A4(Int8):
    format = "w4a4"
    stored_as = "convrot_w4a4"
    bits = 4
    weight_dtypes = (torch.int8, torch.uint8)

    @classmethod
    def storage(cls, rows: int, columns: int) -> Storage:
        return {"weight": ((rows, columns // 2), torch.int8), "weight_scale": ((rows,), torch.float32)}

    @classmethod
    def read_fields(cls, layer: StoredLayer, rows: int, columns: int) -> dict[str, Any]:
        return {"scale": layer.scale("weight_scale", rows), "group": rotation_group(layer, columns)}

    @classmethod
    def quantise_into(cls, stored: Tensors, weight: Tensor) -> None:
        group = cls.marker(weight.shape[1])["convrot_groupsize"]
        for rows in quantising_chunks(weight.shape, weight.device.type):
            part = base.rotate(weight[rows].to(torch.float32, copy=True), group)
            scales = (peak(part, -1) / INT4_MAX).clamp_(min=TINY)
            codes = part.div_(scales).round_().to(torch.int8)
            stored["weight"][rows] = (codes[:, ::2] & 15) | (codes[:, 1::2] << 4)
            stored["weight_scale"][rows] = scales[:, 0]

    def codes(self, rows: slice) -> Tensor:
        # The even column is in the low nibble. A shift to the right keeps the sign.
        packed = self.weight[rows].view(torch.int8)
        return torch.stack([packed << 4, packed], dim=-1).bitwise_right_shift_(4).flatten(1)

    def kitchen_matmul(self, x: Tensor, swiglu: bool) -> Tensor:
        widened = Int8(weight=self.codes(slice(0, self.shape[0])), scale=self.scale, group=self.group)
        return widened.kitchen_matmul(x, swiglu)

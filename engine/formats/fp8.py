"""fp8 (e4m3) with one scale for the matrix, or one for each row."""

from dataclasses import dataclass
from typing import Any

import torch

from ..chunks import quantising_chunks
from ..weights import Tensors
from . import base
from .base import FP8, FP8_MAX, TINY, Quantised, Scaled, Storage, StoredLayer, Tensor, peak


@dataclass(frozen=True, kw_only=True)
class Fp8(Quantised):
    format = "fp8"
    stored_as = "float8_e4m3fn"
    weight_dtypes = (FP8, torch.uint8)
    matmuls = ("torch",)
    activations = "fp8"

    @classmethod
    def storage(cls, rows: int, columns: int) -> Storage:
        return {"weight": ((rows, columns), FP8), "weight_scale": ((), torch.float32)}

    @classmethod
    def read_fields(cls, layer: StoredLayer, rows: int, columns: int) -> dict[str, Any]:
        if layer.marker.get("unscaled"):
            return {"scale": layer.take("weight").new_ones((), dtype=torch.float32)}
        return super().read_fields(layer, rows, columns)

    @classmethod
    def quantise_into(cls, stored: Tensors, weight: Tensor) -> None:
        scale = stored["weight_scale"].copy_((peak(weight) / FP8_MAX).clamp_(min=TINY))
        for rows in quantising_chunks(weight.shape, weight.device.type):
            stored["weight"][rows] = weight[rows].to(torch.float32, copy=True).div_(scale).clamp_(-FP8_MAX, FP8_MAX)

    def decode(self, rows: slice, out: Tensor) -> None:
        torch.mul(base.widen_fp8(self.weight[rows]), self.row_scales(rows) * 256, out=out)

    def scaled_matmul(self, x: Scaled, defer: bool) -> Scaled:
        # Scalar scales, because with row-wise ones a GB10 is slower than in bf16.
        one = base.unit_scale(x.values.device)
        sums = torch._scaled_mm(x.values, self.weight.view(FP8).T, one, one, out_dtype=torch.bfloat16)
        result = Scaled(sums, x.rows, self.column_scales())
        return result if defer else Scaled(result.multiply_into(sums))

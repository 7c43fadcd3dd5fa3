"""fp8 (e4m3) with one scale for the matrix, or one for each row."""

from dataclasses import dataclass
from typing import Any

import torch

from ..chunks import quantising_chunks, tiles
from ..weights import Tensors
from . import base
from .base import FP8, FP8_MAX, TINY, Quantised, Scaled, Storage, StoredLayer, Tensor, peak


@dataclass(frozen=True, kw_only=True)
class Fp8(Quantised):
    format, stored_as, activations = "fp8", "float8_e4m3fn", "fp8"
    weight_dtypes, matmuls = (FP8, torch.uint8), ("torch",)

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

    def torch_matmul(self, x: Scaled, defer: bool) -> Scaled:
        assert x.rows is not None
        # Scalar scales, because with row-wise ones a GB10 is slower than in bf16.
        one, columns = x.rows.new_ones(()), self.column_scales()
        result = torch._scaled_mm(x.values, self.weight.view(FP8).T, one, one, out_dtype=torch.bfloat16)
        if defer:
            return Scaled(result, x.rows, columns)
        for rows in tiles(result):
            result[rows] = result[rows].float().mul_(x.rows[rows]).mul_(columns)
        return Scaled(result)

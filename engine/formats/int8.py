"""int8 with a scale for each row, usually rotated (ConvRot)."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F

from ..chunks import quantising_chunks, weight_slices
from ..weights import Tensors
from . import base
from .base import INT8_MAX, TINY, Quantised, Scaled, Storage, StoredLayer, Tensor, peak

ROTATION_GROUP = 256
INT_MM_ROWS = 32  # CUDA's int8 matmul refuses 16 rows or fewer


def _int_mm(x: Tensor, weight: Tensor) -> Tensor:
    if len(x) >= INT_MM_ROWS:
        return torch._int_mm(x, weight.T)
    return torch._int_mm(F.pad(x, (0, 0, 0, INT_MM_ROWS - len(x))), weight.T)[: len(x)]


def rotation_group(layer: StoredLayer, columns: int) -> int:
    """The number of columns that the layer rotates together, checked."""
    size = layer.marker.get("convrot_groupsize", ROTATION_GROUP)
    if type(size) is not int or size not in (1, 4, 16, 64, 256, 1024) or columns % size:
        raise layer.fault(
            f"is rotated in groups of {size!r}, which is no power of 4 that divides its {columns} columns"
        )
    return size


@dataclass(frozen=True, kw_only=True)
class Int8(Quantised):
    format = "int8"
    stored_as = "int8_tensorwise"
    activations = "int8"
    weight_dtypes: ClassVar[tuple[torch.dtype, ...]] = (torch.int8,)
    matmuls = ("kitchen", "torch")

    @classmethod
    def storage(cls, rows: int, columns: int) -> Storage:
        return {"weight": ((rows, columns), torch.int8), "weight_scale": ((rows, 1), torch.float32)}

    @classmethod
    def marker(cls, columns: int) -> dict[str, Any]:
        group = next(size for size in (ROTATION_GROUP, 64, 16, 4, 1) if columns % size == 0)
        return {"format": cls.stored_as, "convrot": group > 1, "convrot_groupsize": group}

    @classmethod
    def read_fields(cls, layer: StoredLayer, rows: int, columns: int) -> dict[str, Any]:
        group = rotation_group(layer, columns) if layer.marker.get("convrot") else 1
        return {"scale": layer.scale("weight_scale", rows), "group": group}

    @classmethod
    def quantise_into(cls, stored: Tensors, weight: Tensor) -> None:
        group = cls.marker(weight.shape[1])["convrot_groupsize"]
        scales = stored["weight_scale"]
        for rows in quantising_chunks(weight.shape, weight.device.type):
            part = base.rotate(weight[rows].to(torch.float32, copy=True), group)
            scales[rows] = (peak(part, -1) / INT8_MAX).clamp_(min=TINY)
            stored["weight"][rows] = part.div_(scales[rows]).round_()

    @property
    def is_rotated_as_usual(self) -> bool:
        """Whether x needs the usual rotation and nothing else, which is what the pack's own quantiser does."""
        return self.group == ROTATION_GROUP and self.input_scale is None

    def codes(self, rows: slice) -> Tensor:
        """Those rows as int8."""
        return self.weight[rows]

    def decode(self, rows: slice, out: Tensor) -> None:
        torch.mul(self.codes(rows), self.row_scales(rows), out=out)

    def scaled_matmul(self, x: Scaled, defer: bool) -> Scaled:
        count = self.shape[0]
        columns = self.column_scales()
        if defer:
            return Scaled(_int_mm(x.values, self.codes(slice(0, count))), x.rows, columns)
        result = x.values.new_empty(len(x.values), count, dtype=torch.bfloat16)
        for part in weight_slices(self.shape, result.device.type):
            sums = _int_mm(x.values, self.codes(part))
            Scaled(sums, x.rows, columns[part]).multiply_into(result[:, part])
            del sums
        return Scaled(result)

    def kitchen_matmul(self, x: Tensor, swiglu: bool) -> Tensor:
        import comfy_kitchen

        activation = {"input_act": "swiglu"} if swiglu else {}  # older versions have no such argument
        return comfy_kitchen.int8_linear(
            x, self.weight, self.scale, convrot=self.group > 1, convrot_groupsize=self.group, **activation
        )

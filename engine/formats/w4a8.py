"""w3a8 to w6a8: codes of 3 to 6 bits, which their levels and a scale for each few columns expand to rotated int8.

The levels are a codebook's, or else the whole numbers around zero.
"""

import functools
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F

from ..chunks import decoding_chunks, quantising_chunks
from ..weights import Tensors
from . import base
from .base import FP8, INT8_MAX, NIBBLE_BLOCK, Storage, StoredLayer, Tensor, peak
from .int8 import Int8, rotation_group

CODEBOOK_BITS = 4  # wider codes have no codebook


def _shifts(width: int, device: torch.device) -> Tensor:
    """Of the fields in a byte. The first column has the lowest bits."""
    return torch.arange(0, 8, width, dtype=torch.uint8, device=device)


def _pack(codes: Tensor, planes: tuple[int, ...]) -> Tensor:
    parts = []
    for width in planes:
        fields = (codes & (2**width - 1)).unflatten(1, (-1, 8 // width))
        parts.append((fields << _shifts(width, codes.device)).sum(-1, dtype=torch.uint8))
        codes = codes >> width
    return torch.cat(parts, dim=1)


def _unpack(packed: Tensor, planes: tuple[int, ...]) -> Tensor:
    columns = 8 * packed.shape[1] // sum(planes)
    parts = packed.view(torch.uint8).split([columns * width // 8 for width in planes], dim=1)
    codes = packed.new_zeros(len(packed), columns, dtype=torch.uint8)
    lowest = 0
    for part, width in zip(parts, planes, strict=True):
        fields = (part[..., None] >> _shifts(width, packed.device)).bitwise_and_(2**width - 1)
        codes |= fields.flatten(1).bitwise_left_shift_(lowest)
        lowest += width
    return codes


@dataclass(frozen=True, kw_only=True)
class W4A8(Int8):
    codebook: Tensor | None
    block_scale: Tensor  # [rows, blocks]

    format = "w4a8"
    stored_as = "asym_w4a8_int8"
    bits = 4
    planes: ClassVar[tuple[int, ...]] = (4,)  # a row holds this many low bits of every code, then the next ones
    weight_dtypes = (torch.uint8, torch.int8)

    @classmethod
    def storage(cls, rows: int, columns: int) -> Storage:
        storage: Storage = {
            "weight": ((rows, columns * cls.bits // 8), torch.uint8),
            "weight_s_rel": ((rows, columns // NIBBLE_BLOCK), FP8),
            "weight_s_channel": ((rows,), torch.float32),
        }
        if cls.bits <= CODEBOOK_BITS:
            storage["weight_codebook"] = ((2**cls.bits,), torch.float32)
        return storage

    @classmethod
    def read_fields(cls, layer: StoredLayer, rows: int, columns: int) -> dict[str, Any]:
        if "weight_correction" in layer.tensors:
            raise layer.fault("has zero points in a weight_correction")
        codebook = None
        if "weight_codebook" in layer.tensors or cls.bits == 3:
            if cls.bits > CODEBOOK_BITS:
                raise layer.fault(f"has a codebook for {cls.bits} bits")
            codebook = layer.take("weight_codebook", 2**cls.bits).reshape(-1)
        return {
            "scale": layer.scale("weight_s_channel", rows),
            "group": rotation_group(layer, columns),
            "codebook": codebook,
            "block_scale": layer.take("weight_s_rel").reshape(rows, -1),
        }

    @classmethod
    def quantise_into(cls, stored: Tensors, weight: Tensor) -> None:
        """With evenly spaced levels, for checking and timing kernels. Files come with a fitted codebook."""
        count = 2**cls.bits
        if "weight_codebook" in stored:
            lowest, highest = -1, 1
            stored["weight_codebook"].copy_(torch.linspace(lowest, highest, count))
        else:
            lowest = -count // 2
            highest = count // 2 - 1
        for rows in quantising_chunks(weight.shape, weight.device.type):
            int8 = Int8.quantise(weight[rows])
            blocks = int8["weight"].float().unflatten(1, (-1, NIBBLE_BLOCK))
            scales = (peak(blocks, -1).clamp_(min=1) / highest).to(FP8)
            places = blocks.div_(scales.float()).sub_(lowest).mul_((count - 1) / (highest - lowest))
            codes = places.round_().clamp_(0, count - 1).to(torch.uint8)
            stored["weight"][rows] = _pack(codes.flatten(1), cls.planes)
            stored["weight_s_rel"][rows] = scales[..., 0]
            stored["weight_s_channel"][rows] = int8["weight_scale"][:, 0]

    @functools.cached_property
    def _table(self) -> Tensor:
        assert self.codebook is not None
        return base.nibble_table(F.pad(self.codebook.float(), (0, 16 - len(self.codebook))), high_first=False)

    def _levels(self, rows: slice) -> Tensor:
        """Each code's level, in fp32."""
        packed = self.weight[rows]
        if self.codebook is None:
            return _unpack(packed, self.planes).float().sub_(2 ** (self.bits - 1))
        if self.bits != 4:  # as nibbles, two are looked up at once
            packed = _pack(_unpack(packed, self.planes), (4,))
        return base.unpack_nibbles(packed, self._table, torch.float32)

    def codes(self, rows: slice) -> Tensor:
        codes = self.weight.new_empty(rows.stop - rows.start, self.shape[1], dtype=torch.int8)
        for part, source in decoding_chunks(rows, self.shape[1], codes.device.type):
            scales = self.block_scale[source]
            scales = base.widen_fp8(scales).float().mul_(256) if scales.element_size() == 1 else scales.float()
            values = self._levels(source).view(*scales.shape, -1).mul_(scales[..., None])
            codes[part] = values.round_().clamp_(-INT8_MAX, INT8_MAX).flatten(1)
        return codes

    def kitchen_matmul(self, x: Tensor, swiglu: bool) -> Tensor:
        import comfy_kitchen

        blocks = self.block_scale.view(FP8) if self.block_scale.dtype == torch.uint8 else self.block_scale
        options: dict[str, Any] = {"group_size": self.shape[1] // blocks.shape[1], "convrot_groupsize": self.group}
        if swiglu:
            options["input_act"] = "swiglu"
        weight = self.weight.view(torch.int8)
        return comfy_kitchen.w4a8_int8_linear(x, weight, blocks, self.scale.reshape(-1), self.codebook, **options)


class W3A8(W4A8):
    format = "w3a8"
    bits = 3
    planes = (2, 1)


class W5A8(W4A8):
    format = "w5a8"
    bits = 5
    planes = (4, 1)


class W6A8(W4A8):
    format = "w6a8"
    stored_as = "w6a8_int8"
    bits = 6
    planes = (4, 2)


WIDTHS = (W3A8, W4A8, W5A8, W6A8)


def width_of(layer: StoredLayer) -> type[W4A8]:
    """Which of them the layer is in. Its marker may not say, so the bytes of a row and its count of scales do."""
    block = layer.marker.get("group_size", NIBBLE_BLOCK)
    if type(block) is not int or block < 1:
        raise layer.fault(f"has a scale for each {block!r:.20} columns")
    weight = layer.take("weight")
    scales = layer.take("weight_s_rel").numel()
    for form in WIDTHS:
        if 8 * weight.numel() == form.bits * scales * block and scales % len(weight) == 0:
            return form
    raise layer.fault(f"has {weight.numel()} bytes for {scales} groups of {block}, which is not 3 to 6 bits a value")

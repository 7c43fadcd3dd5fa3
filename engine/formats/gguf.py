"""GGUF's block formats. A row stays as its bytes, and diffusers' own functions decode it on the device."""

from dataclasses import dataclass
from typing import Any

import torch

from .base import Quantised, Storage, StoredLayer, Tensor


def decoders() -> dict[str, Any]:
    from diffusers.quantizers.gguf.utils import dequantize_functions

    return {kind.name: function for kind, function in dequantize_functions.items()}


@dataclass(frozen=True, kw_only=True)
class Gguf(Quantised):
    kind: str  # such as Q4_K
    block: tuple[int, int]  # its values and its bytes

    format, stored_as, activations = "gguf", "gguf", "bf16"
    weight_dtypes, matmuls = (torch.uint8,), ()

    @classmethod
    def storage(cls, rows: int, columns: int) -> Storage:
        """Q8_0, the largest."""
        return {"weight": ((rows, columns // 32 * 34), torch.uint8)}

    @classmethod
    def read_fields(cls, layer: StoredLayer, rows: int, columns: int) -> dict[str, Any]:
        return {
            "scale": layer.take("weight").new_empty(0),
            "kind": layer.marker["type"],
            "block": layer.marker["block"],
        }

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.weight), self.weight.shape[1] // self.block[1] * self.block[0]

    def decode(self, rows: slice, out: Tensor) -> None:
        blocks = self.weight[rows].view(-1, self.block[1])
        out.copy_(decoders()[self.kind](blocks, *self.block).view(out.shape))

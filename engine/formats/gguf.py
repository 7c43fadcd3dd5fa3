"""GGUF's block formats. A row stays as its bytes, and is decoded on the device."""

from dataclasses import dataclass
from typing import Any

import torch

from . import gguf_grids
from .base import Quantised, Storage, StoredLayer, Tensor

_BY_DIFFUSERS = ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "IQ4_XS")
TYPES = (*_BY_DIFFUSERS, *gguf_grids.DECODERS)


def decode_blocks(blocks: Tensor, kind: str, values: int) -> Tensor:
    """From [blocks, bytes] to each block's `values`."""
    if kind in gguf_grids.DECODERS:
        return gguf_grids.DECODERS[kind](blocks)
    from diffusers.quantizers.gguf.utils import dequantize_functions
    from gguf import GGMLQuantizationType

    return dequantize_functions[GGMLQuantizationType[kind]](blocks, values, blocks.shape[1])


@dataclass(frozen=True, kw_only=True)
class Gguf(Quantised):
    kind: str  # one of TYPES
    block_values: int
    block_bytes: int

    format = "gguf"
    stored_as = "gguf"
    weight_dtypes = (torch.uint8,)
    matmuls = ()
    activations = "bf16"

    @classmethod
    def storage(cls, rows: int, columns: int) -> Storage:
        """Q8_0, the largest."""
        return {"weight": ((rows, columns // 32 * 34), torch.uint8)}

    @classmethod
    def read_fields(cls, layer: StoredLayer, rows: int, columns: int) -> dict[str, Any]:
        values, nbytes = layer.marker["block"]
        scale = layer.take("weight").new_empty(0)  # the blocks hold their own
        return {"scale": scale, "kind": layer.marker["type"], "block_values": values, "block_bytes": nbytes}

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.weight), self.weight.shape[1] // self.block_bytes * self.block_values

    def decode(self, rows: slice, out: Tensor) -> None:
        blocks = self.weight[rows].view(-1, self.block_bytes)
        out.copy_(decode_blocks(blocks, self.kind, self.block_values).view(out.shape))

"""A block of the last `nvfp4_steps` steps: 4 bits where they are quick and cost little, and the model's own elsewhere.

The text rows hold the largest outliers, so they stay as they are. So does fc2, which is no faster in 4 bits.
"""

import dataclasses
from dataclasses import dataclass

import torch

from ..formats.base import Scaled
from ..kernels.kernel_set import KernelSet
from ..kernels.pointwise import Heads, Span
from ..weights import Block, Matrix
from .block_pass import BlockPass, Chunk

Tensor = torch.Tensor


@dataclass(frozen=True)
class Nvfp4Matrices:
    """A block's second set of weights."""

    qkv: Matrix
    out: Matrix
    up: Matrix  # rows [gate; value]


@dataclass(frozen=True, kw_only=True)
class Nvfp4Block(Block):
    """A block with its second set of weights, and the kernels that run those."""

    nvfp4: Nvfp4Matrices
    nvfp4_kernels: KernelSet  # with the same pointwise kernels as the usual ones, whose rotary tables they share

    @classmethod
    def of(cls, block: Block, matrices: Nvfp4Matrices, kernels: KernelSet) -> "Nvfp4Block":
        fields = {field.name: getattr(block, field.name) for field in dataclasses.fields(Block)}
        return cls(**fields, nvfp4=matrices, nvfp4_kernels=kernels)


class Nvfp4Pass(BlockPass):
    """Runs the pictures' rows as far as fc2, and leaves the rest to `usual`. No chunk may mix text and pictures."""

    def __init__(self, usual: BlockPass, block: Nvfp4Block, modulation: Tensor, text_rows: int) -> None:
        small = block.nvfp4
        mixed = dataclasses.replace(block, qkv=small.qkv, out=small.out, up=small.up, gate_first=True)
        super().__init__(usual.config, block.nvfp4_kernels, mixed, modulation)
        self.usual = usual
        self.text_rows = text_rows

    def _is_text(self, chunk: Chunk) -> bool:
        return chunk.rows.start < self.text_rows

    def chunk_heads(self, x: Tensor, chunk: Chunk, into: Heads | None) -> Heads:
        if self._is_text(chunk):
            return self.usual.chunk_heads(x, chunk, into)
        return super().chunk_heads(x, chunk, into)

    def finish(self, x: Tensor, attended: Tensor, chunk: Chunk) -> None:
        if self._is_text(chunk):
            self.usual.finish(x, attended, chunk)
        else:
            super().finish(x, attended, chunk)

    def gated(self, y: Scaled) -> Scaled:
        return self.ops.swiglu(y, self.block.gate_first, self.usual.wants("down"))

    def add_down(self, x: Tensor, y: Scaled, span: Span) -> None:
        self.usual.add_down(x, y, span)

"""The same block with all that follows a matmul done in its epilogue, before the result leaves the registers."""

from collections.abc import Sequence

import torch

from ..adapters import LowRank, joined
from ..formats import Int8, Quantised
from ..formats.base import FP8, Scaled, rotate
from ..kernels import triton_linear
from ..kernels.kernel_set import KernelSet
from ..kernels.pointwise import Heads, Span
from ..kernels.tilings import TILINGS
from ..kernels.triton_linear import Epilogue, GatedAdd, NormAndRotary, SwiGlu
from ..weights import Block, Matrix
from .block_pass import BlockPass, Chunk

Tensor = torch.Tensor
GATE = 2  # its place in a modulation, after the shift and the scale


def _runs_in_triton(kernels: KernelSet, matrix: Matrix) -> bool:
    """Only the usual form of the model's own precision has been checked on the device."""
    if matrix.format != kernels.precision or kernels.route(matrix) == "decoded":
        return False
    if isinstance(matrix, Int8):
        return matrix.format == "int8" and matrix.is_rotated_as_usual
    if isinstance(matrix, Quantised):
        return matrix.format == "fp8" and matrix.takes_plain_input
    return True


class EpiloguePass(BlockPass):
    @staticmethod
    def serves(kernels: KernelSet, block: Block) -> bool:
        """Whether the pack's own matmul is chosen, and can run all of that block."""
        if kernels.epilogue != "triton":
            return False
        if not all(_runs_in_triton(kernels, getattr(block, name)) for name in block.parts):
            return False
        return all(isinstance(branch, LowRank) for own in block.branches.values() for branch in own)

    def wants(self, name: str) -> str | None:
        return "fp8" if self.kernels.precision == "fp8" else None

    def normed(self, x: Tensor, span: Span) -> Scaled:
        return self._modulated(x, self.block.norm1, self.attention_modulation, span)

    def _modulated(self, x: Tensor, norm: Tensor, modulation: Tensor, span: Span) -> Scaled:
        """A layer's input, in the model's precision."""
        eps = self.config.norm_eps
        if self.kernels.precision == "int8":
            from ..kernels import triton_quantise

            return triton_quantise.modulate(x, norm, modulation, span.kinds, eps)
        return self.ops.modulate(x, norm, modulation, span, eps, self.wants("qkv"))

    def _quantised(self, x: Scaled) -> Scaled:
        """x in the model's precision, unless it is so already."""
        if x.rows is not None or self.kernels.precision == "bf16":
            return x
        if self.kernels.precision == "int8":
            from ..kernels import triton_quantise

            return triton_quantise.quantise(x.values)
        return self.ops.quantise(x.values, "fp8")

    def heads(self, x: Tensor, chunks: Sequence[Chunk]) -> Heads:
        qkv = self._empty_qkv(x, len(x))
        for chunk in chunks:
            self._write_qkv(x, chunk, qkv[chunk.rows])
        return qkv.unbind(1)

    def chunk_heads(self, x: Tensor, chunk: Chunk, into: Heads | None) -> Heads:
        qkv = self._empty_qkv(x, chunk.length)
        self._write_qkv(x, chunk, qkv)
        if into is None:
            return qkv.unbind(1)
        for target, part in zip(into, qkv.unbind(1), strict=True):
            target.copy_(part)
        return into

    def _empty_qkv(self, x: Tensor, rows: int) -> Tensor:
        return x.new_empty(rows, 3, self.config.num_attention_heads, self.config.attention_head_dim)

    def _write_qkv(self, x: Tensor, chunk: Chunk, qkv: Tensor) -> None:
        norms = torch.stack([self.block.norm_q, self.block.norm_k])
        cos, sin = chunk.span.rotary
        epilogue = NormAndRotary(norms, cos, sin, chunk.span.half, self.config.qk_norm_eps)
        self._linear(self.normed(x[chunk.rows], chunk.span), "qkv", qkv.flatten(1), epilogue)

    def add_out(self, x: Tensor, attended: Tensor, span: Span) -> Scaled:
        self._linear(Scaled(attended), "out", x, GatedAdd(self.attention_modulation[:, GATE], span.kinds))
        return self._modulated(x, self.block.norm2, self.feed_forward_modulation, span)

    def up(self, y: Scaled) -> Scaled:
        out = y.values.new_empty(len(y.values), self.config.ffn_dim, dtype=torch.bfloat16)
        self._linear(y, "up", out, SwiGlu(self.block.gate_first))
        return Scaled(out)

    def gated(self, y: Scaled) -> Scaled:
        return y  # `up` has done it

    def add_down(self, x: Tensor, y: Scaled, span: Span) -> None:
        self._linear(y, "down", x, GatedAdd(self.feed_forward_modulation[:, GATE], span.kinds))

    def _linear(self, x: Scaled, name: str, out: Tensor, epilogue: Epilogue) -> None:
        matrix = getattr(self.block, name)
        weight = matrix.weight.view(FP8) if matrix.format == "fp8" else matrix.weight
        scales = matrix.column_scales() if isinstance(matrix, Quantised) else None
        x = self._quantised(x)
        half = None
        if lora := joined(self.branches(name)):
            # It reads the quantised x too, which is half the bytes, and so is turned as x has been.
            down = rotate(lora.down, matrix.group) if isinstance(matrix, Quantised) else lora.down
            half = triton_linear.half_lora(x, down, lora.up)
        triton_linear.linear(x, weight, out, TILINGS[self.kernels.tiling], epilogue, scales, half)

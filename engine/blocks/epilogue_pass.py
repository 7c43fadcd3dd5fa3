"""The same block with all that follows a matmul done in its epilogue, before the result leaves the registers."""

from typing import Any

import torch

from ..adapters import LowRank, joined
from ..formats import Quantised
from ..formats.base import FP8, Scaled
from ..kernels import matmuls
from ..kernels.kernel_set import KernelSet
from ..kernels.pointwise import Heads, Span
from ..weights import Block
from .block_pass import BlockPass, Chunks

Tensor = torch.Tensor


class EpiloguePass(BlockPass):
    @staticmethod
    def serves(kernels: KernelSet, block: Block) -> bool:
        matrices = (getattr(block, name) for name in block.parts)
        return (
            kernels.epilogue == "triton"
            and all(m.format in ("bf16", "fp8", "int8") and kernels.route(m) != "decoded" for m in matrices)
            and all(isinstance(each, LowRank) for own in block.branches.values() for each in own)
        )

    def wants(self, name: str) -> str | None:
        matrix = getattr(self.block, name)
        return matrix.format if isinstance(matrix, Quantised) and matrix.takes_plain_input else None

    def _linear(self, x: Scaled, name: str, out: Tensor, **epilogue: Any) -> None:
        from ..kernels.triton_linear import linear

        matrix, lora, source = getattr(self.block, name), joined(self.branches[name]), x
        if isinstance(matrix, Quantised):
            if x.rows is None:
                x = self.ops.quantise(matmuls.rotated(x.values, matrix, torch.bfloat16), matrix.format)
            source = x if matrix.takes_plain_input else source  # half the bytes to read
            epilogue["columns"] = matrix.column_scales()
        if lora:
            low = out.new_empty(len(out), len(lora.down))
            linear(source, lora.down, low)
            epilogue["lora"] = low, lora.up
        linear(x, matrix.weight.view(FP8) if matrix.format == "fp8" else matrix.weight, out, **epilogue)

    def heads(self, x: Tensor, chunks: Chunks) -> Heads:
        c, norms = self.config, torch.stack([self.block.norm_q, self.block.norm_k])
        qkv = x.new_empty(len(x), 3, c.num_attention_heads, c.attention_head_dim)
        for rows, span in chunks:
            heads = norms, *span.rotary, span.half, c.qk_norm_eps
            self._linear(self.normed(x[rows], span), "qkv", qkv[rows].flatten(1), heads=heads)
        return qkv.unbind(1)

    def add_out(self, x: Tensor, attended: Tensor, span: Span) -> Scaled:
        self._linear(Scaled(attended), "out", x, residual=(self.first[:, 2], span.kinds))
        return self.ops.modulate(x, self.block.norm2, self.second, span, self.config.norm_eps, self.wants("up"))

    def gated(self, x: Scaled) -> Scaled:
        out = x.values.new_empty(len(x.values), self.config.ffn_dim, dtype=torch.bfloat16)
        self._linear(x, "up", out, gate_first=self.block.gate_first)
        return Scaled(out)

    def add_down(self, x: Tensor, y: Scaled, span: Span) -> None:
        self._linear(y, "down", x, residual=(self.second[:, 2], span.kinds))

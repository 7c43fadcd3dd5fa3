"""One block over one sequence, with the pointwise work in kernels of its own between the matmuls."""

import functools
from collections.abc import Callable

import torch

from ..adapters import Base, LowRank, joined
from ..formats.base import Scaled
from ..kernels.kernel_set import KernelSet
from ..kernels.pointwise import Heads, Span
from ..weights import Block, TransformerConfig

Tensor = torch.Tensor
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
Chunks = list[tuple[slice, Span]]


class BlockPass:
    """Results are passed on unnamed, or deleted, so that each is freed as soon as it has been read."""

    def __init__(self, config: TransformerConfig, kernels: KernelSet, block: Block, modulation: Tensor) -> None:
        self.config, self.kernels, self.ops, self.block = config, kernels, kernels.ops, block
        self.first, self.second = modulation.chunk(2, dim=1)
        self.branches = {name: [block.branches.get(part, ()) for part in parts] for name, parts in block.parts.items()}

    def run(self, x: Tensor, chunks: Chunks, wanted: Chunks, attend: Attend) -> Tensor:
        attended = [*attend(*self.heads(x, chunks)).split([rows.stop - rows.start for rows, _ in wanted] or 1)]
        for rows, span in wanted:
            self.add_down(x[rows], self.gated(self.add_out(x[rows], attended.pop(0).flatten(1), span)), span)
        return x

    def wants(self, name: str) -> str | None:
        """The format in which that matrix takes its input. A LoRA reads it before it is quantised."""
        return None if any(self.branches[name]) else self.kernels.wants(getattr(self.block, name))

    def normed(self, x: Tensor, span: Span) -> Scaled:
        return self.ops.modulate(x, self.block.norm1, self.first, span, self.config.norm_eps, self.wants("qkv"))

    def heads(self, x: Tensor, chunks: Chunks) -> Heads:
        c, norms = self.config, (self.block.norm_q, self.block.norm_k)

        def heads(rows: slice, span: Span, into: Heads | None) -> Heads:
            return self.ops.heads(self._project(self.normed(x[rows], span), "qkv"), norms, span, c.qk_norm_eps, into)

        if len(chunks) == 1:
            return heads(*chunks[0], None)
        whole = tuple(x.new_empty(len(x), c.num_attention_heads, c.attention_head_dim) for _ in range(3))
        for rows, span in chunks:
            heads(rows, span, tuple(part[rows] for part in whole))
        return whole

    def add_out(self, x: Tensor, attended: Tensor, span: Span) -> Scaled:
        """Adds the attention's output to x, and gives the feed-forward layer's input."""
        norm = self.block.norm2, self.second, span, self.config.norm_eps, self.wants("up")
        return self.ops.add_modulate(x, self._project(Scaled(attended), "out"), self.first, *norm)

    @property
    def _folds_swiglu(self) -> bool:
        return self.block.gate_first and self.kernels.folds_swiglu(self.block.down) and not any(self.branches["down"])

    def gated(self, x: Scaled) -> Scaled:
        x = self._project(x, "up")
        return (
            Scaled(x.plain()) if self._folds_swiglu else self.ops.swiglu(x, self.block.gate_first, self.wants("down"))
        )

    def add_down(self, x: Tensor, y: Scaled, span: Span) -> None:
        y = self.kernels.project(y, self.block.down, swiglu=True) if self._folds_swiglu else self._project(y, "down")
        self.ops.add(x, y, self.second, span)

    def _project(self, x: Scaled, name: str) -> Scaled:
        matrix, branches = getattr(self.block, name), self.branches[name]
        if all(isinstance(each, LowRank) for own in branches for each in own):
            return self.kernels.project(x, matrix, lora=joined(branches))
        y = self.kernels.project(x, matrix, fused=False).values
        for part, own, share in zip(self.block.parts[name], branches, y.chunk(len(branches), dim=1), strict=True):
            base = Base(share.clone(), functools.partial(self.block.weight, part))
            for branch in own:
                share.add_(branch(x.values, self.kernels.linear, base), alpha=branch.scale)
        return Scaled(y)

"""One block over one sequence, with the pointwise work in kernels of its own between the matmuls."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..adapters import Base, Branch, LowRank, joined
from ..formats.base import Scaled
from ..kernels.kernel_set import KernelSet
from ..kernels.pointwise import Heads, Span
from ..kernels.weighted_attention import Attend
from ..weights import Block, TransformerConfig

Tensor = torch.Tensor


@dataclass(frozen=True)
class Chunk:
    """Rows of the sequence that go through a matmul together."""

    rows: slice
    span: Span

    @property
    def length(self) -> int:
        return self.rows.stop - self.rows.start


class BlockPass:
    """The stages of a block. Each result is dropped as soon as it has been read, which `working_bytes` counts on."""

    def __init__(self, config: TransformerConfig, kernels: KernelSet, block: Block, modulation: Tensor) -> None:
        self.config = config
        self.kernels = kernels
        self.ops = kernels.ops
        self.block = block
        self.attention_modulation, self.feed_forward_modulation = modulation.chunk(2, dim=1)

    def run(self, x: Tensor, chunks: Sequence[Chunk], wanted: Sequence[Chunk], attend: Attend) -> Tensor:
        """Changes the `wanted` rows of x in place. `attend` is given all of `chunks`, and answers for those rows."""
        attended = attend(*self.heads(x, chunks))
        if not wanted:
            return x
        pieces = list(attended.split([chunk.length for chunk in wanted]))
        del attended
        for chunk in wanted:
            self.finish(x[chunk.rows], pieces.pop(0).flatten(1), chunk)
        return x

    def heads(self, x: Tensor, chunks: Sequence[Chunk]) -> Heads:
        """q, k and v of the whole sequence."""
        if len(chunks) == 1:
            return self.chunk_heads(x, chunks[0], into=None)
        shape = (len(x), self.config.num_attention_heads, self.config.attention_head_dim)
        whole = (x.new_empty(shape), x.new_empty(shape), x.new_empty(shape))
        for chunk in chunks:
            self.chunk_heads(x, chunk, into=tuple(part[chunk.rows] for part in whole))
        return whole

    def chunk_heads(self, x: Tensor, chunk: Chunk, into: Heads | None) -> Heads:
        qkv = self._project(self.normed(x[chunk.rows], chunk.span), "qkv")
        norms = (self.block.norm_q, self.block.norm_k)
        return self.ops.heads(qkv, norms, chunk.span, self.config.qk_norm_eps, into)

    def normed(self, x: Tensor, span: Span) -> Scaled:
        """The attention layer's input."""
        eps = self.config.norm_eps
        return self.ops.modulate(x, self.block.norm1, self.attention_modulation, span, eps, self.wants("qkv"))

    def finish(self, x: Tensor, attended: Tensor, chunk: Chunk) -> None:
        """All that follows the attention. x is the chunk's rows."""
        y = self.add_out(x, attended, chunk.span)
        del attended
        y = self.up(y)
        y = self.gated(y)
        self.add_down(x, y, chunk.span)

    def add_out(self, x: Tensor, attended: Tensor, span: Span) -> Scaled:
        """Adds the attention layer's output to x, and gives the feed-forward layer's input."""
        y = self._project(Scaled(attended), "out")
        gates, modulation = self.attention_modulation, self.feed_forward_modulation
        eps = self.config.norm_eps
        return self.ops.add_modulate(x, y, gates, self.block.norm2, modulation, span, eps, self.wants("up"))

    def up(self, y: Scaled) -> Scaled:
        return self._project(y, "up")

    def gated(self, y: Scaled) -> Scaled:
        """SwiGLU, unless the next matmul does that itself."""
        folds = self.block.gate_first and self.kernels.folds_swiglu(self.block.down)
        if folds and not self.is_adapted("down"):
            return Scaled(y.plain())
        return self.ops.swiglu(y, self.block.gate_first, self.wants("down"))

    def add_down(self, x: Tensor, y: Scaled, span: Span) -> None:
        """Adds the feed-forward layer's output to x."""
        if y.values.shape[1] == 2 * self.config.ffn_dim:  # `gated` has left SwiGLU to this matmul
            y = self.kernels.project(y, self.block.down, swiglu=True)
        else:
            y = self._project(y, "down")
        self.ops.add(x, y, self.feed_forward_modulation, span)

    def branches(self, name: str) -> list[Sequence[Branch]]:
        """The adapters' branches on each part of that matrix."""
        return [self.block.branches.get(part, ()) for part in self.block.parts[name]]

    def is_adapted(self, name: str) -> bool:
        return any(self.branches(name))

    def wants(self, name: str) -> str | None:
        """The format in which that matrix takes its input ready-made. A LoRA reads it before it is quantised."""
        if self.is_adapted(name):
            return None
        return self.kernels.wants(getattr(self.block, name))

    def _project(self, x: Scaled, name: str) -> Scaled:
        """That linear layer, with its adapters."""
        matrix = getattr(self.block, name)
        branches = self.branches(name)
        if all(isinstance(branch, LowRank) for own in branches for branch in own):
            return self.kernels.project(x, matrix, lora=joined(branches))
        y = self.kernels.project(x, matrix, fused=False).values
        for part, own, share in zip(self.block.parts[name], branches, y.chunk(len(branches), dim=1), strict=True):
            base = Base(share.clone(), functools.partial(self.block.weight, part))
            for branch in own:
                share.add_(branch(x.values, self.kernels.linear, base), alpha=branch.scale)
        return Scaled(y)

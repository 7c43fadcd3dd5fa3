"""`kernels=fast`: the block, in place and a chunk of rows at a time."""

import math
from dataclasses import replace

import torch

from ..kernels import weighted_attention
from ..kernels.kernel_set import KernelSet
from ..kernels.pointwise import Span
from ..kernels.weighted_attention import Attend
from ..layout import Layout
from ..weights import Block, TransformerConfig
from .block_pass import BlockPass, Chunk
from .epilogue_pass import GATE, EpiloguePass
from .nvfp4_pass import Nvfp4Block, Nvfp4Pass

Tensor = torch.Tensor

# 2048x2048 with a long prompt is one chunk. Changing this changes the picture that a seed gives.
CHUNK_ROWS = 5120


def _even_slices(start: int, stop: int) -> list[slice]:
    """That range in as few chunks as may be, of about the same length."""
    length = stop - start
    count = math.ceil(length / CHUNK_ROWS)
    return [slice(start + length * index // count, start + length * (index + 1) // count) for index in range(count)]


class FastBlocks:
    """A `BlockRunner` on the pack's own kernels."""

    def __init__(self, config: TransformerConfig, layout: Layout, kernels: KernelSet) -> None:
        self.config = config
        self.layout = layout
        self.kernels = kernels
        self._rotary = kernels.ops.rotary(layout.cos, layout.sin, config.attention_head_dim)
        self._target_start = min(layout.target_start, layout.rows)
        self._all = self._chunks(0, layout.rows)
        self._text_apart = self._chunks(0, layout.text_rows) + self._chunks(layout.text_rows, layout.rows)
        self._target = self._chunks(self._target_start, layout.rows)

    def _chunks(self, start: int, stop: int) -> list[Chunk]:
        return [Chunk(rows, self._span(rows)) for rows in _even_slices(start, stop)]

    def _span(self, rows: slice) -> Span:
        runs = []
        for start, stop, kind in self.layout.runs:
            start = max(start, rows.start) - rows.start
            stop = min(stop, rows.stop) - rows.start
            if start < stop:
                runs.append((start, stop, kind))
        rotary = tuple(table[rows] for table in self._rotary)
        return Span(self.layout.kinds[rows], tuple(runs), rotary, self.layout.cos.shape[1] // 2)

    def refine(self, x: Tensor, block: Block) -> Tensor:
        # Once a picture over few rows: not worth compiling, or any loss.
        kernels = replace(self.kernels, pointwise="eager", matmul="decoded", epilogue="separate", attention="exact")
        no_modulation = x.new_zeros(1, 2, 3, x.shape[1])
        no_modulation[:, :, GATE].fill_(1)
        chunks = []
        for rows in _even_slices(0, len(x)):
            one_run = (0, rows.stop - rows.start, 0)
            chunks.append(Chunk(rows, Span(self.layout.kinds, (one_run,), rotary=(), half=0)))
        stages = BlockPass(self.config, kernels, block, no_modulation.flatten(1, 2))
        return stages.run(x, chunks, chunks, kernels.attend)

    def __call__(self, x: Tensor, block: Block, modulation: Tensor, last: bool, attend: Attend | None = None) -> Tensor:
        """`attend` replaces this block's attention, and is given every row."""
        modulation = modulation.contiguous()
        kind = EpiloguePass if EpiloguePass.serves(self.kernels, block) else BlockPass
        stages = kind(self.config, self.kernels, block, modulation)
        chunks = self._all
        if isinstance(block, Nvfp4Block):
            stages = Nvfp4Pass(stages, block, modulation, self.layout.text_rows)
            chunks = self._text_apart
        first = self._target_start if last else 0

        def attend_from_first(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            emphasis = self.layout.emphasis
            if attend is None and self.kernels.attention != "sol":
                return weighted_attention.attend(self.kernels, emphasis, q[first:], k, v)
            # A replacement and sparse attention both go by a row's place in the whole sequence.
            return weighted_attention.attend(self.kernels, emphasis, q, k, v, attend)[first:].to(q.dtype)

        return stages.run(x, chunks, self._target if last else chunks, attend_from_first)

    def own_attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The attention that `attend` replaces. Prompt weights are applied around either."""
        return self.kernels.attend(q, k, v)

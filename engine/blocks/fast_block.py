"""`kernels=fast`: the block, in place and a chunk of rows at a time."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace

import torch

from ..chunks import tile_elements, weight_slices
from ..formats.base import Scaled, decoding_bytes
from ..kernels.attention import SLICED_ROWS
from ..kernels.kernel_set import KernelSet
from ..kernels.pointwise import Heads, Span
from ..layout import Layout
from ..weights import Block, Matrix, TransformerConfig

Tensor = torch.Tensor
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
Chunks = list[tuple[slice, Span]]

# 2048x2048 with a long prompt is one chunk. Changing this changes the picture that a seed gives.
CHUNK_ROWS = 5120


def _chunks(start: int, stop: int) -> list[slice]:
    count = -(-(stop - start) // CHUNK_ROWS)
    edges = [start + (stop - start) * i // count for i in range(count)]
    return list(itertools.starmap(slice, itertools.pairwise([*edges, stop])))


class FastBlocks:
    """`attend` replaces the main blocks' attention, and is always given every row."""

    def __init__(self, config: TransformerConfig, layout: Layout, kernels: KernelSet, attend: Attend | None = None):
        self.config, self.layout, self.kernels, self.attend = config, layout, kernels, attend
        self._rotary = kernels.ops.rotary(layout.cos, layout.sin, config.attention_head_dim)
        self._all = self._spans(0)
        self._target = self._spans(min(max(layout.target_start, 0), layout.rows))

    def _spans(self, first: int) -> Chunks:
        layout, chunks = self.layout, []
        for rows in _chunks(first, layout.rows):
            clipped = ((max(a, rows.start), min(b, rows.stop), kind) for a, b, kind in layout.runs)
            runs = tuple((a - rows.start, b - rows.start, kind) for a, b, kind in clipped if a < b)
            rotary = tuple(table[rows] for table in self._rotary)
            chunks.append((rows, Span(layout.kinds[rows], runs, rotary, layout.cos.shape[1] // 2)))
        return chunks

    def refine(self, x: Tensor, block: Block) -> Tensor:
        # Once a picture over few rows: not worth compiling, or any loss.
        kernels = replace(self.kernels, pointwise="eager", matmul="decoded", attention="exact")
        modulation = x.new_zeros(1, 6, x.shape[1])
        modulation[:, 2::3].fill_(1)
        chunks = [(r, Span(self.layout.kinds, ((0, r.stop - r.start, 0),), (), 0)) for r in _chunks(0, len(x))]
        return _Pass(self.config, kernels, block, modulation).run(x, chunks, chunks, kernels.attend)

    def __call__(self, x: Tensor, block: Block, modulation: Tensor, last: bool) -> Tensor:
        wanted = self._target if last else self._all
        first = wanted[0][0].start if wanted else len(x)

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return self.attend(q, k, v)[first:] if self.attend else self.kernels.attend(q[first:], k, v)

        return _Pass(self.config, self.kernels, block, modulation.contiguous()).run(x, self._all, wanted, attend)


class _Pass:
    """One block over one sequence. Results are passed on unnamed, so each is freed as soon as it has been read."""

    def __init__(self, config: TransformerConfig, kernels: KernelSet, block: Block, modulation: Tensor) -> None:
        self.config, self.kernels, self.ops, self.block = config, kernels, kernels.ops, block
        self.first, self.second = modulation.chunk(2, dim=1)

    def run(self, x: Tensor, chunks: Chunks, wanted: Chunks, attend: Attend) -> Tensor:
        attended = attend(*self._heads(x, chunks))
        for rows, span in wanted:
            part = attended[rows.start - wanted[0][0].start : rows.stop - wanted[0][0].start]
            self.ops.add(x[rows], self._project(Scaled(part.flatten(1)), self.block.out, "out"), self.first, span)
            del part
        del attended
        for rows, span in wanted:
            self.ops.add(x[rows], self._feed_forward(x[rows], span), self.second, span)
        return x

    def _heads(self, x: Tensor, chunks: Chunks) -> Heads:
        c, block = self.config, self.block

        def heads(rows: slice, span: Span, into: Heads | None) -> Heads:
            qkv = self._after_norm(x[rows], block.norm1, self.first, span, block.qkv, "q", "k", "v")
            return self.ops.heads(qkv, (block.norm_q, block.norm_k), span, c.qk_norm_eps, into)

        if len(chunks) == 1:
            return heads(*chunks[0], None)
        whole = tuple(x.new_empty(len(x), c.num_attention_heads, c.attention_head_dim) for _ in range(3))
        for rows, span in chunks:
            heads(rows, span, tuple(part[rows] for part in whole))
        return whole

    def _feed_forward(self, x: Tensor, span: Span) -> Scaled:
        block = self.block
        halves = ("gate", "value") if block.gate_first else ("value", "gate")
        up = functools.partial(self._after_norm, x, block.norm2, self.second, span, block.up, *halves)
        if block.gate_first and self.kernels.folds_swiglu(block.down) and not self._adapted("down"):
            return self.kernels.project(Scaled(up().plain()), block.down, swiglu=True)
        to = None if self._adapted("down") else self.kernels.wants(block.down)
        return self._project(self.ops.swiglu(up(), block.gate_first, to), block.down, "down")

    def _after_norm(
        self, x: Tensor, norm: Tensor, modulation: Tensor, span: Span, matrix: Matrix, *parts: str
    ) -> Scaled:
        to = None if self._adapted(*parts) else self.kernels.wants(matrix)
        return self._project(self.ops.modulate(x, norm, modulation, span, self.config.norm_eps, to), matrix, *parts)

    def _adapted(self, *parts: str) -> bool:
        return any(self.block.branches.get(part) for part in parts)

    def _project(self, x: Scaled, matrix: Matrix, *parts: str) -> Scaled:
        """`parts` name equal shares of the output. Their LoRAs read x before it is rotated or quantised."""
        if not self._adapted(*parts):
            return self.kernels.project(x, matrix)
        y = self.kernels.project(x, matrix, fused=False).values
        for part, share in zip(parts, y.chunk(len(parts), dim=1), strict=True):
            for branch in self.block.branches.get(part, ()):
                self.kernels.add_linear(share, self.kernels.linear(x.values, branch.down), branch.up, branch.scale)
        return Scaled(y)


def _project_bytes(kernels: KernelSet, rows: int, outputs: int, inputs: int) -> int:
    """A linear layer's result and temporaries."""
    part = next(weight_slices((outputs, inputs), kernels.device)).stop
    wide = kernels.dense == "widened"
    result = 2 * rows * outputs
    # In fp32: x, a slice of the weight and its product. Natively, a CPU packs the operands into a scratch buffer.
    dense = 4 * (rows * inputs + part * inputs + rows * part) + 2 * rows * part if wide else 0
    if kernels.precision == "bf16":
        return result + dense
    decoding = decoding_bytes((outputs, inputs), kernels.device)
    # Any matrix may have to be decoded, and may come with an input scale.
    decoded = max(dense, 2 * (rows + part) * inputs) + decoding
    if kernels.matmul == "decoded":
        return result + decoded
    codes = outputs * inputs if kernels.precision == "w4a8" else 0
    sums = 0 if kernels.precision in ("fp8", "nvfp4") else 4 * rows * outputs
    if kernels.matmul == "kitchen":  # its fallback keeps int32 sums
        return result + max(decoded, 3 * rows * inputs + sums + codes)
    if kernels.ops.fuses:
        return max(result + decoded, 3 * rows * inputs + max(result, sums) + codes + decoding)
    return result + max(decoded, 3 * rows * inputs + 4 * rows * part + part * inputs + decoding)


def working_bytes(config: TransformerConfig, rows: int, kernels: KernelSet) -> int:
    """The most that `FastBlocks` holds beyond x and the weights."""
    hidden, inner, ffn, dim = config.hidden_size, config.inner_dim, config.ffn_dim, config.attention_head_dim
    # The last block cuts fewer rows into chunks, which may come out longer.
    chunk, fuses = min(rows, CHUNK_ROWS), kernels.ops.fuses
    project = functools.partial(_project_bytes, kernels, chunk)
    qkv = 6 * rows * inner
    width = 4 if fuses and kernels.matmul == "torch" and kernels.precision != "fp8" else 2
    copied = qkv if rows > CHUNK_ROWS or fuses else 0
    scores = 10 * min(rows, SLICED_ROWS) * rows if kernels.device == "mps" else 0
    # Lossy attention keeps 8-bit copies of q, k and v, and a centred k.
    scratch = scores + 20 * rows * dim + 4 * rows * config.num_attention_heads + (kernels.attention != "exact") * qkv
    folded = 4 * chunk * ffn if kernels.matmul == "kitchen" else 0
    stages = (
        copied + 2 * chunk * hidden + project(3 * inner, hidden),
        qkv + 2 * rows * inner + scratch,
        2 * (rows + chunk) * inner + project(hidden, inner),
        2 * chunk * hidden + project(2 * ffn, hidden),
        (2 * width + 2 + fuses) * chunk * ffn,
        folded + 2 * chunk * ffn + project(hidden, ffn),
    )
    widest = max(hidden, inner, ffn)
    tile = 16 * min(chunk * widest, max(widest, tile_elements(kernels.device)))
    # Attention and matmuls on a CPU have buffers for each thread; cuBLAS and cuDNN have workspaces.
    library = torch.get_num_threads() * min(4 << 20, 8192 * (rows + widest)) if kernels.device == "cpu" else 96 << 20
    kept = min(128 << 20, 2 * hidden * ffn) if kernels.device == "cpu" else 0  # freed slices that malloc holds on to
    return max(stages) + tile + library + kept + 4 * rows * dim

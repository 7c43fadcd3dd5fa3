"""`kernels=fast`: the block, in place and a chunk of rows at a time."""

import functools
import itertools
from dataclasses import replace

import torch

from ..adapters import HADAMARD_RANK, RANK_MULTIPLE
from ..chunks import tile_elements, weight_slices, widened_slices
from ..formats.base import decoding_bytes
from ..kernels.attention import SLICED_ROWS
from ..kernels.kernel_set import KernelSet
from ..kernels.pointwise import Span
from ..layout import Layout
from ..weights import Block, TransformerConfig
from .block_pass import Attend, BlockPass, Chunks
from .epilogue_pass import EpiloguePass

Tensor = torch.Tensor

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
        kernels = replace(self.kernels, pointwise="eager", matmul="decoded", epilogue="separate", attention="exact")
        modulation = x.new_zeros(1, 6, x.shape[1])
        modulation[:, 2::3].fill_(1)
        chunks = [(r, Span(self.layout.kinds, ((0, r.stop - r.start, 0),), (), 0)) for r in _chunks(0, len(x))]
        return BlockPass(self.config, kernels, block, modulation).run(x, chunks, chunks, kernels.attend)

    def __call__(self, x: Tensor, block: Block, modulation: Tensor, last: bool, attend: Attend | None = None) -> Tensor:
        """`attend` replaces this block's attention, and is given every row."""
        attend = attend or self.attend
        wanted = self._target if last else self._all
        first = wanted[0][0].start if wanted else len(x)

        def attend_wanted(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            # A replacement and sparse attention both go by a row's place in the whole sequence.
            if attend is not None:
                return attend(q, k, v)[first:].to(q.dtype)
            if self.kernels.attention == "sol":
                return self.own_attention(q, k, v)[first:]
            return self.own_attention(q[first:], k, v)

        kind = EpiloguePass if EpiloguePass.serves(self.kernels, block) else BlockPass
        return kind(self.config, self.kernels, block, modulation.contiguous()).run(x, self._all, wanted, attend_wanted)

    def own_attention(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The attention that `attend` replaces."""
        return self.kernels.attend(q, k, v)


def _project_bytes(kernels: KernelSet, rows: int, outputs: int, inputs: int) -> int:
    """A linear layer's result and temporaries."""
    part = next(weight_slices((outputs, inputs), kernels.device)).stop
    wide, narrow = kernels.dense == "widened", next(widened_slices((outputs, inputs), kernels.device)).stop
    result = 2 * rows * outputs
    # In fp32: x, a slice of the weight and its product. Natively, a CPU packs the operands into a scratch buffer.
    dense = 4 * (rows * inputs + narrow * inputs + rows * narrow) + 2 * rows * narrow if wide else 0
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
    attended = 2 * rows * inner * (rows > CHUNK_ROWS)
    stages = (
        copied + 2 * chunk * hidden + project(3 * inner, hidden),
        # Where v is not copied, the matmul's whole result stays until the attention is over.
        qkv + 2 * rows * inner + scratch + 4 * rows * inner * (fuses and rows <= CHUNK_ROWS),
        2 * (rows + chunk) * inner + project(hidden, inner) + 2 * chunk * hidden,
        attended + 2 * chunk * hidden + project(2 * ffn, hidden),
        attended + (2 * width + 2 + fuses) * chunk * ffn,
        attended + folded + 2 * chunk * ffn + project(hidden, ffn),
    )
    widest = max(hidden, inner, ffn)
    tile = 16 * min(chunk * widest, max(widest, tile_elements(kernels.device)))
    # Attention and matmuls on a CPU have buffers for each thread; cuBLAS and cuDNN have workspaces.
    library = torch.get_num_threads() * min(4 << 20, 8192 * (rows + widest)) if kernels.device == "cpu" else 96 << 20
    kept = min(128 << 20, 2 * hidden * ffn) if kernels.device == "cpu" else 0  # freed slices that malloc holds on to
    return max(stages) + tile + library + kept + 4 * rows * dim


def branch_bytes(config: TransformerConfig, rows: int, rank: int, plain: bool) -> int:
    """What adapters add to that. `rank` is the most that one layer's add up to, and `plain` means LoRAs alone."""
    chunk, (outputs, inputs) = min(rows, CHUNK_ROWS), map(max, zip(*config.matrix_shapes, strict=True))
    if plain:
        return (rank + RANK_MULTIPLE) * (8 * (outputs + inputs) + 8 * chunk)
    # A part's change in fp32 and in bf16, beside a decoded weight or the pieces of a LoHa.
    return 16 * rows * inputs + 2 * outputs * config.hidden_size + 12 * max(HADAMARD_RANK, rank) * (outputs + inputs)

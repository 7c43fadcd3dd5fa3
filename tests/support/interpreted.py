"""The pack's Triton kernels in Triton's interpreter. Call these in a process that has TRITON_INTERPRET=1."""

import functools

import numpy as np
import torch
from kernel_tools import Scene

from h3_kiln.engine.blocks import fast_block
from h3_kiln.engine.formats.base import Scaled
from h3_kiln.engine.kernels import triton_linear
from h3_kiln.engine.kernels.kernel_set import KernelSet
from h3_kiln.engine.kernels.probes import relative_error
from h3_kiln.engine.kernels.tilings import DEFAULT_TILING, TILINGS
from h3_kiln.engine.weights import TransformerConfig

WHOLE_TILES = TransformerConfig(256, 4, 64, 256, 1, 1, in_channels=24, text_dim=64, rope_freq_dim=8)
MULTIPROCESSORS = 5  # few, so that a persistent program takes several tiles


@functools.cache
def launches():
    """Readies the interpreter, and gives the list to which each launch adds its count of programs."""
    import triton.language as tl
    from triton.runtime import interpreter

    def widened(handle):
        """The interpreter keeps bf16 as its bits, and would multiply those."""
        if handle.dtype != tl.bfloat16:
            return handle
        return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    dot = interpreter.InterpreterBuilder.create_dot
    interpreter.InterpreterBuilder.create_dot = lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)
    launch = triton_linear.launch
    seen = []

    def counted(programs, tiling, arguments):
        seen.append(programs)
        launch(programs, tiling, arguments)

    triton_linear.launch = counted
    triton_linear.multiprocessors = lambda device: MULTIPROCESSORS
    return seen


@torch.inference_mode()
def block_error(precision, adapted, side, chunk, last=False, tiling=DEFAULT_TILING):
    """Against diffusers' block, and the number of launches."""
    launches().clear()
    fast_block.CHUNK_ROWS = chunk
    scene = Scene(precision, WHOLE_TILES, side=side, adapted=adapted)
    matmul = "decoded" if precision == "bf16" else "torch"
    kernels = KernelSet(epilogue="triton", tiling=tiling, precision=precision, matmul=matmul)
    found = scene.run(fast_block.FastBlocks(WHOLE_TILES, scene.layout, kernels), last)
    first = scene.layout.target_start if last else 0
    return relative_error(found[first:], scene.expected()[first:]), len(launches())


def adds_each_tile_once(tiling, rows):
    """In whole numbers that are exact, onto ones, so that a tile that is missed or done twice shows."""
    launches().clear()
    generator = torch.Generator().manual_seed(rows)
    x = torch.randint(-1, 2, (rows, 128), generator=generator, dtype=torch.int8)
    weight = torch.randint(-1, 2, (256, 128), generator=generator, dtype=torch.int8)
    out = torch.ones(rows, 256, dtype=torch.bfloat16)
    add = triton_linear.GatedAdd(torch.ones(1, 256, dtype=torch.bfloat16), torch.zeros(rows, dtype=torch.int64))
    triton_linear.linear(Scaled(x), weight, out, TILINGS[tiling], add)
    return torch.equal(out.float(), 1 + x.float() @ weight.float().T), launches()[0]


def group_heights(tile_rows):
    """How many tiles run down a column before the next column starts, for each group."""
    import triton
    import triton.language as tl

    from h3_kiln.engine.kernels.triton_matmul import place

    @triton.jit
    def record(columns, down, place: tl.constexpr):
        _, column = place(tl.program_id(0), down, 2, 128)
        tl.store(columns + tl.program_id(0), column)

    columns = torch.zeros(2 * tile_rows, dtype=torch.int32)
    record[(len(columns),)](columns, tile_rows, place)
    return columns.unique_consecutive(return_counts=True)[1][::2].tolist()

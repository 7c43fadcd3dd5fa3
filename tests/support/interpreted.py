"""The pack's Triton kernel in Triton's interpreter. Call these in a process that has TRITON_INTERPRET=1."""

import functools

import numpy as np
import torch
from kernel_tools import Scene, TransformerConfig

from h3_kiln.engine.blocks import fast_block
from h3_kiln.engine.kernels.kernel_set import KernelSet
from h3_kiln.engine.kernels.probes import relative_error

WHOLE_TILES = TransformerConfig(128, 2, 64, 256, 1, 1, in_channels=24, text_dim=64, rope_freq_dim=8)


@functools.cache
def launches():
    """The interpreter keeps bf16 as its bits, and would multiply those."""
    import triton.language as tl
    from triton.runtime import interpreter

    from h3_kiln.engine.kernels import triton_linear

    def widened(handle):
        if handle.dtype != tl.bfloat16:
            return handle
        return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    builder, dot, launch, seen = (
        interpreter.InterpreterBuilder,
        interpreter.InterpreterBuilder.create_dot,
        triton_linear.launch,
        [],
    )
    builder.create_dot = lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)
    triton_linear.launch = lambda tiles, **arguments: (seen.append(tiles), launch(tiles, **arguments))
    return seen


@torch.inference_mode()
def block_error(precision, adapted, side, chunk, last=False):
    """Against diffusers' block, and the number of launches."""
    launches().clear()
    fast_block.CHUNK_ROWS = chunk
    scene = Scene(precision, WHOLE_TILES, side=side, adapted=adapted)
    kernels = KernelSet(epilogue="triton", precision=precision, matmul="decoded" if precision == "bf16" else "torch")
    found, first = (
        scene.run(fast_block.FastBlocks(WHOLE_TILES, scene.layout, kernels), last),
        scene.layout.target_start * last,
    )
    return relative_error(found[first:], scene.expected()[first:]), len(launches())

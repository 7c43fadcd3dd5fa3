"""Compiles the pack's Triton matmul for a GB10, and reads what came out."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from unittest import mock

import torch
import triton
from fake_cuda.triton_target import build, variant

from h3_kiln.engine.formats.base import FP8, Scaled
from h3_kiln.engine.kernels import triton_linear
from h3_kiln.engine.kernels.tilings import TILINGS
from h3_kiln.engine.kernels.triton_linear import GatedAdd, NormAndRotary, SwiGlu
from h3_kiln.engine.kernels.triton_matmul import kernel as matmul_kernel
from h3_kiln.engine.weights import RELEASED

ROWS = 4296
DTYPES = {"bf16": torch.bfloat16, "fp8": FP8, "int8": torch.int8}


@dataclass
class Built:
    shared_bytes: int
    buffers: int  # of the operands, in shared memory
    matmuls_in_loop: int
    spills_in_loop: int


def matmul_variant(tiling, arguments):
    return variant(matmul_kernel, arguments, num_warps=tiling.warps, num_stages=tiling.stages)


def main_loop(cubin):
    """The instructions of the shortest loop that both multiplies and fetches operands ahead."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        listing = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)
    loops = []
    for jump in re.finditer(r"BRA\S* .*`\((\.L_\w+)\)", listing):
        body = listing[listing.index(f"{jump[1]}:") : jump.end()]  # empty for a jump forwards
        if "MMA" in body and "LDGSTS" in body:
            loops.append(body)
    return min(loops, key=len)


def build_matmul(tiling_name, precision, layer):
    """One of a block's layers, at the released widths."""

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    qkv, _, up, down = RELEASED.matrix_shapes
    dim = RELEASED.attention_head_dim
    (outputs, inputs), epilogue = {
        "qkv": (qkv, NormAndRotary(empty(2, dim), empty(ROWS, dim), empty(ROWS, dim), 48, 1e-5)),
        "up": (up, SwiGlu(True)),
        "down": (down, GatedAdd(empty(3, down[0]), empty(ROWS, dtype=torch.int64))),
    }[layer]
    x = Scaled(empty(ROWS, inputs, dtype=DTYPES[precision]))
    scales = None
    if precision != "bf16":
        x = Scaled(x.values, empty(ROWS, 1, dtype=torch.float32))
        scales = empty(outputs, dtype=torch.float32)
    weight = empty(outputs, inputs, dtype=DTYPES[precision])
    with (
        mock.patch.object(triton_linear, "launch") as launch,
        mock.patch.object(triton_linear, "multiprocessors", return_value=48),
    ):
        triton_linear.linear(x, weight, empty(ROWS, outputs), TILINGS[tiling_name], epilogue, scales)
    _, tiling, arguments = launch.call_args.args
    compiled = build(*matmul_variant(tiling, arguments))
    loop = main_loop(compiled.asm["cubin"])
    buffers = re.search(r"local_alloc : \(\) -> !ttg.memdesc<(\d+)x", compiled.asm["ttgir"])
    return Built(compiled.metadata.shared, int(buffers[1]), loop.count("MMA"), len(re.findall(r"\b(STL|LDL)", loop)))

"""A roofline model of a GB10. Every time that comes from it is modelled, not measured."""

import math

import torch

# Ceilings that others measured on a GB10, in operations a second: NVlabs/Sana for bf16, fp8, nvfp4 and attention, and
# cuBLASLt's int8 from the mmh3 study. fp32 is assumed: half of bf16 in TF32 convolutions, less in plain matmuls.
CEILINGS = {
    torch.bfloat16: 100e12,
    torch.float16: 100e12,
    torch.float8_e4m3fn: 188.3e12,
    torch.int8: 154e12,
    torch.uint8: 101.3e12,
    torch.float32: 25e12,
}
ATTENTION, TF32 = 92.5e12, 50e12
BANDWIDTH = 273e9
LAUNCH_SECONDS = 5e-6  # assumed

_MATMULS = {"linear": 0, "matmul": 0, "mm": 0, "bmm": 0, "_int_mm": 0, "_scaled_mm": 0, "addmm": 1, "addmm_": 1}


def arithmetic(name, args, result):
    """(operations, seconds) of a matmul, convolution or attention."""
    if name in _MATMULS:
        x = args[_MATMULS[name]]
        count, ceiling = 2 * result.numel() * x.shape[-1], CEILINGS[x.dtype]
    elif name == "gemm_4bit":
        count, ceiling = 2 * result.numel() * args[0].shape[-1], CEILINGS[torch.bfloat16]
    elif name.startswith("conv"):
        count = 2 * result.numel() * math.prod(args[1].shape[1:])
        ceiling = max(CEILINGS[args[1].dtype], TF32)
    elif name == "scaled_dot_product_attention":
        count = 4 * result.numel() * args[1].shape[-2]
        ceiling = ATTENTION if result.element_size() == 2 else CEILINGS[torch.float32]
    else:
        return 0, 0.0
    return count, count / ceiling


def seconds(arithmetic_seconds, nbytes):
    return max(arithmetic_seconds, nbytes / BANDWIDTH, LAUNCH_SECONDS)

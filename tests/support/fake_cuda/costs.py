"""A model of a GB10's time: an operation takes the longer of its arithmetic and its memory traffic.

The rates are those that other people's kernels achieved at this model's shapes. docs/gb10.md gives their sources.
"""

import math
from dataclasses import dataclass

import torch

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
# Operations a second. fp16 and fp32 are assumed.
VENDOR_RATES = {BF16: 90e12, torch.float16: 90e12, FP8: 185e12, torch.int8: 154e12, torch.float32: 25e12}
# A hand-written kernel's, which stand for the pack's Triton matmul. int8 is assumed to equal fp8.
TRITON_RATES = {BF16: 85e12, FP8: 160e12, torch.int8: 160e12}
# cuBLASLt's, by the weight's shape: qkv, out, fc1 and fc2. Any other shape is charged the lowest.
NVFP4_RATES = {(21504, 5376): 313e12, (5376, 7168): 336e12, (28672, 5376): 306e12, (5376, 14336): 136e12}
ATTENTION_RATE = 85e12
TF32_RATE = 45e12  # assumed: half of bf16
BANDWIDTH = 235e9  # bytes a second
LAUNCH_SECONDS = 5e-6  # assumed

# Which argument of each matmul is its left operand.
_LEFT_OPERAND = {"linear": 0, "matmul": 0, "mm": 0, "bmm": 0, "_int_mm": 0, "_scaled_mm": 0, "addmm": 1, "addmm_": 1}


@dataclass(frozen=True)
class Arithmetic:
    operations: int = 0
    seconds: float = 0.0

    @classmethod
    def at(cls, rate, operations):
        return cls(operations, operations / rate)

    def __add__(self, other):
        return Arithmetic(self.operations + other.operations, self.seconds + other.seconds)


def arithmetic(name, args, result):
    """What a matmul, convolution or attention computes. Other operations are charged for their memory alone."""
    if name in _LEFT_OPERAND:
        x = args[_LEFT_OPERAND[name]]
        return Arithmetic.at(VENDOR_RATES[x.dtype], 2 * result.numel() * x.shape[-1])
    if name == "gemm_4bit":
        return Arithmetic.at(VENDOR_RATES[BF16], 2 * result.numel() * args[0].shape[-1])
    if name.startswith("conv"):
        weight = args[1]
        rate = TF32_RATE if weight.dtype == torch.float32 else VENDOR_RATES[weight.dtype]
        return Arithmetic.at(rate, 2 * result.numel() * math.prod(weight.shape[1:]))
    if "scaled_dot_product" in name:
        rate = VENDOR_RATES[torch.float32] if result.dtype == torch.float32 else ATTENTION_RATE
        return Arithmetic.at(rate, 4 * result.numel() * args[1].shape[-2])
    return Arithmetic()


def nvfp4_matmul(rows, shape):
    rate = NVFP4_RATES.get(shape, min(NVFP4_RATES.values()))
    return Arithmetic.at(rate, 2 * rows * math.prod(shape))


def seconds(work, nbytes):
    return max(work.seconds, nbytes / BANDWIDTH, LAUNCH_SECONDS)

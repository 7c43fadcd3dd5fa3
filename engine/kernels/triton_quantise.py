# mypy: disable-error-code="no-untyped-def"
# Triton reads a kernel's annotations as its own types, so its tensors and numbers have none.
"""The input of an int8 matmul in one pass: normed and modulated if need be, rotated, and quantised."""

import torch
import triton
import triton.language as tl

from ..formats.base import INT8_MAX, TINY, Scaled
from ..formats.int8 import ROTATION_GROUP

Tensor = torch.Tensor
GROUP = tl.constexpr(ROTATION_GROUP)
LARGEST = tl.constexpr(INT8_MAX)
SMALLEST_SCALE = tl.constexpr(TINY)
# Adding this to a float32 leaves no bits for a fraction, so it rounds to the nearest even as torch does.
ROUNDING = tl.constexpr(1.5 * 2**23)
VALUES_A_WARP = 1024  # 32 for each thread, which stay in registers


@triton.jit
def _mix(x, STRIDE: tl.constexpr):
    """Replaces each value with half the sum of its four, less itself. The four lie STRIDE apart."""
    fours = tl.reshape(x, (x.numel // (4 * STRIDE), 4, STRIDE))
    return tl.reshape(0.5 * tl.sum(fours, 1, keep_dims=True) - fours, x.shape)


# A chunk may begin at an odd row, and then `kinds` is not aligned.
@triton.jit(do_not_specialize_on_alignment=["kinds"])
def kernel(x, codes, scales, norm, modulation, kinds, kind_stride, eps, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    row = tl.program_id(0)
    columns = tl.arange(0, PADDED)
    inside = columns < WIDTH
    values = tl.load(x + row * WIDTH + columns, inside, 0.0).to(tl.float32)
    if norm is not None:
        shifts = modulation + tl.load(kinds + row) * kind_stride + columns
        shift = tl.load(shifts, inside, 0.0).to(tl.float32)
        scale = tl.load(shifts + WIDTH, inside, 0.0).to(tl.float32)
        gain = tl.load(norm + columns, inside, 0.0).to(tl.float32)
        values = values * tl.rsqrt(tl.sum(values * values, 0) / WIDTH + eps) * gain * (1 + scale) + shift

    # The Hadamard matrix of 256 is these four steps, and then each group in reverse order.
    values = _mix(_mix(_mix(_mix(values, 1), 4), 16), 64)
    step = tl.maximum(tl.max(tl.abs(values), 0) / LARGEST, SMALLEST_SCALE)
    # tl.max passes over a NaN, which must reach the scale or it would be lost in the codes.
    tl.store(scales + row, step + 0 * tl.sum(values, 0))
    rounded = (values * (1 / step) + ROUNDING) - ROUNDING
    tl.store(codes + row * WIDTH + (columns ^ (GROUP - 1)), rounded.to(tl.int8), inside)


def launch(rows: int, warps: int, arguments: dict[str, object]) -> None:
    kernel[(rows,)](**arguments, num_warps=warps)


def quantise(x: Tensor) -> Scaled:
    """[rows, width] in bf16, rotated and quantised with a scale for each row."""
    return _run(x, None, None, None, 0.0)


def modulate(x: Tensor, norm: Tensor, modulation: Tensor, kinds: Tensor, eps: float) -> Scaled:
    """The same after the norm, shift and scale of `Eager.modulate`."""
    return _run(x, norm, modulation, kinds, eps)


def _run(x: Tensor, norm: Tensor | None, modulation: Tensor | None, kinds: Tensor | None, eps: float) -> Scaled:
    rows, width = x.shape
    x = x.contiguous()
    codes = torch.empty_like(x, dtype=torch.int8)
    scales = x.new_empty(rows, 1, dtype=torch.float32)
    padded = triton.next_power_of_2(width)
    arguments = {
        "x": x,
        "codes": codes,
        "scales": scales,
        "norm": norm,
        "modulation": modulation,
        "kinds": kinds,
        "kind_stride": 0 if modulation is None else modulation.stride(0),
        "eps": eps,
        "WIDTH": width,
        "PADDED": padded,
    }
    launch(rows, min(max(padded // VALUES_A_WARP, 1), 16), arguments)
    return Scaled(codes, scales)

# mypy: disable-error-code="no-untyped-def"
# Triton reads a kernel's annotations as its own types, so its tensors and numbers have none.
"""x @ weight.T in bf16, fp8 or int8, with the scales, a LoRA and one of three epilogues before the only rounding."""

from typing import Any

import torch
import triton
import triton.language as tl

from ..formats.base import Scaled

Tensor = torch.Tensor
ROWS, COLUMNS, DEPTH_BYTES = 128, 128, 128  # of a tile. Three stages of it fit sm_121's 99 KB of shared memory.


@triton.jit(do_not_specialize=["M"])
def kernel(
    x, w, out, x_scale, w_scale, low, up, norms, cos, sin, gates, kinds,
    M, N, K, rank, x_stride, out_stride, gate_stride, eps,
    HALF: tl.constexpr, GATE_FIRST: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    # Eight tiles down a column run together, so that they share the weight's tile in the L2 cache.
    across = N // BN
    group, place = tl.program_id(0) // (8 * across), tl.program_id(0) % (8 * across)
    height = tl.minimum(tl.cdiv(M, BM) - 8 * group, 8)
    tile, lanes, depth = place // height, tl.arange(0, BN), tl.arange(0, BK)
    wanted = (8 * group + place % height) * BM + tl.arange(0, BM)
    rows = tl.minimum(wanted, M - 1)  # past the end the last row is read again, and not written
    columns = tile * BN + lanes
    if GATE_FIRST is not None:  # each gate lies beside its value
        columns = lanes % 2 * (N // 2) + tile * (BN // 2) + lanes // 2

    left, right = x + rows[:, None] * x_stride + depth[None, :], w + columns[None, :] * K + depth[:, None]
    total = tl.zeros((BM, BN), tl.int32 if w.dtype.element_ty == tl.int8 else tl.float32)
    for _ in range(0, K, BK):
        total = tl.dot(tl.load(left).to(w.dtype.element_ty), tl.load(right), total, out_dtype=total.dtype)
        left, right = left + BK, right + BK
    y = total.to(tl.float32)
    if x_scale is not None:
        y *= tl.load(x_scale + rows)[:, None]
    if w_scale is not None:
        y *= tl.load(w_scale + columns)[None, :]
    if low is not None:
        for start in tl.range(0, rank, 32, num_stages=1):
            ranks = start + tl.arange(0, 32)
            narrow = tl.load(low + rows[:, None] * rank + ranks[None, :])
            y = tl.dot(narrow, tl.load(up + columns[None, :] * rank + ranks[:, None]), y)

    if GATE_FIRST is not None:
        first, second = tl.split(tl.reshape(y, (BM, BN // 2, 2)))
        y = first * second * tl.sigmoid(first if GATE_FIRST else second)
        columns = tile * (BN // 2) + tl.arange(0, BN // 2)
    target = out + rows[:, None] * out_stride + columns[None, :]
    if norms is not None:  # noqa: SIM102 (the outer test is decided when it is compiled)
        if tile < across // 3 * 2:  # a tile is one head, of q or k
            y *= tl.rsqrt(tl.sum(y * y, 1) / BN + eps)[:, None]
            y *= tl.load(norms + tile // (across // 3) * BN + lanes).to(tl.float32)[None, :]
            partners = tl.where(lanes < HALF, lanes + HALF, tl.where(lanes < 2 * HALF, lanes - HALF, lanes))
            turned = tl.gather(y, tl.broadcast_to(partners[None, :], (BM, BN)), 1)
            angles = rows[:, None] * BN + lanes[None, :]
            y = y * tl.load(cos + angles).to(tl.float32) + turned * tl.load(sin + angles).to(tl.float32)
    if gates is not None:
        gate = tl.load(gates + tl.load(kinds + rows)[:, None] * gate_stride + columns[None, :])
        y = tl.load(target).to(tl.float32) + y * gate.to(tl.float32)
    tl.store(target, y.to(out.dtype.element_ty), (wanted < M)[:, None])


def launch(tiles: int, **arguments: Any) -> None:
    kernel[(tiles,)](**arguments, num_warps=8, num_stages=3)


def linear(
    x: Scaled,
    weight: Tensor,
    out: Tensor,
    columns: Tensor | None = None,
    lora: tuple[Tensor, Tensor] | None = None,
    heads: tuple[Any, ...] | None = None,
    gate_first: bool | None = None,
    residual: tuple[Tensor, Tensor] | None = None,
) -> None:
    """`columns` are the weight's scales, and `lora` is (x @ down.T, up). At most one epilogue follows.

    `heads` is (the norms of q and k, cos, sin, half of the rotated channels, eps), with the tables of `Eager.rotary`.
    `gate_first` asks for SwiGLU. `residual` is (a gate for each kind, each row's kind), and adds to `out`.
    """
    (count, depth), values = weight.shape, x.values.contiguous()
    norms, cos, sin, half, eps = heads or (None, None, None, 0, 0.0)
    (low, up), (gates, kinds) = lora or (None, None), residual or (None, None)
    width, step = norms.shape[1] if heads else min(COLUMNS, count & -count), DEPTH_BYTES // weight.element_size()
    if count % width or depth % step or not weight.is_contiguous():
        raise ValueError(f"a weight of {count} x {depth} is not made of whole tiles")
    tensors = {"x": values, "w": weight, "out": out, "x_scale": x.rows, "w_scale": columns, "low": low, "up": up}
    tensors |= {"norms": norms, "cos": cos, "sin": sin, "gates": gates, "kinds": kinds}
    launch(
        -(-len(values) // ROWS) * (count // width),
        **tensors,
        M=len(values),
        N=count,
        K=depth,
        rank=0 if up is None else up.shape[1],
        x_stride=values.stride(0),
        out_stride=out.stride(0),
        gate_stride=0 if gates is None else gates.stride(0),
        eps=eps,
        HALF=half,
        GATE_FIRST=gate_first,
        BM=ROWS,
        BN=width,
        BK=step,
    )

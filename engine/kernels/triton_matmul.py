# mypy: disable-error-code="no-untyped-def"
# Triton reads a kernel's annotations as its own types, so its tensors and numbers have none.
"""The Triton source of `triton_linear`. x is [M, K], the weight [N, K], and a tile [BM, BN] of their product."""

import triton
import triton.language as tl

GROUP_ROWS = tl.constexpr(1024)  # about this many rows of x run together, and share the weight's tile in the L2 cache
RANK_STEP = tl.constexpr(32)


@triton.jit
def place(index, down, across, BM: tl.constexpr):
    """Which of `down` x `across` tiles has that index. The groups' heights differ by one at most.

    Each group reads the whole weight, so a low group that took the remainder would wait for memory.
    """
    groups = tl.maximum((down * BM + GROUP_ROWS // 2) // GROUP_ROWS, 1)
    group = ((index // across + 1) * groups - 1) // down
    top = group * down // groups
    height = (group + 1) * down // groups - top
    within = index - top * across
    return top + within % height, within // height


@triton.jit
def _product(x, w, rows, columns, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    depth = tl.arange(0, BK)
    left = x + rows[:, None] * K + depth[None, :]
    right = w + columns[None, :] * K + depth[:, None]
    total = tl.zeros((BM, BN), tl.int32 if w.dtype.element_ty == tl.int8 else tl.float32)
    for _ in range(0, K, BK):
        values = tl.load(left)
        if x.dtype.element_ty != w.dtype.element_ty:  # a LoRA reads 8-bit codes, which bf16 holds exactly
            values = values.to(tl.float32).to(w.dtype.element_ty)
        total = tl.dot(values, tl.load(right), total, out_dtype=total.dtype)
        left += BK
        right += BK
    return total.to(tl.float32)


@triton.jit
def _add_lora(y, low, up, rows, columns, rank):
    for start in tl.range(0, rank, RANK_STEP, num_stages=1):
        ranks = start + tl.arange(0, RANK_STEP)
        narrow = tl.load(low + rows[:, None] * rank + ranks[None, :])
        y = tl.dot(narrow, tl.load(up + columns[None, :] * rank + ranks[:, None]), y)
    return y


@triton.jit
def _norm_and_rotate(y, gains, cos, sin, rows, eps, HALF: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    """The tile is one head of q or k."""
    lanes = tl.arange(0, BN)
    y *= tl.rsqrt(tl.sum(y * y, 1) / BN + eps)[:, None]
    y *= tl.load(gains + lanes).to(tl.float32)[None, :]
    partners = tl.where(lanes < 2 * HALF, (lanes + HALF) % (2 * HALF), lanes)
    turned = tl.gather(y, tl.broadcast_to(partners[None, :], (BM, BN)), 1)
    angles = rows[:, None] * BN + lanes[None, :]
    return y * tl.load(cos + angles).to(tl.float32) + turned * tl.load(sin + angles).to(tl.float32)


@triton.jit
def _tile(
    index, x, w, out, x_scale, w_scale, low, up, norms, cos, sin, gates, kinds,
    M, N, K, rank, out_stride, gate_stride, gate_half, eps,
    HALF: tl.constexpr, SWIGLU: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    across = N // BN
    tile_row, tile_column = place(index, tl.cdiv(M, BM), across, BM)
    wanted = tile_row * BM + tl.arange(0, BM)
    rows = tl.minimum(wanted, M - 1)  # past the end the last row is read again, and not written
    lanes = tl.arange(0, BN)
    columns = tile_column * BN + lanes
    if SWIGLU:  # each gate lies just before its value
        columns = (lanes + gate_half) % 2 * (N // 2) + tile_column * (BN // 2) + lanes // 2

    y = _product(x, w, rows, columns, K, BM, BN, BK)
    if x_scale is not None:
        y *= tl.load(x_scale + rows)[:, None]
    if w_scale is not None:
        y *= tl.load(w_scale + columns)[None, :]
    y = _add_lora(y, low, up, rows, columns, rank)

    if SWIGLU:
        gate, value = tl.split(tl.reshape(y, (BM, BN // 2, 2)))
        y = gate * value * tl.sigmoid(gate)
        columns = tile_column * (BN // 2) + tl.arange(0, BN // 2)
    if norms is not None:
        part = tile_column // (across // 3)  # q, k or v
        if part < 2:
            y = _norm_and_rotate(y, norms + part * BN, cos, sin, rows, eps, HALF, BM, BN)
    target = out + rows[:, None] * out_stride + columns[None, :]
    if gates is not None:
        row_gates = tl.load(gates + tl.load(kinds + rows)[:, None] * gate_stride + columns[None, :])
        y = tl.load(target).to(tl.float32) + y * row_gates.to(tl.float32)
    tl.store(target, y.to(out.dtype.element_ty), (wanted < M)[:, None])


# What a prompt, a size, a file or a LoRA changes is left to run time, so that none of them compiles anything.
@triton.jit(do_not_specialize=["M", "gate_half"], do_not_specialize_on_alignment=["kinds"])
def kernel(
    x, w, out, x_scale, w_scale, low, up, norms, cos, sin, gates, kinds,
    M, N, K, rank, out_stride, gate_stride, gate_half, eps,
    HALF: tl.constexpr, SWIGLU: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    PERSISTENT: tl.constexpr,
):  # fmt: skip
    if PERSISTENT:
        tiles = tl.cdiv(M, BM) * (N // BN)
        for index in tl.range(tl.program_id(0), tiles, tl.num_programs(0), disable_licm=True):
            _tile(
                index, x, w, out, x_scale, w_scale, low, up, norms, cos, sin, gates, kinds,
                M, N, K, rank, out_stride, gate_stride, gate_half, eps, HALF, SWIGLU, BM, BN, BK,
            )  # fmt: skip
    else:
        _tile(
            tl.program_id(0), x, w, out, x_scale, w_scale, low, up, norms, cos, sin, gates, kinds,
            M, N, K, rank, out_stride, gate_stride, gate_half, eps, HALF, SWIGLU, BM, BN, BK,
        )  # fmt: skip

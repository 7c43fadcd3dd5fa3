"""x @ weight.T for each storage format, by each means that a device may have."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F

from ..quantised import FP4_MAX, FP8, FP8_MAX, TINY, W4A8, Fp8, Int8, Nvfp4, Quantised, hadamard, peak, row_chunks
from .pointwise import Scaled, tiles

Tensor = torch.Tensor
SLICE_ELEMENTS = 1 << 23
SLICE_ROWS = 1024
INT_MM_ROWS = 32  # CUDA's int8 matmul refuses 16 rows or fewer


def slices(shape: tuple[int, ...]) -> Iterator[slice]:
    """The rows of a weight that are widened or decoded together."""
    return row_chunks(shape, min(SLICE_ELEMENTS, SLICE_ROWS * shape[1]))


def by_slices(x: Tensor, shape: tuple[int, ...], fill: Callable[[Tensor, slice], object], result: Tensor) -> Tensor:
    """Multiply in x's dtype by a weight that `fill` writes a slice at a time, so it never exists whole."""
    buffer = x.new_empty(next(slices(shape)).stop, shape[1])
    for rows in slices(shape):
        part = buffer[: rows.stop - rows.start]
        fill(part, rows)
        if x.dtype == result.dtype and x.device.type != "mps":
            torch.mm(x, part.T, out=result[:, rows])
        else:
            result[:, rows] = x @ part.T
    return result


def widened(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    flat = x.reshape(-1, x.shape[-1]).float()
    result = x.new_empty(len(flat), len(weight))
    for rows in slices(weight.shape):
        result[:, rows] = F.linear(flat, weight[rows].float(), None if bias is None else bias[rows].float())
    return result.view(*x.shape[:-1], len(weight))


def rotated(x: Tensor, matrix: Quantised, dtype: torch.dtype, keep: torch.dtype = torch.bfloat16) -> Tensor:
    """x in the matrix's own basis, worked out in `dtype`. Turning x costs less than turning the weight back."""
    x = x if matrix.input_scale is None else (x * matrix.input_scale).to(x.dtype)
    if matrix.group == 1:
        return x.to(keep)
    turn = hadamard(matrix.group, x.device, dtype)
    if dtype == x.dtype:
        return (x.reshape(-1, matrix.group) @ turn).view(x.shape)
    result = x.new_empty(x.shape, dtype=keep)
    for rows in tiles(x):
        result[rows] = (x[rows].to(dtype).reshape(-1, matrix.group) @ turn).view(-1, x.shape[1])
    return result


def decoded(x: Tensor, matrix: Quantised, dtype: torch.dtype) -> Tensor:
    """Only the weights are quantised; the matmul is in `dtype`."""

    def fill(part: Tensor, rows: slice) -> None:
        # A CPU decodes fastest within its cache, a GPU in few launches.
        for piece in row_chunks(part.shape, 1 if x.device.type == "cpu" else SLICE_ELEMENTS):
            part[piece] = matrix.decode(slice(rows.start + piece.start, rows.start + piece.stop))

    return by_slices(rotated(x, matrix, dtype, dtype), matrix.shape, fill, x.new_empty(len(x), matrix.shape[0]))


def _int_mm(x: Tensor, weight: Tensor) -> Tensor:
    if len(x) >= INT_MM_ROWS:
        return torch._int_mm(x, weight.T)
    return torch._int_mm(F.pad(x, (0, 0, 0, INT_MM_ROWS - len(x))), weight.T)[: len(x)]


def _codes(matrix: Int8, rows: slice) -> Tensor:
    if not isinstance(matrix, W4A8):
        return matrix.weight[rows]
    codes = matrix.weight.new_empty(rows.stop - rows.start, matrix.shape[1], dtype=torch.int8)
    for piece in row_chunks(codes.shape, 1 if codes.device.type == "cpu" else SLICE_ELEMENTS):
        codes[piece] = matrix.codes(slice(rows.start + piece.start, rows.start + piece.stop))
    return codes


def with_torch(x: Scaled, matrix: Quantised, defer: bool) -> Scaled:
    """An 8-bit matmul. With `defer`, the scales are left for the next kernel."""
    assert x.rows is not None
    count, columns = matrix.shape[0], matrix.scale.reshape(-1).expand(matrix.shape[0])
    if isinstance(matrix, Fp8):
        # Scalar scales, because with row-wise ones a GB10 is slower than in bf16.
        one = x.rows.new_ones(())
        result = torch._scaled_mm(x.values, matrix.weight.view(FP8).T, one, one, out_dtype=torch.bfloat16)
        if defer:
            return Scaled(result, x.rows, columns.contiguous())
        for rows in tiles(result):
            result[rows] = result[rows].float().mul_(x.rows[rows]).mul_(columns)
        return Scaled(result)
    assert isinstance(matrix, Int8)
    if defer:
        return Scaled(_int_mm(x.values, _codes(matrix, slice(0, count))), x.rows, columns.contiguous())
    result = x.values.new_empty(len(x.values), count, dtype=torch.bfloat16)
    for part in slices(matrix.shape):
        sums = _int_mm(x.values, _codes(matrix, part))
        for rows in tiles(sums):
            result[rows, part] = sums[rows].float().mul_(x.rows[rows]).mul_(columns[part])
        del sums
    return Scaled(result)


def with_kitchen(x: Tensor, matrix: Quantised, swiglu: bool = False) -> Tensor:
    """comfy-kitchen rotates, quantises, multiplies and scales. With `swiglu`, x is still [gate, value]."""
    import comfy_kitchen

    x = x if matrix.input_scale is None else (x * matrix.input_scale).to(x.dtype)
    if isinstance(matrix, Nvfp4):
        scale = (peak(x) / (FP8_MAX * FP4_MAX)).clamp_(min=TINY)
        codes, blocks = comfy_kitchen.quantize_nvfp4(x.contiguous(), scale, pad_16x=True)
        weight, weight_blocks = matrix.weight.view(torch.uint8), matrix.block_scale.view(FP8)
        return comfy_kitchen.scaled_mm_nvfp4(codes, weight, scale, matrix.scale, blocks, weight_blocks)[: len(x)]
    options = {"convrot_groupsize": matrix.group} | ({"input_act": "swiglu"} if swiglu else {})
    if isinstance(matrix, W4A8):
        blocks = matrix.block_scale.view(FP8) if matrix.block_scale.dtype == torch.uint8 else matrix.block_scale
        weight, scale = matrix.weight.view(torch.int8), matrix.scale.reshape(-1)
        return comfy_kitchen.w4a8_int8_linear(x, weight, blocks, scale, matrix.codebook, **options)
    return comfy_kitchen.int8_linear(x, matrix.weight, matrix.scale, convrot=matrix.group > 1, **options)

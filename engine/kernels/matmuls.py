"""x @ weight.T where the device has no matmul for the weight's own type. No weight is converted whole."""

import torch
import torch.nn.functional as F

from ..adapters import LowRank
from ..chunks import tiles, weight_slices, widened_slices
from ..formats.base import Quantised, rotate

Tensor = torch.Tensor


def widened(x: Tensor, weight: Tensor, bias: Tensor | None, lora: LowRank | None = None) -> Tensor:
    """A bf16 linear layer, and its LoRA, computed in fp32."""
    flat = x.reshape(-1, x.shape[-1]).float()
    result = x.new_empty(len(flat), len(weight))
    low = F.linear(flat, lora.down.float()) if lora else None
    for rows in widened_slices(weight.shape, x.device.type):
        part = F.linear(flat, weight[rows].float(), None if bias is None else bias[rows].float())
        if lora and low is not None:
            part.addmm_(low, lora.up[rows].float().T)
        result[:, rows] = part
        del part
    return result.view(*x.shape[:-1], len(weight))


def input_scaled(x: Tensor, matrix: Quantised) -> Tensor:
    return x if matrix.input_scale is None else (x * matrix.input_scale).to(x.dtype)


def rotated(x: Tensor, matrix: Quantised, dtype: torch.dtype, keep: torch.dtype = torch.bfloat16) -> Tensor:
    """x in the matrix's own basis, computed in `dtype`. Rotating x costs less than rotating the weight back."""
    x = input_scaled(x, matrix)
    if matrix.group == 1 or dtype == x.dtype:
        return rotate(x, matrix.group).to(keep)
    result = x.new_empty(x.shape, dtype=keep)
    for rows in tiles(x):
        result[rows] = rotate(x[rows].to(dtype), matrix.group)
    return result


def decoded(x: Tensor, matrix: Quantised, dtype: torch.dtype) -> Tensor:
    """A linear layer whose weight is decoded a slice at a time, for a matmul in `dtype`."""
    cut = widened_slices if dtype == torch.float32 else weight_slices
    slices = list(cut(matrix.shape, x.device.type))
    result = x.new_empty(len(x), matrix.shape[0])
    x = rotated(x, matrix, dtype, dtype)
    buffer = x.new_empty(slices[0].stop, matrix.shape[1])
    for rows in slices:
        part = buffer[: rows.stop - rows.start]
        matrix.decode_slice(rows, part)
        if x.dtype == result.dtype and x.device.type != "mps":
            torch.mm(x, part.T, out=result[:, rows])
        else:
            result[:, rows] = x @ part.T
    return result

"""The VAE's work between two matmuls or convolutions. Each function runs as it is, or compiled into one kernel.

A bias is that of the layer before. It is added here because cuBLAS is reported to pick a kernel five times slower for
one of the decoder's shapes on a GB10 when it has the bias to add.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from . import compiler

Tensor = torch.Tensor
Run = Callable[..., Any]


def runner(name: str) -> Run:
    """It takes one of this module's functions, and its arguments. The first axis is a batch of tiles."""

    def run(function: Callable[..., Any], *arguments: Any) -> Any:
        if name == "eager":
            return function(*arguments)
        batched = (compiler.any_length(each) if getattr(each, "ndim", 0) > 2 else each for each in arguments)
        return compiler.compiled(function)(*batched)

    return run


def _biased(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + bias


def add_norm(x: Tensor, y: Tensor, bias: Tensor | None, scale: Tensor, norm: Tensor, eps: float) -> Tensor:
    """Adds to the fp32 residual x in place, and gives the next layer's input."""
    return F.rms_norm(x.addcmul_(_biased(y, bias), scale), norm.shape, norm, eps).bfloat16()


def rotated(y: Tensor, bias: Tensor | None, cos: Tensor, sin: Tensor, heads: int, eps: float) -> Tensor:
    """q or k. `cos` and `sin` are [rows, half of the rotated channels]."""
    y, half = _biased(y, bias).unflatten(2, (heads, -1)), cos.shape[1]
    y, cos, sin = F.rms_norm(y, y.shape[-1:], eps=eps), cos[:, None], sin[:, None]
    first, second = y[..., :half], y[..., half : 2 * half]
    return torch.cat(
        [(first * cos).addcmul_(second, -sin), (first * sin).addcmul_(second, cos), y[..., 2 * half :]], -1
    )


def gated(y: Tensor, bias: Tensor | None) -> Tensor:
    value, gate = _biased(y, bias).chunk(2, dim=-1)
    return F.silu(gate).mul_(value)


def activated(
    x: Tensor, bias: Tensor | None, groups: int, weight: Tensor, shift: Tensor, eps: float, mode: str
) -> Tensor:
    """The encoder's group norm and SiLU, padded for the next convolution."""
    x = _biased(x, None if bias is None else bias[:, None, None])
    return padded(F.silu(F.group_norm(x, groups, weight, shift, eps), inplace=True), (1, 1, 1, 1), mode)


def padded(x: Tensor, sides: tuple[int, ...], mode: str) -> Tensor:
    x = F.pad(x, sides, mode)
    return x.contiguous(memory_format=torch.channels_last) if x.is_cuda else x  # cuDNN would transpose it twice


def added(x: Tensor, y: Tensor, bias: Tensor) -> Tensor:
    return (x + y).add_(bias[:, None, None])


def add_activated(x: Tensor, y: Tensor, bias: Tensor, *norm: Any) -> tuple[Tensor, Tensor]:
    """A residual block's output, and the next one's first activation."""
    return (x := added(x, y, bias)), activated(x, None, *norm)


def add_padded(x: Tensor, y: Tensor, bias: Tensor, mode: str) -> Tensor:
    """A level's output, ready to be halved."""
    return padded(added(x, y, bias), (0, 1, 0, 1), mode)

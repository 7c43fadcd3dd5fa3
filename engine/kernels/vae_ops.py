"""The VAE decoder's work between two matmuls, on [rows, channels]. It runs as it is, or compiled into three kernels.

A bias is that of the layer before. It is added here because cuBLAS is reported to pick a kernel five times slower for
one of the decoder's shapes on a GB10 when it has the bias to add.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F

from . import compiler

Tensor = torch.Tensor


@dataclass(frozen=True)
class DecoderShape:
    """What the decoder's graphs depend on."""

    heads: int
    head_dim: int
    ffn_mult: int
    rotated: int  # channels of a head
    eps: float

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self:
        """From the VAE's config."""
        head_dim = config["decoder_attention_head_dim"]
        return cls(
            heads=config["decoder_num_attention_heads"],
            head_dim=head_dim,
            ffn_mult=config["decoder_ffn_mult"],
            rotated=int(head_dim * config["decoder_rope_dim_ratio"]),
            eps=config["decoder_norm_eps"],
        )

    @property
    def width(self) -> int:
        return self.heads * self.head_dim


def _biased(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + bias


def _add_norm(x: Tensor, y: Tensor, bias: Tensor | None, scale: Tensor, norm: Tensor, eps: float) -> Tensor:
    x.addcmul_(_biased(y, bias), scale)
    return F.rms_norm(x, norm.shape, norm, eps).bfloat16()


def _rotated(y: Tensor, bias: Tensor | None, cos: Tensor, sin: Tensor, heads: int, eps: float) -> Tensor:
    y = _biased(y, bias).unflatten(1, (heads, -1))
    y = F.rms_norm(y, y.shape[-1:], eps=eps)
    half = cos.shape[1]
    cos, sin = cos[:, None], sin[:, None]
    first, second, rest = y[..., :half], y[..., half : 2 * half], y[..., 2 * half :]
    return torch.cat([(first * cos).addcmul_(second, -sin), (first * sin).addcmul_(second, cos), rest], -1)


def _gated(y: Tensor, bias: Tensor | None) -> Tensor:
    value, gate = _biased(y, bias).chunk(2, dim=-1)
    return F.silu(gate).mul_(value)


def _as_input(argument: object) -> object:
    """Matrices have any number of rows, so that one graph serves every size and number of tiles."""
    if not isinstance(argument, Tensor):
        return argument
    return compiler.any_length(argument) if argument.ndim == 2 else compiler.fixed(argument)


@dataclass(frozen=True)
class DecoderOps:
    compiled: bool

    def _run(self, function: Callable[..., Tensor], *arguments: object) -> Tensor:
        if self.compiled:
            return compiler.compiled(function)(*map(_as_input, arguments))
        return function(*arguments)

    def add_norm(self, x: Tensor, y: Tensor, bias: Tensor | None, scale: Tensor, norm: Tensor, eps: float) -> Tensor:
        """Adds to the fp32 residual x in place, and gives the next layer's input."""
        return self._run(_add_norm, x, y, bias, scale, norm, eps)

    def rotated(self, y: Tensor, bias: Tensor | None, cos: Tensor, sin: Tensor, heads: int, eps: float) -> Tensor:
        """q or k as [rows, heads, dim], normed and rotated. `cos` and `sin` cover half of the rotated channels."""
        return self._run(_rotated, y, bias, cos, sin, heads, eps)

    def gated(self, y: Tensor, bias: Tensor | None) -> Tensor:
        """SwiGLU of [value, gate]."""
        return self._run(_gated, y, bias)

"""Everything in a block between its matmuls and its attention, in three implementations."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from ..chunks import tiles
from ..formats.base import FP8, FP8_MAX, INT8_MAX, TINY, Scaled

Tensor = torch.Tensor
Heads = tuple[Tensor, ...]  # q, k and v, each [rows, heads, dim]


@dataclass(frozen=True)
class Span:
    """Consecutive rows of a layout."""

    kinds: Tensor
    runs: tuple[tuple[int, int, int], ...]  # counted from the span's first row
    rotary: tuple[Tensor, ...]  # from `Eager.rotary`; empty for none
    half: int  # of the rotated channels


def _quantise(x: Tensor, to: str | None) -> Scaled:
    """One scale a row, so a row's result does not depend on its chunk."""
    x = x.bfloat16()  # a compiled kernel parks x in memory while it finds the scale
    if to is None:
        return Scaled(x)
    scale = (x.abs().amax(-1, keepdim=True).float() / (FP8_MAX if to == "fp8" else INT8_MAX)).clamp(min=TINY)
    x = x.float() * scale.reciprocal()
    return Scaled(x.clamp_(-FP8_MAX, FP8_MAX).to(FP8) if to == "fp8" else x.round_().to(torch.int8), scale)


def _partners(x: Tensor, half: int) -> Tensor:
    return torch.cat((x[..., half : 2 * half], x[..., :half], x[..., 2 * half :]), dim=-1)


def _gain(norm: Tensor, modulation: Tensor) -> Tensor:
    return (modulation[:, 1].float() + 1).mul_(norm).bfloat16()


class Eager:
    """Plain torch, in place. `modulation` is [kinds, (shift, scale, gate), hidden].

    `to` asks for a result that is already quantised, and may be ignored. Only `fuses` gets scales in its inputs.
    """

    fuses = False

    def rotary(self, cos: Tensor, sin: Tensor, dim: int) -> tuple[Tensor, ...]:
        """Tables as wide as a head, signed so that the rotation is x * cos + partners * sin."""
        half, rest = cos.shape[1] // 2, (0, dim - cos.shape[1])
        sin = torch.cat((-sin[:, :half], sin[:, half:]), dim=1)
        return F.pad(cos, rest, value=1).bfloat16()[:, None], F.pad(sin, rest).bfloat16()[:, None]

    def quantise(self, x: Tensor, to: str) -> Scaled:
        codes = torch.empty_like(x, dtype=FP8 if to == "fp8" else torch.int8)
        scales = x.new_empty(len(x), 1, dtype=torch.float32)
        for rows in tiles(x):
            codes[rows], scales[rows], _ = _quantise(x[rows], to)  # type: ignore[assignment]
        return Scaled(codes, scales)

    def modulate(self, x: Tensor, norm: Tensor, modulation: Tensor, span: Span, eps: float, to: str | None) -> Scaled:
        result, gain = torch.empty_like(x), _gain(norm, modulation)
        for start, stop, kind in span.runs:
            for rows in tiles(x, start, stop):
                torch.addcmul(
                    modulation[kind, 0], F.rms_norm(x[rows], norm.shape, eps=eps), gain[kind], out=result[rows]
                )
        return Scaled(result)

    def heads(self, qkv: Scaled, norms: tuple[Tensor, Tensor], span: Span, eps: float, into: Heads | None) -> Heads:
        """QK norm and rotary, written to `into` or else over `qkv`."""
        parts = qkv.values.unflatten(1, (3, -1, len(norms[0]))).unbind(1)
        for part, norm, result in zip(parts, norms, into or parts, strict=False):
            for rows in tiles(part):
                normed = F.rms_norm(part[rows], norm.shape, norm, eps)
                if span.rotary:
                    cos, sin = (table[rows] for table in span.rotary)
                    turned = _partners(normed, span.half).mul_(sin)
                    torch.addcmul(turned, normed, cos, out=result[rows])
                else:
                    result[rows] = normed
        if into:
            into[2].copy_(parts[2])
        return into or parts

    def swiglu(self, up: Scaled, gate_first: bool, to: str | None) -> Scaled:
        value, gate = up.values.chunk(2, dim=1)[:: -1 if gate_first else 1]
        result = gate.new_empty(gate.shape)
        for rows in tiles(gate):
            torch.mul(F.silu(gate[rows]), value[rows], out=result[rows])
        return Scaled(result)

    def add(self, x: Tensor, y: Scaled, modulation: Tensor, span: Span) -> None:
        for start, stop, kind in span.runs:
            x[start:stop].addcmul_(y.values[start:stop], modulation[kind, 2])


class Kitchen(Eager):
    """comfy-kitchen's fused QK norm and rotary, which needs no compiler.

    Its `rms_adaln` is not used: that takes `gain - 1` in bf16, which is 10 % off for a norm weight of 0.01.
    """

    def rotary(self, cos: Tensor, sin: Tensor, dim: int) -> tuple[Tensor, ...]:
        cos, sin = cos.chunk(2, dim=1)[0], sin.chunk(2, dim=1)[0]
        return (torch.stack((cos, -sin, sin, cos), dim=-1).bfloat16().view(len(cos), 1, -1, 2, 2),)

    def heads(self, qkv: Scaled, norms: tuple[Tensor, Tensor], span: Span, eps: float, into: Heads | None) -> Heads:
        import comfy_kitchen

        parts = qkv.values.unflatten(1, (3, -1, len(norms[0]))).unbind(1)
        q, k, table = parts[0][None], parts[1][None], span.rotary[0][None]
        comfy_kitchen.rms_rope_split_half_(q, k, table, *norms, epsilon=eps, rot_dim=2 * span.half)
        for result, part in zip(into or (), parts, strict=False):
            result.copy_(part)
        return into or parts


def _modulate(x: Tensor, kinds: Tensor, modulation: Tensor, norm: Tensor, eps: float, to: str | None) -> Scaled:
    shift, scale = modulation[:, 0][kinds].float(), modulation[:, 1][kinds].float()
    return _quantise(x * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps) * norm * (1 + scale) + shift, to)


def _heads(qkv: Scaled, rotary: Heads, into: Heads, norms: Heads, half: int, eps: float) -> None:
    # Each use starts again from the matmul's own result. The compiler would store a shared fp32 value in full.
    shape = (3, *into[0].shape[1:])
    rows = 1.0 if qkv.rows is None else qkv.rows[..., None]
    for i, part in enumerate(qkv.values.unflatten(1, shape).unbind(1)):
        columns = 1.0 if qkv.columns is None else qkv.columns.view(shape)[i]
        if i == 2:
            into[i].copy_(part.float() * columns * rows)
            continue
        size = torch.rsqrt((part.float() * columns * rows).square().mean(-1, keepdim=True) + eps) * rows
        gain = norms[i].float() * columns
        turned = _partners(part, half).float() * _partners(gain, half) * rotary[1]
        into[i].copy_((part.float() * gain * rotary[0] + turned) * size)


def _swiglu(up: Scaled, gate_first: bool, to: str | None) -> Scaled:
    first, second = up.wide().chunk(2, dim=1)
    return _quantise(F.silu(first) * second if gate_first else F.silu(second) * first, to)


def _add(x: Tensor, y: Scaled, kinds: Tensor, modulation: Tensor) -> None:
    x.copy_(x + y.wide() * modulation[:, 2][kinds].float())


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    from torch._inductor import config

    # Autotuning a reduction changes its order of summing, and so the picture, from one process to the next.
    options: dict[str, Any] = {"deterministic": True} if hasattr(config, "deterministic") else {}
    compiled = torch.compile(function, fullgraph=True, dynamic=False, options=options)
    # Each model width, device and precision is a variant, and the default allows only eight.
    return torch._dynamo.config.patch(recompile_limit=256)(compiled)


def _any_length(x: Tensor) -> Tensor:
    x = x.detach()  # the mark stays on the object
    torch._dynamo.maybe_mark_dynamic(x, 0)
    return x


def _any_rows(x: Scaled) -> Scaled:
    return Scaled(_any_length(x.values), None if x.rows is None else _any_length(x.rows), x.columns)


class Compiled(Eager):
    """torch.compile of each stretch between two matmuls, with the rows dynamic.

    No weight or LoRA is in the graphs, so the 50 blocks share them, and so does every prompt and size.
    """

    fuses = True

    def quantise(self, x: Tensor, to: str) -> Scaled:
        return _compiled(_quantise)(_any_length(x), to)

    def modulate(self, x: Tensor, norm: Tensor, modulation: Tensor, span: Span, eps: float, to: str | None) -> Scaled:
        return _compiled(_modulate)(*map(_any_length, (x, span.kinds, modulation)), norm, eps, to)

    def heads(self, qkv: Scaled, norms: tuple[Tensor, Tensor], span: Span, eps: float, into: Heads | None) -> Heads:
        shape = (len(qkv.values), qkv.values.shape[1] // 3 // len(norms[0]), len(norms[0]))
        into = into or tuple(qkv.values.new_empty(shape, dtype=torch.bfloat16) for _ in range(3))
        rotary, results = tuple(map(_any_length, span.rotary)), tuple(map(_any_length, into))
        _compiled(_heads)(_any_rows(qkv), rotary, results, norms, span.half, eps)
        return into

    def swiglu(self, up: Scaled, gate_first: bool, to: str | None) -> Scaled:
        return _compiled(_swiglu)(_any_rows(up), gate_first, to)

    def add(self, x: Tensor, y: Scaled, modulation: Tensor, span: Span) -> None:
        _compiled(_add)(_any_length(x), _any_rows(y), _any_length(span.kinds), _any_length(modulation))


POINTWISE = {"compiled": Compiled(), "kitchen": Kitchen(), "eager": Eager()}

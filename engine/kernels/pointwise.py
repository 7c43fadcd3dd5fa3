"""Everything in a block between its matmuls and its attention, in three implementations."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from ..chunks import tiles
from ..formats.base import FP8, FP8_MAX, INT8_MAX, TINY, Scaled
from . import compiler
from .compiler import any_length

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

    def add_modulate(
        self,
        x: Tensor,
        y: Scaled,
        gates: Tensor,
        norm: Tensor,
        modulation: Tensor,
        span: Span,
        eps: float,
        to: str | None,
    ) -> Scaled:
        self.add(x, y, gates, span)
        return self.modulate(x, norm, modulation, span, eps, to)


class Kitchen(Eager):
    """comfy-kitchen's fused QK norm and rotary, which needs no compiler.

    Its `rms_adaln` is not used: that takes `gain - 1` in bf16, which is 10 % off for a norm weight of 0.01. Nor are its
    modulated and residual matmuls: they take no shift, and one gate for all rows, where ours follow each row's kind.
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
    for i, part in enumerate(qkv.values.unflatten(1, shape).unbind(1)[: len(into)]):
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


def _add_modulate(
    x: Tensor, y: Scaled, kinds: Tensor, gates: Tensor, modulation: Tensor, norm: Tensor, eps: float, to: str | None
) -> Scaled:
    _add(x, y, kinds, gates)
    return _modulate(x, kinds, modulation, norm, eps, to)


def _any_rows(x: Scaled) -> Scaled:
    return Scaled(any_length(x.values), None if x.rows is None else any_length(x.rows), x.columns)


class Compiled(Eager):
    """torch.compile of each stretch between two matmuls, with the rows dynamic.

    No weight or LoRA is in the graphs, so the 50 blocks share them, and so does every prompt and size.
    """

    fuses = True

    def quantise(self, x: Tensor, to: str) -> Scaled:
        return compiler.compiled(_quantise)(any_length(x), to)

    def modulate(self, x: Tensor, norm: Tensor, modulation: Tensor, span: Span, eps: float, to: str | None) -> Scaled:
        return compiler.compiled(_modulate)(*map(any_length, (x, span.kinds, modulation)), norm, eps, to)

    def heads(self, qkv: Scaled, norms: tuple[Tensor, Tensor], span: Span, eps: float, into: Heads | None) -> Heads:
        shape = (len(qkv.values), qkv.values.shape[1] // 3 // len(norms[0]), len(norms[0]))
        count, v = 2 if qkv.rows is None else 3, qkv.values.unflatten(1, (3, *shape[1:]))[:, 2]  # v may need no change
        made = into or (*(qkv.values.new_empty(shape, dtype=torch.bfloat16) for _ in range(count)), v)[:3]
        rotary, results = tuple(map(any_length, span.rotary)), tuple(map(any_length, made[:count]))
        compiler.compiled(_heads)(_any_rows(qkv), rotary, results, norms, span.half, eps)
        if into and count == 2:
            into[2].copy_(v)
        return made

    def swiglu(self, up: Scaled, gate_first: bool, to: str | None) -> Scaled:
        return compiler.compiled(_swiglu)(_any_rows(up), gate_first, to)

    def add(self, x: Tensor, y: Scaled, modulation: Tensor, span: Span) -> None:
        compiler.compiled(_add)(any_length(x), _any_rows(y), any_length(span.kinds), any_length(modulation))

    def add_modulate(
        self,
        x: Tensor,
        y: Scaled,
        gates: Tensor,
        norm: Tensor,
        modulation: Tensor,
        span: Span,
        eps: float,
        to: str | None,
    ) -> Scaled:
        rest = map(any_length, (span.kinds, gates, modulation))
        return compiler.compiled(_add_modulate)(any_length(x), _any_rows(y), *rest, norm, eps, to)


POINTWISE = {"compiled": Compiled(), "kitchen": Kitchen(), "eager": Eager()}

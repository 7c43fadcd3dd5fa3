"""Everything in a block between its matmuls and its attention, in three implementations."""

import functools
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from ..chunks import tiles
from ..formats.base import FP8, FP8_MAX, INT8_MAX, NVFP4_MAX, TINY, Scaled
from . import compiler
from .compiler import any_length, fixed

Tensor = torch.Tensor
Heads = tuple[Tensor, ...]  # q, k and v, each [rows, heads, dim]
# By the format of the activations. nvfp4's rows are only scaled here: its matmul makes their codes.
LARGEST = {"int8": INT8_MAX, "fp8": FP8_MAX, "nvfp4": NVFP4_MAX}
CODES = {"int8": torch.int8, "fp8": FP8, "nvfp4": torch.bfloat16}


@dataclass(frozen=True)
class Span:
    """Consecutive rows of a layout."""

    kinds: Tensor
    runs: tuple[tuple[int, int, int], ...]  # counted from the span's first row
    rotary: tuple[Tensor, ...]  # from `Eager.rotary`; empty for none
    half: int  # of the rotated channels


def _quantise(x: Tensor, to: str | None) -> Scaled:
    """x in that format, with a scale for each row, so that a row's result does not depend on the others."""
    x = x.bfloat16()  # a compiled kernel parks x in memory while it finds the scale
    if to is None:
        return Scaled(x)
    scale = (x.abs().amax(-1, keepdim=True).float() / LARGEST[to]).clamp(min=TINY)
    x = x.float() * scale.reciprocal()
    x = x.round_() if to == "int8" else x.clamp_(-LARGEST[to], LARGEST[to])
    return Scaled(x.to(CODES[to]), scale)


def _partners(x: Tensor, half: int) -> Tensor:
    """For each channel, the one that the rotary turns it towards."""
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
        half = cos.shape[1] // 2
        rest = (0, dim - cos.shape[1])
        sin = torch.cat((-sin[:, :half], sin[:, half:]), dim=1)
        return F.pad(cos, rest, value=1).bfloat16()[:, None], F.pad(sin, rest).bfloat16()[:, None]

    def quantise(self, x: Tensor, to: str) -> Scaled:
        codes = torch.empty_like(x, dtype=CODES[to])
        scales = x.new_empty(len(x), 1, dtype=torch.float32)
        for rows in tiles(x):
            codes[rows], scales[rows], _ = _quantise(x[rows], to)  # type: ignore[assignment]
        return Scaled(codes, scales)

    def modulate(self, x: Tensor, norm: Tensor, modulation: Tensor, span: Span, eps: float, to: str | None) -> Scaled:
        """The norm of x, scaled and shifted by each row's kind."""
        result = torch.empty_like(x)
        gain = _gain(norm, modulation)
        for start, stop, kind in span.runs:
            for rows in tiles(x, start, stop):
                normed = F.rms_norm(x[rows], norm.shape, eps=eps)
                torch.addcmul(modulation[kind, 0], normed, gain[kind], out=result[rows])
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
        value, gate = up.values.chunk(2, dim=1)
        if gate_first:
            value, gate = gate, value
        result = gate.new_empty(gate.shape)
        for rows in tiles(gate):
            torch.mul(F.silu(gate[rows]), value[rows], out=result[rows])
        return Scaled(result)

    def add(self, x: Tensor, y: Scaled, modulation: Tensor, span: Span) -> None:
        """Adds y to x, times the gate of each row's kind."""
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
        half = cos.shape[1] // 2
        cos, sin = cos[:, :half], sin[:, :half]
        return (torch.stack((cos, -sin, sin, cos), dim=-1).bfloat16().view(len(cos), 1, -1, 2, 2),)

    def heads(self, qkv: Scaled, norms: tuple[Tensor, Tensor], span: Span, eps: float, into: Heads | None) -> Heads:
        import comfy_kitchen

        parts = qkv.values.unflatten(1, (3, -1, len(norms[0]))).unbind(1)
        q, k, table = parts[0][None], parts[1][None], span.rotary[0][None]
        comfy_kitchen.rms_rope_split_half_(q, k, table, *norms, epsilon=eps, rot_dim=2 * span.half)
        if into:
            for result, part in zip(into, parts, strict=True):
                result.copy_(part)
        return into or parts


def _product(y: Scaled) -> Tensor:
    assert y.rows is not None and y.columns is not None
    return y.values.float() * y.rows[:, None] * y.columns


def _modulate(x: Tensor, kinds: Tensor, modulation: Tensor, norm: Tensor, eps: float, to: str | None) -> Scaled:
    shift = modulation[:, 0][kinds].float()
    scale = modulation[:, 1][kinds].float()
    normed = x * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)
    return _quantise(normed * norm * (1 + scale) + shift, to)


def _rotate_heads(y: Scaled, cos: Tensor, sin: Tensor, norm: Tensor, out: Tensor, half: int, eps: float) -> None:
    """The norm and rotary of q or k."""
    assert y.rows is not None and y.columns is not None
    heads = y.values.unflatten(1, out.shape[1:])
    rows = y.rows[:, None, None]
    columns = y.columns.view(out.shape[1:])
    # Each use starts again from the matmul's own result. The compiler would store a shared fp32 value in full.
    size = torch.rsqrt((heads.float() * columns * rows).square().mean(-1, keepdim=True) + eps) * rows
    gain = norm.float() * columns
    turned = _partners(heads, half).float() * _partners(gain, half) * sin
    out.copy_((heads.float() * gain * cos + turned) * size)


def _scale_heads(y: Scaled, out: Tensor) -> None:
    out.copy_(_product(y).unflatten(1, out.shape[1:]))


def _swiglu(value: Scaled, gate: Scaled, to: str | None) -> Scaled:
    return _quantise(F.silu(_product(gate)) * _product(value), to)


def _add(x: Tensor, y: Scaled, kinds: Tensor, modulation: Tensor) -> None:
    x.copy_(x + _product(y) * modulation[:, 2][kinds].float())


def _add_modulate(
    x: Tensor, y: Scaled, kinds: Tensor, gates: Tensor, modulation: Tensor, norm: Tensor, eps: float, to: str | None
) -> Scaled:
    _add(x, y, kinds, gates)
    return _modulate(x, kinds, modulation, norm, eps, to)


@functools.cache
def _stored_ones(count: int, device: torch.device) -> Tensor:
    return torch.ones(count, dtype=torch.float32, device=device)


def _ones(count: int, device: torch.device) -> Tensor:
    return _stored_ones(1 << count.bit_length(), device)[:count]


def _shares(y: Scaled, count: int) -> list[Scaled]:
    """Equal shares of a matmul's columns, as the graphs take them.

    A result without scales gets ones, so that it needs no graph of its own. The rows' scales become a vector.
    """
    length, width = y.values.shape
    rows = _ones(length, y.values.device) if y.rows is None else y.rows.view(length)
    columns = _ones(width, y.values.device) if y.columns is None else y.columns
    shares = zip(y.values.contiguous().chunk(count, dim=1), columns.chunk(count), strict=True)
    return [Scaled(any_length(values), any_length(rows), fixed(scales)) for values, scales in shares]


def _by_kind(modulation: Tensor) -> Tensor:
    """An edit has more kinds of rows than text-to-image."""
    return any_length(fixed(modulation))


class Compiled(Eager):
    """torch.compile of each stretch between two matmuls, with the rows dynamic.

    No weight, LoRA or order of gate and value is in the graphs, so all blocks, prompts, sizes and files share them.
    """

    fuses = True

    def quantise(self, x: Tensor, to: str) -> Scaled:
        return compiler.for_rows(_quantise, len(x))(any_length(x.contiguous()), to)

    def modulate(self, x: Tensor, norm: Tensor, modulation: Tensor, span: Span, eps: float, to: str | None) -> Scaled:
        kernel = compiler.for_rows(_modulate, len(x))
        return kernel(any_length(x), any_length(span.kinds), _by_kind(modulation), fixed(norm), eps, to)

    def heads(self, qkv: Scaled, norms: tuple[Tensor, Tensor], span: Span, eps: float, into: Heads | None) -> Heads:
        rows = len(qkv.values)
        raw = qkv.values.unflatten(1, (3, -1, len(norms[0]))).unbind(1)
        q, k, v = _shares(qkv, 3)

        def target(index: int) -> Tensor:
            return into[index] if into else qkv.values.new_empty(raw[index].shape, dtype=torch.bfloat16)

        results = [target(0), target(1)]
        for part, norm, out in zip((q, k), norms, results, strict=True):
            cos, sin = map(any_length, span.rotary)
            compiler.for_rows(_rotate_heads, rows)(part, cos, sin, fixed(norm), any_length(out), span.half, eps)
        if qkv.rows is not None:
            results.append(target(2))
            compiler.for_rows(_scale_heads, rows)(v, any_length(results[2]))
        elif into:
            results.append(into[2].copy_(raw[2]))
        else:
            results.append(raw[2])  # v needs no change, so it is not copied
        return tuple(results)

    def swiglu(self, up: Scaled, gate_first: bool, to: str | None) -> Scaled:
        value, gate = _shares(up, 2)
        if gate_first:
            value, gate = gate, value
        return compiler.for_rows(_swiglu, len(up.values))(value, gate, to)

    def add(self, x: Tensor, y: Scaled, modulation: Tensor, span: Span) -> None:
        [y] = _shares(y, 1)
        compiler.for_rows(_add, len(x))(any_length(x), y, any_length(span.kinds), _by_kind(modulation))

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
        [y] = _shares(y, 1)
        kernel = compiler.for_rows(_add_modulate, len(x))
        kinds = any_length(span.kinds)
        return kernel(any_length(x), y, kinds, _by_kind(gates), _by_kind(modulation), fixed(norm), eps, to)


POINTWISE = {"compiled": Compiled(), "kitchen": Kitchen(), "eager": Eager()}

"""LoRA and its relatives, each as a branch beside a linear layer, so that no weight has to be merged."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F

Tensor = torch.Tensor
Linear = Callable[[Tensor, Tensor], Tensor]
RANK_MULTIPLE = 32  # of a joined LoRA, for the matmul's tiles
HADAMARD_RANK = 512  # a LoHa is applied in pieces of about this rank
COLUMNS_AT_ONCE = 512  # where a change has to be formed


class Base(NamedTuple):
    """The layer that a branch lies beside."""

    output: Tensor
    weight: Callable[[], Tensor]


class Branch(Protocol):
    """The layer's output gains `scale` times what this gives."""

    @property
    def scale(self) -> float: ...

    def __call__(self, x: Tensor, linear: Linear, base: Base | None = None) -> Tensor: ...


# By the part of a block that they change: q, k, v, out, value, gate or down.
Branches = Mapping[str, Sequence[Branch]]


def cast_linear(x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(x, weight.to(x.dtype))


@dataclass(frozen=True)
class LowRank:
    """LoRA: up @ down."""

    down: Tensor
    up: Tensor
    scale: float

    def __call__(self, x: Tensor, linear: Linear, base: Base | None = None) -> Tensor:
        return linear(linear(x, self.down), self.up)


@dataclass(frozen=True)
class Difference:
    """A whole matrix, as tools that extract a LoRA keep for some layers."""

    matrix: Tensor
    scale: float

    def __call__(self, x: Tensor, linear: Linear, base: Base | None = None) -> Tensor:
        return linear(x, self.matrix)


@dataclass(frozen=True)
class Hadamard:
    """LoHa: the elementwise product of two LoRAs, which is a LoRA with one rank for each pair of theirs."""

    downs: tuple[Tensor, Tensor]
    ups: tuple[Tensor, Tensor]
    scale: float

    def __call__(self, x: Tensor, linear: Linear, base: Base | None = None) -> Tensor:
        downs, other_down = self.downs
        ups, other_up = self.ups
        step = max(1, HADAMARD_RANK // len(other_down))
        total = x.new_zeros(*x.shape[:-1], len(ups), dtype=torch.float32)
        for down, up in zip(downs.split(step), ups.split(step, dim=1), strict=True):
            low = linear(x, (down[:, None] * other_down).flatten(0, 1))
            total += linear(low, (up[..., None] * other_up[:, None]).flatten(1))
        return total.to(x.dtype)


@dataclass(frozen=True)
class Kronecker:
    """LoKr: some rows of kron(outer, inner). Each factor is its matrices, in the order in which x meets them."""

    outer: Sequence[Tensor]
    inner: Sequence[Tensor]
    rows: range
    scale: float

    def __call__(self, x: Tensor, linear: Linear, base: Base | None = None) -> Tensor:
        *early, final = self.outer
        size = len(self.inner[-1])  # each row of the outer factor makes this many
        first = self.rows.start // size
        last = math.ceil(self.rows.stop / size)
        y = x.unflatten(-1, (self.outer[0].shape[1], -1)).transpose(-1, -2)
        for matrix in (*early, final[first:last]):
            y = linear(y, matrix)
        y = y.transpose(-1, -2)
        for matrix in self.inner:
            y = linear(y, matrix)
        return y.flatten(-2).narrow(-1, self.rows.start - first * size, len(self.rows))


@dataclass(frozen=True)
class Decomposed:
    """DoRA: the changed weight has each row or column multiplied by a gain. `scale` blends it with the base."""

    change: Branch
    gain: Tensor  # fp32
    by_column: bool
    scale: float

    def __call__(self, x: Tensor, linear: Linear, base: Base | None = None) -> Tensor:
        assert base
        if self.by_column:
            rest = (x * (self.gain - 1)).to(x.dtype)
            gained = (x * self.gain).to(x.dtype)
            return linear(rest, base.weight()).add_(self.change(gained, linear), alpha=self.change.scale)
        changed = self.change(x, linear) * (self.gain * self.change.scale)
        return changed.addcmul_(base.output, self.gain - 1).to(x.dtype)


def _transposed_change(change: Branch, some: Tensor, columns: int) -> Tensor:
    """Some columns of a branch's change, as fp32 rows. They are its answer to those rows of the identity."""
    identity = some[:, None] == torch.arange(columns, device=some.device)
    return change(identity.float(), cast_linear).mul(change.scale)


def as_matrix(change: Branch, columns: int, device: torch.device) -> Tensor:
    """A branch's whole change, [rows, columns] in fp32. It is for small layers."""
    pieces = torch.arange(columns, device=device).split(COLUMNS_AT_ONCE)
    return torch.cat([_transposed_change(change, some, columns) for some in pieces]).T


def squared_norms(weight: Tensor, change: Branch, by_column: bool) -> Tensor:
    """Of each row or column of the changed weight."""
    columns = weight.shape[1]
    pieces = torch.arange(columns, device=weight.device).split(COLUMNS_AT_ONCE)
    sums = []
    for some, part in zip(pieces, weight.split(COLUMNS_AT_ONCE, dim=1), strict=True):
        changed = _transposed_change(change, some, columns).add_(part.T)
        sums.append(changed.square_().sum(1 if by_column else 0))
    return torch.cat(sums) if by_column else torch.stack(sums).sum(0)


def joined(branches: Sequence[Sequence[Branch]]) -> LowRank | None:
    """The plain LoRAs of a layer's equal parts as one, so that any number of them costs two matmuls."""
    found = [(part, each) for part, own in enumerate(branches) for each in own if isinstance(each, LowRank)]
    if not found:
        return None
    downs = {id(each.down): each.down for _, each in found}  # a fused layer's parts share theirs
    starts = {}
    rank = 0
    for key, down in downs.items():
        starts[key] = rank
        rank += len(down)
    first = found[0][1]
    padding = first.down.new_zeros(-rank % RANK_MULTIPLE, first.down.shape[1])
    down = torch.cat([*downs.values(), padding])
    up = down.new_zeros(len(branches), len(first.up), len(down))
    for part, each in found:
        up[part].narrow(1, starts[id(each.down)], len(each.down)).add_(each.up, alpha=each.scale)
    return LowRank(down, up.flatten(0, 1), 1.0)

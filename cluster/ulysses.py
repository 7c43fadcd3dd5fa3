"""Ulysses sequence parallelism. A worker runs its share of the rows, and for attention its share of the heads."""

import dataclasses
import functools
from collections.abc import Sequence

import torch

from ..engine.fast_block import FastBlocks
from ..engine.kernels import Kernels
from ..engine.layout import Layout
from ..engine.weights import Block, TransformerConfig
from .peers import Peers

Tensor = torch.Tensor


def shares(total: int, parts: int) -> list[int]:
    """As even as can be. Nothing is padded, so attention needs no mask."""
    return [total * (i + 1) // parts - total * i // parts for i in range(parts)]


def _part(layout: Layout, rows: slice) -> Layout:
    def within(row: int) -> int:
        return min(max(row, rows.start), rows.stop) - rows.start

    return dataclasses.replace(
        layout,
        cos=layout.cos[rows],
        sin=layout.sin[rows],
        kinds=layout.kinds[rows],
        runs=tuple((within(start), within(stop), k) for start, stop, k in layout.runs if within(start) < within(stop)),
        text_rows=within(layout.text_rows),
        target_start=within(layout.target_start),
    )


def _attend(peers: Peers, kernels: Kernels, rows: Sequence[int], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """[this worker's rows, heads, dim] each."""
    mine, dim, heads = len(q), q.shape[2], shares(q.shape[1], peers.size)
    by_heads = [mine * count * dim for count in heads]
    by_rows = [count * heads[peers.rank] * dim for count in rows]

    # One at a time, so that the send buffer is a third the size and the one-machine memory forecast still holds.
    def all_rows(x: Tensor) -> Tensor:
        outgoing = x.new_empty(x.numel())
        for target, source in zip(outgoing.split(by_heads), x.split(heads, dim=1), strict=True):
            target.view(source.shape).copy_(source)
        return peers.exchange(outgoing, by_heads, by_rows).view(sum(rows), -1, dim)

    incoming = peers.exchange(kernels.attend(all_rows(q), all_rows(k), all_rows(v)), by_rows, by_heads)
    return torch.cat([part.view(mine, -1, dim) for part in incoming.split(by_heads)], dim=1)


class SplitBlocks:
    """A `BlockRunner` that keeps this worker's rows from a step's first block, and gathers all after its last."""

    def __init__(self, config: TransformerConfig, kernels: Kernels, peers: Peers, layout: Layout) -> None:
        self._peers, self._counts = peers, shares(layout.rows, peers.size)
        start = sum(self._counts[: peers.rank])
        self._rows = slice(start, start + self._counts[peers.rank])
        attend = functools.partial(_attend, peers, kernels, self._counts)
        self._blocks = FastBlocks(config, _part(layout, self._rows), kernels, attend)
        self._whole = True

    def refine(self, x: Tensor, block: Block) -> Tensor:
        return self._blocks.refine(x, block)  # text alone, once a picture: each worker does all of it

    def __call__(self, x: Tensor, block: Block, modulation: Tensor, last: bool) -> Tensor:
        x = self._blocks(x[self._rows] if self._whole else x, block, modulation, last)
        self._whole = last
        if not last:
            return x
        return self._peers.gather(x, [count * x.shape[1] for count in self._counts]).view(-1, x.shape[1])

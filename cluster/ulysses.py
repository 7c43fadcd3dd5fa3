"""Ulysses sequence parallelism. A worker runs its share of the rows, and for attention its share of the heads."""

import dataclasses
import functools
from collections.abc import Sequence

import torch

from ..engine.blocks.fast_block import FastBlocks
from ..engine.kernels import weighted_attention
from ..engine.kernels.kernel_set import KernelSet
from ..engine.kernels.weighted_attention import Attend
from ..engine.layout import Layout
from ..engine.weights import Block, TransformerConfig
from .peers import Arrival, Peers

Tensor = torch.Tensor
ROUNDS = 4
GPU_ROUND_ROWS = 24_000  # heads x rows. An estimate of the least that keeps a GPU busy; 2048x2048 on two has 30,000.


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
        emphasis=None,  # the exchanged attention applies it, to all rows
    )


def count_rounds(heads: int, rows: int, device: torch.device) -> int:
    """For a worker with that many heads."""
    rounds = min(ROUNDS, heads)
    if device.type == "cuda":
        rounds = min(rounds, heads * rows // GPU_ROUND_ROWS)
    return max(rounds, 1)


class _Attention:
    """The heads go in rounds. While one is attended to, the next is on its way here and the last on its way back."""

    def __init__(self, config: TransformerConfig, attend: Attend, peers: Peers, rows: Sequence[int]) -> None:
        self._attend = attend
        self._peers = peers
        heads = shares(config.num_attention_heads, peers.size)
        dim = config.attention_head_dim
        self._rounds = range(count_rounds(min(heads), sum(rows), peers.device))
        parts = [shares(count, len(self._rounds)) for count in heads]
        self._cuts = [count for part in parts for count in part]
        # In each round and for each worker, the elements of our rows with its heads, and of its rows with our heads.
        self._by_heads = [[rows[peers.rank] * part[turn] * dim for part in parts] for turn in self._rounds]
        self._by_rows = [[count * parts[peers.rank][turn] * dim for count in rows] for turn in self._rounds]
        self._all_rows = sum(rows)

    def _heads(self, x: Tensor, turn: int) -> Sequence[Tensor]:
        """Each worker's heads in that round."""
        return x.split(self._cuts, dim=1)[turn :: len(self._rounds)]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """[this worker's rows, heads, dim] each."""
        peers = self._peers
        rows, _, dim = q.shape
        result = q.new_empty(q.shape)
        ours = max(map(sum, self._by_heads))
        theirs = max(map(sum, self._by_rows))
        # Made before the vote, since they may not fit. With only two sets, the one-machine memory forecast still holds.
        there = [(q.new_empty(3 * ours), q.new_empty(3 * theirs)) for _ in self._rounds[:2]]
        back = [(q.new_empty(theirs), q.new_empty(ours)) for _ in self._rounds[:2]]

        def send(turn: int) -> Arrival:
            outgoing, incoming = there[turn % 2]
            sizes = [3 * size for size in self._by_heads[turn]]
            coming = [3 * size for size in self._by_rows[turn]]
            sources = (self._heads(x, turn) for x in (q, k, v))
            with deferred:
                for target, *qkv in zip(outgoing[: sum(sizes)].split(sizes), *sources, strict=True):
                    torch.stack(qkv, dim=1, out=target.view(rows, 3, -1, dim))
            return peers.start(outgoing, incoming, sizes, coming)

        def answer(turn: int, qkv: Tensor) -> Arrival:
            outgoing, incoming = back[turn % 2]
            with deferred:
                attended = self._attend(*qkv.view(self._all_rows, 3, -1, dim).unbind(1))
                outgoing[: attended.numel()].view(attended.shape).copy_(attended)
            return peers.start(outgoing, incoming, self._by_rows[turn], self._by_heads[turn])

        def collect(turn: int, attended: Tensor) -> None:
            with deferred:
                for target, part in zip(self._heads(result, turn), attended.split(self._by_heads[turn]), strict=True):
                    target.copy_(part.view(target.shape))

        with peers.committed() as deferred:
            asked = [send(turn) for turn in self._rounds[:2]]
            answered: list[Arrival] = []
            for turn in self._rounds:
                if turn >= 2:
                    collect(turn - 2, answered[turn - 2]())
                answered.append(answer(turn, asked[turn]()))
                if turn + 2 in self._rounds:
                    asked.append(send(turn + 2))
            for turn in self._rounds[-2:]:
                collect(turn, answered[turn]())
        return result


class SplitBlocks:
    """A `BlockRunner` that keeps this worker's rows from a step's first block, and gathers all after its last."""

    def __init__(self, config: TransformerConfig, kernels: KernelSet, peers: Peers, layout: Layout) -> None:
        self._peers = peers
        self._counts = shares(layout.rows, peers.size)
        start = sum(self._counts[: peers.rank])
        self._rows = slice(start, start + self._counts[peers.rank])
        weighted = functools.partial(weighted_attention.attend, kernels, layout.emphasis)
        self._attend = _Attention(config, weighted, peers, self._counts)
        self._blocks = FastBlocks(config, _part(layout, self._rows), kernels)
        self._whole = True

    def refine(self, x: Tensor, block: Block) -> Tensor:
        return self._blocks.refine(x, block)  # text alone, once a picture: each worker does all of it

    def __call__(self, x: Tensor, block: Block, modulation: Tensor, last: bool) -> Tensor:
        x = self._blocks(x[self._rows] if self._whole else x, block, modulation, last, self._attend)
        self._whole = last
        if not last:
            return x
        return self._peers.gather(x, [count * x.shape[1] for count in self._counts]).view(-1, x.shape[1])

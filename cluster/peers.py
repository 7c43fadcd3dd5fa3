"""The collectives between the workers that share one picture."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

Tensor = torch.Tensor


class PeerStopped(Exception):
    """Another worker gave up or was cancelled. It reports why."""


class PeerLost(Exception):
    """A collective failed, so the process group is of no more use."""


class Peers:
    """A vote comes before each exchange, and a worker that fails between two casts its next vote against.

    So an error or Cancel takes every worker out at the same collective, with its weights kept and the group in step.
    Votes are on the CPU, and do not wait for a GPU.
    """

    def __init__(self, rank: int, size: int, device: torch.device, group: Any = None) -> None:
        self.rank, self.size, self.device, self._group = rank, size, device, group
        self.sent = 0  # bytes, to other workers
        self.waiting = False  # for another worker, and so not the one that hangs

    def _collective(self, operation: Callable[..., object], *arguments: object) -> None:
        self.waiting = True
        try:
            operation(*arguments, group=self._group)
        except RuntimeError as error:
            raise PeerLost(str(error)) from error
        finally:
            self.waiting = False

    def _vote(self, stop: bool = False) -> None:
        against = torch.tensor([int(stop)])
        self._collective(dist.all_reduce, against)
        if against.item() and not stop:
            raise PeerStopped

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
        except (PeerStopped, PeerLost):
            raise
        except Exception:
            self._vote(stop=True)
            raise
        self._vote()

    def exchange(self, outgoing: Tensor, send: Sequence[int], receive: Sequence[int]) -> Tensor:
        """All to all. Worker i gets the next `send[i]` elements of `outgoing`, and gives `receive[i]` of the result."""
        outgoing, incoming = outgoing.contiguous().view(-1), outgoing.new_empty(sum(receive))
        self._vote()
        self._collective(dist.all_to_all_single, incoming, outgoing, list(receive), list(send))
        self.sent += (sum(send) - send[self.rank]) * outgoing.element_size()
        return incoming

    def gather(self, part: Tensor, counts: Sequence[int]) -> Tensor:
        """Every worker's part, flat and in order. gloo's own all_gather takes equal parts only."""
        return self.exchange(part.flatten().repeat(self.size), [part.numel()] * self.size, counts)

    def share(self, make: Callable[[int], Tensor], shapes: Sequence[tuple[int, ...]]) -> Iterator[Tensor]:
        """`make(i)` in fp32 for each shape in turn, of which this worker makes one in `size`."""
        for first in range(0, len(shapes), self.size):
            turn = shapes[first : first + self.size]
            counts = [*map(math.prod, turn), *[0] * (self.size - len(turn))]
            mine = make(first + self.rank).float() if self.rank < len(turn) else torch.empty(0, device=self.device)
            for flat, shape in zip(self.gather(mine, counts).split(counts), turn, strict=False):
                yield flat.view(shape)

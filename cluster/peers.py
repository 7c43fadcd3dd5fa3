"""The collectives between the workers that share one picture."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist

Tensor = torch.Tensor
Arrival = Callable[[], Tensor]  # waits for an exchange, and gives what came


class PeerStopped(Exception):
    """Another worker gave up or was cancelled. It reports why."""


class PeerLost(Exception):
    """A collective failed, so the process group is of no more use."""


class Deferred(contextlib.AbstractContextManager):
    """Holds back the first error that is raised inside it."""

    error: Exception | None = None

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        self.error = self.error or error
        return True

    def release(self) -> None:
        try:
            if self.error:
                raise self.error
        finally:
            self.error = None  # or its traceback would keep the buffers alive in a cycle


class Peers:
    """A vote comes before exchanges, and a worker that fails after one casts its next vote against.

    So an error or Cancel takes every worker out at the same collective, with its weights kept and the group in step.
    Votes are on the CPU, and do not wait for a GPU.
    """

    def __init__(self, rank: int, size: int, device: torch.device, group: dist.ProcessGroup | None = None) -> None:
        self.rank = rank
        self.size = size
        self.device = device
        self._group = group
        self.sent = 0  # bytes, to other workers
        self.waiting = False  # for another worker, and so not the one that hangs

    @contextlib.contextmanager
    def _collective(self) -> Iterator[None]:
        self.waiting = True
        try:
            yield
        except RuntimeError as error:
            raise PeerLost(str(error)) from error
        finally:
            self.waiting = False

    def _vote(self, stop: bool = False) -> None:
        against = torch.tensor([int(stop)])
        with self._collective():
            dist.all_reduce(against, group=self._group)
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

    @contextlib.contextmanager
    def committed(self) -> Iterator[Deferred]:
        """One vote for several exchanges. The others count on them all, so any work between them must be deferred.

        A worker that fails there goes on to send whatever its buffers hold, and the next vote discards it.
        """
        self._vote()
        deferred = Deferred()
        try:
            yield deferred
        finally:
            deferred.release()

    def start(self, outgoing: Tensor, incoming: Tensor, send: Sequence[int], receive: Sequence[int]) -> Arrival:
        """All to all, in the background. Worker i gets the next `send[i]` elements, and gives `receive[i]`.

        Both buffers are flat, may be longer than that, and are in use until the result has been called.
        """
        outgoing = outgoing[: sum(send)]
        incoming = incoming[: sum(receive)]
        with self._collective():
            work = dist.all_to_all_single(incoming, outgoing, [*receive], [*send], self._group, async_op=True)
        assert work is not None
        self.sent += (sum(send) - send[self.rank]) * outgoing.element_size()

        def arrival() -> Tensor:
            with self._collective():
                work.wait()
            return incoming

        return arrival

    def gather(self, part: Tensor, counts: Sequence[int]) -> Tensor:
        """Every worker's part, flat and in order. gloo's own all_gather takes equal parts only."""
        outgoing = part.flatten().repeat(self.size)
        incoming = part.new_empty(sum(counts))
        with self.committed():
            return self.start(outgoing, incoming, [part.numel()] * self.size, counts)()

    def share(self, make: Callable[[int], Tensor], shapes: Sequence[tuple[int, ...]]) -> Iterator[Tensor]:
        """`make(i)` in fp32 for each shape in turn, of which this worker makes one in `size`."""
        for first in range(0, len(shapes), self.size):
            turn = shapes[first : first + self.size]
            idle = self.size - len(turn)
            counts = [math.prod(shape) for shape in turn] + [0] * idle
            mine = make(first + self.rank).float() if self.rank < len(turn) else torch.empty(0, device=self.device)
            for flat, shape in zip(self.gather(mine, counts).split(counts), turn, strict=False):
                yield flat.view(shape)

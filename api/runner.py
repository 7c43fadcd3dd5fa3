"""Opened models and an executor: what the class, `generate` and `serve` work with."""

import functools
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import torch

from ..engine.devices import find_device
from ..engine.progress import Progress
from ..errors import KilnError, unwrap
from ..loaders.comfyui import locate
from ..memory.encoding_cache import remove_old_encodings
from ..pipeline.job import Job, Result
from ..pipeline.request import Request
from .models import Models

if TYPE_CHECKING:  # it imports diffusers, which is checked when the models are opened
    from ..pipeline.planning import Frame, Made, Plan

FRAME_BYTES = 500 * 10**6  # of photos that a list reads ahead
Asked = Request | tuple[Models, Request]  # with other LoRAs than the runner's own


class Runner:
    """Turns requests into pictures, in this process or on a cluster."""

    def __init__(
        self,
        models: Models,
        device: str | torch.device | None = None,
        workers: int | None = None,
        cluster: str | None = None,
        cluster_mode: str = "auto",
    ) -> None:
        clustered = workers is not None or cluster is not None
        if clustered and device is not None:
            raise KilnError(
                "Workers take the GPUs that Ray gives them. Leave out device; CUDA_VISIBLE_DEVICES limits them."
            )
        if not clustered and cluster_mode != "auto":
            raise KilnError(f"cluster_mode is {cluster_mode!r}, but there is no cluster. Give workers or cluster too.")
        found = find_device(device)
        remove_old_encodings()
        self._open = functools.lru_cache(8)(lambda chosen: chosen.open(locate))
        self._handles = self._open(models)
        # Opening the models has checked the libraries that these import.
        from ..cluster.executor import ClusterExecutor
        from ..pipeline.executor import LocalExecutor

        self.executor = ClusterExecutor(workers, cluster, cluster_mode) if clustered else LocalExecutor(found)

    def check(self, requests: Iterable[Asked], progress: Progress) -> None:
        """Raises the first error that any of them would meet before a weight is read."""
        for plan in self._plans(requests):
            self.executor.check(unwrap(plan).jobs, progress)

    def make(self, requests: Iterable[Asked], progress: Progress) -> Iterator["Made | KilnError"]:
        """For each in turn its pictures, or the error that it alone suffered."""
        plans = self._plans(requests)
        frames: deque[Frame | KilnError] = deque()
        more = True
        while more:  # `_jobs` pauses whenever it has read enough photos ahead
            more = False
            outcomes = self.executor.run_each(_jobs(plans, frames), progress)
            for outcome in outcomes:
                more = True
                yield _joined(frames.popleft(), outcome, outcomes)

    def _plans(self, requests: Iterable[Asked]) -> Iterator["Plan | KilnError"]:
        from ..pipeline.planning import Planner

        planner = Planner()
        for asked in requests:
            try:
                if isinstance(asked, Request):
                    yield planner.plan(self._handles, asked)
                else:
                    models, request = asked
                    yield planner.plan(self._open(models), request)
            except KilnError as error:
                yield error.with_traceback(None)

    def close(self) -> None:
        """Frees its weights, or stops its workers. A later request loads them again."""
        self.executor.close()


def _jobs(plans: Iterator["Plan | KilnError"], frames: deque["Frame | KilnError"]) -> Iterator[Job | KilnError]:
    """The plans' jobs. Their frames go to `frames`, and it stops once those fill their share of memory.

    The executor looks ahead by the size of its jobs, and a small cut-out may come from a very large photo.
    """
    for plan in plans:
        if isinstance(plan, KilnError):
            frames.append(plan)
            yield plan
            continue
        frames.append(plan.frame)
        yield from plan.jobs
        if sum(frame.nbytes for frame in set(frames) if not isinstance(frame, KilnError)) > FRAME_BYTES:
            return


def _joined(
    frame: "Frame | KilnError", first: Result | KilnError, later: Iterator[Result | KilnError]
) -> "Made | KilnError":
    """Takes the outcomes of the frame's other jobs from `later`."""
    if isinstance(frame, KilnError):
        return frame
    outcomes = [first, *itertools.islice(later, frame.job_count - 1)]
    try:
        return frame.join([unwrap(outcome) for outcome in outcomes])
    except KilnError as error:
        return error.with_traceback(None)

"""The executor that runs jobs on Ray workers. They start on first use, and keep their weights until `close`."""

import contextlib
import itertools
import threading
from collections.abc import Hashable, Iterator, Sequence

import torch

from .. import settings
from ..engine.progress import Progress
from ..errors import KilnError, NoRoomError
from ..loaders.handles import EncoderHandle
from ..memory import budget, estimates
from ..pipeline import transformer
from ..pipeline.encoding import Passage
from ..pipeline.executor import Executor
from ..pipeline.job import Job, Result
from ..pipeline.workload import tokens_of
from . import models, options, wire
from .driver_process import require_ray
from .wire import Plain
from .worker_pool import WorkerPool

CPU = torch.device("cpu")


class ClusterExecutor(Executor):
    """Without `address` it starts a Ray of its own. Without `workers` it takes every GPU, or else one worker a host.

    `mode` is split (all workers share each picture), spread (each picture goes to one), or auto (split a lone picture).
    """

    together = 16

    def __init__(self, workers: int | None = None, address: str | None = None, mode: str = "auto") -> None:
        options.check(workers, address, mode)
        require_ray()
        self.workers = workers
        self.address = address
        self.mode = mode
        self._pool: WorkerPool | None = None
        self._lock = threading.RLock()

    def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool:
            pool.driver.close()

    @property
    def running(self) -> bool:
        return self._pool is not None and self._pool.driver.close.alive

    @contextlib.contextmanager
    def _ready(self, progress: Progress) -> Iterator[WorkerPool]:
        settings.cluster_timeout()  # a bad setting is refused before anything starts
        with self._lock:
            if self._pool is None or not self._pool.answers(progress):
                self.close()
                self._pool = WorkerPool(self.workers, self.address, progress)
            yield self._pool

    def status(self) -> list[Plain]:
        """Each worker's place, memory cap, models held and bytes sent to the others. It starts them if need be."""
        with self._ready(Progress()) as pool:
            found = pool.on_all("status", {}, Progress())
            return [
                {"ip": member.ip, "pid": member.pid, "device": member.device, **status}
                for member, status in zip(pool.members, found, strict=True)
            ]

    def check(self, jobs: Sequence[Job], progress: Progress) -> None:
        """After what needs no worker, each checks its files and its memory against the largest job of each kind."""
        if self.mode == "split":
            self._splits(jobs, self.workers or 2, progress)
        _check_room_for_results(jobs)
        largest = _largest(jobs)
        with self._ready(progress) as pool:
            if self.mode == "split":
                self._splits(jobs, len(pool.members), progress)
            for job in largest.values():
                pool.spread("check", [{"job": job}] * len(pool.members), progress)

    def _splits(self, jobs: Sequence[Job], workers: int, progress: Progress) -> bool:
        """Whether the workers share each picture. If the mode demands it and they cannot, the jobs are refused."""
        lone = sum(job.request.batch_size for job in jobs) == 1
        wanted = self.mode == "split" or (self.mode == "auto" and lone)
        if workers < 2 or not wanted:
            return False
        obstacle = _obstacle(jobs, workers)
        if obstacle is None:
            return True
        if self.mode == "split":
            raise KilnError(f"This picture cannot be split: {obstacle}. Set the cluster's mode to auto or spread.")
        progress.warn(f"One worker makes this picture, since {obstacle}.")
        return False

    def embed(self, encoder: EncoderHandle, passage: Passage, progress: Progress) -> torch.Tensor:
        """On the first worker alone, so that no other needs the encoder's memory or its files."""
        task = {"encoder": models.describe(encoder.location, encoder.component), "passage": vars(passage)}
        with self._ready(progress) as pool:
            return pool.ask("embed", task, progress)["embeddings"]

    def sample(self, jobs: Sequence[Job], progress: Progress) -> list[Result]:
        warnings: list[str] = []
        progress = progress.replacing(warn=warnings.append)
        with self._ready(progress) as pool:
            split = self._splits(jobs, len(pool.members), progress)
            places = ", ".join(f"{member.device} at {member.ip}" for member in pool.alive)
            progress.inform(f"{'Split' if split else 'Spread'} over {len(pool.alive)}: {places}")
            # One worker chooses the kernels for all, so that a picture does not depend on who makes it.
            chosen = {kind: pool.ask("choose", {"job": job}, progress) for kind, job in _largest(jobs).items()}
            # One picture at a time, so that a batch takes none of the workers' memory.
            tasks = [
                {"job": wire.from_job(job, index), "split": split, "kernels": chosen[_kind(job)]["kernels"]}
                for job in jobs
                for index in range(job.request.batch_size)
            ]
            share_out = pool.split if split else pool.spread
            pictures = iter(share_out("picture", tasks, progress))
        results = [
            wire.to_result(job, list(itertools.islice(pictures, job.request.batch_size)), warnings) for job in jobs
        ]
        for result in results[-1:]:
            transformer.close_run(result.job.workload, result.kernels)
        return results


def _check_room_for_results(jobs: Sequence[Job]) -> None:
    needed = sum(estimates.results(job.size, job.request.batch_size) for job in jobs)
    room = budget.budget(CPU, capped=False).device
    if needed > room:
        raise NoRoomError(
            f"The pictures need {budget.gigabytes(needed)} on this machine, and {budget.gigabytes(room)} is "
            "available. Ask for fewer or smaller ones."
        )


def _kind(job: Job) -> Hashable:
    """Jobs of one kind need the same files and the same kernels."""
    return job.transformer, job.vae, job.upscaler, job.request.kernels, job.request.attention, job.request.nvfp4_steps


def _largest(jobs: Sequence[Job]) -> dict[Hashable, Plain]:
    """One job of each kind, as a worker is asked about it."""
    largest = {_kind(job): job for job in sorted(jobs, key=lambda job: job.tokens)}
    return {kind: wire.from_job(job.replace(conditioning=job.outline), 0) for kind, job in largest.items()}


def _obstacle(jobs: Sequence[Job], workers: int) -> str | None:
    """Why that many workers cannot share one of these pictures."""
    for job in jobs:
        config = job.transformer.config
        if not job.fast:
            return "kernels=reference gives diffusers' bytes only on one device"
        if config.num_attention_heads < workers:
            return f"the model has {config.num_attention_heads} attention heads for {workers} workers"
        if any(tokens_of(tiling.tile, config) < workers for tiling in job.tilings):
            return f"its canvas has fewer tokens than there are workers ({workers})"
    return None

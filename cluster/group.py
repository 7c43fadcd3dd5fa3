"""Workers that make pictures together. They start on first use, and keep their weights until `close`."""

import contextlib
import dataclasses
import itertools
import math
import threading
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Self

import torch

from ..engine.conditioning import Conditioning
from ..engine.kernels.kernel_set import KernelSet
from ..engine.pictures.references import Picture
from ..engine.progress import Progress
from ..errors import KilnError, NoRoomError
from ..loaders.handles import EncoderHandle, TransformerHandle, VaeHandle
from ..memory import budget, estimates
from ..memory.stage_stats import Stage
from ..pipeline import stages
from ..pipeline.job import Job, Outline
from ..pipeline.request import Request
from . import consistency, options, wire
from .driver_process import require_ray
from .wire import Plain
from .worker_pool import WorkerPool

CPU = torch.device("cpu")
Line = tuple[str, Outline, Request]  # a prompt, the outline of its `Encoding`, and what to make of it
Work = tuple[TransformerHandle, VaeHandle, Conditioning, Request]


class Group:
    """Without `address` it starts a Ray of its own. Without `workers` it takes every GPU, or else one worker a host.

    `mode` is split (all workers share each picture), spread (each picture goes to one), or auto (split a lone picture).
    """

    def __init__(self, workers: int | None = None, address: str | None = None, mode: str = "auto") -> None:
        options.check(workers, address, mode)
        require_ray()
        self.workers, self.address, self.mode = workers, address, mode
        self._pool: WorkerPool | None = None
        self._lock = threading.RLock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the workers. A later run starts them again."""
        pool, self._pool = self._pool, None
        if pool:
            pool.driver.close()

    @property
    def running(self) -> bool:
        return self._pool is not None and self._pool.driver.close.alive

    @contextlib.contextmanager
    def _ready(self, progress: Progress) -> Iterator[WorkerPool]:
        options.timeout()  # a bad setting is refused before anything starts
        with self._lock:
            if self._pool is None or not self._pool.answers(progress):
                self.close()
                self._pool = WorkerPool(self.workers, self.address, progress)
            yield self._pool

    def status(self) -> list[dict[str, Any]]:
        """Each worker's place, memory cap, models held and bytes sent to the others. It starts them if need be."""
        with self._ready(Progress()) as pool:
            found = pool.on_all("status", {}, Progress())
            return [
                {"ip": member.ip, "pid": member.pid, "device": member.device, **status}
                for member, status in zip(pool.members, found, strict=True)
            ]

    def generate(
        self,
        encoder: EncoderHandle,
        transformer: TransformerHandle,
        vae: VaeHandle,
        lines: Sequence[Line],
        pictures: Sequence[Picture],
        soft_start: bool,
        progress: Progress,
    ) -> list[stages.Result]:
        """A result for each line, in order."""
        if not lines:
            return []
        prompts = [prompt for prompt, _, _ in lines]
        jobs = [Job(transformer, vae, outline, request, CPU) for _, outline, request in lines]
        self._check_here(jobs)
        with self._ready(progress) as pool:
            split = self._check(pool, jobs, progress)
            conditionings = self._encode(pool, encoder, prompts, pictures, soft_start, progress)
            return self._sample(pool, jobs, conditionings, split, progress)

    def encode(
        self, encoder: EncoderHandle, prompt: str, pictures: Sequence[Picture], soft_start: bool, progress: Progress
    ) -> Conditioning:
        """Make an `Encoding` first: that checks the input at once, and gives the warnings about it."""
        with self._ready(progress) as pool:
            return self._encode(pool, encoder, [prompt], pictures, soft_start, progress)[0]

    def sample(
        self,
        transformer: TransformerHandle,
        vae: VaeHandle,
        conditioning: Conditioning,
        request: Request,
        progress: Progress,
    ) -> stages.Result:
        return self.sample_all([(transformer, vae, conditioning, request)], progress)[0]

    def sample_all(self, works: Sequence[Work], progress: Progress) -> list[stages.Result]:
        """A result for each, in order. They may differ in anything."""
        jobs = [Job(transformer, vae, Outline.of(read), request, CPU) for transformer, vae, read, request in works]
        self._check_here(jobs)
        with self._ready(progress) as pool:
            split = self._check(pool, jobs, progress)
            return self._sample(pool, jobs, [read for _, _, read, _ in works], split, progress)

    def _check_here(self, jobs: Sequence[Job]) -> None:
        """What can be refused before a worker starts."""
        for job in jobs:
            job.check_inputs()
        if self.mode == "split" and (obstacle := _obstacle(jobs, self.workers or 2)):
            raise _unsplittable(obstacle)
        needed = sum(estimates.results(job.size, job.request.batch_size) for job in jobs)
        if needed > (room := budget.budget(CPU, capped=False).device):
            raise NoRoomError(
                f"The pictures need {budget.gigabytes(needed)} on this machine, and {budget.gigabytes(room)} is "
                "available. Ask for fewer or smaller ones."
            )

    def _check(self, pool: WorkerPool, jobs: Sequence[Job], progress: Progress) -> bool:
        """Whether to split. Each worker first checks its files and its memory against the largest job of each kind."""
        count, pictures = len(pool.members), sum(job.request.batch_size for job in jobs)
        split = count > 1 and (self.mode == "split" or (self.mode == "auto" and pictures == 1))
        if split and (obstacle := _obstacle(jobs, count)):
            if self.mode == "split":
                raise _unsplittable(obstacle)
            progress.warn(f"One worker makes this picture, since {obstacle}.")
            split = False
        for arguments in _largest(jobs).values():
            if split:
                pool.on_all("check", arguments, progress)
            else:
                list(pool.spread("check", [arguments] * count, progress))
        places = ", ".join(f"{member.device} at {member.ip}" for member in pool.alive)
        progress.inform(f"{'Split' if split else 'Spread'} over {len(pool.alive)}: {places}")
        return split

    @staticmethod
    def _encode(
        pool: WorkerPool,
        encoder: EncoderHandle,
        prompts: Sequence[str],
        pictures: Sequence[Picture],
        soft_start: bool,
        progress: Progress,
    ) -> list[Conditioning]:
        """On the first worker alone, so that no other needs the encoder's memory or its files."""
        common = {"encoder": consistency.describe(encoder), "soft_start": soft_start}
        common["pictures"] = [wire.from_picture(picture) for picture in pictures]
        found: dict[int, Conditioning] = {}
        for index, plain in pool.spread("encode", [common | {"prompt": text} for text in prompts], progress, width=1):
            conditioning = wire.to_conditioning(plain)
            # Every prompt has the same references, and one copy of them is enough.
            found[index] = dataclasses.replace(conditioning, references=found.get(0, conditioning).references)
        return [found[index] for index in range(len(prompts))]

    @staticmethod
    def _sample(
        pool: WorkerPool, jobs: Sequence[Job], conditionings: Sequence[Conditioning], split: bool, progress: Progress
    ) -> list[stages.Result]:
        chosen = {kind: dict(pool.spread("choose", [asked], progress))[0] for kind, asked in _largest(jobs).items()}
        tasks = [
            {"job": _plain(job, seed), "conditioning": wire.from_conditioning(read), "split": split}
            | chosen[_kind(job)]
            for job, read in zip(jobs, conditionings, strict=True)
            for seed in job.request.seeds
        ]
        made = dict((pool.split if split else pool.spread)("picture", tasks, progress))
        results, numbers = [], itertools.count()
        for job in jobs:
            parts, described = [made.pop(next(numbers)) for _ in job.request.seeds], chosen[_kind(job)]["kernels"]
            kernels = described and KernelSet(**described)
            pixels, latents = (torch.cat([part[name] for part in parts]) for name in ("pixels", "latents"))
            stats = [Stage(**stage) for part in parts for stage in part["stages"]]
            results.append(dataclasses.replace(stages.finish(job, pixels, latents, kernels), stages=stats))
        return results


def _plain(job: Job, seed: int) -> Plain:
    """One picture of the job, so that a batch takes none of the workers' memory."""
    request = dataclasses.replace(job.request, seed=seed, batch_size=1)
    models = {"transformer": consistency.describe(job.transformer), "vae": consistency.describe(job.vae)}
    return models | {"request": dataclasses.asdict(request)}


def _kind(job: Job) -> Hashable:
    """Jobs of one kind need the same files and the same kernels."""
    return job.transformer, job.vae, job.request.kernels, job.request.attention


def _largest(jobs: Sequence[Job]) -> dict[Hashable, Plain]:
    """One job of each kind, as a worker is asked about it."""
    largest = {_kind(job): job for job in sorted(jobs, key=lambda job: job.tokens)}
    return {kind: {"job": _plain(job, 0), "outline": dataclasses.asdict(job.outline)} for kind, job in largest.items()}


def _unsplittable(obstacle: str) -> KilnError:
    return KilnError(f"This picture cannot be split: {obstacle}. Set the cluster's mode to auto or spread.")


def _obstacle(jobs: Sequence[Job], workers: int) -> str | None:
    """Why that many workers cannot share one of these pictures."""
    for job in jobs:
        heads = job.transformer.config.num_attention_heads
        if not job.fast:
            return "kernels=reference gives diffusers' bytes only on one device"
        if heads < workers:
            return f"the model has {heads} attention heads for {workers} workers"
        if math.prod(side // job.multiple for side in job.canvas) < workers:
            return f"its canvas has fewer tokens than there are workers ({workers})"
    return None

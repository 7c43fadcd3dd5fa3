"""Job to Result. Every door uses an `Executor`, and none asks whether it is this process or a cluster."""

import abc
import itertools
from collections.abc import Iterable, Iterator, Sequence

import torch

from ..engine.conditioning import Conditioning
from ..engine.kernels.kernel_set import KernelSet
from ..engine.progress import Progress
from ..errors import ClusterError, KilnError
from ..loaders.handles import EncoderHandle
from ..memory import compiled_cache
from ..memory.stage_stats import STAGE_STATS
from ..memory.weight_cache import CACHE
from . import forecast, needs, sampling, vae_stages
from .encoding import Encoding, Passage, embed
from .job import Job, Result

# A list is encoded before it is sampled, so that the encoder is read once, in windows that hold about this much.
# The first are shorter, so that a long list gives its first picture soon.
WINDOW_BYTES, WINDOW_JOBS = 500 * 10**6, (16, 64, 256)


class Executor(abc.ABC):
    together = 1  # jobs of a list that are sampled at once

    @abc.abstractmethod
    def check(self, jobs: Sequence[Job], progress: Progress) -> None:
        """Refuse what does not fit, without reading a weight."""

    @abc.abstractmethod
    def embed(self, encoder: EncoderHandle, passage: Passage, progress: Progress, then: Job | None) -> torch.Tensor: ...

    @abc.abstractmethod
    def sample(self, jobs: Sequence[Job], progress: Progress) -> list[Result]:
        """For jobs that are checked and encoded."""

    @abc.abstractmethod
    def close(self) -> None:
        """Free the weights. A later run loads them again."""

    def encode(self, encoding: Encoding, progress: Progress, then: Job | None = None) -> Conditioning:
        """`then` is the job that it is for, if that is known."""
        return encoding.conditioning(lambda passage: self.embed(encoding.encoder, passage, progress, then))

    def run(self, jobs: Sequence[Job], progress: Progress) -> list[Result]:
        """All are checked before any starts, and the first error ends the run."""
        return self.sample(self._prepared(jobs, progress), progress)

    def run_each(self, jobs: Iterable[Job | KilnError], progress: Progress) -> Iterator[Result | KilnError]:
        """For each in turn its result, or the error that it alone suffered. An error among the jobs is passed on."""
        remaining, lengths = iter(jobs), itertools.chain(WINDOW_JOBS, itertools.repeat(WINDOW_JOBS[-1]))
        while window := self._window(itertools.islice(remaining, max(next(lengths), self.together)), progress):
            while window:
                group = [*itertools.takewhile(lambda job: isinstance(job, Job), window[: self.together])]
                yield from self._sample_each(group, progress) if group else window[:1]  # type: ignore[arg-type, misc]
                del window[: len(group) or 1]

    def _prepared(self, jobs: Sequence[Job], progress: Progress) -> list[Job]:
        def encoded(job: Job) -> Job:
            if not isinstance(job.conditioning, Encoding):
                return job
            return job.replace(conditioning=self.encode(job.conditioning, progress, job))

        self.check(jobs, progress)
        return [*map(encoded, jobs)]

    def _window(self, jobs: Iterator[Job | KilnError], progress: Progress) -> list[Job | KilnError]:
        window: list[Job | KilnError] = []
        held = 0
        for job in jobs:
            try:
                window += self._prepared([job], progress) if isinstance(job, Job) else [job]
                held += job.nbytes if isinstance(job, Job) else 0
            except ClusterError:
                raise
            except KilnError as error:
                window.append(error.with_traceback(None))
            if held > WINDOW_BYTES:
                break
        return window

    def _sample_each(self, jobs: Sequence[Job], progress: Progress) -> Sequence[Result | KilnError]:
        try:
            return self.sample(jobs, progress)
        except ClusterError:
            raise
        except KilnError as error:
            if len(jobs) == 1:
                return [error]
        return [outcome for job in jobs for outcome in self._sample_each([job], progress)]  # to find the one at fault


def finish(
    job: Job, pixels: torch.Tensor, latents: torch.Tensor, kernels: KernelSet | None, warnings: Sequence[str]
) -> Result:
    pixels = vae_stages.paste_back(job, pixels)
    described = {"path": job.request.kernels, **(kernels.describe() if kernels else {})}
    facts = {"canvas": list(job.canvas), "tokens": job.tokens, "precision": job.transformer.component.precision}
    stages = STAGE_STATS.close_run({**facts, "kernels": described})
    return Result(job.replace(warnings=(*job.warnings, *warnings)), pixels, latents, described, stages)


class LocalExecutor(Executor):
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def check(self, jobs: Sequence[Job], progress: Progress) -> None:
        for job in jobs:
            needs.check(job, self.device)

    def embed(self, encoder: EncoderHandle, passage: Passage, progress: Progress, then: Job | None) -> torch.Tensor:
        later = [needs.of_sampling(then, None, self.device), needs.of_decoding(then, self.device)] if then else []
        return embed(encoder, passage, self.device, progress, later)

    def sample(self, jobs: Sequence[Job], progress: Progress) -> list[Result]:
        return [self._picture(job, progress) for job in jobs]

    def _picture(self, job: Job, progress: Progress) -> Result:
        device, warnings = self.device, list[str]()
        progress = progress.replacing(warn=warnings.append)
        with CACHE.lock:
            kernels = sampling.kernels_for(job.transformer, job.request, device, progress)
            progress.inform(forecast.describe(job, kernels, device))
            latents = sampling.sample(job, kernels, device, progress)
            pixels = vae_stages.decode(
                job.vae, latents, job.size, needs.of_decoding(job, device), kernels, device, progress
            )
            if kernels and "compiled" in (kernels.pointwise, kernels.vae):
                compiled_cache.save()
            return finish(job, pixels, latents, kernels, warnings)

    def close(self) -> None:
        CACHE.release()

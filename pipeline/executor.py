"""Job to Result. Every door uses an `Executor`, and none asks whether it is this process or a cluster."""

import abc
import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from ..engine.conditioning import Conditioning
from ..engine.progress import Progress
from ..engine.sampling.denoiser import RunnerFactory
from ..engine.vae.tiles import Share
from ..errors import ClusterError, KilnError
from ..loaders.handles import EncoderHandle
from ..memory.placement import Needs
from ..memory.weight_cache import CACHE
from . import forecast, needs, sampling, transformer, vae_stages
from .encoding import Encoding, Passage, embed
from .job import Job, Result

# A list is encoded before it is sampled, so that the encoder is read once, in windows that hold about this much.
WINDOW_BYTES = 500 * 10**6
# The first windows are shorter, so that a long list gives its first picture soon.
WINDOW_JOBS = (16, 64, 256)


class Executor(abc.ABC):
    together = 1  # jobs of a list that are sampled at once

    @abc.abstractmethod
    def check(self, jobs: Sequence[Job], progress: Progress) -> None:
        """Refuses what does not fit, without reading a weight."""

    @abc.abstractmethod
    def embed(self, encoder: EncoderHandle, passage: Passage, progress: Progress) -> torch.Tensor:
        """One pass through the text encoder."""

    @abc.abstractmethod
    def sample(self, jobs: Sequence[Job], progress: Progress) -> list[Result]:
        """For jobs that are checked and encoded."""

    @abc.abstractmethod
    def close(self) -> None:
        """Frees the weights that only it has used. A later run loads them again."""

    def encode(self, encoding: Encoding, progress: Progress) -> Conditioning:
        return encoding.conditioning(lambda passage: self.embed(encoding.encoder, passage, progress))

    def run(self, jobs: Sequence[Job], progress: Progress) -> list[Result]:
        """All are checked before any starts, and the first error ends the run."""
        self.check(jobs, progress)
        return self.sample([self._encoded(job, progress) for job in jobs], progress)

    def run_each(self, jobs: Iterable[Job | KilnError], progress: Progress) -> Iterator[Result | KilnError]:
        """For each in turn its result, or the error that it alone suffered. An error among the jobs is passed on."""
        remaining = iter(jobs)
        for length in itertools.chain(WINDOW_JOBS, itertools.repeat(WINDOW_JOBS[-1])):
            window = self._window(itertools.islice(remaining, max(length, self.together)), progress)
            if not window:
                return
            while window:
                yield from self._next_outcomes(window, progress)

    def _encoded(self, job: Job, progress: Progress) -> Job:
        if not isinstance(job.conditioning, Encoding):
            return job
        return job.replace(conditioning=self.encode(job.conditioning, progress))

    def _window(self, jobs: Iterator[Job | KilnError], progress: Progress) -> collections.deque[Job | KilnError]:
        """As many of them as a window holds, checked and encoded."""
        window: collections.deque[Job | KilnError] = collections.deque()
        held = 0
        for job in jobs:
            if isinstance(job, KilnError):
                window.append(job)
                continue
            try:
                self.check([job], progress)
                window.append(self._encoded(job, progress))
                held += job.nbytes
            except ClusterError:
                raise
            except KilnError as error:
                window.append(error.with_traceback(None))
            if held > WINDOW_BYTES:
                break
        return window

    def _next_outcomes(
        self, window: collections.deque[Job | KilnError], progress: Progress
    ) -> Sequence[Result | KilnError]:
        """Takes an error, or the jobs that are sampled together, off the window's front."""
        first = window.popleft()
        if isinstance(first, KilnError):
            return [first]
        group = [first]
        while window and len(group) < self.together and isinstance(window[0], Job):
            group.append(window[0])
            window.popleft()
        return self._sample_each(group, progress)

    def _sample_each(self, jobs: Sequence[Job], progress: Progress) -> Sequence[Result | KilnError]:
        try:
            return self.sample(jobs, progress)
        except ClusterError:
            raise
        except KilnError as error:
            if len(jobs) == 1:
                return [error]
        # One by one, to find the one at fault.
        return [outcome for job in jobs for outcome in self._sample_each([job], progress)]


@dataclass(frozen=True)
class Sharing:
    """How the workers of a cluster divide one picture's blocks and tiles."""

    runner: RunnerFactory
    share: Share


def run_job(
    job: Job,
    device: torch.device,
    progress: Progress,
    forced: Mapping[str, str] | None = None,
    sharing: Sharing | None = None,
) -> Result:
    """Samples and decodes an encoded job on this device. `forced` names the kernels that another worker chose."""
    warnings = list(job.warnings)
    progress = progress.replacing(warn=warnings.append)
    kernels = transformer.kernels_for(job.workload, device, progress, forced)
    if not sharing:
        progress.inform(forecast.describe(job, kernels, device))
    sampled = sampling.sample(job, device, progress, sharing.runner if sharing else None, forced)
    stage = needs.of_decoding(job, device)
    share = sharing.share if sharing else None
    decoded = vae_stages.decode(job.vae, sampled.latents, job.size, stage, kernels, device, progress, share)
    if job.start:
        job.start.restore(decoded.pixels, changed=bool(job.schedule.steps))
    return Result(
        job.replace(warnings=tuple(warnings)),
        decoded.pixels,
        sampled.latents,
        transformer.describe_kernels(kernels),
        [*sampled.stages, *decoded.stages],
    )


class LocalExecutor(Executor):
    def __init__(self, device: torch.device) -> None:
        self.device = device
        # Of the job that was checked last. Its weights are read while the encoder's are, if both fit.
        self._upcoming: list[Needs] = []

    def check(self, jobs: Sequence[Job], progress: Progress) -> None:
        self._upcoming = []
        for job in jobs:
            needs.check(job, self.device)
        for job in jobs[:1]:
            CACHE.add_user(self, job.components)
            decoding = needs.of_vae(job.vae, "decoder", job.canvas, job.fast, self.device)
            self._upcoming = [needs.of_workload(job.workload, None, self.device), decoding]

    def embed(self, encoder: EncoderHandle, passage: Passage, progress: Progress) -> torch.Tensor:
        CACHE.add_user(self, [encoder.component])
        return embed(encoder, passage, self.device, progress, self._upcoming)

    def sample(self, jobs: Sequence[Job], progress: Progress) -> list[Result]:
        self._upcoming = []
        results = []
        for job in jobs:
            CACHE.add_user(self, job.components)
            results.append(run_job(job, self.device, progress))
        return results

    def close(self) -> None:
        CACHE.remove_user(self)

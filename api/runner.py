"""Orders become pictures in this process, or on a cluster. The class, `generate` and `serve` all work through this."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image

from ..cluster.options import ClusterError
from ..engine.conditioning import Conditioning
from ..engine.pictures import masks
from ..engine.pictures.references import Picture, to_images
from ..engine.progress import Progress
from ..errors import KilnError
from ..memory.weight_cache import CACHE
from ..pipeline.request import Request
from .graph import MASK_MARGIN
from .models import Models, locate
from .order import Order

if TYPE_CHECKING:
    from ..pipeline.encoding import Encoding
    from ..pipeline.stages import Result

# A list is encoded before it is sampled, so that the encoder is read once, in stretches that hold about this much.
STRETCH_BYTES, STRETCH_ORDERS = 500 * 10**6, 256


def find_device(name: str | torch.device | None) -> torch.device:
    name = name or ("cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu")
    try:
        if torch.device(name).type not in ("cuda", "mps", "cpu"):
            raise RuntimeError("it is not supported")
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, TypeError) as error:
        reason = str(error).splitlines()[0]
        raise KilnError(f"The device {name!r} cannot be used ({reason}). Choose cuda, cuda:N, mps or cpu.") from error


@dataclass
class Made:
    """What an order gave: its pictures, or the error that it alone suffered."""

    images: list[Image.Image] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)  # by stage
    error: KilnError | None = None


class _Collecting(Progress):
    def __init__(self, progress: Progress, warnings: list[str]) -> None:
        self.progress, self.warnings = progress, warnings

    def update(self, stage: str, done: int, total: int) -> None:
        self.progress.update(stage, done, total)

    def inform(self, text: str) -> None:
        self.progress.inform(text)

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)


@dataclass
class _Work:
    pictures: list[Picture]
    crop: masks.Crop | None
    request: Request
    conditioning: Conditioning | None = None

    @property
    def nbytes(self) -> int:
        tensors = [self.crop.source, self.crop.mask] if self.crop else []
        if self.conditioning:
            tensors += [segment.embeddings for segment in self.conditioning.segments]
            tensors += [reference.pixels for reference in self.conditioning.references]
        return sum(tensor.nbytes for tensor in tensors)

    def images(self, pixels: torch.Tensor) -> list[Image.Image]:
        if self.crop is None:
            return [Image.fromarray(picture.numpy()) for picture in pixels]
        stitched = (masks.stitch(picture[None].float().div_(255), self.crop)[0] for picture in pixels)
        # Rounded down, as ComfyUI's Save Image does, so that a soft mask gives the graph's bytes.
        return [Image.fromarray(picture.mul_(255).clamp_(0, 255).byte().numpy()) for picture in stitched]


def _seconds(result: "Result") -> dict[str, float]:
    seconds: dict[str, float] = {}
    for stage in result.stages:
        seconds[stage.name] = seconds.get(stage.name, 0) + stage.seconds
    return seconds


def _floats(image: Image.Image) -> torch.Tensor:
    return torch.from_numpy(np.array(image))[None].float().div_(255)


def _read(order: Order, progress: Progress) -> _Work:
    decoded, crop = order.decoded(progress.warn), None
    images = list(decoded.pictures)
    if decoded.mask is not None:
        crop = masks.crop(_floats(images[0]), 1 - _floats(decoded.mask.getchannel("A")), MASK_MARGIN)
        images[0] = to_images(crop.image, "Picture 1")[0]
    return _Work([Picture(image) for image in images], crop, decoded.request)


class Runner:
    def __init__(
        self,
        models: Models,
        device: str | torch.device | None = None,
        workers: int | None = None,
        cluster: str | None = None,
        cluster_mode: str = "auto",
    ) -> None:
        if device is not None and (workers is not None or cluster is not None):
            raise KilnError(
                "Workers take the GPUs that Ray gives them. Leave out device; CUDA_VISIBLE_DEVICES limits them."
            )
        self.device = find_device(device)
        self.encoder, self.transformer, self.vae = models.open(locate, Progress().warn)
        self.models = models.by_name(locate)
        self._group: Any = None
        if workers is not None or cluster is not None:
            from ..cluster.group import Group

            self._group = Group(workers, cluster, cluster_mode)
        elif cluster_mode != "auto":
            raise KilnError(f"cluster_mode is {cluster_mode!r}, but there is no cluster. Give workers or cluster too.")

    def _checked(self, order: Order, work: _Work, progress: Progress) -> "Encoding":
        from ..pipeline.encoding import Encoding
        from ..pipeline.job import Job

        encoding = Encoding(self.encoder, order.prompt, work.pictures, order.soft_start, progress)
        if self._group is None:  # workers have budgets of their own
            Job(self.transformer, self.vae, encoding.outline, work.request, self.device).check()
        return encoding

    def check(self, orders: Sequence[Order]) -> None:
        """Refuses what can be refused without reading a weight. The orders differ only in their prompts."""
        quiet = _Collecting(Progress(), [])
        work = _read(orders[0], quiet)
        for order in orders:
            self._checked(order, work, quiet)

    def run(self, orders: Iterable[Order], progress: Progress) -> Iterator[Made]:
        """One result for each order, in order, as soon as it is there."""
        if self._group is not None:
            yield from self._run_on_cluster(orders, progress)
            return
        waiting: list[tuple[Made, _Work | None]] = []
        for order in orders:
            waiting.append(self._encode(order, progress))
            if len(waiting) >= STRETCH_ORDERS or sum(work.nbytes for _, work in waiting if work) > STRETCH_BYTES:
                while waiting:
                    yield self._sample(*waiting.pop(0), progress)
        while waiting:
            yield self._sample(*waiting.pop(0), progress)

    def _encode(self, order: Order, progress: Progress) -> tuple[Made, _Work | None]:
        made = Made()
        progress = _Collecting(progress, made.warnings)
        try:
            work = _read(order, progress)
            conditioning = self._checked(order, work, progress)(self.device)
        except KilnError as error:
            made.error = error
            return made, None
        return made, replace(work, pictures=[], conditioning=conditioning)

    def _sample(self, made: Made, work: _Work | None, progress: Progress) -> Made:
        from ..pipeline.stages import generate

        if work is None or work.conditioning is None:
            return made
        try:
            progress = _Collecting(progress, made.warnings)
            result = generate(self.transformer, self.vae, work.conditioning, work.request, self.device, progress)
            made.images, made.seconds = work.images(result.pixels), _seconds(result)
        except KilnError as error:
            made.error = error
        return made

    def _run_on_cluster(self, orders: Iterable[Order], progress: Progress) -> Iterator[Made]:
        """Orders that differ only in prompt and seed go together, so that the workers can share them out."""

        def rest(order: Order) -> tuple[object, ...]:
            return replace(order.request, seed=0), order.images, order.mask, order.soft_start

        for _, run in itertools.groupby(orders, rest):
            while alike := list(itertools.islice(run, 16)):
                yield from self._share(alike, progress)

    def _share(self, orders: Sequence[Order], progress: Progress) -> list[Made]:
        reading, running = _Collecting(progress, []), _Collecting(progress, [])
        try:
            work = _read(orders[0], reading)
            each = [_Collecting(progress, [*reading.warnings]) for _ in orders]
            lines = [
                (order.prompt, self._checked(order, work, own).outline, replace(work.request, seed=order.request.seed))
                for order, own in zip(orders, each, strict=True)
            ]
            models = self.encoder, self.transformer, self.vae
            results = self._group.generate(*models, lines, work.pictures, orders[0].soft_start, running)
            return [
                Made(work.images(result.pixels), own.warnings + running.warnings, _seconds(result))
                for result, own in zip(results, each, strict=True)
            ]
        except ClusterError:
            raise
        except KilnError as error:
            if len(orders) == 1:
                return [Made(error=error)]
        return [made for order in orders for made in self._share([order], progress)]  # to find the one at fault

    def close(self) -> None:
        group, self._group = self._group, None
        try:
            if group is not None:
                group.close()
        finally:
            CACHE.release()

"""The Python class."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import torch
from PIL import Image

from ..engine.progress import Progress
from ..errors import KilnError, unwrap
from ..memory.weight_cache import CACHE
from ..pipeline.pictures.images import Source
from ..pipeline.pictures.outputs import LabelledImage
from ..pipeline.request import Request, random_seed
from .graph import by_file_name, texts
from .models import Models
from .runner import Runner

Name = str | os.PathLike[str]
_DEFAULT = Request()


class Kiln:
    """The nodes' engine, budget and cache, without ComfyUI. Making one checks the files; weights are read on use.

    `model`, `encoder`, `vae` and each LoRA are paths or the names that the loader nodes list. `loras` holds names,
    (name, strength) or (name, strength, qkv_order). `workers` and `cluster`, a Ray address,
    spread the work over several GPUs.
    """

    def __init__(
        self,
        model: Name | None = None,
        *,
        encoder: Name | None = None,
        vae: Name | None = None,
        precision: str | None = None,
        encoder_precision: str | None = None,
        loras: list[Name | tuple[Name, float] | tuple[Name, float, str]] | Mapping[Name, float] | None = None,
        upscaler: Name | None = None,
        device: str | torch.device | None = None,
        workers: int | None = None,
        cluster: str | None = None,
        cluster_mode: str = "auto",
    ) -> None:
        models = Models.choose(
            model=model,
            encoder=encoder,
            vae=vae,
            precision=precision,
            encoder_precision=encoder_precision,
            loras=loras,
            upscaler=upscaler,
        )
        self._runner: Runner | None = Runner(models, device, workers, cluster, cluster_mode)
        self._lock = threading.RLock()

    def generate(
        self,
        prompt: str | Iterable[str],
        *,
        seed: int | None = None,
        width: int | None = None,
        height: int | None = None,
        batch_size: int = 1,
        min_canvas: int = _DEFAULT.min_canvas,
        kernels: str = _DEFAULT.kernels,
        attention: str = _DEFAULT.attention,
        images: Source | list[Source] | tuple[Source, ...] | None = None,
        mask: Source | None = None,
        soft_start: bool = False,
        progress: Callable[[str, int, int], object] | None = None,
        **settings: Any,
    ) -> list[Image.Image]:
        """`batch_size` pictures for each prompt, from the seeds `seed`, `seed + 1`, ... Each has `info["seed"]`,
        and its `save` writes how it was made into the file.

        The size defaults to that of `start`, or of the first of `images`, or to 2048x2048. `mask` is transparent where
        that picture may change. `settings` are `start`, `denoise`, `steps`, `draft_steps`, `method`, `spacing` and
        `sigmas`. `progress(stage, done, total)` is called as the work goes on, and may raise to cancel it.
        """
        prompts = list(prompt) if isinstance(prompt, Iterable) and not isinstance(prompt, str | bytes) else [prompt]
        sources = tuple(images) if isinstance(images, list | tuple) else () if images is None else (images,)
        sides = {name: side for name, side in (("width", width), ("height", height)) if side is not None}
        settings |= sides | {"seed": random_seed() if seed is None or seed == -1 else seed, "batch_size": batch_size}
        settings |= {"min_canvas": min_canvas, "kernels": kernels, "attention": attention, "soft_start": soft_start}
        requests = [Request(prompt=text, images=sources, mask=mask, **settings) for text in prompts]
        reporter = Progress().replacing(update=progress) if progress else Progress()
        pictures: list[Image.Image] = []
        with self._lock:
            if self._runner is None:
                raise KilnError("This Kiln is closed. Make a new one.")
            for job in self._runner.plan(requests if len(requests) > 1 else ()):
                self._runner.executor.check([unwrap(job)], reporter)
            for request, result in zip(requests, map(unwrap, self._runner.run(requests, reporter)), strict=True):
                for warning in result.warnings:
                    reporter.warn(warning)
                for picture, record in zip(result.images, result.provenance, strict=True):
                    info = texts(self._runner.models, by_file_name(request.single(record["seed"])), record)
                    pictures.append(LabelledImage.of(picture, info | {"seed": record["seed"]}))
        return pictures

    def close(self) -> None:
        """Frees every weight in this process, and stops the workers."""
        with self._lock:
            runner, self._runner = self._runner, None
            if runner:
                runner.close()
                CACHE.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

"""The Python class."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Self

import torch
from PIL import Image

from ..engine.progress import Progress
from ..errors import KilnError
from ..pipeline.request import Request, random_seed
from .images import Source
from .models import Models
from .order import Order, sides
from .runner import Runner

Name = str | os.PathLike[str]


class _Callback(Progress):
    def __init__(self, call: Callable[[str, int, int], object]) -> None:
        self._call = call

    def update(self, stage: str, done: int, total: int) -> None:
        self._call(stage, done, total)


class Kiln:
    """The nodes' engine, budget and cache, without ComfyUI. Making one checks the files; weights are read on use.

    `model`, `encoder`, `vae` and each LoRA are paths or the names that the loader nodes list. `loras` holds names or
    (name, strength) pairs. `workers` and `cluster`, a Ray address, spread the work over several GPUs.
    """

    def __init__(
        self,
        model: Name | None = None,
        *,
        encoder: Name | None = None,
        vae: Name | None = None,
        precision: str | None = None,
        encoder_precision: str | None = None,
        loras: list[Name | tuple[Name, float]] | Mapping[Name, float] | None = None,
        device: str | torch.device | None = None,
        workers: int | None = None,
        cluster: str | None = None,
        cluster_mode: str = "auto",
    ) -> None:
        models = Models.choose(
            model=model, encoder=encoder, vae=vae, precision=precision, encoder_precision=encoder_precision, loras=loras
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
        min_canvas: int = Request.min_canvas,
        kernels: str = Request.kernels,
        attention: str = Request.attention,
        images: Source | list[Source] | tuple[Source, ...] | None = None,
        mask: Source | None = None,
        soft_start: bool = False,
        progress: Callable[[str, int, int], object] | None = None,
    ) -> list[Image.Image]:
        """`batch_size` pictures for each prompt, from the seeds `seed`, `seed + 1`, ... Each has `info["seed"]`.

        The size defaults to that of the first of `images`, or to 2048x2048. `mask` is transparent where the first
        picture may change. `progress(stage, done, total)` is called as the work goes on, and may raise to cancel it.
        """
        prompts = list(prompt) if isinstance(prompt, Iterable) and not isinstance(prompt, str | bytes) else [prompt]
        sources = tuple(images) if isinstance(images, list | tuple) else () if images is None else (images,)
        seed = random_seed() if seed is None else seed
        request = Request(*sides(width, height, bool(sources)), seed, batch_size, min_canvas, kernels, attention)
        orders = [Order(text, request, sources, mask, soft_start) for text in prompts]  # type: ignore[arg-type]
        reporter = _Callback(progress) if progress else Progress()
        pictures = []
        with self._lock:
            if self._runner is None:
                raise KilnError("This Kiln is closed. Make a new one.")
            if len(orders) > 1:
                self._runner.check(orders)
            for made in self._runner.run(orders, reporter):
                if made.error:
                    raise made.error
                for warning in made.warnings:
                    reporter.warn(warning)
                for picture, used in zip(made.images, request.seeds, strict=True):
                    picture.info["seed"] = used
                    pictures.append(picture)
        return pictures

    def close(self) -> None:
        """Frees every weight in this process, and stops the workers."""
        with self._lock:
            runner, self._runner = self._runner, None
            if runner:
                runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

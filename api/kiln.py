"""The Python class."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Self

import torch
from PIL import Image

from ..engine.progress import Progress
from ..errors import KilnError, unwrap
from ..loaders.comfyui import locate
from ..pipeline import record as records
from ..pipeline.number_lists import read_sigmas
from ..pipeline.pictures.images import Source
from ..pipeline.pictures.outputs import LabelledImage
from ..pipeline.request import Request, random_seed
from . import fields, identities
from .labels import labels, paths_from
from .models import Models
from .runner import Runner

if TYPE_CHECKING:
    from ..pipeline.planning import Made

Name = str | os.PathLike[str]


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
        self._names = models.by_name(locate)
        self._identities = identities.of_models(models, locate)
        self._lora_paths = {role: path.absolute() for role, path in identities.lora_paths(models.loras).items()}
        self._lock = threading.RLock()

    def generate(
        self,
        prompt: str | Iterable[str],
        *,
        images: Source | list[Source] | tuple[Source, ...] | None = None,
        start: Source | None = None,
        mask: Source | None = None,
        progress: Callable[[str, int, int], object] | None = None,
        **settings: object,
    ) -> list[Image.Image]:
        """`batch_size` pictures for each prompt, from the seeds `seed`, `seed + 1`, ... Each has `info["seed"]`,
        and its `save` writes how it was made into the file.

        `settings` are those of docs/settings.md, such as `width`, `seed` and `steps`; None is the same as absent. The
        size defaults to that of `start`, or of the first of `images`, or to 2048x2048. `mask` is transparent where
        that picture may change. `progress(stage, done, total)` is called as the work goes on, and may raise to cancel.
        """
        given = fields.without_guidance(fields.present(settings))
        if "sigmas" in given:
            given["sigmas"] = read_sigmas(given["sigmas"])  # once, since a generator would serve only one prompt
        fields.check_steps_or_sigmas(given)
        given.setdefault("seed", random_seed())
        given |= {"images": _images(images), "start": start, "mask": mask}
        requests = [Request(prompt=text, **given) for text in _prompts(prompt)]
        if not requests:
            return []
        files = self._identities | identities.of_pictures(requests[0])
        reporter = Progress().replacing(update=progress) if progress else Progress()
        made_images = []
        with self._lock:
            if self._runner is None:
                raise KilnError("This Kiln is closed. Make a new one.")
            if len(requests) > 1:  # so that a bad prompt at the end does not cost the pictures before it
                self._runner.check(requests, reporter)
            for request, outcome in zip(requests, self._runner.make(requests, reporter), strict=True):
                made = unwrap(outcome)
                for warning in made.warnings:
                    reporter.warn(warning)
                made_images += self._labelled(request, made, files)
        return made_images

    def _labelled(self, request: Request, made: "Made", files: Mapping[str, str]) -> list[Image.Image]:
        # Where they will be saved is not known, so the paths start from the current folder.
        paths = paths_from(Path(), self._lora_paths | identities.picture_paths(request))
        notes = {"paths": paths} if paths else {}
        labelled: list[Image.Image] = []
        for index, record in enumerate(records.of_result(made.results[0])):
            info: dict[str, object] = {"seed": record["seed"]}
            info |= labels(self._names, request, record | notes, files, made.size)
            if found := made.found_mask(index):
                info["mask"] = Image.fromarray(found.srgb()).convert("L")
            labelled.append(LabelledImage.of(made.picture(index), info))
        return labelled

    def close(self) -> None:
        """Frees the weights that no other Kiln uses, and stops the workers."""
        with self._lock:
            if self._runner:
                self._runner.close()
            self._runner = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _prompts(prompt: object) -> list[object]:
    if isinstance(prompt, Iterable) and not isinstance(prompt, str | bytes):
        return list(prompt)
    return [prompt]


def _images(images: object) -> tuple[object, ...]:
    if images is None:
        return ()
    return tuple(images) if isinstance(images, list | tuple) else (images,)

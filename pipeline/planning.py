"""A request becomes jobs, one for each cut-out, and their results become its pictures. No weight is read."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from PIL import Image

from ..engine.pictures.changes import describe_change, keep_unchanged
from ..engine.pictures.cutouts import Box, CutOut, cut_outs
from ..engine.pictures.references import Picture
from ..engine.pictures.sizes import fits_canvas
from ..engine.pictures.start import Start
from ..engine.pictures.stitching import Seam, paste
from ..engine.size import Size
from ..loaders.handles import Handles
from .encoding import Encoding
from .inpainting import cropped_note
from .job import Job, Result
from .pictures.inputs import idle_controls, read_inputs, retouches
from .pictures.metadata import Metadata
from .pictures.photo import Patch, Photo
from .request import Request


@dataclass(frozen=True, eq=False)
class Made:
    """What a request gave. Its pictures are put together only when they are asked for, since each may be large."""

    results: Sequence[Result]  # one for each cut-out
    metadata: Metadata | None  # of the picture that was edited
    photo: Photo | None = None  # that the patches go into
    patches: Sequence[Sequence[Patch]] = ()  # for each picture of the batch
    found: Sequence[torch.Tensor] = ()  # keep_unchanged's mask for each
    notes: Sequence[str] = ()

    @property
    def size(self) -> Size:
        return self.photo.size if self.photo else self.results[0].job.size

    def picture(self, index: int) -> Photo:
        if self.photo:
            return self.photo.retouched(self.patches[index])
        return Photo.of(self.results[0].pixels[index], self.metadata)

    def found_mask(self, index: int) -> Photo | None:
        """White where `keep_unchanged` took the edit."""
        return Photo.of(self.found[index]) if self.found else None

    @property
    def warnings(self) -> list[str]:
        """Each once."""
        texts = [text for result in self.results for text in result.warnings]
        return list(dict.fromkeys([*texts, *self.notes]))

    @property
    def seconds(self) -> dict[str, float]:
        """By stage."""
        seconds: Counter[str] = Counter()
        for result in self.results:
            seconds.update(result.seconds)
        return dict(seconds)


@dataclass(frozen=True, eq=False)
class Frame:
    """What the results of a request's jobs are put into."""

    metadata: Metadata | None = None  # of the picture that is edited
    photo: Photo | None = None  # if the result is to be this photo, retouched
    cuts: Sequence[CutOut] = ()  # one for each job, if there is a mask

    @property
    def job_count(self) -> int:
        return max(1, len(self.cuts))

    @property
    def nbytes(self) -> int:
        if self.photo is None:
            return 0
        return self.photo.pixels.nbytes + sum(cut.mask.nbytes for cut in self.cuts)

    def join(self, results: Sequence[Result]) -> Made:
        """From the results of the jobs, in their order."""
        if self.photo is None:
            return Made(results, self.metadata)
        job = results[0].job
        request = job.request
        if request.keep_unchanged:
            return self._with_found_masks(self.photo, results[0], request)
        seam = Seam(request.feather, request.match_colour, blend=job.start is None)
        patches = []
        for index in range(request.batch_size):
            edits = [result.pixels[index] for result in results]
            patches.append([_patch(self.photo, cut, edit, seam) for cut, edit in zip(self.cuts, edits, strict=True)])
        return Made(results, self.metadata, self.photo, patches, notes=_obstacles(self.photo, patches))

    def _with_found_masks(self, photo: Photo, result: Result, request: Request) -> Made:
        before = torch.from_numpy(photo.srgb())
        found = []
        patches = []
        for edit in result.pixels:
            picture = before.clone()
            found.append(keep_unchanged(picture, edit, request.grow, Seam(request.feather, request.match_colour)))
            patches.append([Patch(Box.whole(photo.size), picture.numpy())])
        notes = [*map(describe_change, found), *_obstacles(photo, patches)]
        return Made([result], self.metadata, photo, patches, found, notes)


class Plan(NamedTuple):
    """In two parts, so that a long list can let go of each job's full-size pictures once they are encoded."""

    jobs: list[Job]
    frame: Frame


def _patch(photo: Photo, cut: CutOut, edit: torch.Tensor, seam: Seam) -> Patch:
    pixels = photo.srgb(cut.box)
    paste(torch.from_numpy(pixels), edit, cut, seam)
    return Patch(cut.box, pixels)


def _obstacles(photo: Photo, batch: Sequence[Sequence[Patch]]) -> list[str]:
    return [obstacle for patches in batch if (obstacle := photo.obstacle(patches))]


@dataclass(frozen=True, eq=False)
class _View:
    """What the model sees for one job."""

    images: list[Image.Image]
    start: Start | None


@dataclass(frozen=True, eq=False)
class _Scene:
    """All that follows from a request's pictures, whatever its prompt and its seed."""

    views: list[_View]
    frame: Frame
    warnings: list[str]

    @classmethod
    def of(cls, request: Request) -> "_Scene":
        warnings: list[str] = []
        inputs = read_inputs(request, warnings.append)
        photo = inputs.photo
        if photo is None:
            return cls([_View([], None)], Frame(), warnings)
        has_start = request.start is not None

        def view(cut: CutOut | None) -> _View:
            pixels = photo.srgb(cut.box if cut else None)
            if not has_start:
                return _View([Image.fromarray(pixels), *inputs.references], None)
            start = Start(torch.from_numpy(pixels)[None], mask=cut.mask[None] if cut else None)
            return _View(inputs.references, start)

        if inputs.mask is None:
            return cls([view(None)], Frame(photo.metadata, photo if request.keep_unchanged else None), warnings)
        # An inpainting is composed with all that the canvas can hold.
        whole_frame = has_start and fits_canvas(photo.size)
        cuts = cut_outs(inputs.mask, request.margin, request.grow, whole_frame)
        if has_start and not whole_frame:
            warnings.append(cropped_note(photo.size, [cut.box for cut in cuts]))
        return cls([view(cut) for cut in cuts], Frame(photo.metadata, photo, cuts), warnings)


class Planner:
    """For one run. Consecutive requests with the same pictures share their reading."""

    def __init__(self) -> None:
        self._key: object = None
        self._scene: _Scene | None = None

    def plan(self, models: Handles, request: Request) -> Plan:
        scene = self._scene_of(request)
        for cut in scene.frame.cuts:
            Seam(request.feather, request.match_colour).check(cut)
        # A retouch's jobs follow their cut-outs, and its result is as large as the photo.
        size = Size(0, 0) if retouches(request) else Size(request.width, request.height)
        settings = Request(**request.given | size._asdict())
        jobs = []
        for view in scene.views:
            pictures = [Picture(image, edge) for image, edge in zip(view.images, request.short_edges, strict=True)]
            encoding = Encoding(models.encoder, request.prompt, pictures, request.soft_start, request.prompt_weights)
            warnings = (*models.warnings, *scene.warnings, *idle_controls(request), *encoding.warnings)
            job = Job(
                models.transformer,
                models.vae,
                encoding,
                settings,
                warnings=warnings,
                start=view.start,
                upscaler=models.upscaler,
            )
            jobs.append(job)
        return Plan(jobs, scene.frame)

    def _scene_of(self, request: Request) -> _Scene:
        names = "width", "height", "tile_size", "margin", "grow", "keep_unchanged"
        key = request.sources, [getattr(request, name) for name in names]
        if self._scene is None or key != self._key:
            self._scene = None  # so that two photos are not held at once
            self._scene = _Scene.of(request)
            self._key = key
        return self._scene

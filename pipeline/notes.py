"""What the user should know about a job, although it runs."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..engine.kernels.attention import SPARSE_ROWS
from ..engine.size import Size
from ..loaders.find import MINIATURE, MINIATURE_SIDE
from . import canvases

if TYPE_CHECKING:
    from .job import Job

SMALL_REFERENCE = 512  # the short edge that others report as enough for props and styles


def notes_on(job: "Job") -> list[str]:
    return [*job.plan.notes, *_on_the_canvas(job), *_on_the_start(job), *_on_the_steps(job), *_on_references(job)]


def _on_the_canvas(job: "Job") -> Iterator[str]:
    tile = job.tiling.tile.times(job.vae.ratio)
    if job.transformer.location.name == MINIATURE and max(tile) > 2 * MINIATURE_SIDE:
        yield (
            f"The miniature draws at {MINIATURE_SIDE}x{MINIATURE_SIDE}, and gives a blur on this canvas. Set width "
            f"and height to {MINIATURE_SIDE}, and min_canvas to 32."
        )
    if canvases.is_reduced(job.size, job.canvas):
        remedy = "" if job.request.keep_unchanged else " A mask or keep_unchanged keeps the rest of it sharp."
        yield (
            f"The picture is {job.size}, above {canvases.FOLLOWED_MEGAPIXELS} MP, so it was edited at {job.canvas} "
            f"and enlarged again. A typed size is made as it is.{remedy}"
        )
    if canvases.megapixels(tile) > canvases.INTENDED_MEGAPIXELS:
        yield (
            f"The canvas has {canvases.megapixels(tile):.1f} MP, and the model is made for up to "
            f"{canvases.INTENDED_MEGAPIXELS}. Beyond that, time grows with the square of the area. Refining a "
            "smaller picture with tile_size grows only with the area."
        )


def _on_the_start(job: "Job") -> Iterator[str]:
    if not job.start:
        return
    start = job.start.size(job.vae.ratio)
    skew = abs(math.log(start.width * job.canvas.height / (start.height * job.canvas.width)))
    if skew > job.multiple / min(job.canvas):
        yield f"start is {start}, and was stretched to {job.size}. A width and height of 0 follow it."
    if job.start.mask is None and job.schedule.sigmas[0] == 1:
        yield "At denoise 1 with no mask, start gives only its size. Lower denoise to keep some of it."


def _on_the_steps(job: "Job") -> Iterator[str]:
    last = job.schedule.sigmas[-1]
    if last:
        yield f"sigmas end at {last:.3g}, so the picture still holds noise. End them at 0 to finish it."
    if job.request.attention == "sol" and job.tokens < SPARSE_ROWS:
        yield f"attention=sol starts at {SPARSE_ROWS:,} tokens. This has {job.tokens:,}, so it was exact."


def _on_references(job: "Job") -> Iterator[str]:
    """When they are most of the tokens, what smaller ones would save."""
    references = job.outline.references
    if 2 * job.reference_tokens <= job.tokens or len(references) < 2:
        return
    # A lone picture is what is being edited, and so is the first of several.
    smaller = (references[0], *map(_shrunk, references[1:]))
    saved = 1 - job.with_references(smaller).operations / job.operations if job.operations else 0
    if saved >= 0.1:
        example = ",".join(["0", *[str(SMALL_REFERENCE)] * (len(references) - 1)])
        yield (
            f"The pictures are {job.reference_tokens / job.tokens:.0%} of this edit's tokens. With all but the first "
            f"at {SMALL_REFERENCE} pixels, sampling would be {saved:.0%} less work, and small details may change: "
            f"set reference_size to {example}, or use H3 Kiln Reference."
        )


def _shrunk(size: Size) -> Size:
    scale = min(SMALL_REFERENCE / min(size), 1)
    return Size(round(size.width * scale), round(size.height * scale))

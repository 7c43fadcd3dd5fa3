"""The Sampler's masked start. One that is beyond a canvas is sampled only around its mask."""

from collections.abc import Sequence

import torch

from ..engine.pictures.cutouts import Box, CutOut, boxes_around
from ..engine.pictures.references import to_floats
from ..engine.pictures.sizes import fits_canvas
from ..engine.pictures.stitching import Seam, paste
from ..engine.size import Size
from .job import Job, Result


def cropped_note(size: Size, boxes: Sequence[Box]) -> str:
    places = "; ".join(map(str, boxes))
    return f"start is {size}, which is beyond a canvas, so only the surroundings of its mask were sampled: {places}."


class Inpainting:
    """`jobs` are those to run in place of `job`, and `image` joins their results. Any job may pass through here."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._boxes = [Box.whole(job.size)]
        self.jobs = [job]
        start = job.start
        if start is None or start.pixels is None or start.mask is None:
            return
        if job.size != Size.of_pixels(start.pixels) or fits_canvas(job.size):
            return
        self._boxes = boxes_around(start.mask.amax(0), job.request.margin)
        request = job.request.replace(width=0, height=0)
        warnings = (*job.warnings, cropped_note(job.size, self._boxes))
        self.jobs = [job.replace(start=start.within(box), request=request, warnings=warnings) for box in self._boxes]

    def image(self, results: Sequence[Result], given: object) -> torch.Tensor:
        """The IMAGE. What was not to change keeps even the values of `given`, the start, that 8 bits cannot hold."""
        job = self._job
        start = job.start
        if start is None or start.pixels is None or Size.of_pixels(start.pixels) != job.size:
            return to_floats(results[0].pixels)
        if start.mask is None and job.schedule.steps:
            return to_floats(results[0].pixels)
        if not isinstance(given, torch.Tensor) or given.shape[:3] != start.pixels.shape[:3] or given.shape[-1] < 3:
            given = start.pixels
        image = torch.empty(job.request.batch_size, *job.size.shape, 3).copy_(to_floats(given[..., :3].cpu()))
        if start.mask is None or not job.schedule.steps:
            return image
        for box, result in zip(self._boxes, results, strict=True):
            for index, picture in enumerate(image):
                cut = CutOut(box, start.mask[index % len(start.mask)][box.index], job.size)
                paste(picture[box.index], result.pixels[index], cut, Seam(blend=False))
        return image

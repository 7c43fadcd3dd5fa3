"""A request as a ComfyUI graph: to queue, and to keep in the picture that it gave."""

from typing import NamedTuple, TypedDict

import numpy as np

from ..engine.conditioning import BOTH
from ..engine.pictures.sizes import fits_canvas
from ..engine.size import Size
from ..pipeline.pictures.inputs import MASK_CONTROLS, retouches
from ..pipeline.request import Request
from .models import Models

SAMPLER_SETTINGS = ("width", "height", "seed", "batch_size", "min_canvas", "kernels", "attention")
SCHEDULE_SETTINGS = ("steps", "draft_steps", "method", "spacing", "nvfp4_steps", "tile_size")
Link = list[str | int]  # a node's id, and the number of its output


class GraphNode(TypedDict):
    class_type: str
    inputs: dict[str, object]


class _Edited(NamedTuple):
    """The picture that the result is an edit of."""

    image: Link
    mask: Link
    photo: Link


def graph(
    models: Models, request: Request, prefix: str = "h3-kiln", size: Size | None = None, format: str = "png"
) -> dict[str, GraphNode]:
    """The request's pictures are the names that Load Photo knows them by. `size` is the finished picture's."""
    builder = _Builder(models, request, size)
    builder.add("save", "H3KilnSave", **builder.result(), filename_prefix=prefix, format=format)
    return builder.nodes


class _Builder:
    def __init__(self, models: Models, request: Request, size: Size | None) -> None:
        self.models = models
        self.request = request
        self.size = size
        # Words for ids, so that a queued graph's progress is not drawn on the open canvas's numbered nodes.
        self.nodes: dict[str, GraphNode] = {}

    def add(self, node_id: str, kind: str, **inputs: object) -> Link:
        """Returns the link to its first output."""
        self.nodes[node_id] = {"class_type": kind, "inputs": inputs}
        return [node_id, 0]

    def result(self) -> dict[str, Link]:
        """Adds all nodes before Save Image, and returns its links."""
        request = self.request
        if not request.images and request.start is None:
            return {"images": self._sampled(None)}
        edited = self._edited()
        if not retouches(request):
            return {"images": self._sampled(edited.image)}
        if request.keep_unchanged:
            controls = self._settings("grow", "feather", "match_colour")
            edit = self._sampled(edited.image)
            image = self.add("keep", "H3KilnKeepUnchanged", image=edit, source=edited.image, **controls)
        elif request.start is None or request.changed.keys() & MASK_CONTROLS:
            image = self._stitched(edited)
        else:
            image = self._sampled(edited.image, edited.mask)
        return {"images": image, "photo": edited.photo}

    def _settings(self, *names: str) -> dict[str, object]:
        return {name: getattr(self.request, name) for name in names}

    def _edited(self) -> _Edited:
        request = self.request
        node_id, name = ("picture1", request.images[0]) if request.start is None else ("start", request.start)
        mask = {} if request.mask is None else {"mask_file": request.mask}
        image = self.add(node_id, "H3KilnLoadPhoto", image=name, **mask)
        if retouches(request) and self.size and (request.width or request.height):
            sides = self.size._asdict()
            image = self.add("resize", "ImageScale", image=image, upscale_method="lanczos", crop="disabled", **sides)
        return _Edited(image, [node_id, 1], [node_id, 2])

    def _stitched(self, edited: _Edited) -> Link:
        inpaints = self.request.start is not None
        whole_frame = inpaints and (self.size is None or fits_canvas(self.size))
        controls = self._settings("margin", "grow")
        cut = self.add("crop", "H3KilnCrop", image=edited.image, mask=edited.mask, whole_frame=whole_frame, **controls)
        edit = self._sampled(cut, ["crop", 2] if inpaints else None)
        controls = self._settings("feather", "match_colour")
        return self.add("stitch", "H3KilnStitch", image=edit, crop=["crop", 1], blend=not inpaints, **controls)

    def _sampled(self, followed: Link | None, mask: Link | None = None) -> Link:
        """`followed` is the start, or else Picture 1."""
        request = self.request
        inputs = self._settings(*SAMPLER_SETTINGS)
        if retouches(request):
            inputs |= {"width": 0, "height": 0}
        if request.start is not None:
            inputs |= {"start": followed, "denoise": request.denoise}
        if mask:
            inputs["mask"] = mask
        if request.chooses_steps or request.changed.keys() & SCHEDULE_SETTINGS:
            inputs["schedule"] = self._schedule()
        conditioning = self._encoded(followed if request.start is None else None)
        vae = self.add("vae", "H3KilnVAELoader", model=self.models.vae)
        return self.add(
            "sampler", "H3KilnSampler", transformer=self._transformer(), vae=vae, conditioning=conditioning, **inputs
        )

    def _transformer(self) -> Link:
        models = self.models
        transformer = self.add("transformer", "H3KilnTransformerLoader", model=models.model, precision=models.precision)
        for number, lora in enumerate(models.loras, 1):
            inputs = dict(zip(("lora", "strength", "qkv_order"), lora, strict=False))
            if inputs.get("qkv_order") == "auto":
                del inputs["qkv_order"]
            transformer = self.add(f"lora{number}", "H3KilnLoRA", transformer=transformer, **inputs)
        return transformer

    def _encoded(self, first: Link | None) -> Link:
        """`first` is Picture 1, if it is loaded already."""
        request = self.request
        inputs = self._settings("prompt", "soft_start", "prompt_weights")
        for number, (name, short_edge) in enumerate(zip(request.images, request.short_edges, strict=True), 1):
            picture = first if number == 1 and first else self.add(f"picture{number}", "H3KilnLoadPhoto", image=name)
            if short_edge:
                picture = self.add(f"size{number}", "H3KilnReference", image=picture, short_edge=short_edge, use=BOTH)
            inputs[f"images.image_{number}"] = picture
        models = self.models
        encoder = self.add("encoder", "H3KilnEncoderLoader", model=models.encoder, precision=models.encoder_precision)
        return self.add("encode", "H3KilnEncode", encoder=encoder, **inputs)

    def _schedule(self) -> Link:
        request = self.request
        inputs = self._settings(*SCHEDULE_SETTINGS)
        if not request.chooses_steps:  # a few-step LoRA then brings its own count
            del inputs["steps"]
        if request.sigmas:
            # Without exponents, which core's node does not read.
            text = ", ".join(np.format_float_positional(sigma, trim="-") for sigma in request.sigmas)
            inputs["sigmas"] = self.add("sigmas", "ManualSigmas", sigmas=text)
        if self.models.upscaler and request.draft_steps:
            inputs["upscaler"] = self.add("upscaler", "H3KilnUpscalerLoader", model=self.models.upscaler)
        return self.add("schedule", "H3KilnSchedule", **inputs)

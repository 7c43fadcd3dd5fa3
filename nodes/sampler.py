"""The Sampler, and its twin for lists on a cluster."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from comfy_api.latest import io

from ..engine.conditioning import EncoderIdentity, Outline
from ..engine.pictures.start import Start
from ..engine.sampling.schedule import Schedule
from ..errors import KilnError
from ..pipeline.job import Job, Result
from ..pipeline.request import Request
from .host import preflight
from .host.conditioning import from_core
from .host.node import Node
from .host.progress import NodeProgress, list_index, to_image
from .host.vae import handle_of
from .host.workers import executor_for
from .sockets import CATEGORY, ClusterType, ConditioningType, ScheduleType, TransformerType, setting, with_provenance


def _inputs() -> list[io.Input]:
    return [
        TransformerType.Input("transformer", tooltip="From the H3 Kiln Transformer Loader, or a LoRA."),
        io.Vae.Input("vae", tooltip="From the H3 Kiln VAE Loader."),
        io.MultiType.Input(
            "conditioning",
            [ConditioningType, io.Conditioning],
            lazy=True,
            tooltip="From H3 Kiln Encode or Load Conditioning, or core's CONDITIONING for this model.",
        ),
        setting("width", step=1),
        setting("height", step=1),
        setting("seed", control_after_generate=True),
        setting("batch_size"),
        setting("min_canvas", step=32),
        setting("kernels"),
        setting("attention", optional=True, advanced=True),
    ]


def _start_inputs() -> list[io.Input]:
    tooltip = "A picture or latent to rework, in place of pure noise. A batch gives a batch."
    return [
        ScheduleType.Input(
            "schedule", optional=True, tooltip="From H3 Kiln Schedule. Without it, the model's six steps."
        ),
        io.MultiType.Input("start", [io.Image, io.Latent], optional=True, tooltip=tooltip),
        setting("denoise", optional=True, step=0.01),
        io.Mask.Input("mask", optional=True, tooltip="1 where start may change. The rest comes back exactly."),
    ]


def _job(
    transformer: Any,
    vae: Any,
    conditioning: Any,
    schedule: Any = None,
    start: Any = None,
    mask: Any = None,
    **settings: Any,
) -> Job:
    settings |= schedule or {}
    upscaler, begun = settings.pop("upscaler", None), None if start is None else Start.of(start, mask)
    if mask is not None and not begun:
        raise KilnError("mask has no start to apply to. Connect the picture to start, or use H3 Kiln Crop for an edit.")
    if isinstance(conditioning, list):
        conditioning = from_core(conditioning, transformer.config.in_channels, handle_of(vae).ratio)
    if begun and settings.get("batch_size") == 1:
        settings["batch_size"] = len(begun)
    return Job(transformer, handle_of(vae), conditioning, Request(**settings), start=begun, upscaler=upscaler)


def _check_early(graph: Any, cluster: Any, **inputs: Any) -> None:
    """With all inputs but the conditioning, for which the least stands in."""
    progress, width = NodeProgress(), inputs["transformer"].config.text_dim

    def check(outline: Outline, **changes: int) -> Job | None:
        job = _job(**inputs | changes | {"conditioning": outline})
        if cluster:  # there, the memory that counts is the workers'
            return None
        executor_for(None).check([job], progress)
        return job

    unknown = inputs.get("start") is None and 0 in (inputs["width"], inputs["height"])
    check(Outline(EncoderIdentity("", "", width), 1), **dict.fromkeys(("width", "height") * unknown, 32))
    preflight.expect(graph, check)


def _run(items: Sequence[Mapping[str, Any]], cluster: Any, progress: NodeProgress) -> list[Result]:
    preflight.forget()
    results = executor_for(cluster).run([_job(**item) for item in items], progress)
    for warning in dict.fromkeys(text for result in results for text in result.warnings):
        progress.warn(warning)
    return results


def _image(result: Result, start: Any) -> torch.Tensor:
    return with_provenance(_pixels(result, start), result.provenance)


def _pixels(result: Result, start: Any) -> torch.Tensor:
    """What was not to change keeps even the values that 8 bits cannot hold."""
    image, job = to_image(result.pixels), result.job
    if not isinstance(start, torch.Tensor) or start.shape[1:] != image.shape[1:] or not job.start:
        return image
    if not job.schedule.steps:
        return image.copy_(start)
    return image if job.start.mask is None else torch.where(job.start.mask[..., None] == 0, start.to(image), image)


def _summary(result: Result) -> str:
    job = result.job
    resized = "" if job.size == job.canvas else f", resized to {job.size[0]}x{job.size[1]}"
    sigmas = ", ".join(f"{sigma:.3g}" for sigma in job.schedule.sigmas[:12]) + ", ..." * (len(job.schedule.sigmas) > 12)
    drafts = f", {job.schedule.draft_steps} as drafts" * bool(job.schedule.draft_steps)
    usual = job.schedule == Schedule(job.transformer.grid, job.transformer.grid.sigmas)
    steps = f"\n{len(job.schedule.steps)} {job.schedule.method} steps{drafts}: {sigmas}" * (not usual)
    return (
        f"Canvas {job.canvas[0]}x{job.canvas[1]}{resized}\n"
        f"Transformer {job.transformer.component.precision}, encoder {job.outline.encoder.precision}, "
        f"kernels {job.request.kernels}{steps}"
    )


class H3KilnSampler(Node):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3KilnSampler",
            display_name="H3 Kiln Sampler",
            category=CATEGORY,
            description="Makes the picture. The model is distilled to six steps, with no guidance or negative prompt.",
            inputs=[
                *_inputs(),
                ClusterType.Input("cluster", optional=True, tooltip="From H3 Kiln Cluster, to use several GPUs."),
                *_start_inputs(),
            ],
            outputs=[
                io.Image.Output(display_name="image", tooltip="The pictures, at the width and height asked for."),
                io.Latent.Output(display_name="latent", tooltip="Their latents, at the canvas size."),
            ],
            hidden=[io.Hidden.prompt],
            has_intermediate_output=True,
        )

    @classmethod
    def check_lazy_status(cls, cluster: Any = None, **inputs: Any) -> list[str]:
        if inputs["conditioning"] is None:
            _check_early(cls.hidden.prompt, cluster, **inputs)
        return ["conditioning"]

    @classmethod
    def execute(cls, cluster: Any = None, **inputs: Any) -> io.NodeOutput:
        (result,) = _run([inputs], cluster, progress := NodeProgress())
        if cluster and cluster.mode != "split" and list_index() == 1:
            progress.inform("This node takes a list one by one. H3 Kiln List Sampler spreads it over the workers.")
        return io.NodeOutput(
            _image(result, inputs.get("start")), {"samples": result.latents}, ui=progress.ui(_summary(result))
        )


def _items(lists: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    """As ComfyUI pairs lists for any other node: a shorter one repeats its last value."""
    if empty := [name for name, values in lists.items() if not values]:
        raise KilnError(f"{empty[0]} is an empty list. Give it one value or more.")
    count = max(map(len, lists.values()))
    return [{name: values[min(i, len(values) - 1)] for name, values in lists.items()} for i in range(count)]


class H3KilnListSampler(Node):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3KilnListSampler",
            display_name="H3 Kiln List Sampler",
            category=CATEGORY,
            description="The Sampler for lists on a cluster. It takes a whole list at once and shares it out.",
            inputs=[ClusterType.Input("cluster", tooltip="From H3 Kiln Cluster."), *_inputs(), *_start_inputs()],
            outputs=[
                io.Image.Output(display_name="image", is_output_list=True, tooltip="A batch for each item, in order."),
                io.Latent.Output(display_name="latent", is_output_list=True, tooltip="Their latents."),
            ],
            hidden=[io.Hidden.prompt],
            is_input_list=True,
            has_intermediate_output=True,
        )

    @classmethod
    def check_lazy_status(cls, **lists: Sequence[Any]) -> list[str]:
        for item in _items(lists) if lists["conditioning"] == (None,) else ():
            _check_early(cls.hidden.prompt, **item)
        return ["conditioning"]

    @classmethod
    def execute(cls, cluster: Sequence[Any], **lists: Sequence[Any]) -> io.NodeOutput:
        progress = NodeProgress()
        if len(set(cluster)) != 1:
            raise KilnError(
                f"cluster is a list of {len(cluster)}, and a list is spread over one. Connect one Cluster node."
            )
        results = _run(items := _items(lists), cluster[0], progress)
        images = [_image(result, item.get("start")) for result, item in zip(results, items, strict=True)]
        latents = [{"samples": result.latents} for result in results]
        return io.NodeOutput(images, latents, ui=progress.ui(*dict.fromkeys(map(_summary, results))))


NODES = [H3KilnSampler, H3KilnListSampler]

"""The Sampler, and its twin for lists on a cluster."""

from collections.abc import Mapping, Sequence
from typing import Any

from comfy_api.latest import io

from ..engine.conditioning import Conditioning
from ..errors import KilnError
from ..pipeline.job import Job, Result
from ..pipeline.request import Request
from .host.node import Node
from .host.progress import NodeProgress, list_index, to_image
from .host.vae import handle_of
from .host.workers import executor_for
from .sockets import CATEGORY, ClusterType, ConditioningType, TransformerType, setting


def _inputs() -> list[io.Input]:
    return [
        TransformerType.Input("transformer", tooltip="From the H3 Kiln Transformer Loader, or a LoRA."),
        io.Vae.Input("vae", tooltip="From the H3 Kiln VAE Loader."),
        ConditioningType.Input("conditioning", tooltip="From H3 Kiln Encode or Load Conditioning."),
        setting("width", step=1),
        setting("height", step=1),
        setting("seed", control_after_generate=True),
        setting("batch_size"),
        setting("min_canvas", step=32),
        setting("kernels"),
        setting("attention", optional=True, advanced=True),
    ]


def _job(transformer: Any, vae: Any, conditioning: Conditioning, **settings: Any) -> Job:
    return Job(transformer, handle_of(vae), conditioning, Request(**settings))


def _run(items: Sequence[Mapping[str, Any]], cluster: Any, progress: NodeProgress) -> list[Result]:
    results = executor_for(cluster).run([_job(**item) for item in items], progress)
    for warning in dict.fromkeys(text for result in results for text in result.warnings):
        progress.warn(warning)
    return results


def _summary(result: Result) -> str:
    job = result.job
    resized = "" if job.size == job.canvas else f", resized to {job.size[0]}x{job.size[1]}"
    return (
        f"Canvas {job.canvas[0]}x{job.canvas[1]}{resized}\n"
        f"Transformer {job.transformer.component.precision}, encoder {job.outline.encoder.precision}, "
        f"kernels {job.request.kernels}"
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
            ],
            outputs=[
                io.Image.Output(display_name="image", tooltip="The pictures, at the width and height asked for."),
                io.Latent.Output(display_name="latent", tooltip="Their latents, at the canvas size."),
            ],
            has_intermediate_output=True,
        )

    @classmethod
    def execute(cls, cluster: Any = None, **inputs: Any) -> io.NodeOutput:
        (result,) = _run([inputs], cluster, progress := NodeProgress())
        if cluster and cluster.mode != "split" and list_index() == 1:
            progress.inform("This node takes a list one by one. H3 Kiln List Sampler spreads it over the workers.")
        return io.NodeOutput(to_image(result.pixels), {"samples": result.latents}, ui=progress.ui(_summary(result)))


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
            inputs=[ClusterType.Input("cluster", tooltip="From H3 Kiln Cluster."), *_inputs()],
            outputs=[
                io.Image.Output(display_name="image", is_output_list=True, tooltip="A batch for each item, in order."),
                io.Latent.Output(display_name="latent", is_output_list=True, tooltip="Their latents."),
            ],
            is_input_list=True,
            has_intermediate_output=True,
        )

    @classmethod
    def execute(cls, cluster: Sequence[Any], **lists: Sequence[Any]) -> io.NodeOutput:
        progress = NodeProgress()
        if len(set(cluster)) != 1:
            raise KilnError(
                f"cluster is a list of {len(cluster)}, and a list is spread over one. Connect one Cluster node."
            )
        results = _run(_items(lists), cluster[0], progress)
        images, latents = [to_image(r.pixels) for r in results], [{"samples": r.latents} for r in results]
        return io.NodeOutput(images, latents, ui=progress.ui(*dict.fromkeys(map(_summary, results))))


NODES = [H3KilnSampler, H3KilnListSampler]

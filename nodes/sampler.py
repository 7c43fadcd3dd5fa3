"""The Sampler, and its twin for lists on a cluster."""

from collections.abc import Mapping, Sequence
from typing import Any

from comfy_api.latest import io

from ..errors import KilnError
from .host.node import Node
from .host.progress import NodeProgress, list_index
from .host.workers import Cluster
from .sampling import check_early, sample
from .sockets import CATEGORY, ClusterType, ConditioningType, ScheduleType, TransformerType, setting


def _inputs() -> list[io.Input]:
    return [
        io.MultiType.Input(
            "transformer",
            [TransformerType, io.Model],
            tooltip="From the H3 Kiln Transformer Loader or a LoRA, or To Model's MODEL with the LoRAs added to it.",
        ),
        io.Vae.Input("vae", tooltip="From the H3 Kiln VAE Loader."),
        io.MultiType.Input(
            "conditioning",
            [ConditioningType, io.Conditioning],
            lazy=True,
            tooltip="From H3 Kiln Encode or Load Conditioning, or ComfyUI's CONDITIONING for this model.",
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
        io.Mask.Input(
            "mask",
            optional=True,
            tooltip="1 where start may change, and 0 where it stays exactly. Grey is a lower denoise.",
        ),
    ]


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
    def check_lazy_status(cls, cluster: Cluster | None = None, **inputs: Any) -> list[str]:
        if inputs["conditioning"] is None:
            check_early(cls.hidden.prompt, cluster, inputs)
        return ["conditioning"]

    @classmethod
    def execute(cls, cluster: Cluster | None = None, **inputs: Any) -> io.NodeOutput:
        progress = NodeProgress()
        (output,) = sample([inputs], cluster, progress)
        if cluster and cluster.mode != "split" and list_index() == 1:
            progress.inform("This node takes a list one by one. H3 Kiln List Sampler spreads it over the workers.")
        return io.NodeOutput(output.image, output.latent, ui=progress.ui(output.summary))


def _items(lists: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    """As ComfyUI pairs lists for any other node: a shorter one repeats its last value."""
    for name, values in lists.items():
        if not values:
            raise KilnError(f"{name} is an empty list. Give it one value or more.")
    count = max(map(len, lists.values()))
    return [{name: values[min(index, len(values) - 1)] for name, values in lists.items()} for index in range(count)]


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
    def check_lazy_status(cls, cluster: Sequence[Cluster], **lists: Sequence[Any]) -> list[str]:
        if lists["conditioning"] == (None,):
            for inputs in _items(lists):
                check_early(cls.hidden.prompt, _only(cluster), inputs)
        return ["conditioning"]

    @classmethod
    def execute(cls, cluster: Sequence[Cluster], **lists: Sequence[Any]) -> io.NodeOutput:
        progress = NodeProgress()
        outputs = sample(_items(lists), _only(cluster), progress)
        images = [output.image for output in outputs]
        latents = [output.latent for output in outputs]
        summaries = dict.fromkeys(output.summary for output in outputs)
        return io.NodeOutput(images, latents, ui=progress.ui(*summaries))


def _only(clusters: Sequence[Cluster]) -> Cluster:
    if len(set(clusters)) != 1:
        raise KilnError(
            f"cluster is a list of {len(clusters)}, and a list is spread over one. Connect one Cluster node."
        )
    return clusters[0]


NODES = [H3KilnSampler, H3KilnListSampler]

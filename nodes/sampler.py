"""The Sampler, and its twin for lists on a cluster."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from comfy_api.latest import io

from ..engine.conditioning import Conditioning
from ..engine.kernels.kernel_set import ATTENTIONS
from ..errors import KilnError
from ..pipeline.request import KERNELS, MAX_BATCH, MAX_SIDE, MIN_CANVAS_RANGE, SEEDS, Request
from .host import model_management
from .host.progress import NodeProgress, list_index, to_image
from .host.vae import handle_of
from .sockets import CATEGORY, ClusterType, ConditioningType, TransformerType

if TYPE_CHECKING:
    from ..cluster.group import Work
    from ..pipeline.stages import Result


def _side(name: str) -> io.Input:
    tooltip = f"The picture's {name} in pixels. 0 follows Picture 1. A canvas is at most 24 MP and 8:1."
    return io.Int.Input(name, default=2048, min=0, max=MAX_SIDE, step=1, tooltip=tooltip)


def _inputs() -> list[io.Input]:
    return [
        TransformerType.Input("transformer", tooltip="From the H3 Kiln Transformer Loader, or a LoRA."),
        io.Vae.Input("vae", tooltip="From the H3 Kiln VAE Loader."),
        ConditioningType.Input("conditioning", tooltip="From H3 Kiln Encode or Load Conditioning."),
        _side("width"),
        _side("height"),
        io.Int.Input(
            "seed",
            default=0,
            min=0,
            max=SEEDS - 1,
            control_after_generate=True,
            tooltip="The same seed gives the same picture on the same machine. Only its low 32 bits count.",
        ),
        io.Int.Input(
            "batch_size",
            default=1,
            min=1,
            max=MAX_BATCH,
            tooltip="Picture i of the batch is the one that seed + i gives alone.",
        ),
        io.Int.Input(
            "min_canvas",
            default=2048,
            min=MIN_CANVAS_RANGE[0],
            max=MIN_CANVAS_RANGE[1],
            step=32,
            tooltip="A picture smaller than a square with this side is made at that area, then shrunk. The "
            "model is made for 2048 and up; less is faster and worse.",
        ),
        io.Combo.Input(
            "kernels",
            list(KERNELS),
            default="fast",
            tooltip="fast is the tuned path. reference gives diffusers' picture byte for byte.",
        ),
        io.Combo.Input(
            "attention",
            list(ATTENTIONS),
            default="exact",
            optional=True,
            advanced=True,
            tooltip="exact is the fastest exact attention. int8 (comfy-kitchen 0.2.44) and sage "
            "(SageAttention) are quantised and lossy, and need a GPU.",
        ),
    ]


def _work(transformer: Any, vae: Any, conditioning: Conditioning, **settings: Any) -> "Work":
    return transformer, handle_of(vae), conditioning, Request(**settings)


def _summary(result: "Result") -> str:
    job = result.job
    resized = "" if job.size == job.canvas else f", resized to {job.size[0]}x{job.size[1]}"
    return (
        f"Canvas {job.canvas[0]}x{job.canvas[1]}{resized}\n"
        f"Transformer {job.transformer.component.precision}, encoder {job.outline.encoder.precision}, "
        f"kernels {job.request.kernels}"
    )


class H3KilnSampler(io.ComfyNode):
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
    def execute(
        cls, transformer: Any, vae: Any, conditioning: Conditioning, cluster: Any = None, **settings: Any
    ) -> io.NodeOutput:
        progress = NodeProgress()
        from ..pipeline.stages import generate

        work = _work(transformer, vae, conditioning, **settings)
        result = (
            cluster.group().sample(*work, progress) if cluster else generate(*work, model_management.device(), progress)
        )
        if cluster and cluster.mode != "split" and list_index() == 1:
            progress.inform("This node takes a list one by one. H3 Kiln List Sampler spreads it over the workers.")
        return io.NodeOutput(to_image(result.pixels), {"samples": result.latents}, ui=progress.ui(_summary(result)))


def _items(lists: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    """As ComfyUI pairs lists for any other node: a shorter one repeats its last value."""
    if empty := [name for name, values in lists.items() if not values]:
        raise KilnError(f"{empty[0]} is an empty list. Give it one value or more.")
    count = max(map(len, lists.values()))
    return [{name: values[min(i, len(values) - 1)] for name, values in lists.items()} for i in range(count)]


class H3KilnListSampler(io.ComfyNode):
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
        results = cluster[0].group().sample_all([_work(**item) for item in _items(lists)], progress)
        images, latents = [to_image(r.pixels) for r in results], [{"samples": r.latents} for r in results]
        return io.NodeOutput(images, latents, ui=progress.ui(*dict.fromkeys(map(_summary, results))))


NODES = [H3KilnSampler, H3KilnListSampler]

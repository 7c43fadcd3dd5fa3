"""The Samplers' work: from their inputs to jobs, and from the results to their outputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from ..engine.conditioning import Conditioning, Outline
from ..engine.pictures.sizes import MULTIPLE
from ..engine.pictures.start import Start
from ..engine.sampling.schedule import Schedule
from ..errors import KilnError
from ..pipeline import record
from ..pipeline.inpainting import Inpainting
from ..pipeline.job import Job, Result
from ..pipeline.request import Request
from .host import preflight
from .host.conditioning import from_core
from .host.model_management import to_intermediate
from .host.progress import NodeProgress
from .host.vae import KilnVae, handle_of
from .host.workers import Cluster, executor_for
from .schedule import ScheduleChoice
from .sockets import with_provenance

if TYPE_CHECKING:  # it imports diffusers
    from ..loaders.handles import TransformerHandle

Inputs = Mapping[str, Any]  # a Sampler's, by name
Latent = dict[str, torch.Tensor]  # ComfyUI's LATENT
SHOWN_SIGMAS = 12


@dataclass(frozen=True)
class Output:
    image: torch.Tensor
    latent: Latent
    summary: str


def check_early(graph: preflight.Graph | None, cluster: Cluster | None, inputs: Inputs) -> None:
    """Refuses what is wrong whatever the conditioning will be, before the encoder is loaded to make it."""
    progress = NodeProgress()
    inputs = _with_handle(inputs, warn=lambda note: None)  # the run itself gives the notes
    foreseen = preflight.foresee(graph, inputs["transformer"].config.text_dim)
    known = {**inputs, "conditioning": foreseen.outline}
    follows_picture = inputs.get("start") is None and 0 in (inputs["width"], inputs["height"])
    if follows_picture and foreseen.may_have_pictures:
        known |= {"width": MULTIPLE, "height": MULTIPLE}  # Picture 1 is not known yet, so the smallest stands in
    job = _job(**known)
    if cluster is None:  # on a cluster, the memory that counts is the workers'
        executor_for(None).check(Inpainting(job).jobs, progress)


def sample(items: Sequence[Inputs], cluster: Cluster | None, progress: NodeProgress) -> list[Output]:
    """The outputs for each set of inputs."""
    plans = [Inpainting(_job(**_with_handle(inputs, progress.warn))) for inputs in items]
    results = executor_for(cluster).run([job for plan in plans for job in plan.jobs], progress)
    for warning in dict.fromkeys(warning for result in results for warning in result.warnings):
        progress.warn(warning)
    remaining = iter(results)
    return [
        _output(plan, [next(remaining) for _ in plan.jobs], inputs.get("start"))
        for plan, inputs in zip(plans, items, strict=True)
    ]


def _with_handle(inputs: Inputs, warn: Callable[[str], None]) -> Inputs:
    """The inputs, with a MODEL replaced by its transformer and LoRAs."""
    from ..loaders.handles import TransformerHandle

    if isinstance(inputs["transformer"], TransformerHandle):
        return inputs
    from .host.model import transformer_of  # only now, since the Sampler must not depend on ComfyUI's model classes

    return {**inputs, "transformer": transformer_of(inputs["transformer"], warn)}


def _job(
    transformer: "TransformerHandle",
    vae: KilnVae,
    conditioning: Conditioning | Outline | list,
    schedule: ScheduleChoice | None = None,
    start: torch.Tensor | Latent | None = None,
    mask: torch.Tensor | None = None,
    **settings: Any,
) -> Job:
    vae_handle = handle_of(vae)
    schedule = schedule or ScheduleChoice()
    if mask is not None and start is None:
        raise KilnError("mask has no start to apply to. Connect the picture to start, or use H3 Kiln Crop for an edit.")
    begun = None if start is None else Start.of(start, mask)
    if begun and settings.get("batch_size") == 1:
        settings["batch_size"] = len(begun)
    if isinstance(conditioning, list):
        conditioning = from_core(conditioning, transformer.config.in_channels, vae_handle.ratio)
    request = Request(**settings, **schedule.settings)
    return Job(transformer, vae_handle, conditioning, request, start=begun, upscaler=schedule.upscaler)


def _output(plan: Inpainting, results: Sequence[Result], start: torch.Tensor | Latent | None) -> Output:
    """Where the start was cut up, the latent and the summary are its first cut-out's."""
    first = results[0]
    image = with_provenance(to_intermediate(plan.image(results, start)), record.of_result(first))
    return Output(image, {"samples": to_intermediate(first.latents)}, _summary(first.job))


def _summary(job: Job) -> str:
    seeds = job.request.seeds
    lines = [f"Seed {seeds[0]}" if len(seeds) == 1 else f"Seeds {seeds[0]} to {seeds[-1]}"]
    canvas = f"Canvas {job.canvas}"
    if len(job.tiling) > 1:
        canvas += f" in {len(job.tiling)} tiles"
    if job.size != job.canvas:
        canvas += f", resized to {job.size}"
    lines.append(canvas)
    lines.append(
        f"Transformer {job.transformer.component.precision}, encoder {job.outline.encoder.precision}, "
        f"kernels {job.request.kernels}"
    )
    grid = job.transformer.grid
    if job.schedule != Schedule(grid, grid.sigmas):
        lines.append(_steps(job))
    return "\n".join(lines)


def _steps(job: Job) -> str:
    """Such as "4 euler steps, 1 as a draft: 1, 0.968, 0.75, 0.232, 0"."""
    schedule = job.schedule
    count = len(schedule.steps)
    parts = [f"{count} {schedule.method} {'step' if count == 1 else 'steps'}"]
    if schedule.draft_steps:
        parts.append(f"{schedule.draft_steps} as {'a draft' if schedule.draft_steps == 1 else 'drafts'}")
    if job.request.nvfp4_steps:
        parts.append(f"{job.request.nvfp4_steps} in nvfp4")
    sigmas = [f"{sigma:.3g}" for sigma in schedule.sigmas[:SHOWN_SIGMAS]]
    if len(schedule.sigmas) > SHOWN_SIGMAS:
        sigmas.append("...")
    return f"{', '.join(parts)}: {', '.join(sigmas)}"

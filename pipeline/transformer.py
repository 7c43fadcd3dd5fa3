"""The one way into the transformer, for this process, a cluster's workers and ComfyUI's samplers."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from ..engine.adapters import Branch, Branches
from ..engine.kernels.kernel_set import KernelSet
from ..engine.progress import Progress
from ..engine.sampling.denoiser import RunnerFactory, Transformer
from ..engine.weights import Block, Weights
from ..loaders.handles import Adapter
from ..loaders.lora.other_layers import adapted_tables, adapted_weights
from ..memory import stages
from ..memory.kernel_cache import choose_kernels
from ..memory.stage_stats import STAGE_STATS, Stage
from . import needs, nvfp4_steps
from .workload import Workload

CHECKING_BYTES = 2 * 10**9  # left free for the kernels' probes


@dataclass
class Entered:
    """The transformer while its weights are held."""

    model: Transformer
    upscaler: Weights | None
    stages: Sequence[Stage] = ()  # once it has been left: the run's stages up to then


@contextlib.contextmanager
def entered(
    workload: Workload,
    device: torch.device,
    progress: Progress,
    runner: RunnerFactory | None = None,
    forced: Mapping[str, str] | None = None,
    advice: Callable[[int], str] = lambda room: "",
) -> Iterator[Entered]:
    """Chooses the kernels, holds the weights and working memory for the block, and then closes the run's statistics.

    `runner` runs the blocks in place of the usual one, `forced` names kernels, and `advice` says what would fit in a
    given room. To try again after running out of memory, call it under `memory.stages.retry_once`.
    """
    handle = workload.transformer
    kernels = kernels_for(workload, device, progress, forced)
    in_nvfp4 = nvfp4_steps.prepare(workload, kernels, device, progress)
    stage = dataclasses.replace(needs.of_workload(workload, kernels, device), advice=advice)
    with stages.holding(stage, device, progress) as held:
        beside = {component.key: weights for component, weights in zip(stage.beside, held.beside, strict=True)}
        adapters = [(adapter, beside[adapter.component.key]) for adapter in handle.adapters]
        weights = adapted_weights(held.weights, adapters)
        tables = adapted_tables(beside[handle.adaln.key].get("tables"), adapters, handle)
        adapt = functools.partial(_branches, adapters)
        model = Transformer(handle.config, weights, tables, device, kernels, adapt, runner)
        if in_nvfp4:
            model = dataclasses.replace(model, nvfp4_steps=in_nvfp4.holding(beside))
        inside = Entered(model, beside[workload.upscaler.key] if workload.upscaler else None)
        try:
            yield inside
        finally:
            del inside.model, inside.upscaler  # or the caller would keep weights that the cache counts as freed
    inside.stages = close_run(workload, describe_kernels(kernels))


def kernels_for(
    workload: Workload, device: torch.device, progress: Progress, forced: Mapping[str, str] | None = None
) -> KernelSet | None:
    """None for `reference`. They are checked the first time, and remembered."""
    if workload.request.kernels != "fast":
        return None
    handle = workload.transformer
    reading = None
    if device.type == "cuda":  # its checks keep the CPU busy for seconds, which is time enough to read the transformer
        reading = stages.reading_meanwhile(needs.of_workload(workload, None, device), CHECKING_BYTES, device, progress)
    kernels = choose_kernels(
        device,
        handle.config,
        handle.component.precision,
        workload.request.attention,
        progress,
        forced,
        lora=bool(handle.adapters),
        weighted=workload.weighted,
        vae=workload.vae.config if workload.vae else None,
        meanwhile=reading,
    )
    for note in kernels.notes:
        progress.warn(note)
    return kernels


def describe_kernels(kernels: KernelSet | None) -> dict[str, str]:
    """For the status and a picture's record."""
    return {"path": "fast", **kernels.describe()} if kernels else {"path": "reference"}


def close_run(workload: Workload, kernels: Mapping[str, str]) -> list[Stage]:
    """Makes this run the one that the status reports. Decoding is added to it when it follows."""
    facts = {
        "canvas": list(workload.canvas),
        "tokens": workload.tokens,
        "precision": workload.transformer.component.precision,
        "kernels": dict(kernels),
    }
    return STAGE_STATS.close_run(facts)


def _branches(adapters: Sequence[tuple[Adapter, Weights]], unit: str, block: Block) -> Branches:
    """All adapters' branches for that unit, by the part that they change."""
    merged: dict[str, list[Branch]] = {}
    for adapter, weights in adapters:
        for part, branch in adapter.branches(weights, unit, block):
            merged.setdefault(part, []).append(branch)
    return merged

"""Readying `nvfp4_steps` for a run: where it is refused, its second set of weights, and the kernels for those."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from ..engine.kernels import table
from ..engine.kernels.kernel_set import KernelSet
from ..engine.progress import Progress
from ..engine.sampling.nvfp4_steps import Nvfp4Steps
from ..engine.weights import Weights
from ..errors import KilnError
from ..loaders.component import Component
from ..loaders.models.nvfp4_weights import nvfp4_weights
from ..memory.kernel_cache import choose_kernels
from .workload import Workload

FIELD = "nvfp4_steps"


@dataclass(frozen=True)
class Prepared:
    """All that the steps need but their weights."""

    count: int
    component: Component
    kernels: KernelSet

    def holding(self, held: Mapping[str, Weights]) -> Nvfp4Steps:
        """`held` has the stage's weights, by their components' keys."""
        return Nvfp4Steps(self.count, held[self.component.key], self.kernels)


def weights_for(workload: Workload, device: torch.device) -> Component:
    """Refuses the setting where it could only cost time. A CPU runs it all the same, to show what it does."""
    handle = workload.transformer
    if handle.component.precision == "nvfp4":
        raise KilnError(
            "The transformer's precision is nvfp4, so every step is in 4 bits already. Set nvfp4_steps to 0, or load "
            "the transformer in int8 or fp8.",
            FIELD,
        )
    target = table.Target(device, handle.config, "nvfp4")
    if device.type != "cpu" and table.offered("matmul", target, target.unchosen) == ["decoded"]:
        raise _no_matmul(device)
    return nvfp4_weights(handle)


def prepare(workload: Workload, usual: KernelSet | None, device: torch.device, progress: Progress) -> Prepared | None:
    """None unless the run asks for such steps. Kernels are checked here, so call it before weights are held."""
    count = workload.request.nvfp4_steps
    if not count or usual is None:
        return None
    return Prepared(count, weights_for(workload, device), _kernels_for(workload, usual, device, progress))


def _kernels_for(workload: Workload, usual: KernelSet, device: torch.device, progress: Progress) -> KernelSet:
    """The checked kernels for the nvfp4 weights. Only their matmul differs from the `usual` ones."""
    handle = workload.transformer
    shared = {slot: getattr(usual, slot) for slot in ("dense", "sdpa", "pointwise")}
    forced = {**shared, "epilogue": "separate"}
    kernels = choose_kernels(device, handle.config, "nvfp4", "exact", progress, forced, lora=bool(handle.adapters))
    if device.type == "cpu":
        progress.warn("A CPU has no nvfp4 matmul, so nvfp4_steps loses quality here and saves no time.")
    elif kernels.matmul == "decoded":
        raise _no_matmul(device, *kernels.notes)
    return kernels


def _no_matmul(device: torch.device, *reasons: str) -> KilnError:
    needs = (
        f"nvfp4_steps needs an nvfp4 matmul, and without one {device} would only be slower. That takes a Blackwell "
        "GPU, and comfy-kitchen under a torch for CUDA 13."
    )
    return KilnError(" ".join([needs, *reasons, "Set nvfp4_steps to 0."]), FIELD)

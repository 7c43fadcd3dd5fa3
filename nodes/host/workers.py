"""The executor that a node uses, and a cluster's workers among ComfyUI's loaded models."""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING

import comfy.model_management as management
import torch
from comfy.model_patcher import ModelPatcher

from ...cluster import options
from ...memory.weight_cache import CACHE, EVERYTHING
from .model_management import device

if TYPE_CHECKING:
    from ...cluster.executor import ClusterExecutor
    from ...pipeline.executor import Executor


class _LoadedWorkers(management.LoadedModel):
    """The workers' place among ComfyUI's loaded models, so that Unload Models ends them."""

    def __init__(self, executor: "ClusterExecutor") -> None:
        self.executor = executor
        self._patcher = ModelPatcher(torch.nn.Module(), device(), device())  # core keeps only a weak reference
        super().__init__(self._patcher)
        self.model_load()
        self.currently_used = False

    def model_unload(self, memory_to_free: float | None = None, unpatch_weights: bool = True) -> bool:
        if memory_to_free is None or memory_to_free >= EVERYTHING:
            self.executor.close()
        return False


@dataclass(frozen=True)
class Cluster:
    workers: int | None
    address: str | None
    mode: str

    def __post_init__(self) -> None:
        options.check(self.workers, self.address, self.mode)
        options.check_allowed(self.address)

    def executor(self) -> "ClusterExecutor":
        """One executor outlives the graphs that use it, so that its workers keep their weights."""
        from ...cluster.executor import ClusterExecutor

        entry = _loaded_workers()
        if entry is None:
            entry = _LoadedWorkers(ClusterExecutor(self.workers, self.address))
            management.current_loaded_models.insert(0, entry)
        if (entry.executor.workers, entry.executor.address) != (self.workers, self.address):
            entry.executor.close()
            entry.executor = ClusterExecutor(self.workers, self.address)
        if not entry.executor.running:
            CACHE.release()  # a worker on this machine is about to need that memory
        entry.executor.mode = self.mode
        return entry.executor


def _loaded_workers() -> _LoadedWorkers | None:
    return next((entry for entry in management.current_loaded_models if isinstance(entry, _LoadedWorkers)), None)


def stop() -> None:
    """Ends the workers, if there are any."""
    if entry := _loaded_workers():
        entry.executor.close()


def executor_for(cluster: Cluster | None) -> "Executor":
    return cluster.executor() if cluster else _local_executor(device())


@functools.cache
def _local_executor(place: torch.device) -> "Executor":
    """One for all nodes, so that it can read a checked Sampler's weights while Encode runs."""
    from ...pipeline.executor import LocalExecutor

    return LocalExecutor(place)

"""A cluster's workers among ComfyUI's loaded models."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import comfy.model_management as management
import torch
from comfy.model_patcher import ModelPatcher

from ...cluster import options
from ...memory.weight_cache import CACHE
from .model_management import EVERYTHING, device

if TYPE_CHECKING:
    from ...cluster.group import Group


class _LoadedWorkers(management.LoadedModel):
    """The workers' place among ComfyUI's loaded models, so that Unload Models ends them."""

    def __init__(self, group: "Group") -> None:
        self.group = group
        self._patcher = ModelPatcher(torch.nn.Module(), device(), device())  # core keeps only a weak reference
        super().__init__(self._patcher)
        self.model_load()
        self.currently_used = False

    def model_unload(self, memory_to_free: float | None = None, unpatch_weights: bool = True) -> bool:
        if memory_to_free is None or memory_to_free >= EVERYTHING:
            self.group.close()
        return False


@dataclass(frozen=True)
class Cluster:
    workers: int | None
    address: str | None
    mode: str

    def __post_init__(self) -> None:
        options.check(self.workers, self.address, self.mode)
        options.check_allowed(self.address)

    def group(self) -> "Group":
        """One group outlives the graphs that use it, so that its workers keep their weights."""
        from ...cluster.group import Group

        entry: Any = next(
            (entry for entry in management.current_loaded_models if isinstance(entry, _LoadedWorkers)), None
        )
        if entry is None:
            entry = _LoadedWorkers(Group(self.workers, self.address))
            management.current_loaded_models.insert(0, entry)
        if (entry.group.workers, entry.group.address) != (self.workers, self.address):
            entry.group.close()
            entry.group = Group(self.workers, self.address)
        if not entry.group.running:
            CACHE.release()  # a worker on this machine is about to need that memory
        entry.group.mode = self.mode
        return entry.group

"""The cache's entry among ComfyUI's loaded models, so that each can make room for the other."""

from typing import Any

import comfy.model_management as management
import torch
from comfy.model_patcher import ModelPatcher

from ...memory import budget
from ...memory.weight_cache import CACHE, Host

EVERYTHING = 1e18  # Unload Models asks for 1e30


def device() -> torch.device:
    return management.get_torch_device()


class _Patcher(ModelPatcher):
    """It wraps no weights, so no flag of ComfyUI's can move or copy ours."""

    def model_size(self) -> int:
        return CACHE.held(self.load_device)

    def loaded_size(self) -> int:
        return CACHE.held(self.load_device)

    def partially_load(self, *args: Any, **kwargs: Any) -> int:
        return 0


class _LoadedWeights(management.LoadedModel):
    def model_unload(self, memory_to_free: float | None = None, unpatch_weights: bool = True) -> bool:
        short = EVERYTHING if memory_to_free is None else memory_to_free
        if short < EVERYTHING and budget.is_unified(self.device):
            # Core worked that out from CUDA's free figure, which counts page cache as used.
            wanted = short + management.get_free_memory(self.device)
            short = wanted - budget.budget(self.device, capped=False).device
        if short > 0:
            CACHE.release(short, self.device)
        return False  # the entry stays; what it holds is simply less


class ComfyHost(Host):
    def __init__(self) -> None:
        self._patchers: dict[torch.device, _Patcher] = {}  # core keeps only weak references

    @staticmethod
    def _entries() -> list[Any]:
        return [entry for entry in management.current_loaded_models if isinstance(entry, _LoadedWeights)]

    def holds(self, device: torch.device) -> int:
        models = [
            model for model in management.loaded_models() if model is not None and not isinstance(model, _Patcher)
        ]
        return sum(model.loaded_size() for model in models if model.load_device == device)

    def make_room(self, nbytes: int, device: torch.device) -> None:
        management.free_memory(management.get_free_memory(device) + nbytes, device, keep_loaded=self._entries())

    def loaded(self, device: torch.device) -> None:
        if any(entry.device == device for entry in self._entries()):
            return
        if device not in self._patchers:
            self._patchers[device] = _Patcher(torch.nn.Module(), load_device=device, offload_device=device)
        # Not through load_models_gpu, which would make room for weights that are loaded already.
        entry = _LoadedWeights(self._patchers[device])
        entry.model_load()
        entry.currently_used = False
        management.current_loaded_models.insert(0, entry)

"""The cache's entry among ComfyUI's loaded models, so that each can make room for the other."""

import comfy.model_management as management
import torch
from comfy.cli_args import args as flags
from comfy.model_patcher import ModelPatcher

from ...memory import budget
from ...memory.encoding_cache import remove_old_encodings
from ...memory.host import Host
from ...memory.weight_cache import CACHE, EVERYTHING


def install() -> None:
    """Makes ComfyUI the weight cache's host. Called once, when the extension loads."""
    CACHE.host = ComfyHost()
    remove_old_encodings()


def device() -> torch.device:
    return management.get_torch_device()


def to_intermediate(tensor: torch.Tensor) -> torch.Tensor:
    """Puts a node's output where ComfyUI's own nodes put theirs: on the GPU under --gpu-only, else on the CPU."""
    return tensor.to(management.intermediate_device())


class _Patcher(ModelPatcher):
    """It wraps no weights, so no flag of ComfyUI's can move or copy ours."""

    def model_size(self) -> int:
        return CACHE.held(self.load_device)

    def loaded_size(self) -> int:
        return CACHE.held(self.load_device)

    def partially_load(self, *args: object, **kwargs: object) -> int:
        return 0


class _LoadedWeights(management.LoadedModel):
    def model_unload(self, memory_to_free: float | None = None, unpatch_weights: bool = True) -> bool:
        short = EVERYTHING if memory_to_free is None else memory_to_free
        if short < EVERYTHING and budget.is_unified(self.device):
            # ComfyUI worked that out from CUDA's free figure, which counts page cache as used.
            wanted = short + management.get_free_memory(self.device)
            short = wanted - budget.budget(self.device, capped=False).device
        if short > 0:
            CACHE.release(short, self.device)
        return False  # the entry stays; what it holds is simply less


class ComfyHost(Host):
    def __init__(self) -> None:
        self._patchers: dict[torch.device, _Patcher] = {}  # ComfyUI keeps only weak references

    @staticmethod
    def _entries() -> list[_LoadedWeights]:
        return [entry for entry in management.current_loaded_models if isinstance(entry, _LoadedWeights)]

    def reserve(self) -> int:
        # Asked each time, since some nodes change the reserve while ComfyUI runs.
        headroom = getattr(flags, "vram_headroom", 0) * 2**30
        return int(management.extra_reserved_memory() + headroom)

    def holds(self, device: torch.device) -> int:
        models = [model for model in management.loaded_models() if model is not None]
        theirs = [model for model in models if not isinstance(model, _Patcher)]
        held = sum(model.loaded_size() for model in theirs if model.load_device == device)
        if budget.is_unified(device):
            # Dynamic VRAM keeps a copy of the weights in pinned RAM, which loaded_size leaves out.
            held += sum(model.loaded_ram_size() for model in theirs)
        return int(held)

    def make_room(self, nbytes: int, device: torch.device) -> None:
        if budget.is_unified(device):
            nbytes -= management.free_pins(nbytes)
        if nbytes > 0:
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

"""Our transformer in the shape of core's MODEL. It holds no weights, so core has nothing to move or cast."""

import inspect
import logging
from pathlib import Path
from typing import Any

import comfy.conds
import comfy.latent_formats
import comfy.model_base
import comfy.model_sampling
import comfy.supported_models_base
import numpy as np
import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP

from ...engine.sampling.schedule import GRID_STEPS, Grid
from ...errors import KilnError
from ...loaders.find import Location
from ...loaders.handles import TransformerHandle
from ...loaders.lora.adapter import with_lora
from . import model_management
from .model_run import KEY, Run, outer_sample
from .progress import CoreNodeProgress

TIMESTEPS = 1200  # a multiple of 6, so that six steps of the `simple` scheduler land on the grid
NO_WEIGHTS = (
    "This node patches or merges the model's weights, which H3 Kiln's model does not hand out. For a LoRA, use core's "
    "Load LoRA or H3 Kiln LoRA."
)


class _Sampling(comfy.model_sampling.ModelSamplingDiscreteFlow, comfy.model_sampling.CONST):
    """Time runs evenly along the checkpoint's grid."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        super().__init__()
        self.set_parameters(timesteps=TIMESTEPS, multiplier=1)

    def sigma(self, timestep: Any) -> torch.Tensor:
        times = torch.as_tensor(timestep)
        sigmas = [
            self._grid.at(round(GRID_STEPS * (1 - time / self.multiplier), 5)) for time in times.flatten().tolist()
        ]
        return torch.tensor(sigmas, device=times.device).view(times.shape)

    def timestep(self, sigma: torch.Tensor) -> torch.Tensor:
        times = np.interp(sigma.cpu().numpy(), self._grid.sigmas[::-1], np.linspace(0, 1, self._grid.steps + 1))
        return torch.as_tensor(times).to(sigma)

    def percent_to_sigma(self, percent: float) -> float:
        return self._grid.at(GRID_STEPS * percent)


def _lora_being_loaded() -> Path | None:
    """Core hands a model only the keys that it could map, in two dialects, and never the file's name.

    The name is the local `lora_path` of Load LoRA, which other packs' LoRA nodes call too.
    """
    frame = inspect.currentframe()
    while frame and "lora_path" not in frame.f_code.co_varnames:
        frame = frame.f_back
    return Path(frame.f_locals["lora_path"]) if frame and frame.f_locals.get("lora_path") else None


def _not_about_unmapped_keys(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith("lora key not loaded")


class _Model(comfy.model_base.BaseModel):
    run: Run | None = None

    def __init__(self, handle: TransformerHandle) -> None:
        config = comfy.supported_models_base.BASE({})
        config.unet_config = {"disable_unet_model_creation": True}
        video = comfy.latent_formats.MiniMaxH3Video()  # the same latent space, with colours for previews
        config.latent_format = (
            video if video.latent_channels == handle.config.in_channels else comfy.latent_formats.LatentFormat()
        )
        vars(config.latent_format).update(
            latent_channels=handle.config.in_channels,
            latent_dimensions=3,
            spacial_downscale_ratio=16,
            temporal_downscale_ratio=1,
        )
        super().__init__(config, comfy.model_base.ModelType.FLOW)
        self.model_sampling, self.diffusion_model = _Sampling(handle.grid), torch.nn.Module()

    def get_dtype(self) -> torch.dtype:
        return torch.float32

    def memory_required(self, *args: Any, **kwargs: Any) -> int:
        return 0  # the pack's own budget makes the room

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if _lora_being_loaded():  # until add_patches, which does load them
            logging.getLogger().addFilter(_not_about_unmapped_keys)
        return {}

    def extra_conds(self, **extras: Any) -> dict[str, Any]:
        assert self.run
        return {"h3_kiln_prompt": comfy.conds.CONDConstant(self.run.prompt_for(extras["cross_attn"], extras))}

    def _apply_model(
        self, x: torch.Tensor, sigma: torch.Tensor, *usual: Any, h3_kiln_prompt: Any = None, **_: Any
    ) -> torch.Tensor:
        if self.run is None:
            raise KilnError("This node calls the model outside core's sampling. Use KSampler or SamplerCustomAdvanced.")
        return self.run.denoised(x, sigma, h3_kiln_prompt, usual[-1])


class _Patcher(ModelPatcher):
    def get_key_patches(self, filter_prefix: str | None = None) -> dict[str, Any]:
        raise KilnError(NO_WEIGHTS)

    def add_patches(self, patches: Any, strength_patch: float = 1.0, strength_model: float = 1.0) -> list[str]:
        logging.getLogger().removeFilter(_not_about_unmapped_keys)
        if not (path := _lora_being_loaded()):
            raise KilnError(NO_WEIGHTS)
        handle, request = self.get_attachment(KEY)
        handle = with_lora(handle, Location(path.name, path), strength_patch, warn=CoreNodeProgress().warn)
        self.set_attachments(KEY, (handle, request))
        return list(patches)


def to_model(handle: TransformerHandle, request: Any) -> ModelPatcher:
    patcher = _Patcher(_Model(handle), model_management.device(), torch.device("cpu"))
    patcher.set_attachments(KEY, (handle, request))
    patcher.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, outer_sample)
    return patcher

"""Our transformer in the shape of ComfyUI's MODEL. It holds no weights, so ComfyUI has nothing to move or cast."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import comfy.conds
import comfy.latent_formats
import comfy.model_base
import comfy.model_sampling
import comfy.supported_models_base
import numpy as np
import torch
from comfy.patcher_extension import WrappersMP

from ...engine.sampling.schedule import GRID_STEPS, Grid
from ...loaders.handles import TransformerHandle
from ...loaders.lora.contents import check_fit
from ...loaders.lora.targets import targets_of
from ...pipeline.request import Request
from ...pipeline.scheduling import PDMD_STEPS, plan_schedule
from . import lora_dialects, model_changes, model_loras, model_management
from .conditioning import PIXELS_PER_LATENT
from .model_layers import DiffusionModel, Options
from .model_run import PROMPT, Run, outer_sample
from .stand_ins import WeightlessPatcher, refuse, running_node

Tensor = torch.Tensor
TIMESTEPS = 1200  # a multiple of 2, 3, 4 and 6, so that the `simple` scheduler lands on those schedules' own sigmas
FEW_STEP_SHIFT = 12.0


class _Config(comfy.supported_models_base.BASE):
    def __init__(self, handle: TransformerHandle) -> None:
        super().__init__({})
        self.grid: Grid = handle.grid
        # FreeU reads the width as it patches.
        self.unet_config = {"disable_unet_model_creation": True, "model_channels": handle.config.hidden_size}
        self.sampling_settings = {"multiplier": 1}
        channels = handle.config.in_channels
        self.latent_format = comfy.latent_formats.MiniMaxH3Video()  # the same latent space, with colours for previews
        if self.latent_format.latent_channels != channels:
            self.latent_format = comfy.latent_formats.LatentFormat()
        vars(self.latent_format).update(
            latent_channels=channels,
            latent_dimensions=3,
            spacial_downscale_ratio=PIXELS_PER_LATENT,
            temporal_downscale_ratio=1,
        )


class _FlowSampling(comfy.model_sampling.ModelSamplingDiscreteFlow, comfy.model_sampling.CONST):
    """Nodes such as ModelNoiseScale make another of these from the model's config, and set its parameters again."""

    def set_parameters(self, shift: float = 1.0, timesteps: int = TIMESTEPS, multiplier: float = 1) -> None:
        super().set_parameters(shift, timesteps, multiplier)


class _GridSampling(_FlowSampling):
    """Time runs evenly along the checkpoint's grid."""

    def __init__(self, model_config: _Config) -> None:
        self._grid = model_config.grid
        super().__init__(model_config)

    def sigma(self, timestep: Tensor | float) -> Tensor:
        times = torch.as_tensor(timestep)
        positions = [GRID_STEPS * (1 - time / self.multiplier) for time in times.flatten().tolist()]
        sigmas = [self._grid.at(round(position, 5)) for position in positions]
        return torch.tensor(sigmas, device=times.device).view(times.shape)

    def timestep(self, sigma: Tensor) -> Tensor:
        times = np.interp(sigma.cpu().numpy(), self._grid.sigmas[::-1], np.linspace(0, 1, self._grid.steps + 1))
        return torch.as_tensor(times * self.multiplier).to(sigma)

    def percent_to_sigma(self, percent: float) -> float:
        return self._grid.at(GRID_STEPS * percent)


class _FewStepSampling(_FlowSampling):
    """Even steps under the shift that the pDMD LoRAs were distilled with."""

    def __init__(self, model_config: _Config) -> None:
        super().__init__(model_config)
        self.set_parameters(FEW_STEP_SHIFT)

    def timestep(self, sigma: Tensor) -> Tensor:
        return self.multiplier * sigma / (self.shift - (self.shift - 1) * sigma)


class Model(comfy.model_base.BaseModel):
    """What ComfyUI's samplers call. All of its patcher's clones share it."""

    def __init__(self, handle: TransformerHandle, request: Request) -> None:
        config = _Config(handle)
        super().__init__(config, comfy.model_base.ModelType.FLOW)
        self.handle = handle
        self.request = request  # for its kernels, attention and spacing
        self.targets = targets_of(handle)
        self.run: Run | None = None
        on_the_grid = plan_schedule(request, handle).schedule.sigmas == handle.grid.sigmas
        self.model_sampling = _GridSampling(config) if on_the_grid else _FewStepSampling(config)
        self.diffusion_model = DiffusionModel(handle.config, self.targets, self._denoise)

    def _running(self) -> Run:
        if self.run is None:
            refuse(
                "calls the model outside ComfyUI's sampling, where H3 Kiln holds no weights for it",
                "Use KSampler or SamplerCustomAdvanced.",
            )
        return self.run

    def memory_required(self, *args: object, **kwargs: object) -> int:
        return 0  # the pack's own budget makes the room

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        mark = lora_dialects.Mark.of(self.targets)
        return {**super().state_dict(*args, **kwargs), mark: torch.empty(0, device="meta")}

    def extra_conds(self, **extras: Any) -> dict[str, comfy.conds.CONDRegular]:
        prompt = self._running().prompt_for(extras["cross_attn"], extras)
        return {"c_crossattn": comfy.conds.CONDRegular(prompt.context), PROMPT: comfy.conds.CONDConstant(prompt)}

    def _apply_model(
        self,
        x: Tensor,
        t: Tensor,
        c_concat: Tensor | None = None,
        c_crossattn: Tensor | None = None,
        control: object = None,
        transformer_options: Options | None = None,
        **extras: Any,
    ) -> Tensor:
        run = self._running()
        if PROMPT not in extras or c_crossattn is None:
            refuse("builds the model's input in a form that H3 Kiln cannot read", "Use ComfyUI's own guiders.")
        # A copy, because caches change it in place.
        model_input = self.model_sampling.calculate_input(t, x).to(torch.float32, copy=True)
        arguments = run.arguments(extras[PROMPT], t, c_crossattn)
        output = self.diffusion_model(model_input, transformer_options=dict(transformer_options or {}), **arguments)
        return self.model_sampling.calculate_denoised(t, output.float(), x)

    def _denoise(self, *args: Any, **kwargs: Any) -> Tensor:
        if layer := self.diffusion_model.changed_layer():
            refuse(
                f"is given a model whose layer {layer} another node has hooked into, which H3 Kiln cannot honour",
                "Remove that node, then free ComfyUI's node cache so that To Model runs again.",
            )
        return self._running().noise_minus_picture(*args, **kwargs)


class Patcher(WeightlessPatcher):
    """It takes LoRAs as ComfyUI's own does, and refuses at once what could not run."""

    model: Model
    parent: "Patcher | None"
    made_by = "A node"

    def clone(self, *args: Any, force_deepcopy: bool = False, **kwargs: Any) -> Self:
        if force_deepcopy:
            refuse(
                "needs its own copy of the model's weights, as for training, and H3 Kiln hands out none",
                "Give it a model from Load Diffusion Model.",
            )
        clone = super().clone(*args, **kwargs)
        clone.made_by = running_node()
        return clone

    def add_patches(self, patches: Mapping, strength_patch: float = 1.0, strength_model: float = 1.0) -> list:
        counts = {key: len(own) for key, own in self.patches.items()}
        taken = super().add_patches(patches, strength_patch, strength_model)
        layers = model_loras.layers_of({key: own[counts.get(key, 0) :] for key, own in self.patches.items()})
        check_fit(f"The LoRA of {running_node()}", layers, self.model.targets)
        if any(layer.strength and model_loras.origin_of_layer(layer).few_step in PDMD_STEPS for layer in layers):
            self._follow_few_step_lora()
        return taken

    def _follow_few_step_lora(self) -> None:
        """So that the schedulers give its sigmas, unless the user chose others."""
        if self.model.request.spacing == "auto" and "model_sampling" not in self.object_patches:
            sampling = _FewStepSampling(self.model.model_config)
            sampling.follows_a_lora = True
            self.add_object_patch("model_sampling", sampling)

    def set_injections(self, key: str, injections: Sequence[object]) -> None:
        """Takes a bypass loader's LoRA as patches. The pack runs every LoRA beside the weights anyway."""
        by_strength: dict[float, dict] = {}
        for injection in injections:
            for weight, adapter, strength in model_loras.bypass_patches(injection, self.model):
                by_strength.setdefault(strength, {})[weight] = adapter
        for strength, patches in by_strength.items():
            self.add_patches(patches, strength)

    def add_object_patch(self, name: str, obj: object) -> None:
        super().add_object_patch(name, obj)
        model_changes.check_for_core(self, warn=lambda _: None)  # now, before the encoder spends a minute loading

    def transformer(self) -> TransformerHandle:
        """With the LoRAs that nodes have added."""
        return model_loras.with_patches(self.model.handle, self.patches)


def to_model(handle: TransformerHandle, request: Request) -> Patcher:
    lora_dialects.install()
    patcher = Patcher(Model(handle, request), model_management.device(), torch.device("cpu"))
    patcher.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, model_changes.KEY, outer_sample)
    return patcher


def transformer_of(model: object, warn: Callable[[str], None]) -> TransformerHandle:
    """For the pack's Sampler: a MODEL's transformer and LoRAs. It refuses any other patch."""
    if not isinstance(model, Patcher):
        refuse("is given a model from another loader", "Connect the H3 Kiln Transformer Loader, or To Model.")
    model_changes.check_for_sampler(model, warn)
    return model.transformer()

"""The transformer's layers as other nodes see them: ComfyUI's names and shapes, with no weights behind them."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Self

import torch
from comfy.patcher_extension import WrapperExecutor, WrappersMP, get_all_wrappers

from ...engine.weights import TransformerConfig
from ...loaders.lora.targets import Target
from .stand_ins import missing_part, refuse

Options = dict[str, Any]  # ComfyUI's transformer_options, to which any node may add anything
OWN_LAYERS = "H3 Kiln runs the layers in its own kernels, in pieces that fit its memory budget"


class _Part(torch.nn.Module):
    def forward(self, *args: object, **kwargs: object) -> NoReturn:
        refuse("is given a patch that runs a single layer of the model", f"{OWN_LAYERS}. Remove that patch's node.")


class _Parts(torch.nn.ModuleList):
    """Numbered parts, such as the blocks."""


def _layer(target: Target) -> _Part:
    def parameter(shape: tuple[int, ...]) -> torch.nn.Parameter:
        return torch.nn.Parameter(torch.empty(shape, dtype=torch.bfloat16, device="meta"), requires_grad=False)

    layer = _Part()
    layer.weight = parameter(target.shape)
    layer.register_parameter("bias", parameter(target.shape[:1]) if target.has_bias else None)
    return layer


class DiffusionModel(torch.nn.Module):
    """It has the layers that LoRA nodes look for, and runs wrappers around the pack's denoiser."""

    dtype = torch.float32  # of what goes in and comes out
    blocks: _Parts

    def __init__(
        self, config: TransformerConfig, targets: Mapping[str, Target], denoiser: Callable[..., torch.Tensor]
    ) -> None:
        super().__init__()
        self.hidden_size = config.hidden_size
        self.patch_size = config.patch_size
        self._forward = denoiser
        for name, target in targets.items():
            self._insert(name.split("."), _layer(target))
        for block in self.blocks:
            vars(block.attn).update(heads=config.num_attention_heads, head_dim=config.attention_head_dim)
        self._as_built = dict(self.named_modules())

    def _insert(self, path: list[str], layer: _Part) -> None:
        owner: torch.nn.Module = self
        for name, following in zip(path, path[1:], strict=False):
            if name not in owner._modules:
                owner._modules[name] = _Parts() if following.isdigit() else _Part()
            owner = owner.get_submodule(name)
        owner._modules[path[-1]] = layer

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            raise missing_part(name, "diffusion model", "Load Diffusion Model") from None

    def _apply(self, *args: object, **kwargs: object) -> Self:
        return self  # there is nothing to move or cast

    def changed_layer(self) -> str | None:
        """One that a node has replaced or hooked into, which would then be ignored."""
        for name, module in self.named_modules():
            hooked = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
            if name and (hooked or module is not self._as_built.get(name)):
                return name
        return None

    def forward(
        self,
        x: torch.Tensor,
        timestep: torch.Tensor,
        context: torch.Tensor,
        transformer_options: Options,
        **others: object,
    ) -> torch.Tensor:
        """Noise minus picture, as ComfyUI's own H3 model gives it."""
        wrappers = get_all_wrappers(WrappersMP.DIFFUSION_MODEL, transformer_options)
        executor = WrapperExecutor.new_class_executor(self._forward, self, wrappers)
        return executor.execute(x, timestep, context, transformer_options, **others)

"""What `h3-kiln bench` sets beside our block: diffusers', ComfyUI's, and the matmuls and attention alone."""

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import torch
import torch.nn.functional as F
from diffusers.models.transformers.transformer_minimax_h3_image import MiniMaxH3ImageTransformerBlock

from ...engine.formats.base import FP8, unit_scale
from ...engine.kernels.kernel_set import KernelSet
from ...engine.kernels.probes import RandomTensors
from ...engine.layout import MODALITIES, Layout
from ...engine.weights import Block, TransformerConfig
from ...errors import KilnError
from ...loaders.comfyui import comfyui_folder

Tensor = torch.Tensor
Step = Callable[[Tensor], Tensor]  # one block
CORE_TIME_WIDTH = 8  # as in Comfy-Org's pruned files


@dataclass(frozen=True)
class Case:
    config: TransformerConfig
    layout: Layout
    kernels: KernelSet  # bf16's
    modulation: Tensor  # the same at both timesteps, so that an AdaLN bias can give it

    @property
    def timesteps(self) -> int:
        return 1 + max(kind for _, _, kind in self.layout.runs) // MODALITIES


def _fill(module: torch.nn.Module, tensors: dict[str, Tensor], case: Case, adaln: Tensor) -> None:
    tensors |= {"adaln_proj.linear.weight": adaln, "adaln_proj.linear.bias": case.modulation[:MODALITIES].flatten()}
    module.requires_grad_(False).load_state_dict(tensors, assign=True)
    # Where widening is faster, the baselines get it too.
    for layer in module.modules():
        if case.kernels.dense == "widened" and isinstance(layer, torch.nn.Linear):
            layer.forward = functools.partial(case.kernels.linear, weight=layer.weight, bias=layer.bias)  # type: ignore[method-assign]


def _settings(config: TransformerConfig, time_width: int) -> tuple[float, ...]:
    """The arguments of diffusers' block and of ComfyUI's, which have one order."""
    widths = config.hidden_size, config.num_attention_heads, config.attention_head_dim, config.ffn_dim, time_width
    return *widths, config.norm_eps, config.qk_norm_eps


def stock(case: Case, blocks: Sequence[Block]) -> list[Step]:
    """diffusers' blocks on those weights."""
    config, layout = case.config, case.layout
    width = config.hidden_size // 2
    adaln = case.modulation.new_zeros(6 * MODALITIES * config.hidden_size, width)
    time = adaln.new_ones(case.timesteps, width)

    def build(block: Block) -> Step:
        with torch.device("meta"):
            module = MiniMaxH3ImageTransformerBlock(*_settings(config, width))
        parts = dict(zip(("attn.to_q", "attn.to_k", "attn.to_v"), block.qkv.dense().chunk(3), strict=True))
        parts |= {"attn.to_out.0": block.out.dense(), "ff.net.0.proj": block.up.dense(), "ff.net.2": block.down.dense()}
        parts |= {"norm1": block.norm1, "norm2": block.norm2, "attn.norm_q": block.norm_q, "attn.norm_k": block.norm_k}
        _fill(module, {f"{name}.weight": tensor for name, tensor in parts.items()}, case, adaln)
        return lambda x: module(x[None], time, layout.kinds, (layout.cos, layout.sin))[0]

    return list(map(build, blocks))


def gate_first(up: Tensor) -> Tensor:
    """[value; gate] as [gate; value]."""
    return up.roll(len(up) // 2, dims=0)


class NoCoreError(Exception):
    """Why ComfyUI's block cannot be timed."""


def find_core(folder: Path | None, device: torch.device) -> ModuleType:
    """ComfyUI's H3 model code."""
    folder = folder or comfyui_folder()
    if folder is not None and not (folder / "comfy").is_dir():
        raise KilnError(f"{folder} is no ComfyUI. Give the folder that holds its main.py.")
    if folder is None:
        raise NoCoreError("no ComfyUI was found; name its folder with --comfyui")
    sys.path.append(str(folder))
    try:
        from comfy.cli_args import args

        args.cpu = device.type == "cpu"
        from comfy.ldm.minimax import model
    except Exception as error:  # another project's internals, in any version
        raise NoCoreError(f"importing it raises {error!r}") from error
    return model


def core(model: ModuleType, case: Case, blocks: Sequence[Block]) -> list[Step]:
    """ComfyUI's blocks on those weights."""
    config, layout = case.config, case.layout
    adaln = case.modulation.new_zeros(6 * MODALITIES * config.hidden_size, CORE_TIME_WIDTH)
    time = adaln.new_ones(case.timesteps, CORE_TIME_WIDTH)
    table = model.rope_rotation_table(torch.atan2(layout.sin, layout.cos), torch.bfloat16)

    def build(block: Block) -> Step:
        operations = model.comfy.ops.disable_weight_init
        module = model.DiTBlock(*_settings(config, CORE_TIME_WIDTH), device="meta", operations=operations)
        parts = {"attn.qkv_proj": block.qkv.dense(), "attn.out_proj": block.out.dense()}
        parts |= {"mlp.fc1": gate_first(block.up.dense()), "mlp.fc2": block.down.dense()}
        parts |= {"norm1": block.norm1, "norm2": block.norm2, "attn.q_norm": block.norm_q, "attn.k_norm": block.norm_k}
        _fill(module, {f"{name}.weight": tensor for name, tensor in parts.items()}, case, adaln)
        return lambda x: module(x, time, layout.runs, table)

    return list(map(build, blocks))


def floor(case: Case, blocks: Sequence[Block]) -> list[Step]:
    """The four matmuls in the blocks' own type, and exact attention, on inputs that are ready."""
    config, rows, kind = case.config, case.layout.rows, blocks[0].qkv.format
    wide = torch.bfloat16 if case.kernels.dense == "native" else torch.float32
    dtype = {"bf16": wide, "int8": torch.int8, "fp8": FP8}[kind]
    make = RandomTensors(case.modulation.device)
    inputs = {width: make.normal(rows, width, std=20).to(dtype) for width in {k for _, k in config.matrix_shapes}}
    q, k, v = make.normal(3, rows, config.num_attention_heads, config.attention_head_dim)
    one = unit_scale(q.device)

    def build(block: Block) -> Step:
        weights = [getattr(block, name).weight.to(dtype) for name in block.parts]

        def step(x: Tensor) -> Tensor:
            for weight in weights:
                ready = inputs[weight.shape[1]]
                if kind == "fp8":
                    torch._scaled_mm(ready, weight.T, one, one, out_dtype=torch.bfloat16)
                elif kind == "int8":
                    torch._int_mm(ready, weight.T)
                else:
                    F.linear(ready, weight)
            case.kernels.attend(q, k, v)
            return x

        return step

    return list(map(build, blocks))

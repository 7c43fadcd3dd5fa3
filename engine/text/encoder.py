"""Qwen3-VL up to the layer whose output is the conditioning, with transformers' own arithmetic."""

import contextlib
import copy
from typing import Any

import torch
from transformers import PreTrainedModel, Qwen3VLConfig, Qwen3VLModel

from ..devices import Ticker, check_finite
from ..kernels.kernel_set import KernelSet
from ..modules import Call
from ..progress import Progress
from ..weights import Tensors, Weights
from .depth import ENCODER_LAYERS
from .linear import QuantisedLinear

LAYER_UNITS = [f"layer.{i}" for i in range(ENCODER_LAYERS)]


def restore_buffers(model: PreTrainedModel, device: torch.device) -> PreTrainedModel:
    """Rotary frequencies are not in the files. As from_pretrained does, work them out on the CPU."""
    for module in model.modules():
        if any(buffer.is_meta for buffer in module.buffers(recurse=False)):
            model._init_weights(module.to_empty(device="cpu", recurse=False))
            module.to(device)
    return model


def encode(
    config: Qwen3VLConfig,
    weights: Weights,
    ids: list[int],
    vision: Tensors,
    device: torch.device,
    progress: Progress,
    count: int = ENCODER_LAYERS,
    kernels: KernelSet | None = None,
) -> torch.Tensor:
    """The state after `count` layers, [tokens, width] on the CPU.

    `vision` is the image processor's output, if any. `kernels` are for the layers that a file holds quantised.
    """
    # The layers come from `weights`, and building empty ones would take a fifth of a second each time.
    layerless = copy.deepcopy(config)
    layerless.text_config.num_hidden_layers = 0
    layerless.vision_config.depth = 0
    with torch.device("meta"):
        model = Qwen3VLModel(layerless)
    text = model.language_model
    tick = Ticker("encoding", count, device, progress)
    with contextlib.ExitStack() as stack:
        layers = stack.enter_context(contextlib.closing(weights.stream(LAYER_UNITS[:count])))

        def run_layer(*args: Any, **kwargs: Any) -> torch.Tensor:
            layer = next(layers)
            for module in layer.modules():
                if isinstance(module, QuantisedLinear):
                    module.kernels = kernels
            state = layer(*args, **kwargs)
            tick()
            return state

        text.embed_tokens = Call(lambda tokens: weights.get("embedding")(tokens))
        text.layers = torch.nn.ModuleList([Call(run_layer)] * count)
        text.norm = torch.nn.Identity()
        model.visual = None
        pictures = {name: tensor.to(device) for name, tensor in vision.items() if name != "pixel_values"}
        if vision:
            pictures["pixel_values"] = vision["pixel_values"].to(device, torch.bfloat16)
            model.visual = weights.get("vision")
            for block in model.visual.blocks:  # so that Cancel is seen
                stack.enter_context(block.register_forward_hook(lambda *_: tick(0)))
        tokens = torch.tensor([ids], device=device)
        state = restore_buffers(model, device).eval()(
            input_ids=tokens,
            attention_mask=torch.ones_like(tokens),
            mm_token_type_ids=(tokens == config.image_token_id).long(),
            use_cache=False,
            **pictures,
        )
    return check_finite(state.last_hidden_state[0].cpu(), "text encoder")

"""Qwen3-VL up to the layer whose output is the conditioning, with transformers' own arithmetic."""

import contextlib
import copy
from typing import Any

import torch
from transformers import Qwen3VLModel

from ..devices import Ticker, check_finite
from ..modules import Call
from ..progress import Progress
from ..weights import Tensors, Weights

LAYERS = 50
LAYER_UNITS = [f"layer.{i}" for i in range(LAYERS)]


def restore_buffers(model: Any, device: torch.device) -> Any:
    """Rotary frequencies are not in the files. As from_pretrained does, work them out on the CPU."""
    for module in model.modules():
        if any(buffer.is_meta for buffer in module.buffers(recurse=False)):
            model._init_weights(module.to_empty(device="cpu", recurse=False))
            module.to(device)
    return model


def encode(
    config: Any,
    weights: Weights,
    ids: list[int],
    vision: Tensors,
    device: torch.device,
    progress: Progress,
    count: int = LAYERS,
) -> torch.Tensor:
    """[tokens, width] on the CPU. `vision` is the image processor's output, or empty."""
    # The layers come from `weights`, and building empty ones would take a fifth of a second each time.
    layerless = copy.deepcopy(config)
    layerless.text_config.num_hidden_layers = layerless.vision_config.depth = 0
    with torch.device("meta"):
        model = Qwen3VLModel(layerless)
    text = model.language_model
    tick = Ticker("encoding", count, device, progress)
    with contextlib.ExitStack() as stack:
        layers = stack.enter_context(contextlib.closing(weights.stream(LAYER_UNITS[:count])))

        def run_layer(*args: Any, **kwargs: Any) -> torch.Tensor:
            state = next(layers)(*args, **kwargs)
            tick()
            return state

        text.embed_tokens = Call(lambda tokens: weights.get("embedding")(tokens))
        text.layers = torch.nn.ModuleList([Call(run_layer)] * count)
        text.norm = torch.nn.Identity()
        model.visual = weights.get("vision") if vision else None
        for block in model.visual.blocks if vision else ():
            stack.enter_context(block.register_forward_hook(lambda *_: tick(0)))
        tokens = torch.tensor([ids], device=device)
        state = restore_buffers(model, device).eval()(
            input_ids=tokens,
            attention_mask=torch.ones_like(tokens),
            mm_token_type_ids=(tokens == config.image_token_id).long(),
            use_cache=False,
            **{k: v.to(device, torch.bfloat16 if k == "pixel_values" else v.dtype) for k, v in vision.items()},
        )
    return check_finite(state.last_hidden_state[0].cpu(), "text encoder")

"""Stock diffusers, loaded as the docs define "right". It shares no code with the pack."""

import contextlib
import copy
import functools
import json

import numpy as np
import torch
from diffusers import ModularPipeline
from transformers import BitsAndBytesConfig, Qwen3VLConfig, Qwen3VLForConditionalGeneration


@functools.cache
def stock(folder, encoder="bf16", dtype=torch.bfloat16, device="cpu"):
    pipe = ModularPipeline.from_pretrained(folder)
    names = ["tokenizer", "processor", "vae", "transformer", "scheduler"]
    pipe.load_components(names, pretrained_model_name_or_path=str(folder), dtype=dtype)
    options = {}
    if encoder == "nf4":
        config = json.loads((folder / "text_encoder/config.json").read_text())
        config["text_config"]["num_hidden_layers"] = 51
        options["config"] = Qwen3VLConfig.from_dict(config)
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=torch.bfloat16,
            bnb_4bit_use_double_quant=False,
            llm_int8_skip_modules=["model.visual", "lm_head"],
        )
        options["device_map"] = device
    model = Qwen3VLForConditionalGeneration.from_pretrained(folder / "text_encoder", dtype=dtype, **options)
    pipe.update_components(text_encoder=model)
    if device != "cpu":
        pipe.to(device)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def run(pipe, prompt, width=64, height=64, seed=0, min_canvas=32, images=None, **inputs):
    """(pixels, latent) of one picture."""
    state = pipe(
        prompt=prompt,
        width=width,
        height=height,
        min_generation_area=min_canvas**2,
        generator=torch.Generator("cpu").manual_seed(seed),
        **inputs,
        **({"image": list(images)} if images else {}),
    )
    return np.array(state.get("images")[0]), state.get("latents").cpu()


@contextlib.contextmanager
def driven(pipe, sigmas, heads, after_step=lambda rows, sigma: rows):
    """Stock on other sigmas. `heads` gives each step's weight for each head, and `after_step` may change the rows."""
    model, own, own_sigmas, step = (
        pipe.transformer,
        pipe.transformer.pdd_proj_out,
        pipe.config.sample_sigmas,
        pipe.scheduler.step,
    )
    mixed, later = torch.nn.ModuleList(copy.deepcopy(own[0]) for _ in heads), iter(sigmas[1:])
    for head, weights in zip(mixed, heads, strict=True):
        for name, tensor in head.named_parameters():
            tensor.data = sum(weight * getattr(own[index], name).data for index, weight in weights.items())
    model.pdd_proj_out, pipe.scheduler.step = mixed, lambda *a, **k: (after_step(step(*a, **k)[0], next(later)),)
    pipe.register_to_config(sample_sigmas=list(sigmas))
    model.register_to_config(num_pdd_heads=len(mixed))
    try:
        yield pipe
    finally:
        model.pdd_proj_out = own
        model.register_to_config(num_pdd_heads=len(own))
        pipe.register_to_config(sample_sigmas=own_sigmas)
        del pipe.scheduler.step


def distance(a, b):
    return float((a.float().flatten() - b.float().flatten()).norm() / b.float().norm())

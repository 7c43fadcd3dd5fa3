"""LoRAs that ComfyUI's and other packs' loaders put on To Model, against H3 Kiln LoRA's own reading of the file."""

import json

import pytest
import torch
from core_graphs import latent_of, patched, save_lora, with_the_packs_sampler
from oracle import distance
from running import CPU, SMALL, at, encode, generate, make, node
from safetensors.torch import load_file, save_file

from h3_kiln.loaders.lora.adapter import with_lora
from h3_kiln.loaders.open import open_transformer, open_vae
from h3_kiln.pipeline.request import Request

LOADERS = ["LoraLoaderModelOnly", "LoraLoaderBypassModelOnly"]
DIFFUSERS = {
    "transformer.transformer_blocks.0.attn.to_v": (128, 64),
    "transformer.transformer_blocks.1.attn.to_out.0": (64, 128),
    "transformer.proj_in": (64, 96),
    "transformer.pdd_proj_out.5": (96, 64),
}
COMFYUI = {"diffusion_model.blocks.0.attn.qkv_proj": (384, 64), "diffusion_model.final_layer.video_out": (96, 64)}


@pytest.fixture(scope="module")
def expected(plain):
    """The Sampler's latent with H3 Kiln LoRA, for each (path, strength)."""
    conditioning = encode(plain)

    def latent(*loras, **request):
        handle = open_transformer(at(plain))
        for path, strength in loras:
            handle = with_lora(handle, at(path), strength)
        return generate(handle, open_vae(at(plain)), conditioning, Request(**SMALL, **request), CPU).latents

    return latent


def loader(kind, name, strength=0.8):
    return node(kind, lora_name=name, strength_model=strength)


def rewritten(path, change):
    save_file(change(load_file(path)), path)
    return path


def save_dialects(server):
    """By name. Each has a dialect or a place for its scale that ComfyUI itself does not read."""
    config = save_lora(server, "peft/adapter_model.safetensors", DIFFUSERS).with_name("adapter_config.json")
    config.write_text(json.dumps({"r": 4, "lora_alpha": 2}))
    save_lora(server, "header.safetensors", COMFYUI, {"alpha": "2"})
    magnitude = {"diffusion_model.blocks.0.attn.qkv_proj.magnitude": torch.linspace(0.5, 3, 384)}
    rewritten(save_lora(server, "dora.safetensors", COMFYUI), lambda tensors: tensors | magnitude)
    random = torch.Generator().manual_seed(0)
    lokr = {"lokr_w1": (4, 4), "lokr_w2_a": (16, 2), "lokr_w2_b": (2, 32)}
    loha = {"hada_w1_a": (64, 2), "hada_w1_b": (2, 128), "hada_w2_a": (64, 2), "hada_w2_b": (2, 128)}
    shapes = {f"lycoris_blocks_0_attn_out_proj.{role}": shape for role, shape in lokr.items()}
    shapes |= {f"lycoris_blocks_1_attn_out_proj.{role}": shape for role, shape in loha.items()}
    shapes |= {"lycoris_blocks_1_norm1.diff": (64,), "lycoris_condition_proj.diff_b": (64,)}
    tensors = {key: torch.randn(shape, generator=random) / 2 for key, shape in shapes.items()}
    save_file(tensors, server.base / "models/loras/lycoris.safetensors")
    return ["peft/adapter_model.safetensors", "header.safetensors", "dora.safetensors", "lycoris.safetensors"]


@pytest.mark.parametrize("kind", LOADERS)
def test_each_loader_keeps_every_dialect_and_scale(served, expected, kind):
    logged = len(served.log())
    for name in save_dialects(served):
        path = served.base / "models/loras" / name
        nodes = patched(loader(kind, name))
        assert distance(latent_of(served, nodes), expected((path, 0.8))) < 0.01, name
        assert distance(expected((path, 0.4)), expected((path, 0.8))) > 0.02, name
        assert torch.equal(latent_of(served, with_the_packs_sampler(nodes)), expected((path, 0.8))), name
    assert "not loaded" not in served.log()[logged:].lower()
    assert distance(latent_of(served, patched(seed=2)), expected(seed=2)) < 0.01


def test_a_stack_of_loaders_serves_the_sampler_and_its_record(served, expected):
    first = save_lora(served, "stack/first.safetensors", DIFFUSERS)
    second = save_lora(served, "stack/second.safetensors", COMFYUI)
    stack = [loader(LOADERS[1], "stack/first.safetensors", 0.5), loader(LOADERS[1], "stack/second.safetensors", -0.3)]
    stack.append(loader(LOADERS[0], "stack/first.safetensors", 0.2))
    nodes = with_the_packs_sampler(patched(*stack))
    assert distance(latent_of(served, nodes), expected((first, 0.7), (second, -0.3))) < 0.01
    nodes["save"] = node("H3KilnSave", images=["sampler", 0], filename_prefix="stack")
    record = json.dumps(served.run(nodes).images[0].info, default=str)
    assert record.count("stack/first.safetensors") >= 2 and "as a node changed it" not in record


def test_patches_are_taken_as_a_node_hands_them_over(served, expected, tmp_path):
    path = save_lora(served, "blocks.safetensors", DIFFUSERS)
    tensors = load_file(path)
    for block in "01":
        save_file({key: tensor for key, tensor in tensors.items() if f"blocks.{block}." in key}, tmp_path / block)
    weighted = patched(node("TestBlockLora", name=path.name, strengths="1.5 -0.5"))
    by_block = expected((tmp_path / "0", 1.5), (tmp_path / "1", -0.5))
    assert distance(latent_of(served, weighted), by_block) < 0.01 < distance(by_block, expected((path, 1.5)))
    assert distance(latent_of(served, with_the_packs_sampler(weighted)), by_block) < 0.01
    kinds = [part["kind"] for part in served.get("/h3-kiln/status")["components"]]
    assert "lora" in kinds  # in the pack's cache, and so in its budget
    third = latent_of(served, patched(node("TestPatch", change="a third of qkv")))
    assert distance(third, expected((tmp_path / "0", 1.5))) < 0.01 < distance(third, expected())
    assert served.run(patched(node("TestPatch", change="another model's LoRA"))).error is None
    doubled = latent_of(served, patched(node("TestScaledLora", name=path.name)))
    assert distance(doubled, expected((path, 2))) < 0.01 < distance(doubled, expected((path, 1)))


def test_a_few_step_lora_brings_its_sigmas_to_the_simple_scheduler(served, plain, expected):
    path = save_lora(served, "few.safetensors", metadata={"modelspec.title": "MiniMax-H3-Image-pDMD-2steps"})
    few_step = loader(LOADERS[0], path.name, 1)
    assert distance(latent_of(served, patched(few_step, steps=2)), expected((path, 1))) < 0.01
    assert torch.equal(latent_of(served, with_the_packs_sampler(patched(few_step))), expected((path, 1)))
    assert "is for 2 steps, not 6" in served.run(patched(few_step)).error
    on_the_grid = patched(few_step)
    on_the_grid["model"]["inputs"]["spacing"] = "grid"
    assert distance(latent_of(served, on_the_grid), expected((path, 1), spacing="grid")) < 0.01
    assert distance(latent_of(served, patched(steps=2)), make(plain, steps=2).latents) < 0.01


@pytest.mark.parametrize("kind", ["LoraLoader", "LoraLoaderBypass"])
def test_what_would_be_left_out_or_guessed_is_refused(served, kind):
    def error(name, strength_clip=1):
        inputs = {"clip": ["clip", 0], "lora_name": name, "strength_model": 1, "strength_clip": strength_clip}
        nodes = patched(node(kind, **inputs))
        nodes["text"]["inputs"]["clip"] = ["patch0", 1]
        return served.run(nodes).error

    save_lora(served, "encoder.safetensors", COMFYUI | {"lora_te_layers_0_mlp_up_proj": (4, 4)})
    assert "Set strength_clip to 0" in error("encoder.safetensors") and error("encoder.safetensors", 0) is None
    save_lora(served, "flux.safetensors", {"diffusion_model.double_blocks.0.img_attn.qkv": (4, 4)})
    assert "trained on MiniMax-H3-Image" in error("flux.safetensors")
    save_lora(served, "diffsynth.safetensors", {"blocks.0.attn.qkv_proj": (384, 64)}, ending="lora_{}.default.weight")
    assert "qkv_order" in error("diffsynth.safetensors")

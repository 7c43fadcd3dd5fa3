"""Graphs on ComfyUI's own nodes."""

import torch
from running import PROMPT, graph, node
from safetensors.torch import load_file, save_file

SETTINGS = {"seed": 0, "steps": 6, "cfg": 1, "sampler_name": "euler", "scheduler": "simple", "denoise": 1}


def ksampler(model="plain", prompt=PROMPT, kernels="fast", side=64, batch=1, **settings):
    """It saves its picture and its latent."""
    loaders = {name: graph(model, encoder="bf16")[name] for name in ("encoder", "transformer", "vae")}
    links = {"model": ["model", 0], "positive": ["text", 0], "negative": ["blank", 0], "latent_image": ["empty", 0]}
    return loaders | {
        "model": node("H3KilnToModel", transformer=["transformer", 0], kernels=kernels),
        "clip": node("H3KilnToClip", encoder=["encoder", 0]),
        "text": node("CLIPTextEncode", clip=["clip", 0], text=prompt),
        "blank": node("CLIPTextEncode", clip=["clip", 0], text=""),
        "empty": node("EmptyLatentImage", width=side, height=side, batch_size=batch),
        "sampler": node("KSampler", **links | SETTINGS | settings),
        "decode": node("VAEDecode", samples=["sampler", 0], vae=["vae", 0]),
        "save": node("SaveImage", images=["decode", 0], filename_prefix="test"),
        "latent": node("SaveLatent", samples=["sampler", 0], filename_prefix="latent"),
    }


def latent_of(server, nodes):
    result = server.run(nodes)
    assert result.error is None, server.log()[-2500:]
    (saved,) = result.outputs["latent"]["latents"]
    return load_file(server.base / "output" / saved["subfolder"] / saved["filename"])["latent_tensor"]


def patched(*patches, **settings):
    """A KSampler's graph, with those nodes between To Model and it. It saves only the latent."""
    nodes = ksampler(**settings)
    del nodes["decode"], nodes["save"]
    source = "model"
    for number, patch in enumerate(patches):
        nodes[f"patch{number}"] = node(patch["class_type"], **{"model": [source, 0]} | patch["inputs"])
        source = f"patch{number}"
    nodes["sampler"]["inputs"]["model"] = [source, 0]
    return nodes


def with_the_packs_sampler(nodes):
    """The same graph with the pack's Sampler, on KSampler's model and prompt."""
    inputs = nodes["sampler"]["inputs"]
    sampler = graph()["sampler"]
    sampler["inputs"] |= {"transformer": inputs["model"], "conditioning": inputs["positive"]}
    return nodes | {"sampler": sampler, "latent": node("SaveLatent", samples=["sampler", 1], filename_prefix="latent")}


def save_lora(server, name, layers=None, metadata=None, ending="lora_{}.weight"):
    """For the checkpoint "plain", in the server's folder. `layers` has each one's rows and columns."""
    random = torch.Generator().manual_seed(0)
    tensors = {}
    for layer, (rows, columns) in (layers or {"diffusion_model.blocks.1.attn.out_proj": (64, 128)}).items():
        tensors[f"{layer}.{ending.format('A')}"] = torch.randn(4, columns, generator=random) / 3
        tensors[f"{layer}.{ending.format('B')}"] = torch.randn(rows, 4, generator=random) / 3
    path = server.base / "models/loras" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, path, metadata)
    return path

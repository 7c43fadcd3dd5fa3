"""Graphs on core's nodes."""

from running import PROMPT, graph, node
from safetensors.torch import load_file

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

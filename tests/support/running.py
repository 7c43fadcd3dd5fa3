"""One picture from the pack: in this process, or as a graph for ComfyUI."""

import torch

from h3_kiln.engine.pictures.references import Picture
from h3_kiln.engine.progress import Progress
from h3_kiln.loaders.find import Location
from h3_kiln.loaders.open import open_encoder, open_transformer, open_vae
from h3_kiln.pipeline.encoding import Encoding
from h3_kiln.pipeline.executor import LocalExecutor
from h3_kiln.pipeline.job import Job
from h3_kiln.pipeline.request import Request

CPU = torch.device("cpu")
PROMPT = "a red circle on a blue background"
SMALL = {"width": 64, "height": 64, "min_canvas": 32}


def at(path):
    return Location(path.name, path)


def encode(folder, prompt=PROMPT, images=(), encoder="bf16", soft_start=False, progress=None, device=CPU):
    pictures = [image if isinstance(image, Picture) else Picture(image) for image in images]
    encoding = Encoding(open_encoder(at(folder), encoder), prompt, pictures, soft_start)
    return LocalExecutor(device).encode(encoding, progress or Progress())


def generate(transformer, vae, conditioning, request, device=CPU, progress=None, **job):
    return LocalExecutor(device).run([Job(transformer, vae, conditioning, request, **job)], progress or Progress())[0]


def make(
    folder,
    prompt=PROMPT,
    images=(),
    encoder="bf16",
    precision="auto",
    conditioning=None,
    progress=None,
    device=CPU,
    start=None,
    upscaler=None,
    **request,
):
    conditioning = conditioning or encode(folder, prompt, images, encoder, progress=progress, device=device)
    models = open_transformer(at(folder), precision), open_vae(at(folder))
    return generate(*models, conditioning, Request(**SMALL | request), device, progress, start=start, upscaler=upscaler)


def node(kind, **inputs):
    return {"class_type": kind, "inputs": inputs}


def graph(model="plain", prompt=PROMPT, encoder="auto", precision="auto", images=(), **sampler):
    """`images` are names in ComfyUI's input folder."""
    sockets = {f"images.image_{n}": [f"image{n}", 0] for n in range(1, len(images) + 1)}
    links = {"transformer": ["transformer", 0], "vae": ["vae", 0], "conditioning": ["encode", 0]}
    return {
        "encoder": node("H3KilnEncoderLoader", model=model, precision=encoder),
        "transformer": node("H3KilnTransformerLoader", model=model, precision=precision),
        "vae": node("H3KilnVAELoader", model=model),
        **{f"image{n}": node("LoadImage", image=name) for n, name in enumerate(images, 1)},
        "encode": node("H3KilnEncode", encoder=["encoder", 0], prompt=prompt, **sockets),
        "sampler": node("H3KilnSampler", **links, **{**SMALL, "seed": 0, "batch_size": 1, "kernels": "fast"} | sampler),
        "save": node("SaveImage", images=["sampler", 0], filename_prefix="test"),
    }

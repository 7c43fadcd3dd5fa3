"""Pictures and small helpers for the tests of the class, the command and the routes."""

import io
import time

import numpy as np
from PIL import Image

from h3_kiln.api.cli import main

TINY = ["--size", "64x64", "--min-canvas", "32"]


def noise(width=96, height=64, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def saved(image, format="png", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def opened(data):
    image = Image.open(io.BytesIO(data))
    image.load()
    return image


def pixels(image):
    return image.size, image.mode, image.tobytes()


def soft_mask(size, box):
    """Transparent inside `box`, with every degree of alpha along its top."""
    alpha = np.full(size[::-1], 255, np.uint8)
    left, top, right, bottom = box
    alpha[top:bottom, left:right] = 0
    alpha[top : top + 16, left : left + 16] = np.arange(256).reshape(16, 16)
    mask = Image.new("RGB", size)
    mask.putalpha(Image.fromarray(alpha))
    return mask


def command(*args):
    return main([str(arg) for arg in args])


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value


def write_lora(path, seed=0, metadata=None):
    """For the `sharded` checkpoint."""
    import torch
    from safetensors.torch import save_file

    random = torch.Generator().manual_seed(seed)
    down = torch.randn(1, 320, generator=random)
    up = torch.randn(192, 1, generator=random) / 4
    save_file({"blocks.0.mlp.fc2.lora_A.weight": down, "blocks.0.mlp.fc2.lora_B.weight": up}, path, metadata)
    return path

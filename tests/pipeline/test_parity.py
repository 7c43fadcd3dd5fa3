"""The pack against stock diffusers, and proof that each comparison can fail."""

import json
import shutil

import numpy as np
import oracle
import pytest
import torch
from diffusers import attention_backend
from PIL import Image
from running import CPU, PROMPT, at, encode, graph, make
from safetensors.torch import load_file, save_file
from skimage import data

from h3_kiln.engine.vae import tiles
from h3_kiln.engine.vae.autoencoder import _module
from h3_kiln.loaders.open import open_vae


def photo(name, width, height):
    return Image.fromarray(getattr(data, name)()).convert("RGB").resize((width, height))


@pytest.mark.parametrize("encoder", ["nf4", "bf16"])
@pytest.mark.parametrize(
    ("model", "width", "height", "min_canvas"),
    [("plain", 333, 301, 32), ("plain", 97, 61, 320), ("sharded", 521, 290, 64), ("sharded", 45, 130, 288)],
)
def test_reference_is_stock_byte_for_byte_through_comfyui(served, request, model, encoder, width, height, min_canvas):
    size = {"width": width, "height": height, "min_canvas": min_canvas, "seed": 2**40 + width}
    result = served.run(graph(model, encoder=encoder, kernels="reference", **size))
    assert result.error is None
    pipe = oracle.stock(request.getfixturevalue(model), encoder)
    assert np.array_equal(np.array(result.images[0]), oracle.run(pipe, PROMPT, **size)[0])


@pytest.mark.parametrize("encoder", ["nf4", "bf16"])
@pytest.mark.parametrize("count", [1, 2, 11])
def test_edits_are_stock_byte_for_byte_through_comfyui(served, sharded, count, encoder):
    sizes = [(101, 77), (40, 90), (300, 200), (64, 64), (127, 333)]
    photos = [photo(("astronaut", "coffee", "chelsea")[i % 3], *sizes[i % 5]) for i in range(count)]
    names = [served.upload(image, f"parity{i}.png") for i, image in enumerate(photos)]
    prompt, size = f"put <Picture 1> beside <Picture {count}>", {"width": 90, "height": 70, "seed": 5}
    expected = oracle.run(oracle.stock(sharded, encoder), prompt, images=photos, **size)[0]
    ours = served.run(graph("sharded", prompt, encoder, images=names, kernels="reference", **size))
    assert ours.error is None
    assert np.array_equal(np.array(ours.images[0]), expected)
    if count > 1:
        names[:2] = names[1::-1]
        swapped = served.run(graph("sharded", prompt, encoder, images=names, kernels="reference", **size))
        assert np.abs(np.array(swapped.images[0]).astype(int) - expected).mean() > 1


def test_an_edit_at_the_released_reference_sizes_is_stock(plain):
    photos = [photo("astronaut", 210, 200)]  # enlarged to 1024 for both the VAE and the encoder
    ours = make(plain, images=photos, kernels="reference")
    assert np.array_equal(ours.pixels[0], oracle.run(oracle.stock(plain), PROMPT, images=photos)[0])


@pytest.mark.parametrize(("model", "pictures"), [("plain", 0), ("sharded", 0), ("sharded", 2)])
def test_fast_is_as_near_to_float32_as_stock_is(request, model, pictures):
    folder, photos = request.getfixturevalue(model), [photo("coffee", 300, 100), photo("chelsea", 70, 90)][:pictures]
    size = {"width": 288, "height": 160, "images": photos}
    exact = oracle.run(oracle.stock(folder, dtype=torch.float32), PROMPT, **size)[1]
    pixels, latent = oracle.run(oracle.stock(folder), PROMPT, **size)
    bound, ours = 1.5 * oracle.distance(latent, exact), make(folder, **size)
    assert oracle.distance(ours.latents, exact) <= bound
    assert np.abs(ours.pixels[0].numpy().astype(int) - pixels).mean() < 2
    assert torch.equal(make(folder, **size).pixels, ours.pixels)
    assert oracle.distance(make(folder, "Two ferns, seen from above.", **size).latents, exact) > 2 * bound


def swap(path, first, second):
    tensors = load_file(path)
    for name in [name for name in tensors if first in name]:
        other = name.replace(first, second)
        tensors[name], tensors[other] = tensors[other], tensors[name]
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path.with_suffix(".new"), {"format": "pt"})
    path.with_suffix(".new").replace(path)


def other_sigmas(folder):
    index = json.loads((folder / "modular_model_index.json").read_text())
    index["sample_sigmas"][3] = 0.7
    (folder / "modular_model_index.json").write_text(json.dumps(index))


WEIGHTS = "transformer_diffusers/diffusion_pytorch_model.safetensors"


@pytest.mark.parametrize(
    "mistake",
    [
        lambda folder: swap(folder / "text_encoder/model.safetensors", "layers.49.", "layers.50."),
        lambda folder: swap(folder / WEIGHTS, "pdd_proj_out.4", "pdd_proj_out.5"),
        lambda folder: swap(folder / WEIGHTS, "transformer_blocks.1.adaln", "transformer_blocks.2.adaln"),
        other_sigmas,
    ],
    ids=["encoder layer", "head", "AdaLN", "sigma"],
)
def test_a_mistake_breaks_both_comparisons(plain, tmp_path, mistake):
    pixels, latent = oracle.run(oracle.stock(plain), PROMPT)
    exact = oracle.run(oracle.stock(plain, dtype=torch.float32), PROMPT)[1]
    folder = shutil.copytree(plain, tmp_path / "wrong")
    assert np.array_equal(make(folder, kernels="reference").pixels[0], pixels)
    mistake(folder)
    assert not np.array_equal(make(folder, kernels="reference").pixels[0], pixels)
    assert oracle.distance(make(folder).latents, exact) > 1.5 * oracle.distance(latent, exact)


def test_nf4_is_not_bf16(plain):
    a, b = (encode(plain, encoder=precision).segments[0].embeddings for precision in ("nf4", "bf16"))
    assert 0.01 < oracle.distance(a, b) < 0.5


def test_the_longest_prompt_is_stocks_and_one_that_stock_would_cut_is_refused(served, plain):
    assert "has 4,097 tokens" in served.run(graph(prompt="red" + " blue" * 4095)).error
    prompt = "red" + " blue" * 4094
    result = served.run(graph(prompt=prompt, encoder="bf16", kernels="reference"))
    assert np.array_equal(np.array(result.images[0]), oracle.run(oracle.stock(plain), prompt)[0])


def test_reference_ignores_the_attention_that_others_chose_for_diffusers(plain):
    expected = oracle.run(oracle.stock(plain), PROMPT)[0]
    with attention_backend("_native_math"):
        assert not np.array_equal(oracle.run(oracle.stock(plain), PROMPT)[0], expected)
        assert np.array_equal(make(plain, kernels="reference").pixels[0], expected)


def test_a_fast_decode_leaves_nothing_behind_for_a_reference_one(plain):
    fast, reference = (make(plain, kernels=kernels).pixels[0] for kernels in ("fast", "reference"))
    assert np.array_equal(reference, oracle.run(oracle.stock(plain), PROMPT)[0])
    assert not torch.equal(fast, reference)


def test_fast_blending_has_no_step_where_overlaps_cross(plain):
    handle = open_vae(at(plain))
    vae = _module(handle.config, handle.component.units["decoder"].read(CPU, None))
    flat = [[torch.full((256, 256), value) for value in row] for row in ((0.0, 0.0), (1.0, 0.0))]
    stock = vae._stitch_tiles(flat, [64], [64])
    ours = torch.zeros(448, 448)
    for row, down in zip(flat, tiles.ramps(vae, 448, CPU), strict=True):
        for tile, across in zip(row, tiles.ramps(vae, 448, CPU), strict=True):
            ours[down.pixels, across.pixels] += tile * torch.outer(down.weights, across.weights)
    steps = [max(image.diff(dim=axis).abs().max() for axis in (0, 1)) for image in (stock, ours)]
    assert steps[0] > 0.9
    assert steps[1] <= 1 / 64 + 1e-6
    stock[192:256, 192:256] = ours[192:256, 192:256]
    assert torch.allclose(stock, ours, atol=1e-6)
    for length in range(16, 1600, 16):
        total, ramps = torch.zeros(length), tiles.ramps(vae, length, CPU)
        for ramp in ramps:
            total[ramp.pixels] += ramp.weights
        assert torch.allclose(total, torch.ones(length))
        assert tiles.count(length, 16) == len(ramps)

"""The whole job on the GPU, at a width that engages the tuned kernels. Without a GPU it runs on the CPU, narrower."""

import contextlib
import importlib.util
import shutil

import numpy as np
import oracle
import pytest
import torch
from api_tools import noise
from checkpoints import Recipe, build
from comfy_host import Comfy
from model_fixtures import SMALL_EDGES
from running import PROMPT, at, encode, generate, graph, make
from safetensors.torch import save_file

from h3_kiln.engine.devices import find_device
from h3_kiln.engine.progress import Progress
from h3_kiln.loaders.lora.adapter import with_lora
from h3_kiln.loaders.open import open_transformer, open_vae
from h3_kiln.memory import budget
from h3_kiln.memory.disk_cache import ENCODINGS
from h3_kiln.memory.placement import Placement
from h3_kiln.pipeline.needs import of_sampling
from h3_kiln.pipeline.request import Request
from h3_kiln.pipeline.transformer import kernels_for

CUDA = torch.cuda.is_available()
DEVICE = find_device("cuda" if CUDA else "cpu")
WIDTH, LAYERS = (1024, 12) if CUDA else (384, 8)
SIZE = {"width": 512, "height": 384} if CUDA else {"width": 96, "height": 64}
ENCODER = "nf4" if importlib.util.find_spec("bitsandbytes") else "bf16"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    shape = {"hidden_size": WIDTH, "num_attention_heads": WIDTH // 128, "attention_head_dim": 128, "rope_freq_dim": 16}
    recipe = Recipe(
        transformer=shape | {"ffn_dim": 2 * WIDTH, "num_layers": LAYERS},
        pipeline=SMALL_EDGES,
        vision_min_pixels=64 * 64,
    )
    return build(recipe).save(tmp_path_factory.mktemp("checkpoints") / "wide")


def picture(folder, **options):
    return make(folder, **{"device": DEVICE, "encoder": ENCODER, **SIZE} | options)


def stock(folder, images=(), dtype=torch.bfloat16):
    pipe = oracle.stock(folder, ENCODER if dtype == torch.bfloat16 else "bf16", dtype, str(DEVICE))
    return oracle.run(pipe, PROMPT, images=images, **SIZE)


@pytest.mark.parametrize("images", [(), (noise(),)], ids=["text", "edit"])
def test_reference_is_stock_and_fast_is_as_near_to_float32(folder, images):
    assert np.array_equal(picture(folder, images=images, kernels="reference").pixels[0], stock(folder, images)[0])
    exact = stock(folder, images, torch.float32)[1]
    fast, plain = (picture(folder, images=images, encoder="bf16", kernels=kernels) for kernels in ("fast", "reference"))
    assert oracle.distance(fast.latents, exact) <= 1.5 * oracle.distance(plain.latents, exact)
    assert fast.kernels["pointwise"] == ("compiled" if CUDA else "eager"), fast.warnings


@pytest.mark.parametrize(("precision", "limit"), [("bf16", 0), ("int8", 0.1), ("fp8", 0.2)])
def test_first_cached_and_streamed_loads_give_the_same_bytes(folder, empty_cache, monkeypatch, precision, limit):
    def afresh():
        empty_cache.release()
        shutil.rmtree(ENCODINGS.folder, ignore_errors=True)
        return picture(folder, precision=precision)

    first = afresh()
    assert oracle.distance(first.latents, picture(folder).latents) <= limit
    assert torch.equal(afresh().pixels, first.pixels)
    needs = of_sampling(first.job, kernels_for(first.job.workload, DEVICE, Progress()), DEVICE)
    room = (needs.least(DEVICE) + needs.whole(DEVICE)) // 2 + budget.DEVICE_RESERVE
    monkeypatch.setattr(budget, "read_memory", lambda _: budget.Readings(10**11, 10**11, room - empty_cache.held()))
    monkeypatch.setenv("H3_KILN_CACHE_DIR", f"{ENCODINGS.folder.parent}-streamed")
    assert torch.equal(afresh().pixels, first.pixels)
    assert any(part["host_bytes"] for part in empty_cache.describe())


def test_a_streamed_first_encode_is_the_resident_one(folder, empty_cache, monkeypatch):
    expected = encode(folder, encoder=ENCODER, device=DEVICE).segments[0].embeddings
    empty_cache.release()
    monkeypatch.setenv("H3_KILN_CACHE_DIR", f"{ENCODINGS.folder.parent}-streamed")
    monkeypatch.setattr("h3_kiln.memory.placement.Needs.place", lambda needs, *_: Placement([], True, 0))
    assert torch.equal(encode(folder, encoder=ENCODER, device=DEVICE).segments[0].embeddings, expected)
    assert empty_cache.held() == 0


def test_cancel_and_unload(folder, empty_cache):
    def cancel(stage, done, total):
        if (stage, done) == ("sampling", LAYERS + 1):
            raise InterruptedError

    expected = picture(folder).pixels
    with pytest.raises(InterruptedError):
        picture(folder, progress=Progress().replacing(update=cancel))
    assert torch.equal(picture(folder).pixels, expected)
    held, allocated = empty_cache.held(), torch.cuda.memory_allocated() if CUDA else 0
    empty_cache.release()
    assert held > 0 == empty_cache.held() and (not CUDA or allocated - torch.cuda.memory_allocated() > 0.99 * held)


@pytest.mark.parametrize("precision", ["bf16", "int8", "fp8"])
def test_a_lora_changes_fast_as_it_changes_reference(folder, tmp_path, precision):
    random, tensors, base = torch.Generator().manual_seed(0), {}, open_transformer(at(folder), precision)
    for block in range(LAYERS):
        for name, shape in {
            "attn.to_v": (WIDTH, WIDTH),
            "ff.net.0.proj": (4 * WIDTH, WIDTH),
            "ff.net.2": (WIDTH, 2 * WIDTH),
        }.items():
            tensors[f"transformer_blocks.{block}.{name}.lora_A.weight"] = (
                torch.randn(8, shape[1], generator=random) / shape[1] ** 0.5
            )
            tensors[f"transformer_blocks.{block}.{name}.lora_B.weight"] = torch.randn(shape[0], 8, generator=random) / 4
    save_file(tensors, tmp_path / "style")
    adapted, conditioning = with_lora(base, at(tmp_path / "style"), 1), encode(folder, device=DEVICE)

    def latent(handle, kernels):
        return generate(
            handle, open_vae(at(folder)), conditioning, Request(**SIZE, min_canvas=32, kernels=kernels), DEVICE
        ).latents

    expected = latent(adapted, "reference")
    assert oracle.distance(latent(adapted, "fast"), expected) < 0.3 * oracle.distance(latent(base, "fast"), expected)


@pytest.mark.skipif(not importlib.util.find_spec("comfy_kitchen"), reason="ComfyUI's libraries are not installed")
def test_a_picture_and_an_edit_through_comfyui(folder, tmp_path, request):
    server = (
        Comfy(tmp_path, cpu=False, args=["--front-end-root", tmp_path]) if CUDA else request.getfixturevalue("comfy")
    )
    (server.base / "models/diffusers/wide").symlink_to(folder)
    with server if CUDA else contextlib.nullcontext():
        plain = server.run(graph("wide", encoder=ENCODER, **SIZE))
        edit = server.run(graph("wide", encoder=ENCODER, images=[server.upload(noise(), "wide.png")], **SIZE))
        assert plain.error is None and edit.error is None
        assert server.get("/h3-kiln/status")["device"] == str(DEVICE)
        assert "no checked kernel fits" not in server.log()
    assert np.array_equal(plain.images[0], picture(folder).pixels[0])
    assert np.array_equal(edit.images[0], picture(folder, images=[noise()]).pixels[0])

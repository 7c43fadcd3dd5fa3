"""Sparse attention, joined LoRAs, the fast VAE encoder and loading side by side."""

import threading

import comfy_kitchen
import pytest
import torch
from checkpoints import Recipe, build
from oracle import distance
from running import CPU, PROMPT, SMALL, at, make
from skimage import data

from h3_kiln import Kiln
from h3_kiln.engine.adapters import LowRank, joined
from h3_kiln.engine.kernels import attention
from h3_kiln.engine.kernels.kernel_set import KernelSet
from h3_kiln.engine.progress import Progress
from h3_kiln.engine.vae import autoencoder
from h3_kiln.errors import KilnError
from h3_kiln.loaders.open import open_vae
from h3_kiln.memory.residency import Residency


def test_sol_attention_starts_at_the_third_step_of_a_long_sequence(tmp_path, monkeypatch, empty_cache):
    plain = build(Recipe(transformer={"attention_head_dim": 128})).save(tmp_path / "wide heads")
    with pytest.raises(KilnError, match="attention=sol cannot run on cpu.*Set attention to exact"):
        make(plain, attention="sol")
    calls, real, large = [], comfy_kitchen.sol_attn, {"width": 640, "height": 640}
    monkeypatch.setattr(comfy_kitchen, "sol_attn_is_available", lambda *_: True)  # its eager backend then serves
    monkeypatch.setattr(comfy_kitchen, "sol_attn", lambda *a, **k: calls.append((a[0].shape[1], k)) or real(*a, **k))
    short, exact = make(plain, attention="sol", **large), make(plain, **large)
    assert torch.equal(short.pixels, exact.pixels) and "so it was exact" in short.warnings[0]

    calls.clear()
    monkeypatch.setattr(attention, "SPARSE_ROWS", 400)
    sparse = make(plain, attention="sol", **large)
    layers = sparse.job.transformer.config.num_layers
    assert calls == [(sparse.job.tokens, {"tau": 1.3, "sink_blocks": [0, 1], "key_bias": None})] * 4 * layers
    assert 0 < distance(sparse.latents, exact.latents) < 0.2


def test_several_loras_join_into_one_pair_and_a_shared_down_counts_once():
    shared, other, ups = torch.randn(4, 16), torch.randn(3, 16), torch.randn(3, 8, 4)
    branches = [[LowRank(shared, up, 0.5)] for up in ups]
    branches[1].append(LowRank(other, ups[0, :, :3], -2.0))
    one = joined(branches)
    expected = torch.cat([sum(each.scale * each.up @ each.down for each in own) for own in branches])
    assert torch.allclose(one.up @ one.down, expected, atol=1e-5) and one.down.any(1).sum() == 7


def test_the_fast_vae_encoder_gives_stocks_moments_over_several_tiles(plain):
    vae, photo = open_vae(at(plain)), torch.from_numpy(data.astronaut()[:300, :470].copy())
    tensors = vae.component.units["encoder"].read(CPU, lambda: None)
    with torch.inference_mode():
        fast, stock = (autoencoder.encode(vae.config, tensors, photo, each, Progress()) for each in (KernelSet(), None))
    assert fast.shape == stock.shape and distance(fast, stock) < 1e-4


def test_the_transformer_is_read_beside_the_encoder_and_nothing_twice(plain, empty_cache, monkeypatch):
    expected, loads, load = make(plain, encoder="nf4").pixels[0].numpy().tobytes(), [], Residency.load
    empty_cache.release()
    monkeypatch.setenv("H3_KILN_CACHE_GB", "0")
    monkeypatch.setenv("H3_KILN_CACHE_DIR", str(plain.parent / "no cache"))

    def noted(entry, name, tick):
        loads.append((entry.component.kind, name, threading.current_thread() is threading.main_thread()))
        load(entry, name, tick)

    monkeypatch.setattr(Residency, "load", noted)
    with Kiln(plain) as kiln:
        assert kiln.generate(PROMPT, seed=0, **SMALL)[0].tobytes() == expected
    assert ("transformer", "block.0", False) in loads
    assert len(loads) == len({load[:2] for load in loads})


def test_a_cancel_stops_the_reading_beside_the_encoder(plain, empty_cache):
    def cancel(stage, done, total):
        raise InterruptedError

    with Kiln(plain) as kiln:
        with pytest.raises(InterruptedError):
            kiln.generate("a prompt that is new", progress=cancel, **SMALL)
        assert not [thread for thread in threading.enumerate() if "preload" in thread.name]
    assert empty_cache.held() == 0

"""All compiling happens in the checks. Dynamo traces as on a GPU; the graphs then run without a compiler."""

import functools
from dataclasses import replace

import pytest
import torch
from kernel_tools import (
    BLOCK_BOUNDS,
    CPU,
    PARTS,
    TINY,
    Scene,
    use_decoded_nvfp4_matmul,
    use_portable_matmuls,
)
from running import at
from torch._dynamo.testing import CompileCounterWithBackend

from h3_kiln.engine.adapters import Hadamard
from h3_kiln.engine.blocks import fast_block
from h3_kiln.engine.blocks.fast_block import FastBlocks
from h3_kiln.engine.kernels import compiler
from h3_kiln.engine.kernels.kernel_set import KernelSet
from h3_kiln.engine.kernels.probes import RandomTensors, relative_error
from h3_kiln.engine.progress import Progress
from h3_kiln.engine.vae import autoencoder
from h3_kiln.engine.weights import Dense
from h3_kiln.loaders.open import open_vae
from h3_kiln.memory import kernel_cache
from h3_kiln.memory.kernel_cache import choose_kernels

# As in the released model, no two widths are equal.
CONFIG = replace(TINY, ffn_dim=192)


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    counter = CompileCounterWithBackend("eager")
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, options, **rest: real(function, backend=counter, **rest))
    monkeypatch.setattr(compiler, "compiled", functools.cache(compiler.compiled.__wrapped__))
    monkeypatch.setattr(compiler, "misses", type(compiler.misses)())
    monkeypatch.setattr(kernel_cache, "_chosen", {})
    use_portable_matmuls(monkeypatch)
    use_decoded_nvfp4_matmul(monkeypatch)
    return counter


def chosen(precision="bf16", matmul="decoded", progress=None):
    forced = {"dense": "native", "pointwise": "compiled", "matmul": matmul}
    return choose_kernels(CPU, CONFIG, precision, "exact", progress or Progress(), forced)


def scenes(precision):
    """What differs from the probe in real jobs."""

    def scene(**options):
        return Scene(precision, CONFIG, **{"side": 3} | options)

    with torch.inference_mode():
        yield scene(text=4)
        yield scene(side=1)
        for parts in (PARTS, ["out", "down"], ["q", "gate"]):
            yield scene(adapted=parts)
        changed = scene()
        changed.block = replace(changed.block, gate_first=not changed.block.gate_first)
        yield changed
        changed = scene()  # a file with one layer unquantised, and a LoHa on another
        make = RandomTensors(CPU)
        loha = Hadamard(tuple(make.normal(2, 2, 64, std=0.2)), tuple(make.normal(2, 128, 2)), 0.5)
        changed.block = replace(changed.block, out=Dense(changed.block.out.dense()), branches={"v": [loha]})
        yield changed
        text_to_image = scene()
        text_to_image.modulation = text_to_image.modulation[:3]
        text_to_image.layout = replace(
            text_to_image.layout,
            kinds=text_to_image.layout.kinds % 3,
            runs=tuple((start, stop, kind % 3) for start, stop, kind in text_to_image.layout.runs),
        )
        yield text_to_image


@pytest.mark.parametrize(
    ("precision", "matmul", "count"),
    [
        ("bf16", "decoded", 5),
        ("int8", "kitchen", 5),
        ("int8", "torch", 13),
        ("fp8", "torch", 12),
        ("nvfp4", "kitchen", 12),
    ],
)
def test_after_the_checks_no_prompt_size_edit_lora_or_file_compiles(graphs, monkeypatch, precision, matmul, count):
    kernels = chosen(precision, matmul)
    assert graphs.frame_count == count
    for scene in scenes(precision):
        with torch.inference_mode(False):  # as for weights that another thread has read
            scene.block = replace(scene.block, norm1=scene.block.norm1.clone(), norm_q=scene.block.norm_q.clone())
            scene.modulation = scene.modulation.clone()
        expected = scene.expected()
        for chunk, first in ((5120, 0), (7, scene.layout.target_start)):
            monkeypatch.setattr(fast_block, "CHUNK_ROWS", chunk)
            found = scene.run(FastBlocks(CONFIG, scene.layout, kernels), last=first > 0)
            assert relative_error(found[first:], expected[first:]) < BLOCK_BOUNDS[kernels.activations]
    assert graphs.frame_count == count and not compiler.misses


def test_no_size_or_number_of_tiles_compiles_in_the_vae(graphs, plain):
    vae = open_vae(at(plain))
    decoder, encoder = (vae.component.units[half].read(CPU, lambda: None) for half in ("decoder", "encoder"))
    kernels = choose_kernels(CPU, None, "bf16", "exact", Progress(), {"vae": "compiled"}, vae=vae.config)
    assert (kernels.vae, graphs.frame_count) == ("compiled", 3)
    with torch.inference_mode():
        for side in (2, 32):  # one small tile; and nine, the last in a batch of its own
            latent = torch.randn(1, 24, side, side, generator=torch.Generator().manual_seed(0))
            pixels = autoencoder.decode(vae.config, decoder, latent, kernels, Progress())
            eager = autoencoder.decode(vae.config, decoder, latent, kernels.using("vae", "eager"), Progress())
            assert (pixels.int() - eager.int()).abs().max() <= 3
        autoencoder.encode(vae.config, encoder, pixels[:64, :64], kernels, Progress())
    assert graphs.frame_count == 3 and not compiler.misses


def test_a_call_that_no_check_has_made_compiles_nothing_and_says_so(graphs, caplog):
    with torch.inference_mode():
        scene = Scene(config=CONFIG)
        found = scene.run(FastBlocks(CONFIG, scene.layout, KernelSet(pointwise="compiled")))
        assert relative_error(found, scene.expected()) < BLOCK_BOUNDS["bf16"]
    assert graphs.frame_count == 0 and len(compiler.misses) == 5 and "no checked kernel fits" in caplog.text


def test_a_cancel_gets_through_between_two_graphs_and_is_no_verdict(graphs):
    def cancel(stage, done, total):
        if graphs.frame_count == 2:
            raise TimeoutError

    with pytest.raises(TimeoutError):
        chosen(progress=Progress().replacing(update=cancel))
    assert graphs.frame_count == 2
    assert chosen().pointwise == "compiled" and graphs.frame_count == 5


def test_graphs_that_another_pack_discarded_are_checked_again(graphs):
    chosen()
    chosen()
    assert graphs.frame_count == 5
    torch._dynamo.reset()
    chosen()
    assert graphs.frame_count == 10 and not compiler.misses

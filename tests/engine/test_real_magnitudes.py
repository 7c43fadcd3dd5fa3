"""A checkpoint with the real one's outliers. The other rows are judged apart, since the outliers would hide them."""

from dataclasses import dataclass, replace

import oracle
import pytest
import torch
from checkpoints import Recipe, build
from kernel_tools import BLOCK_BOUNDS, CPU, PARTS, use_decoded_nvfp4_matmul, use_portable_matmuls
from running import PROMPT, at, encode, make

from h3_kiln.engine.blocks.fast_block import FastBlocks
from h3_kiln.engine.blocks.stock_block import StockBlocks
from h3_kiln.engine.formats import FORMATS, to_matrix
from h3_kiln.engine.kernels import compiler
from h3_kiln.engine.kernels.kernel_set import KernelSet
from h3_kiln.engine.kernels.probes import RandomTensors, relative_error
from h3_kiln.engine.progress import Progress
from h3_kiln.engine.vae import autoencoder, encoder
from h3_kiln.loaders.open import open_vae

ORDINARY = slice(1, None)
PATHS = [
    *(
        (precision, matmul, "eager")
        for precision, form in FORMATS.items()
        for matmul in (*form.matmuls, "decoded")
        if precision != "gguf"  # the pack cannot write it
    ),
    *(("bf16", "decoded", pointwise) for pointwise in ("eager", "kitchen", "compiled")),
    *(
        (precision, matmul, "compiled")
        for precision in ("int8", "fp8", "nvfp4")
        for matmul in FORMATS[precision].matmuls
    ),
]


@dataclass
class Call:
    """A block's inputs in a real run."""

    runner: StockBlocks
    x: torch.Tensor
    block: object
    modulation: torch.Tensor


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    recipe = Recipe(real_magnitudes=True, transformer={"hidden_size": 256, "ffn_dim": 256, "num_layers": 2})
    return build(recipe).save(tmp_path_factory.mktemp("checkpoints") / "real magnitudes")


@pytest.fixture(scope="module")
def calls(folder):
    """Of the first step. The first block makes the outlier, and the second receives it."""
    seen = []
    real = StockBlocks.__call__

    def noting(runner, x, block, modulation, *rest, **options):
        seen.append(Call(runner, x.clone(), block, modulation))
        return real(runner, x, block, modulation, *rest, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StockBlocks, "__call__", noting)
        make(folder, kernels="reference", width=128, height=128)
    return seen[:2]


def test_the_checkpoint_has_the_reported_outliers(folder, calls):
    norms = encode(folder).segments[0].embeddings.float().norm(dim=1)
    assert 45 < norms[0] / norms[ORDINARY].mean() < 70
    residual = calls[1].x.float().abs()
    assert 1e6 < residual[0].max() < 1e8 and residual[ORDINARY].max() < 100


@pytest.mark.parametrize(("precision", "matmul", "pointwise"), PATHS)
@torch.inference_mode()
def test_every_kernel_keeps_its_bound_on_the_ordinary_rows(calls, monkeypatch, precision, matmul, pointwise):
    use_portable_matmuls(monkeypatch)
    use_decoded_nvfp4_matmul(monkeypatch)
    monkeypatch.setattr(compiler, "compiled", lambda function: function)  # the same arithmetic, with no compiler
    kernels = KernelSet(pointwise=pointwise, matmul=matmul, precision=precision)
    for call in calls:
        config, layout = call.runner.config, call.runner.layout
        matrices = {name: to_matrix(getattr(call.block, name).dense(), precision) for name in call.block.parts}
        plain = replace(call.block, **matrices)
        # These parts' LoRAs write nothing into the channel that carries the outlier.
        lora = RandomTensors(CPU).lora(config, 4, 0.3, [part for part in PARTS if part != "out"])
        for block in (plain, replace(plain, branches=lora)):
            expected = call.runner(call.x.clone(), block, call.modulation, False)
            found = FastBlocks(config, layout, kernels)(call.x.clone(), block, call.modulation, False)
            added, expected_added = ((y.float() - call.x)[ORDINARY] for y in (found, expected))
            assert relative_error(added, expected_added) < BLOCK_BOUNDS[kernels.activations]
            assert relative_error(found[0], expected[0]) < BLOCK_BOUNDS[kernels.activations]


def test_reference_is_diffusers_and_fast_is_as_near_to_float32(folder):
    size = {"width": 128, "height": 128}
    pixels, stock = oracle.run(oracle.stock(folder), PROMPT, **size)
    _, exact = oracle.run(oracle.stock(folder, dtype=torch.float32), PROMPT, **size)
    assert (make(folder, kernels="reference", **size).pixels[0].numpy() == pixels).all()
    assert oracle.distance(make(folder, **size).latents, exact) < 1.5 * oracle.distance(stock, exact)


@pytest.mark.parametrize(("gain", "overflows"), [(1, False), (1e5, True)])
@torch.inference_mode()
def test_the_vae_encoder_in_fp16_agrees_or_is_run_again(plain, monkeypatch, caplog, gain, overflows):
    """It is the only part of the pack that computes in fp16, and only on a GPU."""
    vae = open_vae(at(plain))
    tensors = vae.component.units["encoder"].read(CPU, lambda: None)
    tensors["encoder.conv_in.weight"] = tensors["encoder.conv_in.weight"] * gain
    pixels = torch.randint(256, (64, 64, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    expected = autoencoder.encode(vae.config, tensors, pixels, None, Progress())
    monkeypatch.setattr(encoder, "compute_type", lambda device: torch.float16)
    found = autoencoder.encode(vae.config, tensors, pixels, KernelSet(), Progress())
    assert relative_error(found, expected) < (1e-4 if overflows else 0.01)
    assert ("encoded again in fp32" in caplog.text) == overflows

"""The last steps in nvfp4. A CPU decodes the 4-bit weights, so this shows where they are used, and not their speed."""

from dataclasses import replace

import pytest
import torch
from kernel_tools import PARTS, TINY, Scene
from oracle import distance
from running import CPU, at, make

from h3_kiln.engine.blocks import fast_block
from h3_kiln.engine.blocks.fast_block import FastBlocks
from h3_kiln.engine.blocks.nvfp4_pass import Nvfp4Block, Nvfp4Matrices, Nvfp4Pass
from h3_kiln.engine.blocks.stock_block import StockBlocks
from h3_kiln.engine.formats import to_matrix
from h3_kiln.engine.kernels.kernel_set import KernelSet
from h3_kiln.engine.kernels.probes import relative_error
from h3_kiln.errors import KilnError
from h3_kiln.loaders.models.nvfp4_weights import nvfp4_weights
from h3_kiln.loaders.open import open_transformer
from h3_kiln.pipeline import needs


@pytest.mark.parametrize(("chunk", "adapted"), [(5120, ()), (9, PARTS)])
@torch.inference_mode()
def test_text_rows_and_fc2_keep_the_models_own_weights(chunk, adapted, monkeypatch):
    """The second set is of other weights altogether, and attention mixes no rows, so each row shows which it met."""
    monkeypatch.setattr(fast_block, "CHUNK_ROWS", chunk)
    scene, other = Scene("int8", adapted=adapted), Scene("nvfp4", seed=1).block
    block = Nvfp4Block.of(scene.block, Nvfp4Matrices(other.qkv, other.out, other.up), KernelSet(precision="nvfp4"))
    mixed = replace(scene.block, qkv=other.qkv, out=other.out, up=other.up)

    def run(runner, block, last=False):
        return runner(scene.x.clone(), block, scene.modulation, last, lambda q, k, v: (q + k + v) / 128)

    fast, stock = FastBlocks(TINY, scene.layout, KernelSet(precision="int8")), StockBlocks(TINY, scene.layout)
    found, text, first = run(fast, block), scene.layout.text_rows, scene.layout.target_start
    assert relative_error(found[:text], run(stock, scene.block)[:text]) < 0.03
    assert relative_error(found[text:], run(stock, mixed)[text:]) < 0.03
    assert relative_error(run(fast, block, last=True)[first:], run(stock, mixed)[first:]) < 0.03
    assert relative_error(found[:text], run(stock, mixed)[:text]) > 0.3
    assert relative_error(found[text:], run(stock, replace(mixed, down=other.down))[text:]) > 0.3


def test_the_second_set_is_the_stored_weights_in_nvfp4_whatever_the_precision(plain):
    handle = open_transformer(at(plain))
    component = nvfp4_weights(handle)
    assert component.key == nvfp4_weights(open_transformer(at(plain), "int8")).key
    stored, small = (each.units["block.1"] for each in (handle.component, component))
    block, tensors = stored.assemble(stored.read(CPU, lambda: None)), small.read(CPU, lambda: None)
    assert small.nbytes == sum(tensor.nbytes for tensor in tensors.values())
    matrices = small.assemble(tensors)
    gate_first = torch.cat([block.weight("gate"), block.weight("value")])
    for found, weight in (
        (matrices.qkv, block.qkv.dense()),
        (matrices.out, block.out.dense()),
        (matrices.up, gate_first),
    ):
        assert torch.equal(found.dense(), to_matrix(weight, "nvfp4").dense())


@pytest.mark.parametrize(("precision", "drafts"), [("int8", 0), ("bf16", 3)])
def test_only_the_last_steps_run_in_nvfp4(plain, precision, drafts, monkeypatch):
    in_nvfp4, run = [], fast_block.BlockPass.run

    def noted(stages, *arguments):
        in_nvfp4.append(isinstance(stages, Nvfp4Pass))
        return run(stages, *arguments)

    options = {"precision": precision, "draft_steps": drafts, "width": 128, "height": 128}
    usual, all_six = make(plain, **options), make(plain, nvfp4_steps=6, **options)
    monkeypatch.setattr(fast_block.BlockPass, "run", noted)
    last_two = make(plain, nvfp4_steps=2, **options)
    config = usual.job.transformer.config
    assert in_nvfp4[config.num_refiner_layers :] == [False] * 4 * config.num_layers + [True] * 2 * config.num_layers
    assert 0 < distance(last_two.latents, usual.latents) < distance(all_six.latents, usual.latents) < 0.3
    assert any("saves no time" in warning for warning in last_two.warnings)


def test_both_sets_are_planned(plain):
    usual = make(plain, precision="int8").job
    job = usual.replace(request=usual.request.replace(nvfp4_steps=1))
    without, both = (needs.of_sampling(each, KernelSet(precision="int8"), CPU) for each in (usual, job))
    second = nvfp4_weights(job.transformer)
    assert both.least(CPU) > without.least(CPU) + second.nbytes
    assert second.key in [component.key for component in job.components]
    assert "nvfp4_steps 0" in both.advice(without.least(CPU) + without.ram)


def test_it_is_refused_where_every_step_is_in_nvfp4_already(plain):
    with pytest.raises(KilnError, match="4 bits already. Set nvfp4_steps to 0") as refusal:
        make(plain, precision="nvfp4", nvfp4_steps=3)
    assert refusal.value.field == "nvfp4_steps"

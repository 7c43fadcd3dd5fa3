"""Prompt weights in attention, against the rule written out in float64."""

from dataclasses import replace

import comfy_kitchen
import pytest
import torch
from kernel_tools import CPU, TINY, Scene

from h3_kiln.engine.blocks import fast_block
from h3_kiln.engine.blocks.fast_block import FastBlocks
from h3_kiln.engine.blocks.stock_block import StockBlocks
from h3_kiln.engine.emphasis import emphasis_of
from h3_kiln.engine.kernels import attention, weighted_attention
from h3_kiln.engine.kernels.kernel_set import KernelSet
from h3_kiln.engine.kernels.probes import RandomTensors, relative_error

WEIGHTS = {
    "stronger": [1, 1.4, 1.4, 1, 1],
    "subtracted": [1, 1, -1, 0.5, 1],
    "mixed": [2.5, 1, 1.01, -1, 1.8],
    "very strong": [1, 1, 1, 5.3, 1],
}


@pytest.fixture(autouse=True)
def inference():
    with torch.inference_mode():
        yield


def by_the_rule(weights, q, k, v):
    logits = torch.einsum("qhd,khd->hqk", q.double(), k.double()) / q.shape[2] ** 0.5
    values = v.double()
    for row, weight in enumerate(weights):
        if weight > 1:
            logits[:, :, row] += 2 * (weight - 1)
        else:
            values[row] *= weight
    return torch.einsum("hqk,khd->qhd", logits.softmax(-1), values)


def heads(rows=70, dim=64):
    return RandomTensors(CPU).normal(rows, 3, 4, dim).unbind(1)


def error_of_the_change(kernels, weights, claimed=None, replacement=None, parts=None):
    """Relative to the change that the rule makes."""
    q, k, v = parts or heads()
    expected, plain = by_the_rule(weights, q, k, v), by_the_rule([], q, k, v)
    emphasis = emphasis_of(torch.tensor(claimed or weights), CPU)
    found = weighted_attention.attend(kernels, emphasis, q, k, v.clone(), replacement)
    assert found.dtype == q.dtype
    return relative_error(found - plain, expected - plain)


@pytest.mark.parametrize("sdpa", ["native", "sliced", "widened"])
@pytest.mark.parametrize("weights", WEIGHTS.values(), ids=WEIGHTS)
def test_each_backend_follows_the_rule(sdpa, weights, monkeypatch):
    monkeypatch.setattr(weighted_attention, "tile_elements", lambda device: 8 * 4 * 64)
    assert error_of_the_change(KernelSet(sdpa=sdpa), weights) < 0.03
    assert error_of_the_change(KernelSet(sdpa=sdpa), weights, claimed=[1, *weights]) > 0.5


def test_the_plain_form_that_gpus_without_a_fused_kernel_take(monkeypatch):
    def plain(backend, q, k, v, bias):
        by_head = [weighted_attention._plain(q[:, h], k[:, h], v[:, h], bias) for h in range(q.shape[1])]
        return weighted_attention.Attended(*(torch.cat(parts, dim=1) for parts in zip(*by_head, strict=True)))

    monkeypatch.setattr(weighted_attention, "_fused", plain)
    monkeypatch.setattr(weighted_attention, "tile_elements", lambda device: 1000)
    assert error_of_the_change(KernelSet(), WEIGHTS["mixed"]) < 0.03


def test_a_sequence_too_long_for_int32_goes_by_groups_of_heads(monkeypatch):
    monkeypatch.setattr(attention, "LARGEST_OFFSET", 70 * 2 * 64)
    assert error_of_the_change(KernelSet(), WEIGHTS["mixed"]) < 0.03


def test_a_replacement_gives_the_result_and_keeps_its_own_tensor():
    q, k, v = heads()
    given = []

    def replacement(q, k, v):
        given.append(by_the_rule([], q, k, v).float())
        return given[-1]

    assert error_of_the_change(KernelSet(), WEIGHTS["stronger"], replacement=replacement) < 0.03
    assert torch.equal(given[0], by_the_rule([], q, k, v).float())
    assert error_of_the_change(KernelSet(), WEIGHTS["stronger"], replacement=lambda q, k, v: v) > 1


def test_sparse_attention_takes_the_bias_in_its_own_kernel(monkeypatch):
    monkeypatch.setattr(comfy_kitchen, "sol_attn_is_available", lambda *_: True)  # its eager backend then serves
    monkeypatch.delattr(weighted_attention, "_with_log_sum")
    assert error_of_the_change(KernelSet(attention="sol"), WEIGHTS["mixed"], parts=heads(128, 128)) < 0.03


def weighted_scene(weights):
    scene = Scene(side=4)
    scene.layout = replace(scene.layout, emphasis=emphasis_of(torch.tensor(weights, dtype=torch.float32), CPU))
    return scene


@pytest.mark.parametrize("replaced", [False, True])
@pytest.mark.parametrize(("kernels", "last"), [(None, False), (KernelSet(), False), (KernelSet(), True)])
def test_both_runners_apply_the_weights(kernels, last, replaced, monkeypatch):
    monkeypatch.setattr(fast_block, "CHUNK_ROWS", 11)
    scene, weights = weighted_scene(WEIGHTS["mixed"]), WEIGHTS["mixed"]
    unweighted = StockBlocks(TINY, replace(scene.layout, emphasis=None))
    plain = scene.run(unweighted).float()
    expected = unweighted(scene.x, scene.block, scene.modulation, False, lambda *qkv: by_the_rule(weights, *qkv))
    runner = FastBlocks(TINY, scene.layout, kernels) if kernels else StockBlocks(TINY, scene.layout)
    found = runner(scene.x.clone(), scene.block, scene.modulation, last, runner.own_attention if replaced else None)
    first = scene.layout.target_start if last else 0
    assert relative_error((found - plain)[first:], (expected - plain)[first:]) < 0.05


@pytest.mark.parametrize("kernels", [None, KernelSet()])
def test_the_token_refiner_takes_no_weights(kernels):
    def refined(scene):
        runner = FastBlocks(TINY, scene.layout, kernels) if kernels else StockBlocks(TINY, scene.layout)
        return runner.refine(scene.x[:5].clone(), scene.block)

    assert torch.equal(refined(weighted_scene(WEIGHTS["mixed"])), refined(Scene(side=4)))

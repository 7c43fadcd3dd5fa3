"""What the pack hands to other people's GPU kernels."""

import inspect
from dataclasses import replace

import comfy_kitchen
import pytest
import torch
import torch.nn.functional as F
from kernel_tools import (
    BLOCK_BOUNDS,
    CPU,
    LOSSY_ATTENTION_BOUND,
    TINY,
    Scene,
    project,
    quantised,
    use_decoded_nvfp4_matmul,
    use_portable_matmuls,
)

from h3_kiln.engine.blocks.fast_block import FastBlocks
from h3_kiln.engine.formats import base
from h3_kiln.engine.kernels import attention
from h3_kiln.engine.kernels.kernel_set import KernelSet
from h3_kiln.engine.kernels.probes import RandomTensors, relative_error
from h3_kiln.engine.progress import Progress
from h3_kiln.memory import kernel_cache

# The parameters in comfy-kitchen 0.2.41, which ComfyUI 0.45 installs. These tests also pass with that version itself.
KITCHEN_0_2_41 = {
    "sol_attn_is_available": "device",
    "sol_attn": "q k v tau scale sink_blocks sink_q key_bias topk_ratio tail block_len coarse_gate token_aug",
    "int8_attention": "q k v scale attn_mask",
    "int8_linear": "x weight weight_scale bias out_dtype convrot convrot_groupsize input_act",
    "w4a8_int8_linear": (
        "x qdata s_rel s_channel codebook correction bias group_size convrot_groupsize out_dtype mma_packed input_act"
    ),
    "quantize_nvfp4": "x per_tensor_scale epsilon pad_16x hi_first",
    "scaled_mm_nvfp4": "a b tensor_scale_a tensor_scale_b block_scale_a block_scale_b bias out_dtype alpha",
    "rms_rope_split_half_": "q k freqs_cis q_scale k_scale epsilon rot_dim",
}


@pytest.fixture(autouse=True)
def inference(monkeypatch):
    use_portable_matmuls(monkeypatch)
    use_decoded_nvfp4_matmul(monkeypatch)
    with torch.inference_mode():
        yield


@pytest.fixture
def older_kitchen(monkeypatch):
    """Refuses a call that 0.2.41 would, and gives the names that were called."""
    called = set()

    def restrict(name, function):
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        signature = inspect.Signature([inspect.Parameter(each, kind) for each in KITCHEN_0_2_41[name].split()])

        def restricted(*arguments, **options):
            signature.bind_partial(*arguments, **options)
            assert name != "sol_attn" or arguments[0].shape == arguments[1].shape  # it takes no fewer queries than keys
            called.add(name)
            return function(*arguments, **options)

        monkeypatch.setattr(comfy_kitchen, name, restricted)

    # These two need a GPU. Sol-Attn itself has a backend for the CPU.
    is_available = comfy_kitchen.sol_attn_is_available
    monkeypatch.setattr(comfy_kitchen, "sol_attn_is_available", lambda *given: not is_available(*given))
    monkeypatch.setattr(comfy_kitchen, "int8_attention", F.scaled_dot_product_attention)
    for name in KITCHEN_0_2_41:
        restrict(name, getattr(comfy_kitchen, name))
    return called


@pytest.mark.parametrize(("kind", "function"), [("sol", "sol_attn"), ("int8", "int8_attention")])
def test_lossy_attention_on_the_older_kitchen(older_kitchen, monkeypatch, kind, function):
    monkeypatch.setattr(kernel_cache, "_chosen", {})
    config = replace(TINY, attention_head_dim=128)
    kernels = kernel_cache.choose_kernels(CPU, config, "bf16", kind, Progress(), weighted=True)
    q, k, v = RandomTensors(CPU).normal(130, 3, 2, 128).unbind(1)
    key_bias = torch.zeros(130).index_fill_(0, torch.tensor([3, 4]), 4.0)
    plain, biased = (kernels.attend(q, k, v, bias) for bias in (None, key_bias))
    by_head = [part.float().transpose(0, 1) for part in (q, k, v)]
    for found, mask in ((plain, None), (biased, key_bias[None])):
        expected = F.scaled_dot_product_attention(*by_head, attn_mask=mask).transpose(0, 1)
        assert relative_error(found, expected) < LOSSY_ATTENTION_BOUND
    assert relative_error(biased, plain) > 1 and function in older_kitchen


@pytest.mark.parametrize(
    ("precision", "function"), [("int8", "int8_linear"), ("w4a8", "w4a8_int8_linear"), ("nvfp4", "scaled_mm_nvfp4")]
)
def test_a_block_on_the_older_kitchen(older_kitchen, precision, function):
    scene = Scene(precision, side=3)
    kernels = KernelSet(pointwise="kitchen", matmul="kitchen", precision=precision)
    found = scene.run(FastBlocks(TINY, scene.layout, kernels))
    assert relative_error(found, scene.expected()) < BLOCK_BOUNDS[kernels.activations]
    assert {function, "rms_rope_split_half_"} <= older_kitchen


@pytest.mark.parametrize(
    ("precision", "matmul", "library", "function"),
    [("fp8", "torch", torch, "_scaled_mm"), ("nvfp4", "kitchen", comfy_kitchen, "scaled_mm_nvfp4")],
)
def test_cublaslt_gets_only_scales_that_were_filled_and_waited_for(monkeypatch, precision, matmul, library, function):
    """On a GB10 it is reported to read a fresh one before that has been filled."""
    events = []
    real = getattr(library, function)

    def noting(left, right, left_scale, right_scale, *rest, **options):
        # Given no `alpha`, comfy-kitchen multiplies the two scales just before its matmul.
        events.append([left_scale, right_scale, options["alpha"] if precision == "nvfp4" else left_scale])
        return real(left, right, left_scale, right_scale, *rest, **options)

    monkeypatch.setattr(library, function, noting)
    monkeypatch.setattr(base, "synchronize", lambda device: events.append("waited"))
    base.unit_scale.cache_clear()
    make = RandomTensors(CPU)
    for std in (1, 100):
        matrix = quantised(make.normal(32, 64, std=std), precision)
        project(KernelSet(matmul=matmul, precision=precision), make.normal(16, 64, std=std), matrix)
    waited, first, second = events
    assert waited == "waited" and all(scale is first[0] for scale in first + second)


@pytest.mark.parametrize("kernels", [KernelSet(sdpa="efficient"), KernelSet(attention="int8")], ids=["exact", "int8"])
@pytest.mark.parametrize(("rows", "calls"), [(99_864, 1), (99_865, 28), (400_000, 28)])
def test_no_offset_in_attention_overflows_int32(monkeypatch, kernels, rows, calls):
    reaches = []

    def attend(q, k, v, **_):
        reaches.append(max(part.shape[2] * part.stride(2) for part in (q, k, v)))
        return torch.empty_like(q)

    monkeypatch.setattr(F, "scaled_dot_product_attention", attend)
    monkeypatch.setattr(comfy_kitchen, "int8_attention", attend)
    q, k, v = torch.empty(rows, 3, 56, 128, dtype=torch.bfloat16, device="meta").unbind(1)
    assert kernels.attend(q[200:], k, v).shape == (rows - 200, 56, 128)
    assert max(reaches) < 2**31 and len(reaches) == calls


def test_attention_by_groups_of_heads_is_the_same_attention(monkeypatch):
    q, k, v = RandomTensors(CPU).normal(40, 3, 5, 64).unbind(1)
    whole = KernelSet().attend(q[3:], k, v)
    monkeypatch.setattr(attention, "LARGEST_OFFSET", 40 * 2 * 64)
    assert torch.equal(KernelSet().attend(q[3:], k, v), whole)

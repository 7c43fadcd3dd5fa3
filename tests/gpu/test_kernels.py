"""Every CUDA kernel at the released widths."""

import pytest
import torch
import torch.distributed as dist
from kernel_tools import BLOCK_BOUNDS, ERRORS, LOSSY_ATTENTION_BOUND, PARTS, Scene, project, quantised

from h3_kiln.cluster.peers import Peers
from h3_kiln.cluster.ulysses import SplitBlocks
from h3_kiln.engine.blocks.fast_block import FastBlocks
from h3_kiln.engine.formats import FORMATS, PRECISIONS
from h3_kiln.engine.kernels import compiler, table
from h3_kiln.engine.kernels.probes import RandomTensors, relative_error
from h3_kiln.engine.kernels.tilings import TILINGS
from h3_kiln.engine.progress import Progress
from h3_kiln.engine.weights import RELEASED
from h3_kiln.memory.block_estimates import working_bytes
from h3_kiln.memory.kernel_cache import choose_kernels, survey

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
GPU = torch.device("cuda", 0)
LOWEST = {"int8": (8, 0), "fp8": (8, 9), "nvfp4": (10, 0)}
each_precision = pytest.mark.parametrize("precision", PRECISIONS)


@pytest.fixture(autouse=True)
def inference():
    with torch.inference_mode():
        yield


def chosen(precision, attention="exact", lora=False, **forced):
    return choose_kernels(GPU, RELEASED, precision, attention, Progress(), forced, lora=lora)


def need_hardware(precision):
    if torch.cuda.get_device_capability(GPU) < LOWEST.get(precision, (8, 0)):
        pytest.skip(f"this GPU has no {precision} matmul")


@each_precision
def test_every_candidate_runs_and_agrees(precision):
    verdicts = survey(GPU, RELEASED, precision, Progress())
    assert verdicts and not [verdict for verdict in verdicts if verdict.fault]


@pytest.mark.parametrize("precision", ["bf16", "int8", "fp8"])
@pytest.mark.parametrize("tiling", TILINGS)
def test_the_triton_matmul_agrees_with_diffusers(precision, tiling):
    need_hardware(precision)
    kernels = chosen(precision, lora=True, epilogue="triton", tiling=tiling)
    for adapted in ((), PARTS):
        scene = Scene(precision, RELEASED, GPU, 64, text=201, adapted=adapted)
        found = scene.run(FastBlocks(RELEASED, scene.layout, kernels))
        assert relative_error(found, scene.expected()) < BLOCK_BOUNDS[precision]


@pytest.mark.parametrize("precision", ["fp8", "nvfp4"])
def test_a_matmul_repeats_its_result_after_the_allocators_cache_is_emptied(precision):
    """That is when a GB10 is reported to read a stale scale."""
    need_hardware(precision)
    make = RandomTensors(GPU)
    x = make.normal(4296, 5376)
    matrix = quantised(make.normal(21504, 5376), precision)
    first = project(chosen(precision), x, matrix)
    for _ in range(10):
        torch.cuda.empty_cache()
        assert torch.equal(project(chosen(precision), x, matrix), first)


def test_attention_over_more_rows_than_int32_reaches():
    q, k, v = RandomTensors(GPU).normal(100_000, 3, 56, 128).unbind(1)
    found = chosen("bf16").attend(q[-64:], k, v)[:, -1:]
    expected = chosen("bf16").using("sdpa", "widened").attend(q[-64:, -1:], k[:, -1:], v[:, -1:])
    assert relative_error(found, expected) < BLOCK_BOUNDS["bf16"]


@pytest.mark.parametrize("precision, matmul", [(p, matmul) for p in ERRORS for matmul in FORMATS[p].matmuls])
def test_one_linears_error(precision, matmul):
    need_hardware(precision)
    if matmul == "kitchen" and not table.kitchen_runs_on_cuda():
        pytest.skip("comfy-kitchen has no CUDA kernels here")
    make = RandomTensors(GPU)
    x, weight = make.normal(203, 5376), make.normal(1024, 5376)
    found = project(chosen(precision, matmul=matmul), x, quantised(weight, precision))
    assert relative_error(found, x.float() @ weight.float().T) == pytest.approx(ERRORS[precision][1], rel=0.12)


@each_precision
@pytest.mark.parametrize("side, adapted", [(64, ()), (80, ()), (20, PARTS)])
def test_the_block_agrees_repeats_fits_and_never_waits(precision, side, adapted):
    kernels = chosen(precision, lora=bool(adapted))
    scene = Scene(precision, RELEASED, GPU, side, text=201, adapted=adapted)
    misses = compiler.misses.total()
    first = scene.run(FastBlocks(RELEASED, scene.layout, kernels))
    assert compiler.misses.total() == misses
    assert relative_error(first, scene.expected()) < BLOCK_BOUNDS[kernels.describe()["activations"]]
    held = torch.cuda.memory_allocated(GPU) + scene.x.nbytes
    torch.cuda.reset_peak_memory_stats(GPU)
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = scene.run(FastBlocks(RELEASED, scene.layout, kernels))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated(GPU) - held <= working_bytes(RELEASED, scene.layout.rows, kernels)
    assert torch.equal(first, second)


@pytest.mark.parametrize("attention, library", [("int8", "comfy_kitchen.sage_attention"), ("sage", "sageattention")])
def test_lossy_attention_is_near_exact(attention, library):
    pytest.importorskip(library)
    q, k, v = RandomTensors(GPU).normal(4296, 3, 56, 128).unbind(1)
    found = chosen("bf16", attention).attend(q[200:], k, v)
    assert 0 < relative_error(found, chosen("bf16").attend(q[200:], k, v)) < LOSSY_ATTENTION_BOUND


def test_nccls_exchanges_and_attention_wait_for_each_other(monkeypatch):
    """One worker is enough for that: NCCL copies on a stream of its own."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    kernels, scene = chosen("bf16"), Scene("bf16", RELEASED, GPU, 64, text=201)
    dist.init_process_group("cpu:gloo,cuda:nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        found = [scene.run(SplitBlocks(RELEASED, kernels, Peers(0, 1, GPU), scene.layout)) for _ in range(3)]
    finally:
        dist.destroy_process_group()
    assert relative_error(found[0], scene.expected()) < BLOCK_BOUNDS["bf16"]
    assert all(torch.equal(each, found[0]) for each in found)

"""The fast block on each of its paths, against diffusers' block."""

from dataclasses import replace

import pytest
import torch
from kernel_tools import BLOCK_BOUNDS, CPU, PARTS, TINY, Scene, peak_bytes, use_portable_matmuls
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from h3_kiln.engine.blocks import fast_block
from h3_kiln.engine.blocks.fast_block import FastBlocks
from h3_kiln.engine.blocks.stock_block import StockBlocks
from h3_kiln.engine.kernels import attention
from h3_kiln.engine.kernels.kernel_set import KernelSet
from h3_kiln.engine.kernels.probes import RandomTensors, relative_error
from h3_kiln.engine.weights import Dense
from h3_kiln.memory.block_estimates import working_bytes

PATHS = [
    KernelSet(),
    KernelSet("widened", "widened"),
    KernelSet(sdpa="sliced", pointwise="kitchen"),
    *(KernelSet(dense, precision=p) for p in ("int8", "fp8", "nvfp4", "w4a8") for dense in ("native", "widened")),
    *(KernelSet(matmul=matmul, precision=p) for p in ("int8", "w4a8") for matmul in ("torch", "kitchen")),
    KernelSet("widened", matmul="torch", precision="int8"),
    KernelSet(matmul="torch", precision="fp8"),
]


def name(kernels):
    return "-".join((kernels.precision, kernels.dense, kernels.sdpa, kernels.pointwise, kernels.matmul))


def limit(kernels):
    return BLOCK_BOUNDS[kernels.describe()["activations"]]


def fast(scene, kernels):
    return FastBlocks(scene.config, scene.layout, kernels)


@pytest.fixture(autouse=True)
def inference(monkeypatch):
    use_portable_matmuls(monkeypatch)
    with torch.inference_mode():
        yield


@pytest.mark.parametrize("kernels", PATHS, ids=name)
@pytest.mark.parametrize("chunk, adapted", [(5120, ()), (9, PARTS)])
def test_every_path_gives_diffusers_result(kernels, chunk, adapted, monkeypatch):
    monkeypatch.setattr(fast_block, "CHUNK_ROWS", chunk)
    monkeypatch.setattr(attention, "SLICED_ROWS", 20)
    scene = Scene(kernels.precision, adapted=adapted, side=4)
    runner, expected, first = fast(scene, kernels), scene.expected(), scene.layout.target_start
    found = scene.run(runner)
    assert relative_error(found, expected) < limit(kernels)
    assert relative_error(found[:first], expected[:first]) < limit(kernels)
    assert torch.equal(found, scene.run(runner))
    last = scene.run(runner, last=True)
    assert relative_error(last[first:], expected[first:]) < limit(kernels)
    assert torch.equal(last[:first], scene.x[:first])
    refined = StockBlocks(TINY, scene.layout).refine(scene.x, scene.block)
    assert relative_error(runner.refine(scene.x.clone(), scene.block), refined) < BLOCK_BOUNDS["bf16"]


def test_that_comparison_can_fail():
    scene = Scene()
    expected, layout, block = scene.expected(), scene.layout, scene.block
    for wrong in (replace(layout, sin=-layout.sin), replace(layout, runs=((0, layout.rows, 0),))):
        assert relative_error(scene.run(FastBlocks(TINY, wrong, KernelSet())), expected) > BLOCK_BOUNDS["fp8"]
    for scene.block in (replace(block, gate_first=True), replace(block, norm_k=block.norm_q)):
        assert relative_error(scene.run(fast(scene, KernelSet())), expected) > 2 * BLOCK_BOUNDS["bf16"]


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("precision", ["bf16", "int8"])  # one of each order of value and gate
def test_a_lora_reaches_its_own_part(part, precision):
    scene = Scene(precision, adapted=[part])
    found = scene.run(fast(scene, KernelSet(precision=precision)))
    assert relative_error(found, scene.expected()) < BLOCK_BOUNDS["bf16"]
    assert relative_error(found, Scene(precision).expected()) > 3 * BLOCK_BOUNDS["bf16"]


@pytest.mark.parametrize("kernels", PATHS[:3], ids=name)
def test_bf16_is_about_as_near_float32_as_stock_is(kernels):
    scene = Scene(side=12)
    found, stock = scene.run(fast(scene, kernels)), scene.expected()
    wide = {field: getattr(scene.block, field).float() for field in ("norm1", "norm2", "norm_q", "norm_k")}
    wide |= {field: Dense(getattr(scene.block, field).weight.float()) for field in ("qkv", "out", "up", "down")}
    exact = StockBlocks(TINY, scene.layout)(
        scene.x.float(), replace(scene.block, **wide), scene.modulation.float(), False
    )
    assert relative_error(found, exact) < 1.1 * relative_error(stock, exact)


@pytest.mark.parametrize("kernels", [None, KernelSet()], ids=["reference", "fast"])
def test_a_given_attention_replaces_the_runners_own(kernels):
    scene = Scene()
    runner = fast(scene, kernels) if kernels else StockBlocks(TINY, scene.layout)

    def run(attend):
        return runner(scene.x.clone(), scene.block, scene.modulation, False, attend)

    assert torch.equal(run(runner.own_attention), scene.run(runner))
    assert relative_error(run(lambda q, k, v: v), scene.run(runner)) > 0.1


def test_a_given_attention_sees_every_row_even_in_the_last_block():
    scene, kernels, seen = Scene(), KernelSet(), []

    def attend(q, k, v):
        seen.append((len(q), len(k), len(v)))
        return kernels.attend(q, k, v)

    def last_block(layout):
        return FastBlocks(TINY, layout, kernels)(scene.x.clone(), scene.block, scene.modulation, True, attend)

    first, rows = scene.layout.target_start, scene.layout.rows
    assert relative_error(last_block(scene.layout)[first:], scene.expected()[first:]) < BLOCK_BOUNDS["bf16"]
    # A worker's slice may hold none of the picture, and must still take part in the exchange.
    assert torch.equal(last_block(replace(scene.layout, target_start=rows + 7)), scene.x)
    assert seen == [(rows, rows, rows)] * 2


@pytest.mark.parametrize("dense", ["native", "widened"])
def test_linear_takes_batches_and_a_bias(dense):
    make = RandomTensors(CPU)
    x, weight, bias = make.normal(2, 5, 48), make.normal(2100, 48), make.normal(2100, std=5)
    found = KernelSet(dense).linear(x, weight, bias)
    assert found.dtype == torch.bfloat16
    assert relative_error(found, x.float() @ weight.float().T + bias) < 0.003


@pytest.mark.parametrize(
    "kernels",
    [k for k in PATHS if "kitchen" not in name(k) and (k.precision, k.matmul) != ("fp8", "torch")],
    ids=name,
)
def test_working_bytes_is_above_the_measured_peak_and_near_it(kernels, monkeypatch):
    config = replace(TINY, hidden_size=192, num_attention_heads=4, ffn_dim=512)
    for side, chunk, adapted in ((3, 5120, PARTS), (40, 5120, ()), (40, 600, PARTS)):
        monkeypatch.setattr(fast_block, "CHUNK_ROWS", chunk)
        scene = Scene(kernels.precision, config, side=side, adapted=adapted)
        peak = peak_bytes(lambda s=scene: fast(s, kernels)(s.x, s.block, s.modulation, False))
        planned = working_bytes(config, scene.layout.rows, kernels)
        assert peak <= planned <= 1.3 * peak + (5 + 4 * torch.get_num_threads() << 20)


class HostTensors(TorchDispatchMode):
    """Fails on a tensor that would have to be copied to the device."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert not [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor) and t.is_cpu and t.ndim], (
            function
        )
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    "kernels",
    [
        KernelSet(pointwise="kitchen", attention="int8"),
        KernelSet(matmul="kitchen", precision="nvfp4"),
        *(KernelSet(matmul="torch", precision=precision) for precision in ("int8", "w4a8", "fp8")),
        *(KernelSet("widened", "widened", precision=precision) for precision in ("int8", "w4a8", "fp8", "nvfp4")),
    ],
    ids=name,
)
def test_gpu_paths_never_wait_for_the_device(kernels):
    """Meta tensors have no values, so reading one back raises. They also enforce the CUDA kernels' shape rules."""

    def to_meta(value):
        if isinstance(value, torch.Tensor):
            return value.to("meta")
        if hasattr(value, "__dataclass_fields__"):
            return replace(value, **{field: to_meta(v) for field, v in vars(value).items()})
        if isinstance(value, dict):
            return {key: list(map(to_meta, branches)) for key, branches in value.items()}
        return value

    scene = Scene(kernels.precision, side=2, adapted=["k", "down"])
    vars(scene).update({key: to_meta(value) for key, value in vars(scene).items()})
    runner = fast(scene, replace(kernels, device="cuda"))
    scene.run(runner)
    with HostTensors():
        found = scene.run(runner, last=True)
    assert (found.shape, found.dtype) == (scene.x.shape, torch.bfloat16)

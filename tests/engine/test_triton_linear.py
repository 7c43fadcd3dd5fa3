"""The pack's own matmul: run by Triton's interpreter, and compiled for a GB10."""

from dataclasses import replace

import interpreted
import pytest
import torch
from apart import Apart
from kernel_tools import BLOCK_BOUNDS, PARTS, Scene

from h3_kiln.engine.adapters import LowRank
from h3_kiln.engine.blocks.fast_block import FastBlocks
from h3_kiln.engine.kernels import triton_linear
from h3_kiln.engine.kernels.kernel_set import KernelSet
from h3_kiln.engine.kernels.tilings import TILINGS

pytest.importorskip("triton")
import triton_builds

PRECISIONS = ("bf16", "int8", "fp8")
SHARED_BYTES = 101_376  # the most that a block of threads may have on sm_121


@pytest.fixture(scope="module")
def apart():
    with Apart(TRITON_INTERPRET="1") as process:
        yield process


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("adapted", "side", "chunk", "last", "launches"),
    [((), 12, 5120, False, 4), (PARTS, 4, 5120, False, 8), (("k", "gate"), 5, 20, True, 12)],
)
def test_each_epilogue_gives_diffusers_block(apart, precision, adapted, side, chunk, last, launches):
    error, count = apart(interpreted.block_error, precision, adapted, side, chunk, last)
    assert error < BLOCK_BOUNDS[precision]
    assert count == launches


@pytest.mark.parametrize("tiling", list(TILINGS)[1:])
def test_the_other_tilings_give_it_too(apart, tiling):
    error, _ = apart(interpreted.block_error, "fp8", ("k", "down"), 4, 5120, tiling=tiling)
    assert error < BLOCK_BOUNDS["fp8"]


@pytest.mark.parametrize("tiling", TILINGS)
@pytest.mark.parametrize("rows", [1, 2700])
def test_each_tiling_adds_each_tile_once(apart, tiling, rows):
    right, programs = apart(interpreted.adds_each_tile_once, tiling, rows)
    assert right
    assert (programs <= interpreted.MULTIPROCESSORS) == ("persistent" in tiling or rows == 1)


def test_no_group_of_tiles_is_left_low(apart):
    # 2048x2048 has 33 rows of tiles with a short prompt, and 34 with a longer one.
    assert apart(interpreted.group_heights, 33) == [8, 8, 8, 9]
    assert apart(interpreted.group_heights, 34) == [8, 9, 8, 9]
    assert apart(interpreted.group_heights, 3) == [3]


# Each tiling meets each epilogue and each precision once.
LAYERS = ("qkv", "up", "down")
BUILDS = [
    (tiling, precision, LAYERS[(turn + offset) % len(LAYERS)])
    for turn, tiling in enumerate(TILINGS)
    for offset, precision in enumerate(PRECISIONS)
]


@pytest.mark.parametrize(("tiling", "precision", "layer"), BUILDS)
def test_each_tiling_compiles_for_sm_121_with_no_spills_in_its_loop(tiling, precision, layer):
    built = triton_builds.build_matmul(tiling, precision, layer)
    assert built.shared_bytes <= SHARED_BYTES
    assert built.buffers == (3 if tiling.startswith("128x128") else 2)
    assert built.matmuls_in_loop >= 64
    assert built.spills_in_loop == 0


def test_a_spill_would_be_noticed(monkeypatch):
    monkeypatch.setitem(TILINGS, "too large", replace(TILINGS["256x128"], columns=256, warps=16))
    assert triton_builds.build_matmul("too large", "int8", "down").spills_in_loop > 0


@torch.inference_mode()
def test_no_prompt_gate_order_or_lora_needs_another_kernel(monkeypatch):
    variants = set()

    def launch(programs, tiling, arguments):
        source, _ = triton_builds.matmul_variant(tiling, arguments)
        variants.add(source.hash())

    def run(scene, last=False):
        scene.run(FastBlocks(scene.config, scene.layout, KernelSet(epilogue="triton")), last)

    monkeypatch.setattr(triton_linear, "launch", launch)
    run(Scene(config=interpreted.WHOLE_TILES, adapted=PARTS))
    assert len(variants) == 4
    for text in (1, 2, 11):  # an odd first row leaves the rows' kinds unaligned
        run(Scene(config=interpreted.WHOLE_TILES, side=4, text=text), last=True)
    scene = Scene(config=interpreted.WHOLE_TILES)
    wide_lora = LowRank(scene.x.new_zeros(128, 256), scene.x.new_zeros(256, 128), 1.0)
    scene.block = replace(scene.block, gate_first=True, branches={"q": [wide_lora]})
    run(scene)
    assert len(variants) == 4

"""The whole job on fake CUDA tensors, at the released widths with two blocks. benchmarks/rehearsal.py runs all 50."""

import shutil

import comfy_files
import fake_cuda
import full_size
import pytest
import rehearsing
from apart import Apart
from checkpoints import build
from comfy_host import Comfy
from install import ROOT
from rehearsing import STEPS
from running import graph

LAYERS, BLOCK_BYTES = 2, 770_725_376
SMALL = {"width": 512, "height": 512, "min_canvas": 32}
ON_A_FAKE_GPU = f"""
import os, sys
sys.path.append({str(ROOT / "tests/support")!r})
import comfy.model_management, execution, fake_cuda, nodes, torch
from aiohttp import web
from server import PromptServer

NODE_CLASS_MAPPINGS, gpus, execute = {{}}, [], execution.PromptExecutor.execute

def on_the_gpu(*args):
    if not gpus:
        pack = nodes.NODE_CLASS_MAPPINGS["H3KilnSampler"].__module__.removesuffix(".nodes.sampler")
        sys.modules[pack + ".libraries"].require()
        claims = sys.modules[pack + ".memory.process_claims"]  # fake memory is no other process's loss
        claims.FOLDER = claims.Path(os.environ["H3_KILN_CACHE_DIR"], "processes")
        gpus.append(fake_cuda.install(pack))
        comfy.model_management.get_torch_device = lambda: torch.device("cuda", 0)
    with gpus[0].active():
        execute(*args)

execution.PromptExecutor.execute = on_the_gpu

@PromptServer.instance.routes.get("/gpu")
async def report(request):
    return web.json_response({{"faults": gpus[0].faults, "allocated": gpus[0].allocated}})
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return rehearsing.write(tmp_path_factory.mktemp("sparse") / "released", LAYERS)


@pytest.fixture(scope="module")
def apart(tmp_path_factory):
    with Apart(H3_KILN_CACHE_DIR=str(tmp_path_factory.mktemp("cache"))) as process:
        yield process


def check(report):
    assert report.faults == [] and report.warnings == []
    assert report.tallies[STEPS].waits == []
    for stage, planned in report.predicted.items():
        assert (
            max(report.tallies[name].peak for name in ([stage, STEPS] if stage == "sampling" else [stage])) <= planned
        ), stage
    assert "reset_peak_memory_stats" not in report.events
    assert report.events["empty_cache"] <= len(report.predicted) + 1


def test_the_cards_job_on_a_gb10(apart, folder):
    report = apart(rehearsing.rehearse, folder, cold=True)
    check(report)
    assert (report.kernels["pointwise"], report.kernels["sdpa"], report.streamed["transformer"]) == (
        "compiled",
        "cudnn",
        0,
    )
    assert report.operations * 50 / LAYERS == pytest.approx(1152e12, rel=0.001)
    # With 2 blocks the last one's saving is 2.3 % of the work, and the refiner and the stem add 0.9 %.
    assert report.total("operations", "sampling", STEPS) == pytest.approx(0.986 * report.operations, rel=0.005)
    assert report.tallies["encoding"].launches < 3000


@pytest.mark.parametrize(
    ("precision", "lora", "activations"),
    [("int8", False, "int8"), ("fp8", False, "fp8"), ("fp8", True, "fp8"), ("nvfp4", False, "nvfp4")],
)
def test_each_precision_and_a_lora(apart, folder, precision, lora, activations):
    report = apart(rehearsing.rehearse, folder, precision=precision, lora=lora, **SMALL)
    check(report)
    assert report.kernels["activations"] == activations


def test_the_triton_matmul_carries_a_lora_cheaply_and_is_set_aside_unless_it_wins(apart, folder):
    plain, adapted = (apart(rehearsing.rehearse, folder, lora=lora, prompt="the same") for lora in (False, True))
    assert adapted.kernels["epilogue"] == "triton"
    assert adapted.tallies[STEPS].seconds < 1.08 * plain.tallies[STEPS].seconds
    apart(rehearsing.set_triton_speed, 0.7)
    check(slower := apart(rehearsing.rehearse, folder, lora=True, prompt="the same"))
    apart(rehearsing.set_triton_speed, 1.0)
    assert slower.kernels["epilogue"] == "separate"


def test_an_edit(apart, folder):
    report = apart(rehearsing.rehearse, folder, edit=True, lora=True)
    check(report)
    assert report.tallies["encoding pictures"].operations > 20e12


def test_a_wait_inside_the_steps_would_be_noticed(apart, folder):
    assert "item" in apart(rehearsing.with_mistake, "read back", folder, **SMALL).tallies[STEPS].waits


def test_a_12_gb_card_streams_from_pinned_memory_without_a_race(apart, folder):
    """`taken` stands for the room that the other 48 blocks would take."""
    options = {"card": fake_cuda.SMALL_CARD, "prompt": "the same", **SMALL}
    check(report := apart(rehearsing.rehearse, folder, cold=True, **options))
    assert report.tallies["encoding"].kernels["quantize_4bit"] > 0
    check(report := apart(rehearsing.rehearse, folder, taken=7 * 10**9, **options))
    assert report.streamed["transformer"] >= BLOCK_BYTES and report.events["pin"] >= 4
    wrong = apart(rehearsing.with_mistake, "side stream", folder, cold=True, **options)
    assert "encoding: copy_ races with another stream" in wrong.faults  # it reads what the quantiser is writing


def test_the_second_gpu_is_made_current(apart, folder):
    assert apart(rehearsing.rehearse, folder, device=1, **SMALL).faults == []
    assert "runs on cuda:0" in " ".join(
        apart(rehearsing.with_mistake, "current device", folder, device=1, **SMALL).faults
    )


@pytest.mark.parametrize("kind", ["int8", "nvfp4"])
def test_comfy_orgs_encoders_decode_a_matrix_in_a_few_launches(apart, folder, tmp_path, kind):
    shutil.copytree(folder / "tokenizer", tmp_path / "minimax_h3_tokenizer")
    tensors = comfy_files.encoder(build(full_size.RELEASED, "meta").encoder)
    path = comfy_files.save(tmp_path / "encoder.safetensors", comfy_files.quantised_encoder(tensors, kind)[0])
    launches, faults = apart(rehearsing.launches_for_a_prompt, path)
    assert faults == [] and launches < 2800 + 350 * 25


def test_the_cards_graph_through_comfyuis_queue(folder, tmp_path):
    server = Comfy(
        tmp_path,
        env={"H3_KILN_CACHE_GB": "0", "H3_KILN_CACHE_DIR": str(tmp_path)},
        extra_nodes={"gpu.py": ON_A_FAKE_GPU},
    )
    (tmp_path / "models/diffusers/released").symlink_to(folder)
    with server:
        events = server.events(graph("released", width=2048, height=2048, min_canvas=2048))
        assert events.result.error is None, server.log()[-3000:]
        assert (events.result.images[0].size, len(events.previews)) == ((2048, 2048), 6)
        status = server.get("/h3-kiln/status")
        assert (status["device"], status["unified"], status["last_run"]["kernels"]["pointwise"]) == (
            "cuda:0",
            True,
            "compiled",
        )
        assert server.get("/gpu") == {"faults": [], "allocated": pytest.approx(status["resident_bytes"], rel=0.01)}

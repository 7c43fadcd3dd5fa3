"""The whole job on fake CUDA tensors, at the released widths with two blocks. benchmarks/rehearsal.py runs all 50."""

import pytest
from apart import Apart
from comfy_host import Comfy
from install import ROOT
from running import graph

from h3_kiln.errors import KilnError

pytest.importorskip("triton")
import fake_cuda
import rehearsing
from fake_cuda.recorder import OTHER_THREADS
from rehearsing import CHECKS, STEPS

LAYERS, BLOCK_BYTES = 2, 770_725_376
GRAPHS = 8  # of a first run in bf16: five for the blocks, and three for the decoder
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
    (gpu,) = gpus
    return web.json_response({{"faults": gpu.faults, "allocated": gpu.allocated, "graphs": len(gpu.compiled)}})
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
    assert report.misses == {}
    assert {stage for stage, _ in report.compiled} <= {CHECKS}
    assert report.tallies[STEPS].waits == []
    for stage, planned in report.predicted.items():
        assert (
            max(report.tallies[name].peak for name in ([stage, STEPS] if stage == "sampling" else [stage])) <= planned
        ), stage
    assert "reset_peak_memory_stats" not in report.events
    # Once after each stage, and before and after the checks, of which `nvfp4_steps` has a second set.
    around_checks = 4 if CHECKS in report.tallies else 0
    assert report.events["empty_cache"] <= len(report.predicted) + 1 + around_checks


def test_the_cards_job_on_a_gb10(apart, folder):
    report = apart(rehearsing.rehearse, folder, cold=True)
    check(report)
    assert len(report.compiled) == GRAPHS
    assert [report.kernels[slot] for slot in ("pointwise", "sdpa", "epilogue")] == ["compiled", "flash", "separate"]
    assert report.streamed["transformer"] == 0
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


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("precision", ["bf16", "fp8", "int8"])
def test_our_matmul_is_the_default_just_where_it_is_modelled_a_tenth_ahead(apart, precision, lora):
    default, ours, vendors = (
        apart(rehearsing.block_seconds, precision, lora, epilogue) for epilogue in (None, "triton", "separate")
    )
    assert default == (ours if ours < 0.9 * vendors else vendors)


def test_edits_new_sizes_and_short_prompts_compile_nothing(apart, folder):
    apart(rehearsing.rehearse, folder, lora=True, **SMALL)
    edit = apart(rehearsing.rehearse, folder, references=[2048], lora=True)
    assert edit.tallies["encoding pictures"].operations > 20e12
    odd = apart(rehearsing.rehearse, folder, prompt="odd", lora=True, steps=1, **SMALL | {"width": 672})
    for report in (edit, odd):
        check(report)
        assert report.compiled == []


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_prompt_weights_add_at_most_a_twentieth(apart, folder, precision):
    plain, weighted = (
        apart(rehearsing.rehearse, folder, precision=precision, prompt=prompt, prompt_weights=True, steps=1)
        for prompt in ("A" * 200, f"({'A' * 30}:1.4)({'A' * 5}:-1){'A' * 165}")
    )
    check(weighted)
    assert plain.sampling_seconds < weighted.sampling_seconds < 1.05 * plain.sampling_seconds


@pytest.mark.parametrize(("precision", "lora"), [("bf16", False), ("int8", False), ("fp8", False), ("fp8", True)])
def test_nvfp4_steps_hold_both_sets_of_weights(apart, folder, precision, lora):
    report = apart(rehearsing.rehearse, folder, precision=precision, lora=lora, steps=2, nvfp4_steps=1)
    check(report)
    assert report.resident["nvfp4 weights"] == pytest.approx(LAYERS * 173.4e6, rel=0.001)
    assert report.tallies[STEPS].kernels["kitchen nvfp4 matmul"] > 0


def test_nvfp4_steps_are_refused_on_a_card_without_that_matmul(apart, folder):
    with pytest.raises(KilnError, match="needs an nvfp4 matmul.*Set nvfp4_steps to 0"):
        apart(rehearsing.rehearse, folder, card=fake_cuda.SMALL_CARD, nvfp4_steps=1, **SMALL)


def test_a_wait_inside_the_steps_would_be_noticed(apart, folder):
    assert "item" in apart(rehearsing.with_mistake, "read back", folder, **SMALL).tallies[STEPS].waits


def test_a_12_gb_card_streams_from_pinned_memory_without_a_race(apart, folder):
    """`taken` stands for the room that the other 48 blocks would take."""
    options = {"card": fake_cuda.SMALL_CARD, "prompt": "the same", **SMALL}
    check(report := apart(rehearsing.rehearse, folder, cold=True, **options))
    assert report.tallies[OTHER_THREADS].kernels["quantize_4bit"] > 0
    check(report := apart(rehearsing.rehearse, folder, taken=7 * 10**9, **options))
    assert report.streamed["transformer"] >= BLOCK_BYTES and report.events["pin"] >= 4
    wrong = apart(rehearsing.with_mistake, "side stream", folder, cold=True, **options)
    assert "encoding: copy_ races with another stream" in wrong.faults  # it reads what the quantiser is writing


def test_the_second_gpu_is_made_current(apart, folder):
    assert apart(rehearsing.rehearse, folder, device=1, **SMALL).faults == []
    assert "runs on cuda:0" in " ".join(
        apart(rehearsing.with_mistake, "current device", folder, device=1, **SMALL).faults
    )


@pytest.mark.parametrize(("kind", "decoded_seconds"), [("int8", 0.45), ("nvfp4", 1.2)])
def test_comfy_orgs_encoders_run_on_their_own_matmuls(apart, folder, kind, decoded_seconds):
    encoder = rehearsing.write_comfy_encoder(folder, kind)
    report = apart(rehearsing.rehearse, folder, encoder=encoder, cold=True, steps=1, **SMALL)
    check(report)
    assert report.tallies["encoding"].kernels[f"kitchen {kind} matmul"] > 0.1
    assert report.tallies["encoding"].seconds < decoded_seconds * 2 / 3


def test_the_cards_graph_through_comfyuis_queue(folder, tmp_path):
    server = Comfy(
        tmp_path,
        args=["--preview-method", "auto"],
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
        allocated = pytest.approx(status["resident_bytes"], rel=0.01)
        assert server.get("/gpu") == {"faults": [], "allocated": allocated, "graphs": GRAPHS}
        assert "no checked kernel fits" not in server.log()

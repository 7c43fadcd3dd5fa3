"""How kernels are chosen, remembered and forced."""

import logging
from dataclasses import replace
from pathlib import Path

import comfy_kitchen
import pytest
import torch
from kernel_tools import CPU, TINY, peak_bytes

from h3_kiln.engine.blocks.fast_block import FastBlocks
from h3_kiln.engine.formats import PRECISIONS
from h3_kiln.engine.formats.base import Scaled
from h3_kiln.engine.kernels import attention, compiler, pointwise, probes
from h3_kiln.engine.kernels import trial as trials
from h3_kiln.engine.kernels.kernel_set import KernelSet
from h3_kiln.engine.kernels.trial import Trial
from h3_kiln.engine.progress import Progress
from h3_kiln.errors import KilnError, NoRoomError
from h3_kiln.memory import kernel_cache
from h3_kiln.memory.kernel_cache import choose_kernels

WIDE = replace(TINY, hidden_size=5376, num_attention_heads=56, attention_head_dim=128, ffn_dim=14336)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("H3_KILN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(kernel_cache, "_chosen", {})
    return tmp_path


@pytest.fixture
def clock(monkeypatch):
    """The seconds that each dense linear takes, as a device would report them."""
    times = {"native": 1.0, "widened": 5.0}
    monkeypatch.setattr(probes, "seconds", lambda work, device: times[work.func.__self__.dense])
    return times


def restart(config=None, precision="bf16", attention="exact", progress=None, forced=None):
    kernel_cache._chosen.clear()
    return choose_kernels(CPU, config, precision, attention, progress or Progress(), forced)


@pytest.mark.parametrize("native, choice", [(0.5, "native"), (1.14, "native"), (1.16, "widened"), (6, "widened")])
def test_the_first_kernel_stays_unless_it_loses_by_15_percent(clock, caplog, native, choice):
    clock.update(native=native, widened=1.0)
    with caplog.at_level(logging.INFO, "h3_kiln"):
        assert restart().dense == choice
    assert ("dense=native is set aside" in caplog.text) == (choice == "widened")


@pytest.mark.parametrize(
    "spoil, words",
    [
        (lambda y: y * 1.1, "differs from the plain one by 10"),
        (lambda y: y * torch.nan, "differs from the plain one"),
        (lambda y: y + torch.rand_like(y) * 1e-3, "does not repeat"),
        (lambda y: y[9999], "raises IndexError"),
    ],
)
def test_a_faulty_kernel_is_set_aside_and_cannot_be_forced(clock, caplog, monkeypatch, spoil, words):
    real = attention.exact
    monkeypatch.setattr(
        attention, "exact", lambda name, *qkv: (spoil if name == "native" else unchanged)(real(name, *qkv))
    )
    with caplog.at_level(logging.INFO, "h3_kiln"):
        assert restart(TINY).sdpa == "widened"
    assert words in caplog.text
    with pytest.raises(KilnError, match=f"sdpa=native is forced.*{words}"):
        restart(TINY, forced={"sdpa": "native"})


def unchanged(y):
    return y


def test_a_choice_is_remembered_for_its_device_and_versions(clock, monkeypatch):
    assert restart().dense == "native"
    clock.update(native=50)
    assert restart().dense == "native"
    with monkeypatch.context() as patch:
        patch.setattr(kernel_cache, "versions", lambda: {"torch": "99"})
        assert restart().dense == "widened"
    monkeypatch.setattr(kernel_cache, "device_name", lambda device: "another")
    assert restart().dense == "widened"


@pytest.mark.parametrize("damage", [b"", b"\xff\xfe", b"[]", b'{"choice": ["native"]}', b'{"choice": "gone"}'])
def test_a_damaged_record_is_measured_again(clock, cache, damage):
    restart()
    [record] = cache.glob("kernels/*")
    record.write_bytes(damage)
    clock.update(native=50)
    assert restart().dense == "widened"
    assert "widened" in record.read_text()


def test_an_unwritable_cache_only_costs_time(clock, cache):
    (cache / "kernels").write_text("in the way")
    assert restart().dense == "native"
    clock.update(native=50)
    assert choose_kernels(CPU, None, "bf16", "exact", Progress()).dense == "native"


def test_running_out_of_memory_or_cancelling_is_no_verdict(clock, cache, monkeypatch):
    class Cancel(Progress):
        def update(self, stage, done, total):
            raise TimeoutError(stage)

    with pytest.raises(TimeoutError, match="checking kernels"):
        restart(progress=Cancel())

    def full(self, *_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(KernelSet, "linear", full)
    with pytest.raises(NoRoomError, match="Unload other models"):
        restart()
    assert not list(cache.rglob("*.json"))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_description_forces_the_same_choices_elsewhere(clock, cache, monkeypatch, precision):
    first = restart(TINY, precision)
    assert first.pointwise == "eager"
    monkeypatch.setenv("H3_KILN_CACHE_DIR", str(cache / "worker"))
    monkeypatch.setenv("H3_KILN_KERNELS", "dense=widened")
    assert restart(TINY, precision, forced=first.describe()) == first
    assert restart(TINY, precision).describe().items() >= {"dense": "widened", "activations": "bf16"}.items()


@pytest.mark.parametrize("text", ["fast", "dense=", "dense=quick", "density=native", "dense=native;sdpa=native"])
def test_a_wrong_setting_lists_the_right_ones(monkeypatch, text):
    monkeypatch.setenv("H3_KILN_KERNELS", text)
    with pytest.raises(KilnError, match=r"H3_KILN_KERNELS.*dense=native\|widened"):
        restart()


def test_a_matmul_that_the_precision_lacks_is_refused(clock):
    with pytest.raises(KilnError, match="none for nvfp4"):
        restart(TINY, "nvfp4", forced={"matmul": "torch"})


@pytest.mark.parametrize("name, words", [("int8", "comfy-kitchen"), ("sage", "sageattention")])
def test_lossy_attention_that_cannot_run_is_an_error(clock, name, words):
    with pytest.raises(KilnError, match=words):
        restart(TINY, attention=name)


def test_what_each_device_is_offered():
    def offered(device, slot, precision="bf16", config=WIDE):
        return Trial(torch.device(device), config, precision, Progress()).candidates(slot, KernelSet())

    assert offered("cuda", "pointwise") == ["compiled", "kitchen", "eager"]
    assert offered("cuda", "pointwise", config=TINY) == offered("mps", "pointwise") == ["eager"]
    assert offered("cuda", "matmul", "int8") == ["kitchen", "torch", "decoded"]
    assert offered("cuda", "matmul", "fp8") == offered("cpu", "matmul", "int8") == ["torch", "decoded"]
    assert offered("cuda", "matmul", "int8", replace(WIDE, ffn_dim=1000)) == ["decoded"]
    assert offered("cpu", "matmul", "fp8") == offered("mps", "matmul", "int8") == ["decoded"]
    assert offered("mps", "sdpa")[0] == "sliced"


def test_a_cpus_probe_stays_small_at_the_real_widths():
    trial = Trial(CPU, WIDE, "int8", Progress())
    assert peak_bytes(lambda: trial.work("matmul")(KernelSet("widened", precision="int8"))()) < 100e6


def test_a_kernel_that_raised_is_tried_again_at_the_next_start(clock, monkeypatch):
    real = attention.exact

    def broken(name, *qkv):
        if name == "native":
            raise RuntimeError("Failed to find C compiler")
        return real(name, *qkv)

    with monkeypatch.context() as patch:
        patch.setattr(attention, "exact", broken)
        assert restart(TINY).sdpa == restart(TINY).sdpa == "widened"
    assert restart(TINY).sdpa == "native"


def test_a_missing_compiler_is_said_at_every_start(clock, monkeypatch):
    candidates = Trial.candidates
    monkeypatch.setattr(
        Trial, "candidates", lambda self, slot, k: ["compiled"] * (slot == "pointwise") + candidates(self, slot, k)
    )
    monkeypatch.setattr(compiler, "compiled", lambda _: Path("/absent/Python.h").read_text())
    for _ in range(2):
        (note,) = restart(TINY).notes
        assert "Python.h" in note and "python3-dev" in note


def test_the_trial_notices_a_gain_that_is_rounded_around_1(clock, monkeypatch):
    """comfy-kitchen's rms_adaln takes gain - 1 in bf16."""
    trial, kernels = Trial(CPU, TINY, "bf16", Progress()), KernelSet()
    assert trial.contest("pointwise", kernels, ["kitchen"], False).faults == {}

    class Rounding(pointwise.Eager):
        def modulate(self, x, norm, modulation, span, eps, to):
            scale = (pointwise._gain(norm, modulation).float() - 1).bfloat16()[span.kinds]
            return Scaled(comfy_kitchen.rms_adaln(x[None], scale[None], modulation[:, 0][span.kinds][None], eps)[0])

    monkeypatch.setitem(pointwise.POINTWISE, "kitchen", Rounding())
    assert "differs" in trial.contest("pointwise", kernels, ["kitchen"], False).faults["kitchen"]


def test_with_a_lora_the_kernels_are_tried_with_one(clock, cache, monkeypatch):
    seen, call = [], FastBlocks.__call__
    monkeypatch.setattr(
        FastBlocks,
        "__call__",
        lambda self, x, block, *rest: seen.append(len(block.branches)) or call(self, x, block, *rest),
    )
    monkeypatch.setenv("H3_KILN_KERNELS", "pointwise=kitchen")
    for lora in (False, True):
        seen.clear()
        choose_kernels(CPU, TINY, "bf16", "exact", Progress(), lora=lora)
        assert set(seen) == {7 * lora}


@pytest.mark.parametrize(("planning", "choice"), [(0.001, "cudnn"), (0.5, "flash")])
def test_cudnns_plan_for_a_new_length_counts_against_it(monkeypatch, planning, choice):
    """On a GPU that takes 5 ms for the probe."""
    planned = set()

    def seconds(work, device):
        backend, rows = work.func.__self__.sdpa, len(work.args[0])
        new = backend == "cudnn" and rows not in planned
        planned.update([rows] * new)
        return 0.005 + planning * new

    for module in (probes, trials):
        monkeypatch.setattr(module, "seconds", seconds)
    trial = Trial(CPU, replace(WIDE, num_layers=50), "bf16", Progress())
    trial._attention_rows, trial._attention_heads = 8, 16
    kernels = {name: KernelSet(sdpa=name) for name in ("cudnn", "flash")}
    times = trial._time("sdpa", kernels, trial.work("sdpa"))
    assert (times["cudnn"] <= trials.MARGIN * times["flash"]) == (choice == "cudnn")

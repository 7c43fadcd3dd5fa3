"""How kernels are chosen, checked, tuned and forced."""

import argparse
import json
import shutil
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import comfy_kitchen
import pytest
import torch
from kernel_tools import CPU, TINY, peak_bytes, use_decoded_nvfp4_matmul, use_portable_matmuls

from h3_kiln.api.cli import tune
from h3_kiln.api.diagnostics import tuning
from h3_kiln.engine.formats import PRECISIONS
from h3_kiln.engine.formats.base import Scaled
from h3_kiln.engine.kernels import attention, compiler, pointwise, probes, table, trial, weighted_attention
from h3_kiln.engine.kernels.kernel_set import KernelSet
from h3_kiln.engine.kernels.table import Target
from h3_kiln.engine.kernels.vae_ops import DecoderShape
from h3_kiln.engine.progress import Progress
from h3_kiln.engine.size import Size
from h3_kiln.engine.weights import RELEASED
from h3_kiln.errors import KilnError, NoRoomError
from h3_kiln.memory import kernel_cache, kernel_settings
from h3_kiln.memory.kernel_cache import choose_kernels

GPU = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """On a CPU that has bf16, whichever this is."""
    monkeypatch.setenv("H3_KILN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setattr(kernel_cache, "_chosen", {})
    monkeypatch.setattr(table, "_cpu_has_bf16", lambda: True)
    return tmp_path


def restart(config=TINY, precision="bf16", attention="exact", progress=None, forced=None):
    kernel_cache._chosen.clear()
    return choose_kernels(CPU, config, precision, attention, progress or Progress(), forced)


def spoil_native_attention(monkeypatch, spoil):
    real = attention.exact

    def exact(backend, *qkv):
        result = real(backend, *qkv)
        return spoil(result) if backend == "native" else result

    monkeypatch.setattr(attention, "exact", exact)


def defaults(monkeypatch, capability, precision, lora=False, kitchen=True, config=RELEASED):
    """The table's first choices on an NVIDIA GPU."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    monkeypatch.setattr(table, "kitchen_runs_on_cuda", lambda: kitchen)
    target = Target(GPU, config, precision, lora, DecoderShape(16, 64, 4, 32, 1e-5))
    kernels = target.unchosen
    for slot in target.slots:
        kernels = kernels.using(slot, table.preferred(slot, target, kernels)[0])
    return kernels


@pytest.mark.parametrize(
    ("capability", "precision", "options", "expected"),
    [
        ((12, 1), "bf16", {}, "flash compiled decoded separate"),
        ((12, 1), "fp8", {}, "flash compiled torch separate"),
        ((12, 1), "int8", {}, "flash compiled kitchen triton"),
        ((12, 1), "bf16", {"lora": True}, "flash compiled decoded triton"),
        ((12, 1), "nvfp4", {"lora": True}, "flash compiled kitchen separate"),
        ((12, 1), "gguf", {}, "flash compiled decoded separate"),
        ((12, 1), "bf16", {"config": TINY, "lora": True}, "flash eager decoded separate"),
        ((12, 1), "int8", {"config": replace(RELEASED, ffn_dim=1000)}, "flash compiled decoded separate"),
        ((12, 0), "int8", {"lora": True}, "flash compiled kitchen separate"),
        ((12, 0), "int8", {"kitchen": False}, "flash compiled torch separate"),
        ((12, 0), "nvfp4", {"kitchen": False}, "flash compiled decoded separate"),
        ((9, 0), "nvfp4", {}, "cudnn compiled decoded separate"),
        ((8, 6), "fp8", {}, "flash compiled decoded separate"),
        ((7, 5), "int8", {}, "widened compiled kitchen separate"),
    ],
)
def test_the_table_for_gpus(monkeypatch, capability, precision, options, expected):
    kernels = defaults(monkeypatch, capability, precision, **options)
    assert [kernels.sdpa, kernels.pointwise, kernels.matmul, kernels.epilogue] == expected.split()
    assert (kernels.dense, kernels.vae) == ("native", "compiled")


def test_a_cpu_without_bf16_widens_and_runs_no_probe(monkeypatch):
    monkeypatch.setattr(table, "_cpu_has_bf16", lambda: False)
    monkeypatch.setattr(trial, "find_fault", None)
    assert restart(RELEASED) == KernelSet(dense="widened", sdpa="widened")


def test_a_slow_moment_and_a_deleted_cache_change_no_choice(home, monkeypatch):
    first = restart(precision="int8")
    shutil.rmtree(home / "cache")
    real = KernelSet.linear

    def slow_if_native(kernels, *arguments):
        time.sleep(0.02 if kernels.dense == "native" else 0)
        return real(kernels, *arguments)

    monkeypatch.setattr(KernelSet, "linear", slow_if_native)
    assert restart(precision="int8") == first and first.dense == "native"


def test_a_candidate_after_the_chosen_one_never_runs(monkeypatch):
    monkeypatch.setattr(table, "_attentions", lambda device: ["native", "sliced"])
    backends = []
    real = attention.exact
    monkeypatch.setattr(attention, "exact", lambda backend, *qkv: backends.append(backend) or real(backend, *qkv))
    assert restart().sdpa == "native" and set(backends) == {"native", "widened"}


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda y: y * 1.1, "differs from the plain one by 10"),
        (lambda y: y * torch.nan, "differs from the plain one"),
        (lambda y: y + torch.rand_like(y) * 1e-3, "does not repeat"),
        (lambda y: y[9999], "raises IndexError"),
    ],
)
def test_a_faulty_kernel_gives_way_to_the_next_and_cannot_be_forced(monkeypatch, spoil, words):
    with monkeypatch.context() as patch:
        spoil_native_attention(patch, spoil)
        patch.setattr(table, "_attentions", lambda device: ["native", "sliced"])
        kernels = restart()
        assert kernels.sdpa == "sliced" and "sdpa=native" in kernels.notes[0] and words in kernels.notes[0]
        with pytest.raises(KilnError, match=f"sdpa=native is forced.*{words}"):
            restart(forced={"sdpa": "native"})
    assert restart().sdpa == "native"


def test_a_kernel_that_poisons_the_device_is_named_and_then_left_out(home, monkeypatch):
    """As after an illegal access in CUDA, where every later call of the process fails."""
    device = SimpleNamespace(poisoned=False, launches=0)

    def poison(_):
        device.poisoned = True
        device.launches += 1
        raise RuntimeError("CUDA error: an illegal memory access was encountered\nSearch for ...")

    def synchronize(_):
        if device.poisoned:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    spoil_native_attention(monkeypatch, poison)
    monkeypatch.setattr(trial, "synchronize", synchronize)
    with pytest.raises(KilnError, match="sdpa=native crashed cpu.*illegal memory access.*Restart"):
        restart()
    device.poisoned = False
    shutil.rmtree(home / "cache")
    kernels = restart()
    assert (kernels.sdpa, device.launches) == ("widened", 1) and "tune --reset" in kernels.notes[0]
    monkeypatch.setattr(kernel_settings, "versions", lambda: {"torch": "a later one"})
    with pytest.raises(KilnError, match="crashed"):
        restart()


def test_a_wrong_log_sum_exp_sets_a_backend_aside_only_for_prompt_weights(monkeypatch):
    def sdpa(weighted):
        kernel_cache._chosen.clear()
        return choose_kernels(CPU, TINY, "bf16", "exact", Progress(), weighted=weighted).sdpa

    assert sdpa(weighted=True) == "native"
    real = weighted_attention._with_log_sum

    def in_base_2(backend, *arguments):
        attended = real(backend, *arguments)
        return (
            attended._replace(log_sum=attended.log_sum * 1.44)
            if len(arguments) == 3 and backend == "native"
            else attended
        )

    monkeypatch.setattr(weighted_attention, "_with_log_sum", in_base_2)
    assert (sdpa(weighted=False), sdpa(weighted=True)) == ("native", "widened")


class Broken(pointwise.Eager):
    def __init__(self, fault):
        self.fault = fault

    def rotary(self, cos, sin, dim):
        if self.fault == "no rotary":
            return super().rotary(torch.ones_like(cos), torch.zeros_like(sin), dim)
        return super().rotary(cos, -sin if self.fault == "flipped sine" else sin, dim)

    def heads(self, qkv, norms, span, eps, into):
        if self.fault == "ignored gains":
            norms = tuple(map(torch.ones_like, norms))
        if self.fault == "swapped gains":
            norms = norms[::-1]
        q, k, v = super().heads(qkv, norms, span, eps, into)
        return q * 0 if self.fault == "q is zero" else q, k, v


@pytest.mark.parametrize(
    ("precision", "matmul"), [("bf16", "decoded"), ("int8", "torch"), ("fp8", "torch"), ("nvfp4", "kitchen")]
)
@pytest.mark.parametrize("fault", [None, "no rotary", "flipped sine", "ignored gains", "swapped gains", "q is zero"])
def test_the_probe_sees_a_broken_q_or_k_at_every_precisions_tolerance(monkeypatch, precision, matmul, fault):
    use_portable_matmuls(monkeypatch)
    use_decoded_nvfp4_matmul(monkeypatch)
    monkeypatch.setitem(pointwise.POINTWISE, "kitchen", Broken(fault))
    released_heads = replace(TINY, attention_head_dim=128, rope_freq_dim=16)
    candidate = KernelSet(pointwise="kitchen", matmul=matmul, precision=precision)
    # The epilogue's check is the one that has a quantised matmul's tolerance and does the rotary too.
    found = trial.find_fault(Target(CPU, released_heads, precision), "epilogue", candidate, lambda: None)
    assert found is None if fault is None else found.startswith("its q differs")


def test_the_probe_sees_a_gain_that_is_rounded_around_1(monkeypatch):
    """comfy-kitchen's rms_adaln takes gain - 1 in bf16."""

    class Rounding(pointwise.Eager):
        def modulate(self, x, norm, modulation, span, eps, to):
            scale = (pointwise._gain(norm, modulation).float() - 1).bfloat16()[span.kinds]
            return Scaled(comfy_kitchen.rms_adaln(x[None], scale[None], modulation[:, 0][span.kinds][None], eps)[0])

    assert restart(forced={"pointwise": "kitchen"}).pointwise == "kitchen"
    monkeypatch.setitem(pointwise.POINTWISE, "kitchen", Rounding())
    with pytest.raises(KilnError, match="differs"):
        restart(forced={"pointwise": "kitchen"})


def test_running_out_of_memory_or_cancelling_is_no_verdict(monkeypatch):
    def cancel(stage, done, total):
        raise TimeoutError(stage)

    with pytest.raises(TimeoutError, match="checking kernels"):
        restart(progress=Progress().replacing(update=cancel))

    def full(_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        spoil_native_attention(patch, full)
        with pytest.raises(NoRoomError, match="Unload other models"):
            restart()
    assert choose_kernels(CPU, TINY, "bf16", "exact", Progress()).sdpa == "native"


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_description_forces_the_same_choices_elsewhere(monkeypatch, precision):
    first = restart(precision=precision)
    assert first.pointwise == "eager" and not first.notes
    monkeypatch.setenv("H3_KILN_KERNELS", "dense=widened")
    assert restart(precision=precision, forced=first.describe()) == first
    assert restart(precision=precision).dense == "widened"


def test_single_linear_layers_get_a_checked_matmul(monkeypatch):
    use_portable_matmuls(monkeypatch)
    monkeypatch.setattr(table, "_cpu_has_int8", lambda: True)
    assert restart(None, "int8").matmul == "torch"
    monkeypatch.setattr(torch, "_int_mm", lambda x, weight: torch.zeros(len(x), weight.shape[1], dtype=torch.int32))
    assert restart(None, "int8").matmul == "decoded"


@pytest.mark.parametrize("text", ["fast", "dense=", "dense=quick", "density=native", "dense=native;sdpa=native"])
def test_a_wrong_setting_lists_the_right_ones(monkeypatch, text):
    monkeypatch.setenv("H3_KILN_KERNELS", text)
    with pytest.raises(KilnError, match=r"H3_KILN_KERNELS.*dense=native\|widened"):
        restart()


def test_a_matmul_that_the_precision_lacks_is_refused():
    with pytest.raises(KilnError, match="none for nvfp4"):
        restart(precision="nvfp4", forced={"matmul": "torch"})
    assert restart(None, "nvfp4", forced={"matmul": "torch"}).matmul == "decoded"  # as for an encoder


@pytest.mark.parametrize(("name", "words"), [("int8", "comfy-kitchen"), ("sage", "sageattention")])
def test_lossy_attention_that_cannot_run_is_an_error(name, words):
    with pytest.raises(KilnError, match=words):
        restart(attention=name)


def test_a_cpus_probe_stays_small_at_the_real_widths():
    candidate = KernelSet("widened", precision="int8", matmul="torch")
    target = Target(CPU, RELEASED, "int8")
    assert peak_bytes(lambda: trial.find_fault(target, "matmul", candidate, lambda: None)) < 100e6


def test_a_missing_compiler_is_said_at_every_start(monkeypatch):
    monkeypatch.setattr(table, "_pointwise", lambda target: ["compiled"])
    monkeypatch.setattr(compiler, "compiled", lambda _: Path("/absent/Python.h").read_text())
    for _ in range(2):
        (note,) = restart().notes
        assert "Python.h" in note and "python3-dev" in note


def test_an_unwritable_cache_changes_nothing(home):
    (home / "cache").write_text("in the way")
    assert restart() == KernelSet()


def run_tune(*arguments):
    parser = argparse.ArgumentParser()
    tune.add_arguments(parser)
    return tune.run(parser.parse_args(["--device", "cpu", *map(str, arguments)]))


@pytest.fixture
def clock(monkeypatch):
    """The seconds that the native dense matmul takes, where all else takes one; and the rows that were timed."""
    clock = SimpleNamespace(native=1.0, rows=set())

    def seconds(run, device):
        run()
        method = getattr(run, "func", None)
        if method is None or method.__name__ != "linear":
            return 1.0
        clock.rows.add(len(run.args[0]))
        return clock.native if method.__self__.dense == "native" else 1.0

    monkeypatch.setattr(probes, "seconds", seconds)
    return clock


@pytest.mark.parametrize(("native", "winner"), [(0.5, "native"), (1.02, "native"), (1.05, "widened")])
def test_tune_keeps_clear_winners_outside_the_cache_until_reset(plain, home, clock, capsys, native, winner):
    clock.native = native
    assert run_tune("--model", plain, "--precision", "int8", "--size", "320x256") == 0
    assert clock.rows == {200 + 10 * 8}
    [chosen] = [line for line in capsys.readouterr().out.splitlines() if line.startswith("dense") and "chosen" in line]
    assert chosen.startswith(f"dense={winner}")
    shutil.rmtree(home / "cache")
    assert restart().dense == restart(None).dense == winner
    assert restart(forced={"dense": "native"}).dense == "native"
    assert run_tune("--reset") == 0
    assert choose_kernels(CPU, TINY, "bf16", "exact", Progress()).dense == "native"


def test_a_tuned_kernel_is_for_its_device_and_precision_and_is_still_checked(monkeypatch):
    monkeypatch.setattr(table, "_cpu_has_int8", lambda: True)
    use_portable_matmuls(monkeypatch)
    monkeypatch.setattr(table, "_attentions", lambda device: ["sliced", "native"])
    kernel_settings.keep_tuned(Target(CPU, TINY, "int8"), {"sdpa": "native", "matmul": "decoded"})
    assert (restart(precision="int8").matmul, restart(precision="w4a8").matmul) == ("decoded", "torch")
    assert restart().sdpa == "native"
    with monkeypatch.context() as patch:
        spoil_native_attention(patch, lambda y: -y)
        assert restart().sdpa == "sliced"
    kernel_settings.keep_tuned(Target(CPU, TINY), {"sdpa": "gone"})
    assert "sdpa=gone was tuned" in restart().notes[0]
    monkeypatch.setattr(kernel_settings, "device_name", lambda device: "another")
    assert restart().sdpa == "sliced" and not restart().notes


@pytest.mark.parametrize("damage", [b"", b"\xff\xfe", b"[]", json.dumps({"tuned": {"dense": ["native"]}}).encode()])
def test_damaged_settings_are_refused_until_they_are_reset(damage):
    kernel_settings.path().parent.mkdir(parents=True)
    kernel_settings.path().write_bytes(damage)
    with pytest.raises(KilnError, match="kernels.json cannot be read.*tune --reset"):
        restart()
    run_tune("--reset")
    assert restart() == KernelSet()


@pytest.mark.parametrize("size", ["0x0", "big", "99999x99999"])
def test_tune_refuses_a_size_that_is_none(plain, size):
    with pytest.raises(KilnError, match="size|width"):
        run_tune("--model", plain, "--size", size)


def test_tune_keeps_to_the_memory_budget(plain, monkeypatch):
    monkeypatch.setenv("H3_KILN_MEMORY_GB", "0.001")
    with pytest.raises(NoRoomError, match="smaller --size"):
        run_tune("--model", plain)
    assert not kernel_settings.path().exists()


@pytest.mark.parametrize(("planning", "winner"), [(0.001, "cudnn"), (0.5, "flash")])
def test_cudnns_plan_for_a_new_length_counts_against_it(monkeypatch, planning, winner):
    """On a GPU where it takes 5 ms and flash attention 6."""
    planned = set()

    def seconds(run, device):
        if run.func.__self__.sdpa != "cudnn":
            return 0.006
        rows = len(run.args[0])
        delay = 0 if rows in planned else planning
        planned.add(rows)
        return 0.005 + delay

    monkeypatch.setattr(probes, "seconds", seconds)
    monkeypatch.setattr(tuning, "seconds", seconds)
    monkeypatch.setattr(table, "_attentions", lambda device: ["flash", "cudnn"])
    monkeypatch.setattr(trial, "find_fault", lambda *_: None)
    tuner = tuning.Tuner(Target(CPU, replace(TINY, num_layers=50)), Size(2, 2), 3, Progress())
    assert {race.slot: race.winner for race in tuner.races()}["sdpa"] == winner

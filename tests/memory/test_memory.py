"""The budget, the cache and streaming. Only the hardware's readings are faked."""

import contextlib
import gc
import os
import random
import re
import shutil
import subprocess
import sys
import threading
import weakref
from types import SimpleNamespace

import full_size
import psutil
import pytest
import torch
from checkpoints import Recipe, build
from install import ROOT
from PIL import Image
from running import CPU, PROMPT, at, encode, make

from h3_kiln.engine.conditioning import EncoderIdentity, Outline
from h3_kiln.engine.kernels.kernel_set import KernelSet
from h3_kiln.engine.pictures.references import Picture
from h3_kiln.engine.progress import Progress
from h3_kiln.engine.size import Size
from h3_kiln.errors import KilnError, NoRoomError
from h3_kiln.loaders.open import open_encoder, open_transformer, open_vae
from h3_kiln.memory import budget, process_claims, stages
from h3_kiln.memory.budget import Readings
from h3_kiln.memory.disk_cache import ENCODINGS
from h3_kiln.memory.host import Host
from h3_kiln.pipeline.encoding import Encoding, encoder_needs
from h3_kiln.pipeline.job import Job
from h3_kiln.pipeline.needs import check, of_decoding, of_sampling
from h3_kiln.pipeline.request import Request
from h3_kiln.pipeline.transformer import kernels_for

GB, CUDA = 10**9, torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def alone(tmp_path, monkeypatch):
    """Other processes' claims would move the budget."""
    monkeypatch.setattr(process_claims, "FOLDER", tmp_path / "processes")


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return full_size.write(tmp_path_factory.mktemp("sparse") / "released")


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Its transformer is large beside the working memory, so a cap can leave room for part of it."""
    shape = {"hidden_size": 512, "ffn_dim": 1024, "num_layers": 16}
    return build(Recipe(transformer=shape)).save(tmp_path_factory.mktemp("checkpoints") / "deep")


def job_for(folder, precision="auto", references=(), **request):
    transformer = open_transformer(at(folder), precision)
    outline = Outline(EncoderIdentity("", "nf4", transformer.config.text_dim), 200, references)
    return Job(transformer, open_vae(at(folder)), outline, Request(**request))


def fake_gpu(monkeypatch, integrated, cuda_free, available):
    properties = SimpleNamespace(is_integrated=integrated, uuid="card")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (cuda_free, 128 * GB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 0)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=128 * GB, available=available))
    monkeypatch.setattr(budget, "_cgroup_limits", lambda: ())


def resident(cache, kind):
    return sum(part["resident_bytes"] for part in cache.describe() if part["kind"] == kind)


def reads(cache):
    return {(part["kind"], part["model"]): part["units_read"] for part in cache.describe()}


def test_the_released_headers_are_accepted(released):
    handles = open_encoder(at(released)), open_transformer(at(released)), open_vae(at(released))
    # The published totals, which confirm that these are the real shapes.
    for folder, published in (("text_encoder", 66_714_780_128), ("transformer_diffusers", 66_289_356_032)):
        assert 0 < sum(p.stat().st_size for p in (released / folder).glob("*.safetensors")) - published < 200_000
    assert handles[0].no_vision is None


def planned_gb(released, precision, **request):
    """All three components resident, with working memory and the result."""
    job = job_for(released, precision, **request)
    kernels = KernelSet("native", "cudnn", "compiled", "torch", precision=precision, device="cuda")
    beside = open_encoder(at(released)).component.nbytes + job.vae.component.nbytes
    if not job.outline.references:
        beside -= (
            open_encoder(at(released)).component.units["vision"].nbytes + job.vae.component.units["encoder"].nbytes
        )
    return (beside + of_sampling(job, kernels, CUDA).whole(CUDA) + of_decoding(job, CUDA).ram) / GB


@pytest.mark.parametrize("precision", ["bf16", "int8", "fp8", "nvfp4"])
def test_the_plans_are_those_that_the_docs_give_in_gb(released, monkeypatch, precision):
    fake_gpu(monkeypatch, integrated=True, cuda_free=3 * GB, available=115 * GB)
    (row,) = re.findall(rf"^\| {precision} \|(.*)\|$", (ROOT / "docs/memory.md").read_text(), re.MULTILINE)
    cases = [{}, {"references": (Size(2048, 2048),)}, {"width": 4096, "height": 4096}]
    planned = [planned_gb(released, precision, **case) for case in cases]
    assert planned == pytest.approx([float(cell) for cell in row.split("|")], abs=0.3)
    if precision == "bf16":
        assert f" {planned[0]:.0f} GB" in (ROOT / "README.md").read_text()


def test_a_gb10_is_judged_by_what_is_available_not_by_cuda(released, monkeypatch, empty_cache):
    fake_gpu(monkeypatch, integrated=True, cuda_free=3 * GB, available=115 * GB)
    limits = empty_cache.budget(CUDA)
    assert (limits.device // GB, limits.ram) == (109, None)
    needs = of_sampling(job_for(released, width=4096, height=4096), KernelSet(), CUDA)
    assert len(needs.place(limits.device, CUDA).resident) == 52
    monkeypatch.setenv("H3_KILN_MEMORY_GB", "20.5")
    assert empty_cache.budget(CUDA).device == 20.5 * GB


def test_a_12_gb_card_streams_the_released_model_at_16_mp(released, monkeypatch, empty_cache):
    fake_gpu(monkeypatch, integrated=False, cuda_free=11 * GB, available=100 * GB)
    limits, job = empty_cache.budget(CUDA), job_for(released, width=4096, height=4096)
    assert (limits.device // GB, limits.ram // GB) == (10, 94)
    check(job, CUDA)
    placement = of_sampling(job, KernelSet(), CUDA).place(limits.device, CUDA)
    assert placement.prefetch
    assert 0 < len(placement.resident) < 12


def test_a_refusal_gives_the_figures_and_something_that_does_fit(released, monkeypatch, empty_cache):
    monkeypatch.setenv("H3_KILN_MEMORY_GB", "2.6")
    with pytest.raises(
        NoRoomError, match=r"needs [\d.]+ GB at the least, and 2.6 GB is available under H3_KILN"
    ) as caught:
        check(job_for(released, references=(Size(2048, 2048),) * 4, width=4096, height=4096), CPU)
    assert empty_cache.held() == 0
    assert "Raise H3_KILN_MEMORY_GB" in str(caught.value)
    monkeypatch.setenv("H3_KILN_MEMORY_GB", "2")
    with pytest.raises(NoRoomError, match="It would fit with") as caught:
        check(job_for(released, width=4096, height=4096), CPU)
    width, height, least = re.search(r"fit with (\d+)x(\d+)(?: and min_canvas (\d+))?", str(caught.value)).groups()
    check(job_for(released, width=int(width), height=int(height), min_canvas=int(least or 2048)), CPU)
    with pytest.raises(NoRoomError, match=r"fewer references \(\d\)"):
        check(job_for(released, references=(Size(2048, 2048),) * 4, width=512, height=512, min_canvas=512), CPU)
    monkeypatch.setenv("H3_KILN_MEMORY_GB", "10")
    with pytest.raises(NoRoomError, match=r"Decoding.*batch_size 3\d\b"):
        check(job_for(released, width=4096, height=4096, batch_size=64), CPU)


@pytest.mark.parametrize("value", ["lots", "-1", "nan", "20GB"])
def test_a_bad_cap_is_named(monkeypatch, value):
    monkeypatch.setenv("H3_KILN_MEMORY_GB", value)
    with pytest.raises(KilnError, match="H3_KILN_MEMORY_GB is"):
        budget.budget(CPU)


@pytest.mark.parametrize("version", [1, 2])
def test_a_cgroup_limit_above_this_process_counts(tmp_path, monkeypatch, version):
    (tmp_path / "own").write_text("4:memory:/a/b\n" if version == 1 else "0::/a/b\n")
    folder = tmp_path / ("memory/a" if version == 1 else "a")
    (folder / "b").mkdir(parents=True)
    limit, used = (
        ("memory.limit_in_bytes", "memory.usage_in_bytes") if version == 1 else ("memory.max", "memory.current")
    )
    (folder / "b" / limit).write_text("max\n")
    (folder / limit).write_text(str(GB))
    (folder / used).write_text("900000000")
    (folder / "memory.stat").write_text(f"{'total_' * (version == 1)}inactive_file 200000000\n")
    monkeypatch.setattr(budget, "OWN_CGROUP", tmp_path / "own")
    monkeypatch.setattr(budget, "CGROUP_ROOT", tmp_path)
    assert budget.read_memory(CPU) == Readings(GB, 300_000_000)


def test_all_stay_resident_so_a_new_prompt_or_kernels_reads_nothing(plain, sharded, empty_cache):
    make(plain)
    make(sharded)
    before = reads(empty_cache)
    assert resident(empty_cache, "encoder") < sum(
        p["total_bytes"] for p in empty_cache.describe() if p["kind"] == "encoder"
    )
    make(plain, "another prompt", kernels="reference")
    assert reads(empty_cache) == before


def room_for(folder, share, kernels="fast", precision="auto"):
    """A cap between the least that sampling needs and all of it resident."""
    job = job_for(folder, precision, width=64, height=64, min_canvas=32, kernels=kernels)
    job = job.replace(conditioning=Encoding(open_encoder(at(folder)), PROMPT, [], False))
    needs = of_sampling(job, kernels_for(job.workload, CPU, Progress()), CPU)
    least = needs.least(CPU) + 10**6
    return int(least + share * (needs.whole(CPU) - least))


@pytest.mark.parametrize(
    ("kernels", "precision", "share"), [("fast", "bf16", 0.2), ("reference", "bf16", 0.6), ("fast", "int8", 0.5)]
)
def test_streaming_gives_the_same_bytes_within_the_cap(deep, empty_cache, monkeypatch, kernels, precision, share):
    options = {"kernels": kernels, "precision": precision, "encoder": "nf4"}
    expected, whole = make(deep, **options), resident(empty_cache, "transformer")
    empty_cache.release()
    shutil.rmtree(ENCODINGS.folder, ignore_errors=True)
    cap = room_for(deep, share, kernels, precision)
    monkeypatch.setenv("H3_KILN_MEMORY_GB", str(cap / GB))
    streamed = make(deep, **options)
    assert torch.equal(streamed.pixels, expected.pixels)
    assert resident(empty_cache, "transformer") < (share + 0.1) * whole
    assert max(stage.predicted_bytes for stage in streamed.stages) <= cap


def test_a_streamed_encoder_gives_the_same_bytes_and_leaves_the_transformer_alone(
    deep, sharded, empty_cache, monkeypatch
):
    picture = [Image.effect_mandelbrot((96, 64), (-2, -1, 1, 1), 50).convert("RGB")]
    expected = encode(sharded, images=picture, encoder="nf4").segments[0].embeddings
    empty_cache.release()
    make(deep)
    shutil.rmtree(ENCODINGS.folder, ignore_errors=True)
    held = resident(empty_cache, "transformer")
    encoding = Encoding(open_encoder(at(sharded)), PROMPT, [Picture(picture[0])], False)
    needs = encoder_needs(encoding.encoder, encoding.passages[0], CPU)
    monkeypatch.setenv(
        "H3_KILN_MEMORY_GB",
        str((held + resident(empty_cache, "adaln") + resident(empty_cache, "vae") + needs.least(CPU) + 10**6) / GB),
    )
    assert torch.equal(encode(sharded, images=picture, encoder="nf4").segments[0].embeddings, expected)
    assert resident(empty_cache, "transformer") == held
    assert 0 < resident(empty_cache, "encoder") < needs.size(needs.layers)


def test_beside_a_discrete_card_streamed_blocks_wait_in_host_memory(deep, empty_cache, monkeypatch):
    expected = make(deep)
    empty_cache.release()
    card = room_for(deep, 0.4) + budget.DEVICE_RESERVE
    monkeypatch.setattr(budget, "read_memory", lambda _: Readings(128 * GB, 100 * GB, card - empty_cache.held()))
    assert torch.equal(make(deep).pixels, expected.pixels)
    (part,) = [part for part in empty_cache.describe() if part["kind"] == "transformer"]
    assert part["host_bytes"] > part["total_bytes"] / 2
    assert part["units_read"] == 16 + 2  # each once, not once a step


def test_the_replaced_model_goes_before_the_next_is_read_and_other_models_are_asked(
    deep, tmp_path, empty_cache, monkeypatch
):
    other = shutil.copytree(deep, tmp_path / "other")
    total, reserve = room_for(deep, 1.0) + 15 * 10**6, budget.ram_reserve(Readings(GB, 0))

    class Neighbour(Host):
        size = 30 * 10**6

        def holds(self, device):
            return self.size

        def make_room(self, nbytes, device):
            self.size = 0

    class Watcher(Progress):
        def update(self, stage, done, _):
            assert empty_cache.held() + neighbour.size <= total

    neighbour = Neighbour()
    monkeypatch.setattr(empty_cache, "host", neighbour)
    monkeypatch.setattr(
        budget, "read_memory", lambda _: Readings(GB, total + reserve - empty_cache.held() - neighbour.size)
    )
    conditioning = encode(deep)
    assert neighbour.size
    for folder in (deep, other):
        make(folder, conditioning=conditioning, progress=Watcher())
        (part,) = [p for p in empty_cache.describe() if (p["kind"], p["model"]) == ("transformer", folder.name)]
        assert part["resident_bytes"] == part["total_bytes"]
    assert neighbour.size == 0
    assert resident(empty_cache, "encoder") > 0


def test_room_is_made_for_work_that_holds_no_weights(deep, empty_cache, monkeypatch):
    make(deep)
    held = empty_cache.held()
    monkeypatch.setenv("H3_KILN_MEMORY_GB", str(held / GB))
    with stages.room_for_work(held // 2, CPU):
        assert 0.4 * held < empty_cache.held() <= held // 2


def test_release_frees_every_tensor_with_no_help_from_the_collector(sharded, empty_cache):
    make(sharded, images=[Image.new("RGB", (64, 64))], encoder="nf4")
    entries = {entry.component.kind: entry for entry in empty_cache._on(None)}
    storages = [
        weakref.ref(tensor.untyped_storage())
        for tensor in (
            entries["encoder"].resident["layer.3"].mlp.up_proj.weight,
            entries["encoder"].resident["vision"].pos_embed.weight,
            entries["transformer"].resident["block.1"].qkv.weight,
            entries["adaln"].resident["tables"].blocks,
            entries["vae"].resident["decoder"]["decoder.transformer_blocks.0.attn.to_q.weight"],
            entries["vae"].resident["encoder"]["encoder.conv_in.weight"],
        )
    ]
    gc.collect()
    gc.disable()
    try:
        make(sharded, "again", images=[Image.new("RGB", (64, 64), "red")], encoder="nf4")
        assert all(storage() is not None for storage in storages)
        for entry in entries.values():
            entry.resident.clear()
        assert [storage() is None for storage in storages] == [True] * 6
    finally:
        gc.enable()


HOLDER = """
import sys
from pathlib import Path
from filelock import FileLock
import json, os, psutil
folder = Path(sys.argv[1])
folder.mkdir()
with FileLock(folder / "host.lock"):
    print("locked", flush=True)
    sys.stdin.readline()
    claim = dict(pid=os.getpid(), started=psutil.Process().create_time(), program="other.py", pool="host")
    (folder / f"{os.getpid()}.json").write_text(json.dumps(claim | dict(held=55 * 10**9, working=10**13)))
sys.stdin.readline()
"""


def test_a_second_process_waits_for_the_lock_then_measures_again_and_names_the_first(plain, empty_cache):
    command = [sys.executable, "-c", HOLDER, process_claims.FOLDER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as other:
        assert other.stdout.readline() == "locked\n"
        told = []

        class Waiting(Progress):
            def update(self, stage, done, total):
                if not told:
                    told.append(stage)
                    print(file=other.stdin, flush=True)

        with pytest.raises(NoRoomError, match=rf"Another H3 Kiln process \(other.py, pid {other.pid}\)"):
            encode(plain, progress=Waiting())
        assert (told, empty_cache.held()) == (["waiting for another H3 Kiln process"], 0)
    encode(plain)  # the claim of a process that has ended counts for nothing
    assert [path.stem for path in process_claims.FOLDER.glob("*.json")] == [f"{os.getpid()}-host"]


def test_200_mixed_runs_leave_memory_flat(plain, sharded, tmp_path, empty_cache, monkeypatch):
    class Cancelled(BaseException):
        pass

    class Fuse(Progress):
        def __init__(self, ticks, action):
            self.left, self.action = ticks, action

        def update(self, *_):
            self.left -= 1
            if self.left == 0:
                self.action()

    def cancel():
        raise Cancelled

    flaky = shutil.copytree(plain, tmp_path / "flaky")
    weights = flaky / "transformer_diffusers/diffusion_pytorch_model.safetensors"
    conditionings = {plain: encode(plain), sharded: encode(sharded)}
    conditionings[flaky] = conditionings[plain]
    rng, outcomes, sizes = random.Random(0), [], []
    for run in range(200):
        folder = rng.choice(list(conditionings))
        fuse = Fuse(rng.randint(1, 60), cancel)
        if folder is flaky:  # it changes under the reader
            weights.touch()
            fuse = Fuse(rng.randint(1, 5), weights.touch)
        monkeypatch.setenv("H3_KILN_MEMORY_GB", rng.choice(["", "", "", "", "0.001"]))
        try:
            make(folder, conditioning=conditionings[folder], progress=fuse, kernels=rng.choice(["fast", "reference"]))
            outcomes.append("picture")
        except (Cancelled, KilnError) as error:
            outcomes.append(type(error).__name__)
        if run % 25 == 24:
            empty_cache.release()
            info = psutil.Process().memory_info()
            sizes.append((info.rss - info.shared, threading.active_count(), psutil.Process().num_fds()))
    assert set(outcomes) == {"picture", "Cancelled", "WeightsError", "NoRoomAtAllError"}
    assert empty_cache.describe() == []
    assert sizes[-1][0] - sizes[1][0] < 20 * 10**6
    assert sizes[-1][1] <= sizes[1][1]
    assert sizes[-1][2] <= sizes[1][2]


def test_two_models_of_one_name_do_not_evict_each_other(plain, tmp_path, empty_cache):
    twin = shutil.copytree(plain, tmp_path / plain.name)
    for folder in (plain, twin):
        make(folder)
    assert [part["kind"] for part in empty_cache.describe()].count("transformer") == 2


@pytest.mark.parametrize("failures", [1, 2])
def test_a_failed_allocation_is_retried_once_and_then_refused(plain, empty_cache, monkeypatch, failures):
    expected, left, reclaimed = make(plain), [failures], []
    monkeypatch.setattr(budget, "reclaim_page_cache", lambda nbytes, device: reclaimed.append(nbytes))

    def update(stage, done, total):
        if (stage, done) == ("sampling", 2) and left[0]:
            left[0] -= 1
            raise RuntimeError("CUDA error: out of memory")

    with pytest.raises(NoRoomError, match="Sampling.*ran out of memory") if failures == 2 else contextlib.nullcontext():
        assert torch.equal(make(plain, progress=Progress().replacing(update=update)).pixels, expected.pixels)
    assert len(reclaimed) == 1 and resident(empty_cache, "encoder") == 0

"""Two workers on a Ray of their own. They are slow to start, so the tests share them, and harmful ones come last."""

import shutil
import signal
import time

import numpy as np
import oracle
import psutil
import pytest
import running
import torch
from cluster_tools import Watcher, generate, left_of, sealed
from PIL import Image
from running import CPU, PROMPT, SMALL, at, encode, make
from safetensors.torch import load_file, save_file
from skimage import data

from h3_kiln import Kiln
from h3_kiln.cluster.executor import ClusterExecutor
from h3_kiln.engine.pictures.references import Picture
from h3_kiln.engine.progress import Progress
from h3_kiln.errors import ClusterError, KilnError, NoRoomError, NotFiniteError
from h3_kiln.loaders.lora.adapter import with_lora
from h3_kiln.loaders.open import open_encoder, open_transformer, open_vae
from h3_kiln.pipeline import needs, transformer, vae_stages
from h3_kiln.pipeline.encoding import Encoding
from h3_kiln.pipeline.job import Job
from h3_kiln.pipeline.request import Request

PROMPTS = [PROMPT * 9, "Two ferns, seen from above.", "x"]
LONG = {"width": 1024, "height": 1024, "batch_size": 64, "mode": "split"}


@pytest.fixture(scope="module")
def kiln(sharded):
    threads = torch.get_num_threads()
    with sealed(), Kiln(sharded, encoder_precision="bf16", workers=2) as kiln:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("H3_KILN_MEMORY_GB", "2")
            kiln._runner.executor.status()
        torch.set_num_threads(max(1, psutil.cpu_count(logical=False) // 2))  # a CPU's rounding can depend on it
        yield kiln
    torch.set_num_threads(threads)


@pytest.fixture
def group(kiln):
    kiln._runner.executor.mode = "auto"
    return kiln._runner.executor


def photo(name, width, height):
    return Image.fromarray(getattr(data, name)()).resize((width, height))


def sent(group):
    return torch.tensor([worker["sent_bytes"] for worker in group.status()])


def pids(group):
    return [worker["pid"] for worker in group.status()]


@pytest.mark.parametrize("pictures", [0, 2])
def test_a_split_picture_is_as_near_to_float32_as_stock_is(group, sharded, pictures):
    photos, size = [photo("coffee", 300, 100), photo("chelsea", 70, 90)][:pictures], {"width": 288, "height": 160}
    prompt = next(p for p in (PROMPT, PROMPT + ".") if make(sharded, p, photos, **size).job.tokens % 2)
    exact = oracle.run(oracle.stock(sharded, dtype=torch.float32), prompt, images=photos, **size)[1]
    bound = 1.5 * oracle.distance(oracle.run(oracle.stock(sharded), prompt, images=photos, **size)[1], exact)

    def split(text):
        encoding = Encoding(open_encoder(at(sharded), "bf16"), text, [*map(Picture, photos)], False)
        models = open_transformer(at(sharded)), open_vae(at(sharded))
        return group.run([Job(*models, encoding, Request(**SMALL | size))], Progress())[0]

    before, result = sent(group), split(prompt)
    assert (sent(group) > before).all()
    assert oracle.distance(result.latents, exact) <= bound
    assert torch.equal(split(prompt).pixels, result.pixels)
    assert oracle.distance(split(PROMPTS[1]).latents, exact) > 2 * bound


@pytest.mark.parametrize("precision", ["bf16", "int8", "fp8", "nvfp4"])
def test_every_precision_splits_with_a_lora_and_a_soft_start(group, sharded, tmp_path, precision):
    random, tensors = torch.Generator().manual_seed(0), {}
    for block in range(4):
        for layer, (rows, columns) in {"attn.to_v": (128, 192), "ff.net.2": (192, 320)}.items():
            name = f"transformer.transformer_blocks.{block}.{layer}"
            tensors[f"{name}.lora_A.weight"] = torch.randn(4, columns, generator=random) / columns**0.5
            tensors[f"{name}.lora_B.weight"] = torch.randn(rows, 4, generator=random)
    save_file(tensors, tmp_path / "style.safetensors")
    base = open_transformer(at(sharded), precision)
    adapted = with_lora(base, at(tmp_path / "style.safetensors"), 0.7)
    work = open_vae(at(sharded)), encode(sharded, soft_start=True), Request(width=160, height=96, min_canvas=32)
    alone, split = running.generate(adapted, *work, CPU, Progress()), group.run([Job(adapted, *work)], Progress())[0]
    assert split.kernels == alone.kernels
    assert oracle.distance(split.latents, alone.latents) < 0.02
    assert oracle.distance(running.generate(base, *work, CPU, Progress()).latents, alone.latents) > 0.1


def test_prompt_weights_and_tiles_reach_a_split_picture(kiln, group, sharded):
    start = photo("coffee", 160, 96)
    asked = {"seed": 1, "min_canvas": 32, "start": start, "denoise": 0.7, "tile_size": 96, "prompt_weights": True}
    before = sent(group)
    split = [np.array(kiln.generate(prompt, **asked)[0], int) for prompt in ("a (red:4) (circle:-4)", "a red circle")]
    assert (sent(group) > before).all()
    with Kiln(sharded, encoder_precision="bf16") as local:
        alone = np.array(local.generate("a (red:4) (circle:-4)", **asked)[0], int)
    assert np.abs(split[0] - alone).mean() < 0.2 * np.abs(split[1] - alone).mean()


def test_shared_tiles_give_one_machines_bytes_and_the_traffic_follows_the_formula(group, sharded):
    handle, vae, progress = open_transformer(at(sharded)), open_vae(at(sharded)), Watcher(wants_preview=True)
    before = sent(group)
    (result,) = group.run([Job(handle, vae, encode(sharded), Request(width=1024, height=832, min_canvas=32))], progress)
    job, config = result.job, handle.config
    kernels = transformer.kernels_for(job.workload, CPU, Progress())
    assert torch.equal(
        result.pixels,
        vae_stages.decode(vae, result.latents, job.size, needs.of_decoding(job, CPU), kernels, CPU, Progress()).pixels,
    )
    attention = config.num_layers * 4 * (job.tokens * config.inner_dim * 2 / 4)
    gathered = job.tokens * config.hidden_size * 2 / 2
    tiles = 20 * 3 * 256 * 256 * 4  # three batches: two from one worker and one from the other
    assert (sent(group) - before).sum() == 2 * 6 * (attention + gathered) + tiles
    assert [done for stage, done, _ in progress.updates if stage == "sampling"][-1] == 6 * config.num_layers
    assert ("decoding", 20, 20) in progress.updates and len(progress.previews) == 6


@pytest.mark.parametrize("kernels", ["fast", "reference"])
def test_spread_pictures_are_one_machines_and_in_order(kiln, group, sharded, kernels):
    before, updates = sent(group), []
    asked = {**SMALL, "seed": 2**64 - 1, "batch_size": 2, "kernels": kernels}
    pictures = kiln.generate(PROMPTS, **asked, progress=lambda *update: updates.append(update))
    expected = [picture.tobytes() for prompt in PROMPTS for picture in make(sharded, prompt, **asked).images]
    assert [picture.tobytes() for picture in pictures] == expected and len(set(expected)) == 6
    assert torch.equal(sent(group), before)
    bar = [done for stage, done, total in updates if stage == "sampling"]
    assert bar == sorted(bar) and bar[-1] == 600


def test_lines_with_seeds_of_their_own_are_spread_too(kiln, group, sharded):
    progress = Watcher()
    requests = [Request(prompt=prompt, seed=seed, **SMALL) for prompt, seed in zip(PROMPTS, (9, 2, 9), strict=True)]
    made = list(kiln._runner.make(requests, progress))
    assert [line[:6] for line in progress.said if " over 2" in line] == ["Spread"]
    for request, each in zip(requests, made, strict=True):
        assert each.picture(0).pixels.tobytes() == make(sharded, request.prompt, seed=request.seed).images[0].tobytes()
        assert each.seconds["sampling"] > 0 and each.seconds["decoding"] > 0


def test_a_prompts_warning_goes_to_its_own_line_and_a_pictures_to_all(kiln, group):
    clear = (Image.new("RGBA", (64, 64), (9, 9, 9, 0)),)
    requests = [Request(prompt=prompt, images=clear, **SMALL) for prompt in (PROMPT, "a <lora:x>", "x")]
    found = [made.warnings for made in kiln._runner.make(requests, Progress())]
    assert all("transparency" in warnings[0] for warnings in found)
    assert [len(warnings) for warnings in found] == [1, 2, 1] and "To use a LoRA" in found[1][1]


def test_a_list_may_differ_in_anything(group, sharded, plain):
    cases = [
        (sharded, "int8", {"batch_size": 2, "seed": 4}),
        (plain, "bf16", {"width": 160, "kernels": "reference"}),
        (sharded, "bf16", {"height": 96}),
        (sharded, "int8", {"width": 32, "height": 32}),
    ]
    works = [
        (open_transformer(at(folder), precision), open_vae(at(folder)), encode(folder), Request(**SMALL | asked))
        for folder, precision, asked in cases
    ]
    for work, found in zip(works, group.run([Job(*work) for work in works], Progress()), strict=True):
        expected = running.generate(*work, CPU, Progress())
        assert torch.equal(found.pixels, expected.pixels) and found.kernels == expected.kernels
    group.mode = "split"
    with pytest.raises(KilnError, match="cannot be split: its canvas has fewer tokens"):
        group.run([Job(*work) for work in works[2:]], Watcher(pytest.fail))


def test_a_split_batch_is_its_seeds_one_by_one(group, sharded):
    batches = generate(group, sharded, PROMPTS[:2], mode="split", seed=7, batch_size=2)
    singles = [generate(group, sharded, [prompt], seed=seed)[0] for prompt in PROMPTS[:2] for seed in (7, 8)]
    assert torch.equal(torch.cat(batches), torch.cat(singles))


def test_workers_keep_their_weights_share_one_budget_and_only_the_first_holds_the_encoder(group, sharded):
    generate(group, sharded)
    before = group.status()
    generate(group, sharded, ["a new prompt"], seed=5)
    kinds = [{model["kind"] for model in worker["models"]} - {"lora", "adaln"} for worker in before]
    assert kinds == [{"encoder", "transformer", "vae"}, {"transformer", "vae"}]
    reads = [[sum(model["units_read"] for model in w["models"]) for w in each] for each in (before, group.status())]
    assert reads[0] == reads[1]
    assert [worker["memory_cap_bytes"] for worker in before] == [10**9] * 2
    with pytest.raises(NoRoomError, match=r"On worker \d .*under H3_KILN_MEMORY_GB"):
        generate(group, sharded, progress=Watcher(pytest.fail), width=5000, height=5000, kernels="reference")


def test_its_own_ray_listens_on_loopback_only_and_reports_nothing(group):
    group.status()
    driver = group._pool.driver.process
    family = [driver, *driver.children(recursive=True)]
    listening = {c.laddr.ip for p in family for c in p.net_connections("tcp") if c.status == psutil.CONN_LISTEN}
    assert listening and listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert (driver.environ()["RAY_USAGE_STATS_ENABLED"], driver.environ()["RAY_AUTH_MODE"]) == ("0", "token")
    assert not [p for p in family if "dashboard.py" in " ".join(p.cmdline())]  # it would ask metadata services
    assert not [p for p in family if "log_monitor.py" in " ".join(p.cmdline())]


def test_models_that_do_not_match_start_no_worker(group, plain, sharded):
    work = open_transformer(at(plain)), open_vae(at(plain)), encode(sharded), Request(**SMALL)
    unused = ClusterExecutor(2)
    with pytest.raises(KilnError, match=r"^The encoder .* Choose the same model"):
        unused.run([Job(*work)], Progress())
    assert not unused.running


def test_what_cannot_be_split_is_refused_or_said(group, sharded):
    with pytest.raises(KilnError, match="cannot be split: kernels=reference"):
        generate(group, sharded, kernels="reference", mode="split")
    progress = Watcher()
    pixels = generate(group, sharded, progress=progress, width=32, height=32)[0]
    assert torch.equal(pixels, make(sharded, width=32, height=32).pixels)
    assert any("One worker makes this picture" in line for line in progress.warnings)


class Stop(BaseException):
    """Like ComfyUI's own, it is not an Exception."""


@pytest.mark.parametrize("mode", ["split", "spread"])
def test_cancel_stops_the_workers_and_keeps_them(group, sharded, mode):
    def stop():
        raise Stop

    before, expected, traffic = pids(group), generate(group, sharded)[0], sent(group)
    with pytest.raises(Stop):
        generate(group, sharded, progress=Watcher(stop), **LONG | {"mode": mode})
    assert pids(group) == before
    assert (sent(group) - traffic).max() < 60e6  # the whole batch would send 800 MB
    assert torch.equal(generate(group, sharded)[0], expected)


def test_a_fault_in_the_weights_keeps_its_name_and_the_workers(group, plain, tmp_path):
    folder, before = shutil.copytree(plain, tmp_path / "damaged"), pids(group)
    path = folder / "transformer_diffusers/diffusion_pytorch_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors["proj_in.bias"][0] = torch.nan
    save_file(tensors, path)
    with pytest.raises(NotFiniteError, match=r"On worker \d .*The transformer gave NaN"):
        generate(group, folder)
    assert pids(group) == before


def test_a_killed_workers_pictures_are_redone_and_the_next_run_rebuilds(group, sharded):
    asked, before = {"width": 512, "height": 512, "batch_size": 6}, pids(group)
    family = group._pool.driver.process.children(recursive=True)
    progress = Watcher(psutil.Process(before[0]).kill)
    assert torch.equal(generate(group, sharded, progress=progress, **asked)[0], make(sharded, **asked).pixels)
    assert [text.split(" (killed")[0] for text in progress.warnings] == [f"Worker 1 (127.0.0.1, pid {before[0]}) died"]
    assert oracle.distance(generate(group, sharded)[0], make(sharded).pixels) < 0.02
    assert len(set(pids(group)) - set(before)) == 2 and not left_of(family)


def test_a_hung_worker_is_named_in_time_and_nothing_is_left(group, sharded, monkeypatch):
    victim = psutil.Process(pids(group)[1])
    family = [group._pool.driver.process, *group._pool.driver.process.children(recursive=True)]

    def freeze():
        monkeypatch.setenv("H3_KILN_CLUSTER_TIMEOUT", "3")
        victim.send_signal(signal.SIGSTOP)

    progress = Watcher(freeze)
    with pytest.raises(
        ClusterError, match=rf"^Worker 2 \(127.0.0.1, pid {victim.pid}\) hung: it made no progress in 3 s"
    ):
        generate(group, sharded, progress=progress, **LONG)
    assert time.monotonic() - progress.acted < 3 + 10
    assert victim in family and not left_of(family, 1)


def test_a_schedule_a_start_and_a_mask_reach_the_workers(kiln, group, sharded):
    settings = {"steps": 4, "draft_steps": 1, "method": "lcm", "denoise": 0.7, "seed": 2, "min_canvas": 32}
    pictures = {"start": photo("chelsea", 128, 96), "mask": Image.linear_gradient("L").resize((128, 96))}
    here = Kiln(sharded, encoder_precision="bf16", device="cpu").generate(PROMPT, batch_size=2, **pictures, **settings)
    spread = kiln.generate(PROMPT, batch_size=2, **pictures, **settings)
    assert [each.tobytes() for each in spread] == [each.tobytes() for each in here]
    (split,) = kiln.generate(PROMPT, **pictures, **settings)
    assert np.abs(np.array(split, int) - np.array(here[0])).mean() < 1

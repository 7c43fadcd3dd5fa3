"""Other schedules and starts, against stock diffusers driven to do the same."""

import dataclasses
import math
import random

import oracle
import pytest
import torch
import torch.nn.functional as F
import upscaler_file
from checkpoints import SIGMAS
from diffusers.models.embeddings import TimestepEmbedding
from diffusers.modular_pipelines.minimax_h3_image.before_denoise import patchify_video_latents
from PIL import Image
from running import CPU, PROMPT, SMALL, at, encode, generate, make
from safetensors.torch import save_file
from skimage import data

from h3_kiln.engine.pictures.start import Start
from h3_kiln.engine.progress import Progress
from h3_kiln.engine.sampling.schedule import Grid, Schedule
from h3_kiln.engine.sampling.upscaler import upscale
from h3_kiln.engine.size import Size
from h3_kiln.errors import KilnError
from h3_kiln.loaders.lora.adapter import with_lora
from h3_kiln.loaders.models import adaln
from h3_kiln.loaders.models.upscaler import open_upscaler
from h3_kiln.loaders.open import open_transformer, open_vae
from h3_kiln.loaders.safetensors.header import read_header
from h3_kiln.pipeline.request import Request

G = SIGMAS
GRID = Grid.of(G)
CAT = torch.from_numpy(data.chelsea())[None, 100:164, 150:214] / 255
NOISE = torch.randn(1, 24, 4, 4, generator=torch.Generator().manual_seed(0))
LEFT = F.pad(torch.ones(1, 64, 32), (0, 32))
EACH = [{i: 1} for i in range(6)]
# Worked out by hand from the grid's intervals.
SCHEDULES = {
    "4 steps": (
        {"steps": 4},
        [G[i] for i in (0, 1, 3, 5, 6)],
        [{0: 1}, {1: 0.3677, 2: 0.6323}, {3: 0.4194, 4: 0.5806}, {5: 1}],
    ),
    "3 steps": (
        {"steps": 3},
        [G[i] for i in (0, 2, 5, 6)],
        [{0: 0.2888, 1: 0.7112}, {2: 0.2098, 3: 0.3314, 4: 0.4588}, {5: 1}],
    ),
    "7 steps": ({"steps": 7}, [*G[:6], G[5] / 2, 0], [*EACH, {5: 1}]),
    "off the grid": (
        {"sigmas": [1, 0.96, 0.8, 0.76, 0.3, 0]},
        [1, 0.96, 0.8, 0.76, 0.3, 0],
        [{0: 1}, {1: 0.3677, 2: 0.6323}, {2: 1}, {3: 0.4194, 4: 0.5806}, {5: 1}],
    ),
    "pdmd_image": ({"steps": 2, "spacing": "pdmd_image"}, [1, 12 / 13, 0], EACH[:2]),
    "pdmd_video": (
        {"steps": 3, "spacing": "pdmd_video"},
        [1, 0.96, 6 / 7, 0],
        [*EACH[:2], {2: 0.155, 3: 0.2447, 4: 0.3389, 5: 0.2614}],
    ),
}


def stock(folder, sigmas, heads, after_step=lambda rows, sigma: rows, **inputs):
    with oracle.driven(oracle.stock(folder), sigmas, heads, after_step) as pipe:
        return oracle.run(pipe, PROMPT, **inputs)[1]


def ours(folder, **request):
    return make(folder, kernels="reference", **request)


def stocks_latent(folder, image):
    vae, mean, std = oracle.stock(folder).vae, torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    with torch.no_grad():
        latent = vae.encode(((image - mean) / std).permute(0, 3, 1, 2)).latent_dist.mean
    return (latent - torch.tensor(vae.config.latents_mean).view(-1, 1, 1)) / torch.tensor(vae.config.latents_std).view(
        -1, 1, 1
    )


def rows(latent):
    return patchify_video_latents(latent[:, :, None], (1, 2, 2))


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_is_stocks_and_a_wrong_head_or_sigma_is_not(plain, name):
    request, sigmas, heads = SCHEDULES[name]
    found = ours(plain, **request).latents
    assert oracle.distance(found, stock(plain, sigmas, heads)) < 0.01
    assert oracle.distance(make(plain, **request).latents, found) < 0.02
    assert oracle.distance(found, stock(plain, sigmas, [*heads[:-1], {3: 1}])) > 0.05
    assert oracle.distance(found, stock(plain, [0.9, *(0.8 * sigma for sigma in sigmas[1:])], heads)) > 0.02


def test_an_edit_off_the_grid(sharded):
    photos, sigmas = [Image.fromarray(data.coffee()).resize((96, 64))], [1, 0.95, 0.7, 0.61, 0]
    heads = [{0: 1}, {1: 0.12 / 0.33, 2: 0.21 / 0.33}, {2: 1}, {3: 0.19 / 0.6, 4: 0.24 / 0.6, 5: 0.17 / 0.6}]
    assert (
        oracle.distance(
            ours(sharded, images=photos, sigmas=sigmas).latents, stock(sharded, sigmas, heads, images=photos)
        )
        < 0.01
    )


@pytest.mark.parametrize(("denoise", "first"), [(0.5, G[3]), (0.6, 0.6 * G[2] + 0.4 * G[3])])
@pytest.mark.parametrize("as_latent", [False, True])
def test_a_start_is_stocks_latents(plain, denoise, first, as_latent):
    z, later = stocks_latent(plain, CAT), [sigma for sigma in G if sigma < first]
    expected = stock(plain, [first, *later], EACH[-len(later) :], latents=(1 - first) * z + first * NOISE)
    start = Start.of({"samples": z[:, :, None]} if as_latent else CAT, None)
    assert oracle.distance(ours(plain, start=start, denoise=denoise).latents, expected) < 0.01
    assert oracle.distance(ours(plain, start=start, denoise=denoise + 0.1).latents, expected) > 0.05


@pytest.mark.parametrize(("strength", "first"), [(1, G[0]), (254 / 255, G[0]), (0.5, G[3]), (0.4, G[4])])
def test_a_mask_is_stock_with_the_rest_put_back_at_each_step(plain, strength, first):
    """A soft mask frees its pixels from the sigma `first` on, as Differential Diffusion does."""
    z, mask = stocks_latent(plain, CAT), F.pad(torch.ones(1, 24, 4, 2), (0, 2))

    def put_back(x, sigma):
        return torch.lerp(rows((1 - sigma) * z + sigma * NOISE), x, rows(mask * (sigma < first)))

    expected = stock(plain, G, EACH, put_back)
    found = ours(plain, start=Start.of(CAT, strength * LEFT))
    assert oracle.distance(found.latents, expected) < 0.01
    assert oracle.distance(ours(plain).latents, expected) > 0.1
    source = (CAT * 255).round()
    assert torch.equal(found.pixels[:, :, 32:], source[:, :, 32:].byte())
    decoded = ours(plain, start=Start.of({"samples": found.latents}, None), denoise=0).pixels
    assert torch.equal(found.pixels[:, :, :32], decoded[:, :, :32])  # no cross-fade, which would leave a ghost
    as_latent = Start.of({"samples": z, "noise_mask": strength * LEFT[None]}, None)
    assert oracle.distance(ours(plain, start=as_latent).latents, expected) < 0.01


@pytest.mark.parametrize("kernels", ["fast", "reference"])
def test_the_ends_of_denoise(plain, kernels):
    start, usual = Start.of(CAT, None), make(plain, kernels=kernels)
    whole = make(plain, kernels=kernels, start=start, sigmas=torch.tensor(G))
    assert torch.equal(whole.pixels, usual.pixels) and "gives only its size" in whole.warnings[0]
    none = make(plain, kernels=kernels, start=start, denoise=0)
    assert torch.equal(none.pixels, start.pixels) and "sampling" not in none.seconds


def test_drafts_are_stock_at_half_the_side_and_then_from_the_enlarged_estimate(plain):
    random = torch.Generator().manual_seed(0)
    small, large = (torch.randn(1, 24, side, side, generator=random) for side in (4, 8))
    # A last step to 0 is the estimate of the picture.
    draft = stock(plain, [*G[:3], 0], EACH[:3], latents=small).view(1, 24, 4, 4)
    start = (1 - G[3]) * F.interpolate(draft, scale_factor=2, mode="bilinear") + G[3] * large
    expected, size = stock(plain, G[3:], EACH[3:], latents=start, width=128, height=128), {"width": 128, "height": 128}
    assert oracle.distance(ours(plain, draft_steps=3, **size).latents, expected) < 0.01
    assert oracle.distance(ours(plain, draft_steps=2, **size).latents, expected) > 0.1


def test_everything_at_once_in_a_batch(sharded, tmp_path):
    """Each picture is the one that its own seed and start give alone."""
    images, masks = torch.cat([CAT, 1 - CAT]), torch.cat([LEFT, 1 - LEFT])
    upscaler = open_upscaler(at(upscaler_file.save(tmp_path / "upscaler", channels=16)))
    asked = {
        "images": [Image.new("RGB", (64, 96), "red")],
        "width": 96,
        "height": 96,
        "steps": 8,
        "draft_steps": 2,
        "method": "lcm",
        "denoise": 0.7,
    }
    updates = []
    progress = Progress().replacing(update=lambda *update: updates.append(update))
    batch = make(sharded, start=Start.of(images, masks), batch_size=2, upscaler=upscaler, progress=progress, **asked)
    assert [update for update in updates if update[0] == "sampling"][-1] == ("sampling", 2 * 7 * 4, 2 * 7 * 4)
    alone = make(sharded, start=Start.of(images[1:], masks[1:]), seed=1, upscaler=upscaler, **asked)
    assert torch.equal(batch.pixels[1:], alone.pixels)
    assert not torch.equal(make(sharded, start=Start.of(images[1:], masks[1:]), seed=1, **asked).pixels, alone.pixels)


def test_soft_start_follows_sigma(plain):
    soft, start = encode(plain, soft_start=True), Start.of(CAT, None)
    for asked, same in (({"denoise": 4 / 6}, True), ({"denoise": 0.7}, False), ({"denoise": 0.5, "steps": 12}, True)):
        assert (
            torch.equal(
                make(plain, conditioning=soft, start=start, **asked).pixels, make(plain, start=start, **asked).pixels
            )
            == same
        )


def test_a_new_schedule_reads_nothing(plain, empty_cache):
    make(plain)
    before = empty_cache.describe()
    make(plain, steps=9, draft_steps=2)
    assert sorted(map(str, empty_cache.describe())) == sorted(map(str, before))


def test_every_count_of_steps_falls_from_1_to_0_with_whole_heads():
    for steps in range(1, 51):
        schedule = Schedule(GRID, GRID.spaced(steps))
        assert len(schedule.steps) == steps and (schedule.sigmas[0], schedule.sigmas[-1]) == (1, 0)
        assert all(a > b and (steps < 6 or len(GRID.heads(a, b)) == 1) for a, b in schedule.steps)
    chance = random.Random(0)
    for _ in range(500):
        weights = GRID.heads(*sorted((chance.random(), chance.random()), reverse=True))
        assert sum(weights.values()) == pytest.approx(1) and weights.keys() <= set(range(6))


@pytest.fixture
def distilled(plain, tmp_path):
    """Makes a picture with a LoRA that changes nothing, and that counts as a few-step one of that kind."""
    layer = "transformer_blocks.0.attn.to_v"
    tensors = {f"{layer}.lora_A.weight": torch.ones(2, 64), f"{layer}.lora_B.weight": torch.zeros(128, 2)}
    save_file(tensors, tmp_path / "quick")
    transformer = with_lora(open_transformer(at(plain)), at(tmp_path / "quick"), 1)

    def run(kind, **request):
        adapter = dataclasses.replace(transformer.adapters[0], few_step=kind)
        adapted = dataclasses.replace(transformer, adapters=(adapter,))
        return generate(adapted, open_vae(at(plain)), encode(plain), Request(**SMALL | request))

    return run


@pytest.mark.parametrize(
    ("kind", "asked", "steps"),
    [("pdmd_image", {}, 2), ("pdmd_video", {}, 2), ("pdmd_video", {"steps": 3}, 3), ("pdmd_image", {"seed": 0}, 2)],
)
def test_a_few_step_lora_brings_its_own_schedule_and_says_so(plain, distilled, kind, asked, steps):
    result = distilled(kind, **asked)
    assert torch.equal(result.pixels, make(plain, steps=steps, spacing=kind).pixels)
    assert result.warnings == [f"quick is a few-step model, so this ran its own {steps} steps (spacing {kind})."]


def test_a_few_step_lora_at_another_count_is_refused_unless_the_grid_is_asked_for(plain, distilled):
    for asked in ({"steps": 6}, {"sigmas": G}):
        with pytest.raises(KilnError, match="for 2 or 3 or 4 steps, not 6"):
            distilled("pdmd_video", **asked)
    on_the_grid = distilled("pdmd_video", spacing="grid")
    assert torch.equal(on_the_grid.pixels, make(plain).pixels) and "expect a worse" in on_the_grid.warnings[0]


def test_a_checkpoint_with_a_few_step_lora_merged_in_runs_its_schedule(plain):
    merged = dataclasses.replace(open_transformer(at(plain)), few_step="pdmd_video")
    result = generate(merged, open_vae(at(plain)), encode(plain), Request(**SMALL))
    assert torch.equal(result.pixels, make(plain, steps=2, spacing="pdmd_video").pixels)
    assert "plain is a few-step model, so this ran its own 2 steps" in result.warnings[0]


def test_a_stretch_of_a_few_step_loras_sigmas_keeps_its_heads(distilled):
    assert distilled("pdmd_image", sigmas="[1, 0.923]").job.schedule.heads(1, 12 / 13) == {0: 1}


def test_the_basis_at_the_real_widths_is_small_and_closer_than_bf16(tmp_path):
    torch.manual_seed(0)
    weights = {
        f"time_embedder.{name}": 3 * tensor
        for name, tensor in TimestepEmbedding(256, 5376, out_dim=2688).state_dict().items()
    }
    save_file(weights, tmp_path / "time")
    embedder = adaln.stock_embedder(read_header(tmp_path / "time").tensors)
    basis, points = adaln.Basis.fit(embedder), embedder(CPU)(torch.rand(50))
    assert basis.smooth and 3 <= basis.directions.shape[1] <= 16
    assert (
        oracle.distance(points @ basis.directions @ basis.directions.T, points)
        < 1e-4
        < oracle.distance(points.bfloat16(), points)
    )


def test_the_upscaler_gives_vllm_omnis_values(tmp_path):
    """They are from its MiniMaxH3LatentResizer3D at 7b88abd, in float32 on the same weights."""
    weights = open_upscaler(at(upscaler_file.save(tmp_path / "upscaler"))).units["network"].read(CPU, lambda: None)
    statistics = {"latents_mean": [0.5] * 24, "latents_std": [2.0] * 24}
    found = upscale(weights, statistics, NOISE, Size(8, 8))[0, ::5, 1, 6]
    assert found.tolist() == pytest.approx([1.2717, 1.2063, 1.3332, 0.4287, 0.6088], abs=5e-3)


@pytest.mark.parametrize(
    ("asked", "says"),
    [
        ({"sigmas": [1, 0.2, 0.5, 0]}, "Value 3 of sigmas is 0.5"),
        ({"sigmas": [1, 0.5, 0.5, 0]}, "Value 3 of sigmas"),
        ({"sigmas": [14.6, 1, 0]}, "Value 1 of sigmas is 14.6"),
        ({"sigmas": [1, math.nan, 0]}, "Value 2 of sigmas is nan"),
        ({"sigmas": torch.linspace(1, 0, 201)}, "sigmas has more than 200"),
        ({"sigmas": (1 - index / 300 for index in range(301))}, "sigmas has more than 200"),
        ({"sigmas": "1, half, 0"}, "Give a list of numbers"),
        ({"sigmas": []}, "sigmas has 0"),
        ({"sigmas": [0.5, 0]}, "needs a start"),
        ({"steps": 3, "draft_steps": 4}, "draft_steps is 4"),
        ({"draft_steps": 6}, "At least one must run at full size"),
        ({"nvfp4_steps": 7}, "nvfp4_steps is 7"),
        ({"tile_size": 64}, "tile_size refines a start"),
        ({"tile_size": 64, "start": (CAT, None)}, "each tile would be a picture of its own"),
        ({"tile_size": 100, "start": (CAT, None)}, "multiple of 32"),
        ({"draft_steps": 3, "denoise": 0.5, "start": (CAT, None)}, "leaves 3 steps"),
        ({"denoise": 0.5}, "no start"),
        ({"spacing": "pdmd_image", "steps": 6}, "is for 2 steps"),
        ({"start": ({"samples": torch.zeros(1, 4, 8, 8)}, None)}, "start is a latent of another model"),
        ({"start": ({"samples": torch.zeros(1, 24, 5, 4, 4)}, None)}, "start is a latent of another model"),
        ({"start": ({"samples": torch.zeros(1, 24, 1, 8, 8)}, None)}, "start is a latent of 128x128 pixels"),
        ({"start": (CAT, LEFT[:, :32])}, "mask is 64x32 and start is 64x64"),
        ({"start": (CAT, 0 * LEFT)}, "mask is empty"),
        ({"start": (CAT.repeat(2, 1, 1, 1), None), "batch_size": 3}, "start has 2 pictures"),
    ],
)
def test_bad_input_is_named_before_a_weight_is_read(plain, empty_cache, asked, says):
    outline = encode(plain).outline
    empty_cache.release()
    with pytest.raises(KilnError, match=says):
        start = Start.of(*asked["start"]) if "start" in asked else None
        make(plain, conditioning=outline, **asked | {"start": start})
    assert empty_cache.held() == 0

"""Size, crop and paste-back arithmetic."""

import math
import random

import numpy as np
import pytest
import torch
from PIL import Image
from skimage import data

from h3_kiln.engine.pictures.masks import crop, stitch
from h3_kiln.engine.pictures.sizes import MAX_MEGAPIXELS, MEGAPIXEL, RATIOS, size_for
from h3_kiln.errors import KilnError


def photo(name="chelsea"):
    return torch.from_numpy(getattr(data, name)() / 255).float()[None]


def box(height, width, rows, columns):
    mask = torch.zeros(1, height, width)
    mask[0, slice(*rows), slice(*columns)] = 1
    return mask


def random_cases(count):
    rng = random.Random(5)
    for seed in range(count):
        generator = torch.Generator().manual_seed(seed)
        height, width = rng.randint(1, 260), rng.randint(1, 260)
        image = torch.rand(1, height, width, rng.choice([3, 4]), generator=generator)
        mask = torch.zeros(height, width)
        for _ in range(rng.randint(1, 3)):
            top, left = rng.randrange(height), rng.randrange(width)
            tall, wide = rng.choice([1, 9, 300]), rng.choice([1, 40, 300])
            mask[top : top + tall, left : left + wide] = rng.choice([1, 1, 0.5])
        yield rng, image.to(rng.choice([torch.float32, torch.float16])), mask, rng.choice([0, 1, 17, 500])


@pytest.mark.parametrize(
    ("ratio", "size"),
    [
        ("1:1", (4096, 4096)),
        ("4:3", (4736, 3552)),
        ("2:3", (3360, 5024)),
        ("16:9", (5472, 3072)),
        ("21:9", (6272, 2688)),
        ("5:4", (4576, 3648)),
    ],
)
def test_16_megapixels_are_the_makers_sizes(ratio, size):
    assert size_for(RATIOS[ratio], 16) == size


def test_sizes_keep_the_limits_the_shape_and_the_area():
    rng = random.Random(1)
    for _ in range(3000):
        short = rng.randint(1, 3000)
        shape = (short, rng.choice([short, 8 * short, rng.randint(short, 8 * short)]))[:: rng.choice([1, -1])]
        megapixels = rng.choice([0.01, MAX_MEGAPIXELS, rng.uniform(0.01, MAX_MEGAPIXELS)])
        width, height = size = size_for(shape, megapixels)
        assert width % 32 == height % 32 == 0 and max(size) <= 8 * min(size)
        assert 0 < width * height <= MAX_MEGAPIXELS * MEGAPIXEL
        assert size_for(shape[::-1], megapixels) == (height, width)
        scale = math.sqrt(megapixels * MEGAPIXEL / math.prod(shape))
        assert abs(min(size) - short * scale) <= 32
        assert abs(max(size) - max(shape) * scale) <= 32 * max(shape) / short


@pytest.mark.parametrize(("shape", "megapixels"), [((1, 1), 0), ((1, 1), 24.1), ((1, 1), math.nan), ((81, 10), 4)])
def test_sizes_past_the_limits_are_refused(shape, megapixels):
    with pytest.raises(KilnError, match="at most 24|8:1"):
        size_for(shape, megapixels)


def test_a_cut_out_holds_the_mask_and_its_margin_and_can_be_edited():
    for _, image, mask, margin in random_cases(200):
        cut = crop(image, mask, margin)
        ys, xs = mask.nonzero().T
        for span, used, limit in ((cut.rows, ys, mask.shape[0]), (cut.columns, xs, mask.shape[1])):
            low, high = max(0, used.min() - margin), min(limit, used.max() + 1 + margin)
            needed = max(high - low, 32, math.ceil(max(cut.size) / 4))
            assert 0 <= span.start <= low and high <= span.stop <= limit
            assert span.stop - span.start == min(needed, limit)
        assert cut.image.shape[1:3] == cut.size[::-1]
        assert torch.equal(crop(image, mask, margin, whole_frame=True).image, image)


def test_stitching_changes_all_that_is_masked_and_nothing_else():
    for rng, image, mask, margin in random_cases(200):
        image[..., :3] *= 0.25
        kept = image.clone()
        cut = crop(image, mask, margin, whole_frame=rng.random() < 0.2)
        scale, feather = rng.choice([1, 2]), rng.choice([0, 3, 8])
        output = stitch(torch.ones(2, cut.size[1] * scale, cut.size[0] * scale, 3), cut, feather)
        assert output.shape == (2, *image.shape[1:]) and output.dtype == image.dtype
        assert torch.equal(image, kept) and torch.equal(output[0], output[1])
        assert torch.equal(output[0][mask == 0], image[0][mask == 0])
        assert torch.equal(output[:1, ..., 3:], image[..., 3:])
        assert (output[0, ..., :3] > image[0, ..., :3])[mask > 0].all()
        if not feather:
            expected = torch.lerp(image[0, ..., :3].float(), torch.ones(3), mask[..., None])
            assert torch.allclose(output[0, ..., :3].float(), expected, atol=1e-3)


def test_an_enlarged_cut_out_lands_where_it_came_from():
    image = photo()
    cut = crop(image, box(300, 451, (71, 190), (103, 340)), 19)
    pixels = Image.fromarray((cut.image[0] * 255).round().byte().numpy())
    large = pixels.resize(size_for(cut.size, 1), Image.Resampling.LANCZOS)
    large = torch.from_numpy(np.array(large) / 255).float()[None]
    error = (stitch(large, cut) - image).abs().mean()
    assert error < 0.002 and 2 * error < (stitch(large.roll(5, 2), cut) - image).abs().mean()


@pytest.mark.parametrize("margin", [0, 20])
def test_the_feather_runs_inwards_and_not_along_the_border(margin):
    cut = crop(torch.zeros(1, 100, 200, 3), box(100, 200, (0, 80), (40, 140)), margin)
    weight = stitch(torch.ones_like(cut.image), cut, feather=10)[0, ..., 0]
    for row in (weight[0], weight[40]):
        assert row[39] == 0 and (row[39:51].diff() > 0).all() and row[40] < 0.05 and (row[50:130] == 1).all()
        assert torch.equal(row[30:90], row[90:150].flip(0))


def test_a_patch_narrower_than_the_feather_still_shows_the_edit():
    mask = box(100, 200, (10, 90), (10, 90)) + box(100, 200, (50, 55), (150, 155))
    cut = crop(torch.zeros(1, 100, 200, 3), mask, 8)
    assert stitch(torch.ones_like(cut.image), cut, feather=30)[0, 52, 152, 0] == 1


@pytest.mark.parametrize("name", ["chelsea", "astronaut", "coffee"])
def test_colour_matching_undoes_drift_and_keeps_the_change_asked_for(name):
    image = photo(name)
    cut = crop(image, box(*image.shape[1:3], (100, 200), (150, 250)), 60)
    wanted = cut.image.clone()
    wanted[:, 50:170, 50:170] = torch.tensor([0.2, 0.4, 0.7])  # ten pixels past the mask
    drifted = wanted * torch.tensor([0.85, 0.9, 0.95]) + torch.tensor([0.12, 0.0, 0.04])
    plain, matched = ((stitch(drifted, cut, match_colour=on) - stitch(wanted, cut)).abs().max() for on in (False, True))
    assert plain > 0.08 and matched < 0.025


def test_a_grey_source_becomes_rgb():
    grey = photo("camera")
    cut = crop(grey, box(512, 512, (5, 50), (5, 50)), 0)
    assert torch.equal(stitch(cut.image, cut), grey[..., None].expand(-1, -1, -1, 3))


@pytest.mark.parametrize(
    ("count", "mask", "message"),
    [
        (1, torch.zeros(1, 64, 64), "blank 64x64 mask that Load Image"),
        (1, torch.zeros(1, 80, 90), "mask is empty"),
        (1, torch.ones(1, 90, 80), "mask is 80x90 but the picture is 90x80"),
        (1, torch.ones(2, 80, 90), "one mask"),
        (1, torch.full((80, 90), math.nan), "NaN"),
        (2, torch.ones(1, 80, 90), "one picture, not 2"),
    ],
)
def test_bad_masks_are_named(count, mask, message):
    with pytest.raises(KilnError, match=message):
        crop(torch.zeros(count, 80, 90, 3), mask, 8)


def test_bad_edits_are_named():
    cut = crop(torch.zeros(1, 80, 160, 3), torch.ones(80, 160), 8)
    with pytest.raises(KilnError, match="width and height to 0"):
        stitch(torch.zeros(1, 256, 256, 3), cut)
    with pytest.raises(KilnError, match="NaN"):
        stitch(cut.image / 0, cut)
    with pytest.raises(KilnError, match="Raise the margin"):
        stitch(cut.image, cut, match_colour=True)

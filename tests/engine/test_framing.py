"""Size, crop and paste-back arithmetic."""

import math
import random

import numpy as np
import pytest
import torch
from PIL import Image
from skimage import data

from h3_kiln.engine.pictures.changes import keep_unchanged
from h3_kiln.engine.pictures.cutouts import cut_outs
from h3_kiln.engine.pictures.references import resize
from h3_kiln.engine.pictures.sizes import RATIOS, size_for
from h3_kiln.engine.pictures.start import Start
from h3_kiln.engine.pictures.stitching import Seam, as_colour, stitch
from h3_kiln.engine.size import Size
from h3_kiln.errors import KilnError


def photo(name="chelsea"):
    return torch.from_numpy(getattr(data, name)() / 255).float()[None]


def box(height, width, rows, columns):
    mask = torch.zeros(height, width)
    mask[slice(*rows), slice(*columns)] = 1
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
        megapixels = rng.choice([0.01, 100, rng.uniform(0.01, 100)])
        width, height = size = size_for(Size(*shape), megapixels)
        assert width % 32 == height % 32 == 0 and max(size) <= 8 * min(size)
        assert 0 < width * height <= 100 * 2**20
        assert size_for(Size(*shape[::-1]), megapixels) == (height, width)
        scale = math.sqrt(megapixels * 2**20 / math.prod(shape))
        assert abs(min(size) - short * scale) <= 32
        assert abs(max(size) - max(shape) * scale) <= 32 * max(shape) / short


@pytest.mark.parametrize(("shape", "megapixels"), [((1, 1), 0), ((1, 1), 100.1), ((1, 1), math.nan), ((81, 10), 4)])
def test_sizes_past_the_limits_are_refused(shape, megapixels):
    with pytest.raises(KilnError, match="at most 100|8:1"):
        size_for(Size(*shape), megapixels)


def part(image, cut):
    return image[0][cut.box.index][None]


def test_cut_outs_hold_the_mask_and_its_margin_and_can_be_edited():
    several = 0
    for _, _, mask, margin in random_cases(200):
        height, width = mask.shape
        covered = torch.zeros(height, width)
        cuts = cut_outs(mask, margin)
        several += len(cuts) > 1
        for cut in cuts:
            covered[cut.box.index] += 1
            ys, xs = cut.mask.nonzero().T
            rows, columns = cut.box.index
            for span, used, limit in ((rows, ys + rows.start, height), (columns, xs + columns.start, width)):
                low, high = max(0, used.min() - margin), min(limit, used.max() + 1 + margin)
                needed = max(high - low, 32, math.ceil(max(cut.box.size) / 4))
                assert 0 <= span.start <= low and high <= span.stop <= limit
                assert span.stop - span.start == min(needed, limit)
        assert covered.max() == 1 and covered[mask > 0].all()
        assert len(cut_outs(mask, margin, separate=False)) == 1
        assert cut_outs(mask, margin, whole_frame=True)[0].box.size == (width, height)
    assert several > 10


def test_far_spots_get_a_cut_out_each_up_to_16():
    mask = box(2000, 3000, (10, 30), (10, 30)) + box(2000, 3000, (1900, 1920), (2800, 2850))
    mask += box(2000, 3000, (40, 50), (200, 210))
    assert [str(cut.box) for cut in cut_outs(mask, 128)] == ["338x178 from x=0, y=0", "306x228 from x=2672, y=1772"]
    dust = torch.rand(2000, 3000, generator=torch.Generator().manual_seed(0)) < 1e-5
    cuts = cut_outs(dust.byte() * 255, 8)
    assert dust.sum() > 40 and 1 <= len(cuts) <= 16 and sum(cut.mask.sum() for cut in cuts) == dust.sum()


def test_a_mask_grows_by_a_disc_and_the_margin_lies_beyond_it():
    (cut,) = cut_outs(box(301, 301, (150, 151), (150, 151)) * 0.5, 10, grow=50)
    ys, xs = torch.meshgrid(torch.arange(-60, 61), torch.arange(-60, 61), indexing="ij")
    distance = (ys**2 + xs**2).sqrt()
    assert (cut.mask[distance <= 45] == 0.5).all() and not cut.mask[distance > 51].any()
    assert cut.mask[60].count_nonzero() == 101


def test_stitching_changes_all_that_is_masked_and_nothing_else():
    for rng, image, mask, margin in random_cases(200):
        image[..., :3] *= 0.25
        kept = image.clone()
        cuts = cut_outs(mask, margin, whole_frame=rng.random() < 0.2)
        scale, feather = rng.choice([1, 2]), rng.choice([0, 3, 8])
        edits = [torch.ones(2, *cut.box.size.times(scale).shape, 3) for cut in cuts]
        output = stitch(image, cuts, edits, Seam(feather))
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
    (cut,) = cuts = cut_outs(box(300, 451, (71, 190), (103, 340)), 19)
    pixels = Image.fromarray((part(image, cut)[0] * 255).round().byte().numpy())
    large = pixels.resize(size_for(cut.box.size, 1), Image.Resampling.LANCZOS)
    large = torch.from_numpy(np.array(large) / 255).float()[None]
    error, shifted = ((stitch(image, cuts, [edit], Seam()) - image).abs().mean() for edit in (large, large.roll(5, 2)))
    assert error < 0.002 and 2 * error < shifted


def weight_of(mask, margin, seam):
    cuts = cut_outs(mask, margin)
    edits = [torch.ones(1, *cut.box.size.shape, 3) for cut in cuts]
    return stitch(torch.zeros(1, *mask.shape, 3), cuts, edits, seam)[0, ..., 0]


@pytest.mark.parametrize("margin", [0, 20])
def test_the_feather_runs_inwards_and_not_along_the_border(margin):
    weight = weight_of(box(100, 200, (0, 80), (40, 140)), margin, Seam(feather=10))
    for row in (weight[0], weight[40]):
        assert row[39] == 0 and (row[39:51].diff() > 0).all() and row[40] < 0.05 and (row[50:130] == 1).all()
        assert torch.equal(row[30:90], row[90:150].flip(0))


def test_a_patch_narrower_than_the_feather_still_shows_the_edit():
    mask = box(100, 200, (10, 90), (10, 90)) + box(100, 200, (50, 55), (150, 155))
    assert weight_of(mask, 64, Seam(feather=30))[52, 152] == 1


def test_a_grey_mask_that_the_sampler_had_is_not_cross_faded():
    mask = box(64, 64, (0, 64), (0, 32)) * 0.5
    assert weight_of(mask, 8, Seam())[0, 0] == 0.5 and weight_of(mask, 8, Seam(blend=False))[0, 0] == 1
    decoded = torch.full((1, 64, 64, 3), 200, dtype=torch.uint8)
    Start.of(torch.zeros(1, 64, 64, 3), mask).restore(decoded, changed=True)
    assert (decoded[0, :, :32] == 200).all() and not decoded[0, :, 32:].any()


def drifted(image):
    return image * torch.tensor([0.85, 0.9, 0.95]) + torch.tensor([0.12, 0.0, 0.04])


@pytest.mark.parametrize("name", ["chelsea", "astronaut", "coffee"])
def test_colour_matching_undoes_drift_and_keeps_the_change_asked_for(name):
    image = photo(name)
    cuts = cut_outs(box(*image.shape[1:3], (100, 200), (150, 250)), 60)
    wanted = part(image, cuts[0]).clone()
    wanted[:, 50:170, 50:170] = torch.tensor([0.2, 0.4, 0.7])  # ten pixels past the mask
    ideal = stitch(image, cuts, [wanted], Seam())
    plain, matched = (stitch(image, cuts, [drifted(wanted)], Seam(match_colour=on)) for on in (False, True))
    assert (plain - ideal).abs().max() > 0.08 and (matched - ideal).abs().max() < 0.025


@pytest.mark.parametrize("margin", [8, 50, 128])
@pytest.mark.parametrize("colour", [(0.1, 0.8, 0.1), (0.9, 0.25, 0.1)], ids=["green", "a little warmer"])
def test_colour_matching_keeps_a_patch_of_an_object_that_was_recoloured_whole(margin, colour):
    ys, xs = torch.meshgrid(torch.arange(-128, 128), torch.arange(-128, 128), indexing="ij")
    circle = (ys**2 + xs**2 < 70**2)[None, ..., None]
    ground, colour = torch.tensor([0.2, 0.3, 0.7]), torch.tensor(colour)
    image, edit = (torch.where(circle, shape, ground) for shape in (torch.tensor([0.9, 0.1, 0.1]), colour))
    cuts = cut_outs(box(256, 256, (108, 148), (108, 148)), margin)
    centre = stitch(image, cuts, [part(edit, cuts[0]) + 0.03], Seam(match_colour=True))[0, 128, 128]
    if margin > 8:
        assert torch.allclose(centre, colour, atol=0.005)
    elif colour[1] > 0.5:  # nothing shows the drift, so none is undone
        assert torch.allclose(centre, colour + 0.03)


def as_a_model_returns(picture, seed):
    """Softer, noisier and with a cast."""
    size = Size.of_pixels(picture)
    soft = resize(resize(picture, size.times(2).divided(3)), size).float()
    noise = torch.randn(soft.shape, generator=torch.Generator().manual_seed(seed)) * 3
    return (soft * 0.95 + torch.tensor([14, 5, 8]) + noise).clamp(0, 255).byte()


@pytest.mark.parametrize("name", ["astronaut", "coffee"])
def test_ten_edits_in_a_row_leave_the_rest_bit_for_bit(name):
    original = torch.from_numpy(getattr(data, name)())
    picture = original.clone()
    for seed in range(10):
        wanted = picture.clone()
        place = slice(250, 300), slice(200 + 20 * seed, 240 + 20 * seed)
        wanted[place] = torch.tensor([20, 220, 40] if seed % 2 else [30, 40, 230])
        edit = as_a_model_returns(wanted, seed)
        mask = keep_unchanged(picture, edit, 0, Seam())
        assert torch.equal(picture[place], edit[place]) and (mask[place] == 255).all()
        assert mask.count_nonzero() < 3 * 50 * 40
    assert torch.equal(picture[:220], original[:220]) and torch.equal(picture[:, :170], original[:, :170])


@pytest.mark.parametrize("change", [lambda pixels: 0.6 * pixels, lambda pixels: pixels + torch.tensor([40, 10, -40])])
def test_a_strong_change_of_all_colours_is_not_taken_for_drift(change):
    picture = torch.from_numpy(data.rocket())
    edit = change(picture.float()).clamp(0, 255).byte()
    assert keep_unchanged(picture.clone(), edit, 0, Seam()).float().mean() > 250


def test_no_change_and_a_change_of_everything_are_both_found():
    original = torch.from_numpy(data.coffee())
    picture = original.clone()
    assert not keep_unchanged(picture, as_a_model_returns(original, 0), 4, Seam()).any()
    assert torch.equal(picture, original)
    night = original // 4 + torch.tensor([0, 0, 70], dtype=torch.uint8)
    assert keep_unchanged(picture, night, 0, Seam(match_colour=True)).float().mean() > 250


def test_a_grey_source_becomes_rgb():
    grey = photo("camera")
    assert torch.equal(as_colour(grey), grey[..., None].expand(-1, -1, -1, 3))


def test_a_starts_mask_may_have_another_scale():
    start = Start.of(torch.zeros(1, 720, 1280, 3), box(288, 512, (0, 144), (0, 256)))
    assert torch.equal(start.mask[0], box(720, 1280, (0, 360), (0, 640)))


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (torch.zeros(1, 64, 64), "blank 64x64 mask that Load Image"),
        (torch.zeros(1, 80, 90), "mask is empty"),
        (torch.ones(1, 90, 80), "mask is 80x90 and start is 90x80"),
        (torch.ones(2, 80, 90), "2 masks"),
        (torch.full((80, 90), math.nan), "NaN"),
    ],
)
def test_bad_masks_are_named(mask, message):
    with pytest.raises(KilnError, match=message):
        Start.of(torch.zeros(1, 80, 90, 3), mask)


def test_bad_edits_are_named():
    image, cuts = torch.zeros(1, 80, 160, 3), cut_outs(torch.ones(80, 160), 8)
    with pytest.raises(KilnError, match="width and height to 0"):
        stitch(image, cuts, [torch.zeros(1, 256, 256, 3)], Seam())
    with pytest.raises(KilnError, match="NaN"):
        stitch(image, cuts, [image / 0], Seam())
    with pytest.raises(KilnError, match="Raise the margin"):
        stitch(image, cuts, [image], Seam(match_colour=True))

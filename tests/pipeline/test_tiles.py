"""Refining in tiles, and pictures beyond a canvas."""

import pytest
import torch
import torch.nn.functional as F
from running import at, encode, make
from skimage import data

from h3_kiln.engine.conditioning import Outline
from h3_kiln.engine.pictures.start import Start
from h3_kiln.engine.progress import Progress
from h3_kiln.engine.sampling.tiles import Tiling, tiled
from h3_kiln.engine.size import Size
from h3_kiln.errors import KilnError
from h3_kiln.loaders.open import open_transformer, open_vae
from h3_kiln.pipeline.job import Job
from h3_kiln.pipeline.notes import notes_on
from h3_kiln.pipeline.request import Request

CAT = torch.from_numpy(data.chelsea())[None, 100:228, 150:342] / 255
FOLLOW = {"width": 0, "height": 0, "denoise": 0.5}


def planned(folder, references=(), picture=None, **request):
    """A job whose pictures are sizes alone."""
    outline = Outline(encode(folder).encoder, 100, tuple(references), references[0] if references else None)
    start = picture and Start(torch.zeros(1, 1, 1, 3, dtype=torch.uint8).expand(1, *picture.shape, 3))
    return Job(open_transformer(at(folder)), open_vae(at(folder)), outline, Request(**request), start=start)


def test_a_tile_as_large_as_the_canvas_gives_the_untiled_bytes(plain):
    start, updates = Start.of(CAT, None), []
    whole = make(plain, start=start, **FOLLOW)
    assert torch.equal(make(plain, start=start, tile_size=192, **FOLLOW).pixels, whole.pixels)
    progress = Progress().replacing(update=lambda *update: updates.append(update))
    in_tiles = make(plain, start=start, tile_size=96, draft_steps=1, progress=progress, **FOLLOW)
    assert in_tiles.pixels.shape == whole.pixels.shape
    assert not torch.equal(in_tiles.pixels, whole.pixels)
    blocks = 3 * (1 + 2 * 6)  # a draft in one tile, then two steps in six
    assert [update for update in updates if update[0] == "sampling"][-1] == ("sampling", blocks, blocks)


@pytest.mark.parametrize("size", [Size(300, 200), Size(65, 64), Size(113, 20), Size(64, 500)])
def test_tiles_that_disagree_leave_no_step_at_their_seams(size):
    chance = torch.Generator().manual_seed(0)

    def flat(x, sigma, next_sigma):
        return torch.full_like(x, float(torch.randint(2, (), generator=chance)))

    x = torch.rand(1, 2, *size.shape, generator=chance)
    blended = torch.cat([tiled(flat, 64)(x, 1, 0) for _ in range(8)])
    assert blended.amax((2, 3)).sub(blended.amin((2, 3))).max() > 0.5
    largest_step = max(blended.diff(dim=axis).abs().max() for axis in (2, 3))
    # Where tiles nearly coincide, the outermost pixel belongs to one alone.
    assert largest_step < (0.3 if size.width == 65 else 0.08)
    assert torch.allclose(tiled(lambda tile, *_: 2 * tile, 64)(x, 1, 0), 2 * x)


def test_tiles_cover_the_latent_and_their_work_is_linear_in_its_area():
    for width in range(1, 200, 7):
        tiling = Tiling(Size(width, 50), 16)
        covered = torch.zeros(50, width)
        for rows, columns in tiling.windows:
            assert Size.of(covered[rows, columns]) == tiling.tile
            covered[rows, columns] += 1
        assert covered.min() >= 1 and covered.mean() < 2.5 and len(tiling) == len(tiling.windows)


def test_256_megapixels_need_one_tiles_sequence(plain):
    small, large = (planned(plain, picture=Size(side, side), tile_size=2048, **FOLLOW) for side in (8192, 16384))
    assert small.tokens == large.tokens == 100 + 64 * 64
    assert large.canvas == (16384, 16384) and notes_on(large) == []
    assert large.operations / small.operations == pytest.approx(4, rel=0.25)
    with pytest.raises(KilnError, match="at most 256 MP"):
        planned(plain, picture=Size(16384, 16416), tile_size=2048, **FOLLOW)


def test_an_edit_of_a_large_photograph_is_made_at_16_megapixels(plain):
    job = planned(plain, picture=Size(8256, 5504), **FOLLOW)
    assert (job.size, job.canvas) == ((8256, 5504), (5024, 3360))
    assert "edited at 5024x3360 and enlarged again" in notes_on(job)[0]
    assert planned(plain, picture=Size(6000, 4000), **FOLLOW).canvas == (6016, 4000)


def test_a_typed_canvas_is_made_as_it_is_with_a_note_above_20_megapixels(plain):
    job = planned(plain, width=10240, height=10240)
    assert job.canvas == (10240, 10240) and "made for up to 20" in notes_on(job)[0]
    assert notes_on(planned(plain, width=4736, height=3552)) == []


def test_references_that_are_most_of_the_tokens_get_a_note(plain):
    large, small = Size(2048, 2048), Size(512, 512)
    (note,) = notes_on(planned(plain, [large] * 4))
    assert "80% of this edit's tokens" in note and "reference_size to 0,512,512,512" in note
    assert notes_on(planned(plain, [large, small, small])) == notes_on(planned(plain, [large])) == []


def test_a_latent_may_have_an_odd_side(plain):
    """1280x720 gives one. ComfyUI repeats its last row, and cuts that off again."""
    latent = torch.randn(1, 24, 3, 5, generator=torch.Generator().manual_seed(0))
    result = make(plain, start=Start.of({"samples": latent}, None), width=80, height=48, denoise=0.5)
    assert result.latents.shape == (1, 24, 1, 3, 5) and result.pixels.shape == (1, 48, 80, 3)
    assert F.cosine_similarity(result.latents.flatten(), latent.flatten(), dim=0) > 0.1

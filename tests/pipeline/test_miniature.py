"""The embedded miniature draws what it is asked, on the ordinary path."""

import dataclasses
import random

import numpy as np
import torch
from install import ROOT
from PIL import Image
from running import make
from score_miniature import SIZE, as_image, marks
from shapes import PROMPTS, Scene, judge

from h3_kiln import Kiln
from h3_kiln.engine.progress import Progress
from h3_kiln.pipeline.notes import notes_on
from h3_kiln.pipeline.request import Request


def test_it_is_at_most_15_mb():
    assert 10e6 < sum(path.stat().st_size for path in (ROOT / "miniature").rglob("*") if path.is_file()) <= 15e6


def test_it_draws_and_recolours():
    rng = random.Random(7)
    scenes = [Scene.draw(rng) for _ in range(10)]
    with Kiln("miniature") as kiln:
        drawn = kiln.generate([PROMPTS[0].format(**dataclasses.asdict(scene)) for scene in scenes], seed=3, **SIZE)
        source = Scene("triangle", "red", "blue", x=110)
        (edited,) = kiln.generate("make the shape in <Picture 1> green", images=[as_image(source)], seed=3, **SIZE)
    colours, shapes = map(sum, zip(*map(marks, drawn, scenes), strict=True))
    assert colours >= 9 and shapes >= 8
    assert marks(edited, dataclasses.replace(source, colour="green")) == (True, True)
    assert marks(edited, dataclasses.replace(source, shape="square")) == (False, False)


def test_it_repaints_a_masked_area_and_keeps_a_shapes_place_at_low_denoise():
    source, mask = as_image(Scene("square", "red", "blue", x=100)), Image.new("L", (256, 256))
    mask.paste(255, (16, 32, 200, 224))

    def centre(picture):
        pixels = np.array(picture, int)
        return np.argwhere(np.abs(pixels - pixels[0, 0]).sum(-1) > 150).mean(0)

    with Kiln("miniature") as kiln:
        (repainted,) = kiln.generate("a yellow square on a blue background", start=source, mask=mask, seed=3, **SIZE)
        prompt = "a red square on a blue background"
        low, fresh = (kiln.generate(prompt, start=source, denoise=each, seed=3, **SIZE)[0] for each in (0.15, 1))
        (drafted,) = kiln.generate(prompt, draft_steps=2, seed=3, **SIZE)
    assert judge(torch.tensor(np.array(repainted)) / 255)[1:] == ("yellow", "blue")
    assert repainted.crop((200, 0, 256, 256)).tobytes() == source.crop((200, 0, 256, 256)).tobytes()
    assert np.abs(centre(low) - centre(source)).max() < 4 < np.abs(centre(fresh) - centre(source)).max()
    assert judge(torch.tensor(np.array(drafted)) / 255)[1:] == ("red", "blue")


def test_previews_have_the_pictures_colours_and_a_large_canvas_gets_a_note():
    class Watching(Progress):
        wants_preview = True

        def preview(self, picture):
            self.last = picture

    for prompt in (
        "a red circle on a blue background",
        "a black square on a white background",
        "a yellow triangle on green",
    ):
        result = make(ROOT / "miniature", prompt, encoder="nf4", progress=(watching := Watching()), **SIZE)
        picture = np.array(result.images[0].resize(watching.last.size, Image.Resampling.BOX), int)
        assert np.abs((np.array(watching.last) - picture).mean((0, 1))).max() < 14 and not result.warnings
    assert "draws at 256x256" in notes_on(result.job.replace(request=Request()))[0]

"""The embedded miniature draws what it is asked, on the ordinary path."""

import dataclasses
import random

from install import ROOT
from score_miniature import SIZE, as_image, marks
from shapes import PROMPTS, Scene

from h3_kiln import Kiln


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

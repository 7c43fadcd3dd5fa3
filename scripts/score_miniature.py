"""Score the miniature on scenes and seeds of its own, through the pack, and draw the precisions side by side.

python scripts/score_miniature.py [--model FOLDER] [--sheet docs/images/precisions.png]
"""

import argparse
import dataclasses
import random
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from shapes import COLOURS, EDITS, PROMPTS, SIDE, Scene, judge

from h3_kiln import Kiln

SIZE = {"width": SIDE, "height": SIDE, "min_canvas": 32}
PRECISIONS = ("bf16", "int8", "fp8", "nvfp4")


def as_image(scene: Scene) -> Image.Image:
    return Image.fromarray(scene.render().mul(255).round().byte().permute(1, 2, 0).numpy())


def marks(image: Image.Image, scene: Scene) -> tuple[bool, bool]:
    """Whether both colours are right, and whether the shape is."""
    shape, *colours = judge(torch.from_numpy(np.array(image)) / 255)
    return colours == [scene.colour, scene.ground], shape == scene.shape


def score(model: str, count: int) -> None:
    rng = random.Random(1)
    drawn = []
    edited = []
    with Kiln(model) as kiln:
        for seed in range(1000, 1000 + count):
            scene = Scene.draw(rng)
            prompt = rng.choice(PROMPTS).format(**dataclasses.asdict(scene))
            drawn.append(marks(kiln.generate(prompt, seed=seed, **SIZE)[0], scene))
            colour = rng.choice([name for name in COLOURS if name not in (scene.colour, scene.ground)])
            picture = kiln.generate(
                rng.choice(EDITS).format(colour=colour), seed=seed, images=[as_image(scene)], **SIZE
            )
            edited.append(marks(picture[0], dataclasses.replace(scene, colour=colour)))
    for name, results in (("text-to-image", drawn), ("recolouring", edited)):
        colours, shape = np.mean(results, axis=0)
        print(f"{name}, {count} pictures: both colours {colours:.1%}, shape {shape:.1%}")


def sheet(model: str, path: Path) -> None:
    scenes = [Scene("circle", "red", "blue"), Scene("square", "yellow", "black"), Scene("triangle", "white", "green")]
    prompts = [PROMPTS[0].format(**dataclasses.asdict(scene)) for scene in scenes]
    cell, top = SIDE // 2 + 4, 22
    page = Image.new("RGB", (cell * len(PRECISIONS), top + cell * len(scenes)), "white")
    for column, precision in enumerate(PRECISIONS):
        ImageDraw.Draw(page).text((column * cell + 4, 2), precision, fill="black", font_size=15)
        with Kiln(model, precision=precision) as kiln:
            for row, prompt in enumerate(prompts):
                page.paste(kiln.generate(prompt, seed=row, **SIZE)[0].reduce(2), (column * cell + 2, top + row * cell))
    page.save(path, optimize=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="miniature")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--sheet", type=Path)
    args = parser.parse_args()
    score(args.model, args.count)
    if args.sheet:
        sheet(args.model, args.sheet)


if __name__ == "__main__":
    main()

"""The miniature's world: one flat shape on a flat background, its prompts, and a judge for pictures of it."""

import random
from dataclasses import dataclass

import torch

SIDE = 256
SHAPES = ("circle", "square", "triangle")
COLOURS = {
    "red": (0.9, 0.1, 0.1),
    "green": (0.1, 0.7, 0.2),
    "blue": (0.1, 0.2, 0.9),
    "yellow": (0.95, 0.9, 0.1),
    "white": (0.97, 0.97, 0.97),
    "black": (0.03, 0.03, 0.03),
}
PROMPTS = (
    "a {colour} {shape} on a {ground} background",
    "A {colour} {shape} on a {ground} background.",
    "{colour} {shape} on {ground}",
    "a {colour} {shape} on {ground}",
    "a {ground} background with a {colour} {shape}",
)
EDITS = ("make the shape in <Picture 1> {colour}", "Make the shape in <Picture 1> {colour}.", "make the shape {colour}")


@dataclass(frozen=True)
class Scene:
    shape: str
    colour: str
    ground: str
    x: float = SIDE / 2
    y: float = SIDE / 2
    radius: float = 72.0

    @classmethod
    def draw(cls, rng: random.Random, spread: float = 1.0) -> "Scene":
        """`spread` scales how far the place and size stray from the defaults."""
        colour, ground = rng.sample(list(COLOURS), 2)
        shape = rng.choice(SHAPES)
        x, y, radius = (spread * rng.uniform(-reach, reach) for reach in (28, 28, 12))
        return cls(shape, colour, ground, cls.x + x, cls.y + y, cls.radius + radius)

    def cover(self) -> torch.Tensor:
        """How much of each pixel the shape covers, [SIDE, SIDE]."""
        axis = torch.arange(SIDE) + 0.5
        x, y = (axis - self.x)[None], (axis - self.y)[:, None]
        if self.shape == "circle":
            outside = torch.hypot(x, y) - self.radius
        elif self.shape == "square":
            outside = torch.maximum(x.abs(), y.abs()) - 0.9 * self.radius
        else:
            outside = torch.maximum(y - 0.9 * self.radius, 0.866 * x.abs() - 0.5 * y - 0.5 * self.radius)
        return (0.5 - outside).clamp(0, 1)

    def render(self) -> torch.Tensor:
        """[3, SIDE, SIDE] in 0..1."""
        ground, colour = (torch.tensor(COLOURS[name]).view(3, 1, 1) for name in (self.ground, self.colour))
        return torch.lerp(ground, colour, self.cover()[None])


def judge(picture: torch.Tensor) -> tuple[str, str, str]:
    """(shape, colour, ground) of a [SIDE, SIDE, 3] picture in 0..1. No shape overlapping by 85 % gives "none"."""
    names = list(COLOURS)
    nearest = torch.cdist(picture.reshape(-1, 3), torch.tensor(list(COLOURS.values()))).argmin(1).view(SIDE, SIDE)
    ground = int(torch.cat([nearest[0], nearest[-1], nearest[:, 0], nearest[:, -1]]).mode().values)
    figure = nearest != ground
    if not figure.any():
        return "none", "none", names[ground]
    colour = names[int(nearest[figure].mode().values)]
    y, x = (figure.nonzero().float().mean(0) + 0.5).tolist()

    def overlap(shape: str) -> float:
        # The ideal shape with the figure's own area and centre of mass.
        unit = Scene(shape, colour, colour)
        scale = float(figure.sum() / unit.cover().sum()) ** 0.5
        drop = float(unit.cover().gt(0.5).nonzero().float().mean(0)[0]) + 0.5 - unit.y
        ideal = Scene(shape, colour, colour, x, y - drop * scale, unit.radius * scale).cover() > 0.5
        return float((ideal & figure).sum() / (ideal | figure).sum())

    best = max(SHAPES, key=overlap)
    return best if overlap(best) >= 0.85 else "none", colour, names[ground]

"""What a person asks for. Nodes, routes, flags and prompt files all take their settings from here."""

import itertools
import math
import secrets
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator
from pydantic.json_schema import SkipJsonSchema

from ..engine.kernels.kernel_set import Attention
from ..engine.pictures.sizes import MAX_MEGAPIXELS, MAX_RATIO, MEGAPIXEL
from ..engine.size import Size
from ..engine.text.prompt import check_prompt
from ..errors import KilnError
from .fields import Fields

SEEDS = 2**64
MAX_SIDE = 16384
MAX_BATCH = 256
MAX_SIGMAS = 200
START, MASK = "The start", "The mask"
MAX_TOTAL_PIXELS = 200_000_000  # of the pictures that it brings
MASK_MARGIN = 128


def random_seed() -> int:
    """Below 2^31: torch reads only the low 32 bits, and browsers round large numbers."""
    return secrets.randbelow(2**31)


def check_size(width: int, height: int, followed: bool = False) -> None:
    why = "The size follows the picture unless you give one. " * followed
    if width * height > MAX_MEGAPIXELS * MEGAPIXEL:
        remedy = "Give a smaller size, or shrink the picture" if followed else "Lower the width and height"
        raise KilnError(
            f"{why}{width}x{height} is {width * height / MEGAPIXEL:.1f} MP, and a canvas is at most {MAX_MEGAPIXELS} "
            f"MP ({MAX_MEGAPIXELS * MEGAPIXEL / 1e6:.1f} million pixels). {remedy}."
        )
    if max(width, height) > MAX_RATIO * min(width, height):
        remedy = "Crop or pad the picture" if followed else "Bring width and height closer"
        raise KilnError(f"{why}{width}x{height} is thinner than {MAX_RATIO}:1, a canvas's limit. {remedy}.")


def _side(name: str) -> Any:
    text = f"The picture's {name} in pixels. 0 follows start, or else Picture 1. A canvas is at most 24 MP and 8:1."
    return Field(default=2048, ge=0, le=MAX_SIDE, description=text)


class Request(Fields):
    # Absent on the canvas, where the Sampler gets them as a conditioning. Pictures are `images.Source`s.
    prompt: SkipJsonSchema[Any] = None
    images: SkipJsonSchema[tuple[Any, ...]] = ()
    start: SkipJsonSchema[Any] = None
    mask: SkipJsonSchema[Any] = None  # in OpenAI's sense: transparent where `start`, or else Picture 1, may change
    sigmas: SkipJsonSchema[Any] = None  # in place of `steps`

    width: int = _side("width")
    height: int = _side("height")
    seed: int = Field(
        default=0,
        ge=0,
        le=SEEDS - 1,
        description="The same seed gives the same picture on the same machine. Only its low 32 bits count.",
    )
    batch_size: int = Field(
        default=1, ge=1, le=MAX_BATCH, description="Picture i of the batch is the one that seed + i gives alone."
    )
    min_canvas: int = Field(
        default=2048,
        ge=32,
        le=4096,
        description="A picture smaller than a square with this side is made at that area, then shrunk. The model is "
        "made for 2048 and up; less is faster and worse.",
    )
    kernels: Literal["fast", "reference"] = Field(
        default="fast", description="fast is the tuned path. reference gives diffusers' picture byte for byte."
    )
    attention: Attention = Field(
        default="exact",
        description="exact is the fastest exact attention. The others are lossy and need a GPU: int8 (comfy-kitchen "
        "0.2.44) and sage (SageAttention) are quantised, and sol (comfy-kitchen) is sparse from about 12 MP.",
    )
    soft_start: bool = Field(
        default=False,
        description="Against the harsh texture of text-only pictures: the first two steps also see a blank picture. "
        "It does not apply when there are references.",
    )

    steps: int = Field(
        default=6,
        ge=1,
        le=50,
        description="The model is distilled for 6. Fewer are faster and lossy; more are slower, with no known gain.",
    )
    draft_steps: int = Field(
        default=0,
        ge=0,
        le=50,
        description="The first steps run at half the side, for a quarter of the work. Lossy, and the same seed "
        "composes differently.",
    )
    method: Literal["euler", "lcm"] = Field(
        default="euler",
        description="euler is the model's own. lcm adds new noise at each step, and is reported softer.",
    )
    spacing: Literal["auto", "grid", "pdmd_image", "pdmd_video"] = Field(
        default="auto",
        description="Where the steps lie. auto is the checkpoint's grid, or a recognised pDMD LoRA's own sigmas and "
        "heads at its own step count.",
    )
    denoise: float = Field(
        default=1.0, ge=0, le=1, description="How much of the schedule runs over start. 0 keeps it, and 1 replaces it."
    )

    @field_validator("sigmas")
    @classmethod
    def _check_sigmas(cls, given: Any) -> tuple[float, ...] | None:
        if given is None:
            return None
        try:
            sigmas = tuple(map(float, itertools.islice(given, MAX_SIGMAS + 1)))
        except (TypeError, ValueError) as error:
            raise KilnError(f"sigmas is {given!r:.80}. Give a list of numbers.", "sigmas") from error
        if not 2 <= len(sigmas) <= MAX_SIGMAS:
            raise KilnError(f"sigmas has {len(given)} values. Give 2 to {MAX_SIGMAS}.", "sigmas")
        for number, (before, sigma) in enumerate(itertools.pairwise((math.inf, *sigmas)), 1):
            if not 0 <= sigma <= 1 + 1e-6 or sigma > before - 1e-6:
                raise KilnError(
                    f"Value {number} of sigmas is {sigma:g}. This model's sigmas lie from 1 to 0, and each must be "
                    "lower than the one before.",
                    "sigmas",
                )
        return sigmas

    @model_validator(mode="before")
    @classmethod
    def _follow_pictures(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {"width": 0, "height": 0} | given if given.get("images") or given.get("start") is not None else given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.kernels == "reference" and self.attention != "exact":
            raise KilnError(f"kernels=reference has exact attention only, not {self.attention}. Change one of them.")
        if not self.follows_picture:
            check_size(self.width, self.height)
        if self.draft_steps > (steps := len(self.sigmas) - 1 if self.sigmas else self.steps):
            raise KilnError(f"draft_steps is {self.draft_steps}, and there are {steps} steps. Lower it.", "draft_steps")
        if "prompt" in self.model_fields_set:
            check_prompt(self.prompt, len(self.images))
            self.check_start(self.start is not None)
            if not self.images and self.start is None:
                self.size(None)
                if self.mask is not None:
                    raise KilnError("A mask needs a picture to edit. Add one, or leave the mask out.")
        return self

    def check_start(self, given: bool) -> None:
        if not given and self.denoise < 1:
            raise KilnError(
                f"denoise is {self.denoise:g}, but there is no start. Give one, or set denoise to 1.", "denoise"
            )
        if not given and self.sigmas and self.sigmas[0] < 0.95:
            raise KilnError(
                f"sigmas begin at {self.sigmas[0]:g}, which needs a start. Give one, or begin at 1.", "sigmas"
            )

    @property
    def settings(self) -> dict[str, Any]:
        """All but the prompt and the pictures."""
        return {name: getattr(self, name) for name in self.described()}

    @property
    def changed(self) -> dict[str, Any]:
        """The settings that are not at their defaults."""
        return {name: value for name, value in self.settings.items() if value != self.described()[name]["default"]}

    @property
    def sources(self) -> dict[str, Any]:
        """The pictures that it has, by the names that messages use."""
        named = {f"Picture {number}": image for number, image in enumerate(self.images, 1)} | {
            START: self.start,
            MASK: self.mask,
        }
        return {name: source for name, source in named.items() if source is not None}

    def with_sources(self, sources: dict[str, Any]) -> Self:
        images = tuple(sources[f"Picture {number + 1}"] for number in range(len(self.images)))
        return self.replace(images=images, start=sources.get(START), mask=sources.get(MASK))

    def single(self, seed: int) -> Self:
        return self.replace(seed=seed, batch_size=1)

    @property
    def follows_picture(self) -> bool:
        return not (self.width and self.height)

    @property
    def seeds(self) -> list[int]:
        return [(self.seed + i) % SEEDS for i in range(self.batch_size)]

    def size(self, picture: Size | None) -> Size:
        """The output's, given that of the picture to follow. With one side at 0, it keeps that one's proportions."""
        if not self.follows_picture:
            return Size(self.width, self.height)
        if picture is None:
            raise KilnError("A width or height of 0 follows Picture 1, but there is none. Set both, or add a picture.")
        scale = self.width / picture[0] or self.height / picture[1] or 1
        width, height = (max(1, round(side * scale)) for side in picture)
        check_size(width, height, followed=True)
        return Size(width, height)

    def canvas(self, size: Size, multiple: int) -> Size:
        """The (width, height) that is generated, before it is resized to `size`."""
        from diffusers.modular_pipelines.minimax_h3_image.before_denoise import get_image_canvas_size

        height, width = get_image_canvas_size(size[1], size[0], self.min_canvas**2, multiple)
        return Size(width, height)

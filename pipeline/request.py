"""What a person asks for. Nodes, routes, flags and prompt files all take their settings from here."""

import secrets
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, WithJsonSchema, model_validator
from pydantic.json_schema import SkipJsonSchema

from ..engine.kernels.kernel_set import Attention
from ..engine.pictures.sizes import MAX_MEGAPIXELS, MAX_RATIO, MULTIPLE
from ..engine.sampling.noise import SEEDS
from ..engine.size import Size
from ..engine.text.prompt import check_prompt
from ..engine.text.weights import parse_weights
from ..errors import KilnError
from . import canvases
from .fields import Fields
from .number_lists import read_reference_size, read_sigmas

MAX_SIDE = 16384
MAX_BATCH = 256
MAX_STEPS = 50
MAX_TILE = 4096
NEEDS_START_BELOW = 0.95  # a first sigma that pure noise no longer stands in for
START, MASK = "The start", "The mask"

Spacing = Literal["auto", "grid", "pdmd_image", "pdmd_video"]
Sigmas = Annotated[tuple[float, ...] | None, BeforeValidator(read_sigmas)]
ReferenceSize = Annotated[
    int | tuple[int, ...], BeforeValidator(read_reference_size), WithJsonSchema({"type": "string"})
]


def random_seed() -> int:
    """Below 2^31: torch reads only the low 32 bits, and browsers round large numbers."""
    return secrets.randbelow(2**31)


def _side(name: str) -> Any:
    text = (
        f"The picture's {name} in pixels. 0 follows start, or else Picture 1. A canvas is at most "
        f"{MAX_MEGAPIXELS} MP and {MAX_RATIO}:1."
    )
    return Field(default=2048, ge=0, le=MAX_SIDE, description=text)


class Request(Fields):
    # Absent on the canvas, where the Sampler gets them as a conditioning. Pictures are `images.Source`s.
    prompt: SkipJsonSchema[Any] = None
    images: SkipJsonSchema[tuple[Any, ...]] = ()
    start: SkipJsonSchema[Any] = None
    mask: SkipJsonSchema[Any] = None  # in OpenAI's sense: transparent where `start`, or else Picture 1, may change
    sigmas: SkipJsonSchema[Sigmas] = None  # in place of `steps`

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
        description="exact is the fastest exact attention. The others are lossy and need a GPU: int8 "
        "(comfy-kitchen) and sage (SageAttention) are quantised, and sol (comfy-kitchen) is sparse from about 12 MP.",
    )
    soft_start: bool = Field(
        default=False,
        description="Against the harsh texture of text-only pictures: the first two steps also see a blank picture. "
        "It does not apply when there are references.",
    )
    prompt_weights: bool = Field(
        default=False,
        description="Read (red hat:1.4) as more of that phrase, and (blurry:-1) as its opposite. Off, the prompt is "
        "taken as written.",
    )
    reference_size: ReferenceSize = Field(
        default=0,
        description="The short edge of the pictures in pixels: one number for all, or one for each, as in 0,512,512. "
        "Half of it costs a quarter of the tokens, and is lossy. 0 keeps it between 1024 and 2048.",
    )

    steps: int = Field(
        default=6,
        ge=1,
        le=MAX_STEPS,
        description="The model is distilled for 6. Fewer are faster and lossy; more are slower, with no known gain.",
    )
    draft_steps: int = Field(
        default=0,
        ge=0,
        le=MAX_STEPS,
        description="The first steps run at half the side, for a quarter of the work. Lossy, and the same seed "
        "composes differently.",
    )
    method: Literal["euler", "lcm"] = Field(
        default="euler",
        description="euler is the model's own. lcm adds new noise at each step, and is reported softer.",
    )
    spacing: Spacing = Field(
        default="auto",
        description="Where the steps lie. auto is the checkpoint's grid, or a recognised few-step LoRA's own sigmas "
        "and heads. grid keeps the checkpoint's with such a LoRA too.",
    )
    denoise: float = Field(
        default=1.0, ge=0, le=1, description="How much of the schedule runs over start. 0 keeps it, and 1 replaces it."
    )
    nvfp4_steps: int = Field(
        default=0,
        ge=0,
        le=MAX_STEPS,
        description="The last steps run in 4 bits, where that costs the least quality. Lossy. It needs a Blackwell "
        "GPU, and memory for a second set of weights.",
    )
    tile_size: int = Field(
        default=0,
        ge=0,
        le=MAX_TILE,
        description="Refine start in overlapping squares of this many pixels, so that its size needs no more working "
        "memory. Lossy: no tile sees the others. 0 is no tiles.",
    )

    margin: int = Field(default=128, ge=0, le=MAX_SIDE, description="Pixels around the mask that the model also sees.")
    grow: int = Field(default=0, ge=0, le=1024, description="Pixels by which the mask is widened.")
    feather: int = Field(
        default=0, ge=0, le=1024, description="Pixels over which the edit fades in, inwards from the mask's edge."
    )
    match_colour: bool = Field(
        default=False, description="Undo the edit's colour drift, as measured on the unmasked part of the cut-out."
    )
    keep_unchanged: bool = Field(
        default=False,
        description="For an edit with no mask: find where Picture 1 changed, and keep its own pixels elsewhere.",
    )

    @model_validator(mode="before")
    @classmethod
    def _follow_pictures(cls, given: dict[str, Any]) -> dict[str, Any]:
        if given.get("images") or given.get("start") is not None:
            return {"width": 0, "height": 0} | given
        return given

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._check_kernels()
        self.check_steps(self.step_count)
        if self.tile_size % MULTIPLE:
            raise KilnError(f"tile_size is {self.tile_size}. Use a multiple of {MULTIPLE}.", "tile_size")
        if not self.follows_picture:
            canvases.check_typed(Size(self.width, self.height), tiled=bool(self.tile_size))
        if "prompt" in self.model_fields_set:
            self._check_inputs()
        return self

    def _check_kernels(self) -> None:
        if self.kernels == "fast":
            return
        if self.attention != "exact":
            raise KilnError(f"kernels=reference has exact attention only, not {self.attention}. Change one of them.")
        if self.nvfp4_steps:
            raise KilnError("kernels=reference has no steps in 4 bits. Set nvfp4_steps to 0, or kernels to fast.")

    def _check_inputs(self) -> None:
        """The prompt and the pictures, against each other and the settings."""
        check_prompt(self.prompt, len(self.images))
        if self.prompt_weights:
            parse_weights(self.prompt)
        self.check_start(self.start is not None)
        if isinstance(self.reference_size, tuple) and len(self.reference_size) != len(self.images):
            raise KilnError(
                f"reference_size has {len(self.reference_size)} numbers for {len(self.images)} pictures. Give one "
                "for all, or one for each.",
                "reference_size",
            )
        if self.keep_unchanged and self.mask is not None:
            raise KilnError(
                "keep_unchanged finds a mask itself. Leave it off, or leave the mask out.", "keep_unchanged"
            )
        if not self.images and self.start is None:
            if self.keep_unchanged:
                raise KilnError("keep_unchanged needs a picture to edit. Add one, or leave it off.", "keep_unchanged")
            self.size(None)
            if self.mask is not None:
                raise KilnError("A mask needs a picture to edit. Add one, or leave the mask out.")

    def check_steps(self, count: int, why: str = "there are") -> None:
        """Refuses drafts and steps in 4 bits that do not fit into `count` steps."""
        if self.draft_steps >= count:
            raise KilnError(
                f"draft_steps is {self.draft_steps}, and {why} {count} steps. At least one must run at full size: "
                "lower draft_steps.",
                "draft_steps",
            )
        if self.nvfp4_steps > count:
            raise KilnError(f"nvfp4_steps is {self.nvfp4_steps}, and {why} {count} steps. Lower it.", "nvfp4_steps")

    def check_start(self, given: bool) -> None:
        """Refuses the settings that need a start, if none is given."""
        if given:
            return
        if self.denoise < 1:
            raise KilnError(
                f"denoise is {self.denoise:g}, but there is no start. Give one, or set denoise to 1.", "denoise"
            )
        if self.sigmas and self.sigmas[0] < NEEDS_START_BELOW:
            raise KilnError(
                f"sigmas begin at {self.sigmas[0]:g}, which needs a start. Give one, or begin at 1.", "sigmas"
            )
        if self.tile_size:
            raise KilnError("tile_size refines a start, and there is none. Give one, or set it to 0.", "tile_size")

    @property
    def step_count(self) -> int:
        return len(self.sigmas) - 1 if self.sigmas else self.steps

    @property
    def chooses_steps(self) -> bool:
        """Whether the count of steps was asked for. If not, a few-step LoRA brings its own."""
        return "steps" in self.model_fields_set or self.sigmas is not None

    @property
    def settings(self) -> dict[str, Any]:
        """All but the prompt, the pictures and the sigmas."""
        return {name: getattr(self, name) for name in self.described()}

    @property
    def given(self) -> dict[str, Any]:
        """The settings that were asked for, and the sigmas. `Request(**given)` is this one without its inputs."""
        asked = {name: value for name, value in self.settings.items() if name in self.model_fields_set}
        return asked | {"sigmas": self.sigmas}

    @property
    def changed(self) -> dict[str, Any]:
        """The settings that are not at their defaults."""
        return {name: value for name, value in self.settings.items() if value != self.described()[name]["default"]}

    @property
    def short_edges(self) -> tuple[int, ...]:
        """`reference_size` for each of the images."""
        if isinstance(self.reference_size, tuple):
            return self.reference_size
        return (self.reference_size,) * len(self.images)

    @property
    def sources(self) -> dict[str, Any]:
        """The pictures that it has, by the names that messages use."""
        named = {f"Picture {number}": image for number, image in enumerate(self.images, 1)}
        named |= {START: self.start, MASK: self.mask}
        return {name: source for name, source in named.items() if source is not None}

    def with_sources(self, sources: dict[str, Any]) -> Self:
        images = tuple(sources[f"Picture {number + 1}"] for number in range(len(self.images)))
        return self.replace(images=images, start=sources.get(START), mask=sources.get(MASK))

    def single(self, seed: int) -> Self:
        """The request for one picture of the batch."""
        return self.replace(seed=seed, batch_size=1)

    @property
    def follows_picture(self) -> bool:
        return not (self.width and self.height)

    @property
    def seeds(self) -> list[int]:
        return [(self.seed + index) % SEEDS for index in range(self.batch_size)]

    def size(self, picture: tuple[int, int] | None) -> Size:
        """The output's, given that of the picture to follow. With one side at 0, it keeps that one's proportions."""
        if not self.follows_picture:
            return Size(self.width, self.height)
        if picture is None:
            raise KilnError("A width or height of 0 follows Picture 1, but there is none. Set both, or add a picture.")
        followed = Size(*picture)
        if not self.width and not self.height:
            canvases.check_followed(followed)
            return followed
        scale = self.width / followed.width if self.width else self.height / followed.height
        size = Size(max(1, round(followed.width * scale)), max(1, round(followed.height * scale)))
        canvases.check_typed(size, tiled=bool(self.tile_size))
        return size

    def canvas(self, size: Size, multiple: int) -> Size:
        """What is generated, before it is resized to `size`."""
        if not (self.width or self.height or self.tile_size):
            size = canvases.within_reach(size)
        return canvases.rounded(size, self.min_canvas, multiple)

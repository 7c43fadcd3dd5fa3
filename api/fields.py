"""The fields of a request, or of a line in a file of prompts, checked and made into an order."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..engine.kernels.kernel_set import ATTENTIONS
from ..errors import KilnError
from ..pipeline.request import KERNELS, MAX_SIDE, MIN_CANVAS_RANGE, SEEDS, Request, random_seed
from .images import Source, Warn
from .order import Order, sides

STEPS, GUIDANCE = 6, 1.0
FIELDS = ("prompt", "seed", "size", "width", "height", "n", "min_canvas", "kernels", "attention", "soft_start")
_STEPS = ("num_inference_steps", "steps")
_GUIDANCE = ("guidance", "guidance_scale", "true_cfg_scale", "cfg_scale", "cfg")
_KNOWN = {*FIELDS, *_STEPS, *_GUIDANCE, "negative_prompt", "min_generation_area"}


class FieldError(KilnError):
    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


def present(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Null is the same as absent, and so is a form's empty field."""
    return {name: value for name, value in fields.items() if value is not None and (value != "" or name == "prompt")}


def whole(fields: Mapping[str, Any], name: str, default: Any, lowest: int, highest: int) -> Any:
    """A form sends numbers as text, and a table writes 7 as 7.0."""
    if name not in fields:
        return default
    value = fields[name]
    if isinstance(value, str) and (digits := re.fullmatch(r"\s*([0-9]{1,20})(?:\.0*)?\s*", value)):
        value = int(digits[1])
    elif isinstance(value, float) and value.is_integer() and value < 2**53:
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int) or not lowest <= value <= highest:
        raise FieldError(name, f"{name} is {fields[name]!r:.80}. Use a whole number from {lowest} to {highest}.")
    return value


def choice(fields: Mapping[str, Any], name: str, choices: Sequence[str]) -> str:
    """The first is the default."""
    value = fields.get(name, choices[0])
    if not isinstance(value, str) or value.strip().lower() not in choices:
        raise FieldError(name, f"{name} is {value!r:.80}. Choose one of {', '.join(choices)}.")
    return value.strip().lower()


def flag(fields: Mapping[str, Any], name: str) -> bool:
    return choice({name: str(fields.get(name, False))}, name, ("false", "true", "0", "1")) in ("true", "1")


def _equals(value: Any, number: float) -> bool:
    try:
        return not isinstance(value, bool) and float(value) == number
    except (TypeError, ValueError, OverflowError):
        return False


def _check_distilled(fields: Mapping[str, Any]) -> None:
    for name in fields.keys() & _STEPS:
        if not _equals(fields[name], STEPS):
            why = f"The model is distilled to {STEPS} steps, with an output head for each"
            raise FieldError(name, f"{name} is {fields[name]!r:.80}. {why}: use {STEPS}, or leave it out.")
    for name in fields.keys() & _GUIDANCE:
        if not _equals(fields[name], GUIDANCE):
            why = "Guidance is distilled into the model"
            raise FieldError(name, f"{name} is {fields[name]!r:.80}. {why}: use 1, or leave it out.")
    if str(fields.get("negative_prompt", "")).strip():
        why = "The model runs without guidance, so negative_prompt could have no effect"
        raise FieldError("negative_prompt", f"{why}. Leave it out, and describe what you want in the prompt.")


def _size(fields: Mapping[str, Any], has_images: bool) -> tuple[int, int]:
    width, height = (whole(fields, name, None, 0, MAX_SIDE) for name in ("width", "height"))
    size = str(fields.get("size", "auto")).strip().lower()
    if size == "auto":
        return sides(width, height, has_images)
    match = re.fullmatch(r"([1-9][0-9]{0,5}) ?[x×*] ?([1-9][0-9]{0,5})", size)
    if not match:
        raise FieldError("size", f"size is {fields['size']!r:.80}. Write WIDTHxHEIGHT, such as 2048x2048, or auto.")
    if width not in (None, int(match[1])) or height not in (None, int(match[2])):
        raise FieldError("size", f"size is {size}, and width or height says otherwise. Give only one of the two.")
    return int(match[1]), int(match[2])


def _min_canvas(fields: Mapping[str, Any]) -> int:
    side = whole(fields, "min_canvas", None, *MIN_CANVAS_RANGE)
    area = whole(fields, "min_generation_area", None, *(limit**2 for limit in MIN_CANVAS_RANGE))  # SGLang's name
    if area is None:
        return side or Request.min_canvas
    if (side or math.isqrt(area)) ** 2 != area:
        message = f"min_generation_area is {area}, which is not the square of min_canvas. Give min_canvas alone."
        raise FieldError("min_generation_area", message)
    return math.isqrt(area)


def order_from(
    fields: Mapping[str, Any], images: Sequence[Source], mask: Source | None, most: int, warn: Warn
) -> Order:
    """`most` is the limit on n."""
    fields = present(fields)
    if "prompt" not in fields:
        raise FieldError("prompt", "There is no prompt. Add a field named prompt.")
    _check_distilled(fields)
    if unknown := sorted(fields.keys() - _KNOWN):
        warn(f"These fields have no effect: {', '.join(unknown):.300}.")
    request = Request(
        *_size(fields, bool(images)),
        seed=whole(fields, "seed", random_seed(), 0, SEEDS - 1),
        batch_size=whole(fields, "n", 1, 1, most),
        min_canvas=_min_canvas(fields),
        kernels=choice(fields, "kernels", KERNELS),
        attention=choice(fields, "attention", ATTENTIONS),
    )
    return Order(fields["prompt"], request, tuple(images), mask, flag(fields, "soft_start"))

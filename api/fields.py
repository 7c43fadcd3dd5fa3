"""The fields of a route's request, or of a line in a file of prompts, as a `Request`."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import Field

from ..errors import KilnError
from ..pipeline.fields import Fields
from ..pipeline.pictures.images import Warn
from ..pipeline.request import MAX_BATCH, Request, random_seed

GUIDANCE = 1.0
SETTINGS = tuple(name for name in Request.described() if name != "batch_size")
FIELDS = ("prompt", "size", "n", *SETTINGS)
_GUIDANCE = ("guidance", "guidance_scale", "true_cfg_scale", "cfg_scale", "cfg")
_KNOWN = {*FIELDS, "num_inference_steps", *_GUIDANCE, "negative_prompt", "min_generation_area"}
_SAME = {"num_inference_steps": "steps", "min_generation_area": "min_canvas"}


class _Aliases(Fields):
    """OpenAI's name for batch_size, diffusers' for steps, and SGLang's for the square of min_canvas."""

    n: int = Field(default=1, ge=1, le=MAX_BATCH)
    num_inference_steps: int = Field(default=0, ge=1, le=Request.described()["steps"]["maximum"])
    min_generation_area: int = Field(default=0, ge=32**2, le=4096**2)


def among(fields: Mapping[str, Any], names: Sequence[str] | Mapping[str, Any]) -> dict[str, Any]:
    return {name: fields[name] for name in names if name in fields}


def present(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Null is the same as absent, and so are a form's empty field and a seed of -1."""
    given = {name: value for name, value in fields.items() if value is not None and (value != "" or name == "prompt")}
    return {name: value for name, value in given.items() if name != "seed" or not _equals(value, -1)}


def with_defaults(defaults: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """A field replaces the default of that name, and those that say the same in other words."""
    replaced = (
        {"size", "width", "height"} if "size" in own else {"size"} if {"width", "height"} <= own.keys() else set()
    )
    replaced |= {name for alias, name in _SAME.items() if alias in own}
    return {name: value for name, value in defaults.items() if name not in replaced} | dict(own)


def _equals(value: Any, number: float) -> bool:
    try:
        return not isinstance(value, bool) and float(value) == number
    except (TypeError, ValueError, OverflowError):
        return False


def _check_distilled(fields: Mapping[str, Any]) -> None:
    for name in fields.keys() & _GUIDANCE:
        if not _equals(fields[name], GUIDANCE):
            why = "Guidance is distilled into the model"
            raise KilnError(f"{name} is {fields[name]!r:.80}. {why}: use 1, or leave it out.", name)
    if str(fields.get("negative_prompt", "")).strip():
        why = "The model runs without guidance, so negative_prompt could have no effect"
        raise KilnError(f"{why}. Leave it out, and describe what you want in the prompt.", "negative_prompt")


def _size(fields: Mapping[str, Any]) -> dict[str, int]:
    size = str(fields.get("size", "auto")).strip().lower()
    if size == "auto":
        return {}
    if not (match := re.fullmatch(r"([1-9][0-9]{0,5}) ?[x×*] ?([1-9][0-9]{0,5})", size)):
        raise KilnError(f"size is {fields['size']!r:.80}. Write WIDTHxHEIGHT, such as 2048x2048, or auto.", "size")
    sides = {"width": int(match[1]), "height": int(match[2])}
    if not all(_equals(fields.get(name, side), side) for name, side in sides.items()):
        raise KilnError(f"size is {size}, and width or height says otherwise. Give only one of the two.", "size")
    return sides


def request_from(fields: Mapping[str, Any], warn: Warn, **pictures: Any) -> Request:
    """`pictures` are the request's images, start and mask."""
    fields = present(fields)
    if "prompt" not in fields:
        raise KilnError("There is no prompt. Add a field named prompt.", "prompt")
    _check_distilled(fields)
    if unknown := sorted(fields.keys() - _KNOWN):
        warn(f"These fields have no effect: {', '.join(unknown):.300}.")
    aliases = _Aliases(**among(fields, _Aliases.described()))
    settings: dict[str, Any] = (
        {"seed": random_seed(), "batch_size": aliases.n} | among(fields, SETTINGS) | _size(fields)
    )
    if (steps := aliases.num_inference_steps) and not _equals(settings.setdefault("steps", steps), steps):
        raise KilnError("num_inference_steps and steps differ. Give only one of the two.", "num_inference_steps")
    area = aliases.min_generation_area
    if area and not _equals(settings.setdefault("min_canvas", math.isqrt(area)), math.sqrt(area)):
        message = f"min_generation_area is {area}, which is not the square of min_canvas. Give min_canvas alone."
        raise KilnError(message, "min_generation_area")
    return Request(prompt=fields["prompt"], **pictures, **settings)

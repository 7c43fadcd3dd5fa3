"""The fields of a route's request, or of a line in a file of prompts, as a `Request`."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pydantic import Field

from ..errors import KilnError
from ..pipeline.fields import Fields
from ..pipeline.request import MAX_BATCH, MAX_STEPS, Request, random_seed

GUIDANCE = 1.0
SETTINGS = (*(name for name in Request.described() if name != "batch_size"), "sigmas")
FIELDS = ("prompt", "size", "n", *SETTINGS)
_GUIDANCE_NAMES = ("guidance", "guidance_scale", "true_cfg_scale", "cfg_scale", "cfg")
_KNOWN = {*FIELDS, "num_inference_steps", "min_generation_area"}
_CANVAS = Request.described()["min_canvas"]


class _Aliases(Fields):
    """OpenAI's name for batch_size, diffusers' for steps, and SGLang's for the square of min_canvas."""

    n: int = Field(default=1, ge=1, le=MAX_BATCH)
    num_inference_steps: int = Field(default=0, ge=1, le=MAX_STEPS)
    min_generation_area: int = Field(default=0, ge=_CANVAS["minimum"] ** 2, le=_CANVAS["maximum"] ** 2)


_WHOLE_NUMBERS = [
    name for name, schema in (Request.described() | _Aliases.described()).items() if schema["type"] == "integer"
]


def among(fields: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: fields[name] for name in names if name in fields}


def present(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Null is the same as absent, and so are a form's empty field and a seed of -1."""
    return {name: value for name, value in fields.items() if not _is_absent(name, value)}


def _is_absent(name: str, value: object) -> bool:
    if isinstance(value, str) and not value:
        return name != "prompt"
    return value is None or (name == "seed" and _equals(value, -1))


def with_defaults(defaults: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """A field replaces the default of that name, and those that say the same in other words."""
    replaced = set()
    if "size" in own:
        replaced |= {"width", "height"}
    if "width" in own and "height" in own:
        replaced.add("size")
    if own.keys() & {"steps", "num_inference_steps", "sigmas"}:
        replaced |= {"steps", "num_inference_steps", "sigmas"}
    if "min_generation_area" in own:
        replaced.add("min_canvas")
    return {name: value for name, value in defaults.items() if name not in replaced} | dict(own)


def _equals(value: Any, number: float) -> bool:
    try:
        return not isinstance(value, bool) and float(value) == number
    except (TypeError, ValueError, OverflowError):
        return False


def without_guidance(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Refuses guidance and a negative prompt, and leaves out those of their fields that ask for nothing."""
    for name in fields.keys() & _GUIDANCE_NAMES:
        if not _equals(fields[name], GUIDANCE):
            why = "Guidance is distilled into the model"
            raise KilnError(f"{name} is {fields[name]!r:.80}. {why}: use 1, or leave it out.", name)
    if str(fields.get("negative_prompt", "")).strip():
        raise KilnError(
            "The model runs without guidance, so negative_prompt could have no effect. Leave it out. To subtract "
            "something, turn prompt_weights on and write it in the prompt, like (blurry:-1).",
            "negative_prompt",
        )
    return {name: value for name, value in fields.items() if name not in (*_GUIDANCE_NAMES, "negative_prompt")}


def _check_thousands(fields: Mapping[str, Any]) -> None:
    """Many countries write twelve thousand as 12.000, which would be read as twelve."""
    for name, value in among(fields, _WHOLE_NUMBERS).items():
        if isinstance(value, str) and (match := re.fullmatch(r"\s*\+?([1-9][0-9]{0,2})\.000\s*", value)):
            raise KilnError(f"{name} is {value}, which may mean {match[1]} or {match[1]}000. Write digits only.", name)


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


def _from_aliases(fields: Mapping[str, Any]) -> dict[str, int]:
    aliases = _Aliases(**among(fields, _Aliases.described()))
    settings = {"batch_size": aliases.n}
    if steps := aliases.num_inference_steps:
        settings["steps"] = steps
        if not _equals(fields.get("steps", steps), steps):
            raise KilnError("num_inference_steps and steps differ. Give only one of the two.", "num_inference_steps")
    if area := aliases.min_generation_area:
        settings["min_canvas"] = math.isqrt(area)
        if not _equals(fields.get("min_canvas", settings["min_canvas"]), math.sqrt(area)):
            message = f"min_generation_area is {area}, which is not the square of min_canvas. Give min_canvas alone."
            raise KilnError(message, "min_generation_area")
    return settings


def _settings(fields: Mapping[str, Any]) -> dict[str, Any]:
    _check_thousands(fields)
    settings = {**among(fields, SETTINGS), **_from_aliases(fields), **_size(fields)}
    check_steps_or_sigmas(settings)
    return settings


def check_steps_or_sigmas(settings: Mapping[str, Any]) -> None:
    """On the canvas `steps` always has a value, so only the other doors can tell that both were asked for."""
    if "steps" in settings and "sigmas" in settings:
        count = Request(sigmas=settings["sigmas"]).step_count
        if not _equals(settings["steps"], count):
            raise KilnError(f"sigmas make {count} steps, and steps says otherwise. Give only one of the two.", "steps")


def check_alone(fields: Mapping[str, Any], may_edit: bool = False) -> Request:
    """Refuses what is wrong with these settings whatever the prompt and the pictures.

    In an edit, a side that is not given follows the picture.
    """
    sides: dict[str, Any] = {"width": 0, "height": 0} if may_edit else {}
    return Request(**sides | _settings(without_guidance(present(fields))))


def request_from(fields: Mapping[str, Any], warn: Callable[[str], None], **pictures: Any) -> Request:
    """`pictures` are the request's images, start and mask. A setting that is not among the fields stays unset."""
    fields = without_guidance(present(fields))
    if "prompt" not in fields:
        raise KilnError("There is no prompt. Add a field named prompt.", "prompt")
    if unknown := sorted(fields.keys() - _KNOWN):
        warn(f"These fields have no effect: {', '.join(unknown):.300}.")
    settings = {"seed": random_seed(), **_settings(fields)}
    return Request(prompt=fields["prompt"], **pictures, **settings)

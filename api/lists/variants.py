"""The settings that `h3-kiln compare` sets against each other."""

import csv
import dataclasses
import importlib.util
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ...errors import KilnError
from .. import fields
from ..models import VARIABLES, Lora, parse_lora
from ..sheet import MAX_PICTURES
from .tables import column
from .tasks import Item, split_loras

NAMES = ("size", *fields.SETTINGS, *VARIABLES, "lora", "strength")
_OTHER_SPELLINGS = {"loras": "lora", "lora_strength": "strength", "drafts": "draft_steps"}
SMALL_REFERENCE = 512

Variant = Mapping[str, Any]  # values by name


def parse_vary(texts: Sequence[str]) -> dict[str, list[str]]:
    """The values for each name, from NAME=A,B. One that holds a comma goes in double quotes."""
    axes: dict[str, list[str]] = {}
    for text in texts:
        written, _, listed = text.partition("=")
        name = column(written.lstrip("-"))
        name = _OTHER_SPELLINGS.get(name, name)
        if name not in NAMES:
            raise KilnError(f"--vary has {text!r:.80}. Write NAME=A,B with any of {', '.join(NAMES)}.")
        if name in axes:
            raise KilnError(f"--vary has {name} twice. Give all its values at once, as {name}=A,B.")
        try:
            values = [value.strip() for value in next(csv.reader([listed], skipinitialspace=True, strict=True))]
        except csv.Error as error:
            raise KilnError(f"--vary {name} cannot be read ({error}). Check its double quotes.") from error
        if not values or not all(values) or len(set(values)) < len(values):
            raise KilnError(f"--vary {name} has a value that is empty or repeated. Write it like {name}=A,B.")
        axes[name] = values
    return axes


def check_count(count: int) -> None:
    if count > MAX_PICTURES:
        raise KilnError(
            f"That makes {count} pictures or more, and a comparison has at most {MAX_PICTURES}. Give fewer prompts, "
            "seeds or values."
        )


def combinations(axes: Mapping[str, Sequence[str]]) -> list[Variant]:
    """The last name changes fastest."""
    check_count(math.prod(map(len, axes.values())))
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def applied(variant: Variant, item: Item, loras: Sequence[Lora]) -> Item:
    """The item with the variant's settings. `loras` are the command's."""
    own = fields.with_defaults(item.line.fields, fields.among(variant, fields.FIELDS))
    return Item(dataclasses.replace(item.line, fields=own), item.first, _model_choices(variant, loras), variant)


def _model_choices(variant: Variant, loras: Sequence[Lora]) -> dict[str, Any]:
    """A varied LoRA is added to `loras`, and a varied strength is that of the last."""
    choices = fields.among(variant, VARIABLES)
    if "lora" not in variant and "strength" not in variant:
        return choices
    added = [parse_lora(text) for text in split_loras(variant.get("lora", "none"))]
    chain = [*loras, *added]
    if "strength" in variant and (added or "lora" not in variant):
        if not chain:
            raise KilnError("--vary strength needs a LoRA. Give --lora, or --vary lora too.")
        chain[-1] = chain[-1]._replace(strength=_strength(variant["strength"]))
    return choices | {"loras": tuple(chain)}


def _strength(text: str) -> float:
    try:
        return float(text)
    except ValueError as error:
        raise KilnError(f"--vary strength has {text!r:.80}. Give numbers, as strength=0,0.5,1.") from error


def shortcuts(device: torch.device, has_references: bool) -> list[Variant]:
    """Each lossy shortcut that is quick on this device, and then the fastest mix of them."""
    nvidia = device.type == "cuda" and torch.version.hip is None
    capability = torch.cuda.get_device_capability(device) if nvidia else (0, 0)
    variants: list[Variant] = [{"steps": 4}, {"draft_steps": 3}]
    fastest: dict[str, Any] = {"draft_steps": 3}
    if has_references:
        variants.append({"reference_size": SMALL_REFERENCE})
        fastest["reference_size"] = SMALL_REFERENCE
    if device.type != "mps":
        variants.append({"precision": "int8"})
        fastest["precision"] = "int8"
    if capability >= (8, 9):
        variants.append({"precision": "fp8"})
    if capability >= (10, 0):
        variants += [{"precision": "int8", "nvfp4_steps": 3}, {"precision": "nvfp4"}]
        fastest["nvfp4_steps"] = 3
    for attention, library in (("int8", "comfy_kitchen"), ("sage", "sageattention")):
        if nvidia and importlib.util.find_spec(library):
            variants.append({"attention": attention})
    return variants if fastest in variants else [*variants, fastest]

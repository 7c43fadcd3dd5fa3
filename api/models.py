"""Which models to use, by name."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from ..errors import KilnError
from ..loaders.find import OFFICIAL, Location
from ..loaders.open import (
    ENCODER_PRECISIONS,
    QKV_ORDERS,
    TRANSFORMER_PRECISIONS,
    check_choice,
    open_encoder,
    open_transformer,
    open_vae,
)

if TYPE_CHECKING:
    from ..loaders.handles import Handles

VARIABLES = {
    name: f"H3_KILN_{name.upper()}"
    for name in ("model", "encoder", "vae", "precision", "encoder_precision", "upscaler")
}
CHOICES = (*VARIABLES, "loras")
MAX_LORAS = 32
MAX_STRENGTH = 1e6

Find = Callable[[str, str], Location]  # by kind and name


class Lora(NamedTuple):
    name: str
    strength: float = 1.0
    qkv_order: str = "auto"

    def described(self) -> list[str | float]:
        return [self.name, self.strength] if self.qkv_order == "auto" else [*self]


@dataclass(frozen=True)
class Models:
    model: str
    encoder: str
    vae: str
    precision: str = "auto"
    encoder_precision: str = "auto"
    loras: tuple[Lora, ...] = ()
    upscaler: str | None = None

    def described(self) -> dict[str, Any]:
        return described({name: value for name, value in vars(self).items() if value is not None})

    @classmethod
    def choose(cls, **given: object) -> Self:
        """What is not given comes from the environment. A model that is given brings its own encoder and VAE."""
        if unknown := given.keys() - CHOICES:
            raise KilnError(f"Models have no {min(unknown)[:80]!r}. Give any of {', '.join(CHOICES)}.")
        loras = checked_loras(given.pop("loras", None) or ())
        chosen = {name: _text(name, value) for name, value in given.items() if value is not None}
        usual = _from_environment()
        if "model" not in chosen or chosen["model"] == usual.get("model"):
            chosen = usual | chosen
        model = chosen.setdefault("model", OFFICIAL)
        chosen.setdefault("encoder", model)
        chosen.setdefault("vae", model)
        models = cls(**chosen, loras=loras)
        check_choice("precision", models.precision, TRANSFORMER_PRECISIONS)
        check_choice("encoder_precision", models.encoder_precision, ENCODER_PRECISIONS)
        return models

    def open(self, find: Find) -> "Handles":
        """Checks the files' headers, and reads no weights."""
        # A missing file is reported before the first opening spends seconds on importing the libraries.
        encoder_place = find("encoder", self.encoder)
        transformer_place = find("transformer", self.model)
        vae_place = find("vae", self.vae)
        lora_places = [find("lora", lora.name) for lora in self.loras]
        transformer = open_transformer(transformer_place, self.precision)

        from ..loaders.handles import Handles
        from ..loaders.lora.adapter import with_lora
        from ..loaders.models.upscaler import open_upscaler

        warnings: list[str] = []
        for place, lora in zip(lora_places, self.loras, strict=True):
            transformer = with_lora(transformer, place, lora.strength, lora.qkv_order, warnings.append)
        encoder = open_encoder(encoder_place, self.encoder_precision)
        upscaler = open_upscaler(find("upscaler", self.upscaler)) if self.upscaler else None
        return Handles(encoder, transformer, open_vae(vae_place), tuple(warnings), upscaler)

    def by_name(self, find: Find) -> "Models":
        """With the names that a workflow would use in place of paths."""
        return dataclasses.replace(
            self,
            model=find("transformer", self.model).name,
            encoder=find("encoder", self.encoder).name,
            vae=find("vae", self.vae).name,
            loras=tuple(lora._replace(name=find("lora", lora.name).name) for lora in self.loras),
            upscaler=find("upscaler", self.upscaler).name if self.upscaler else None,
        )


def described(choices: Mapping[str, Any]) -> dict[str, Any]:
    """Some or all of the choices, as JSON. The names of a list's pictures depend on this form."""
    if "loras" not in choices:
        return dict(choices)
    return {**choices, "loras": [lora.described() for lora in choices["loras"]]}


def _from_environment() -> dict[str, str]:
    values = {name: os.environ.get(variable, "").strip() for name, variable in VARIABLES.items()}
    return {name: value for name, value in values.items() if value}


def parse_lora(text: str) -> Lora:
    """FILE[:STRENGTH][:QKV_ORDER]. From the right, since a file's name may hold colons."""
    rest, _, qkv_order = text.rpartition(":")
    if qkv_order not in QKV_ORDERS:
        rest, qkv_order = text, "auto"
    name, _, strength = rest.rpartition(":")
    with contextlib.suppress(ValueError):
        if name:
            return Lora(name, float(strength), qkv_order)
    return Lora(rest, 1.0, qkv_order)


def _text(name: str, value: object) -> str:
    if isinstance(value, os.PathLike):
        return os.path.abspath(os.path.expanduser(value))
    if not isinstance(value, str) or not value.strip():
        raise KilnError(f"{name} is {value!r:.80}. Give it as text, or leave it out.")
    return value


def checked_loras(given: object) -> tuple[Lora, ...]:
    """From a name, a mapping of names to strengths, or a list of names, (name, strength) and `Lora`s."""
    if isinstance(given, Mapping):
        given = list(given.items())
    items = given if isinstance(given, list | tuple) else [given]
    if len(items) > MAX_LORAS:
        raise KilnError(f"There are {len(items)} LoRAs, and the limit is {MAX_LORAS}. Leave some out.")
    return tuple(_checked_lora(item) for item in items)


def _checked_lora(item: Any) -> Lora:
    has_strength = isinstance(item, list | tuple) and len(item) in (2, 3)
    name, strength, qkv_order = Lora(*item) if has_strength else Lora(item)
    if isinstance(strength, bool) or not isinstance(strength, int | float) or not abs(strength) < MAX_STRENGTH:
        raise KilnError(f"A LoRA's strength is {strength!r:.80}. Give a number, such as 1.0.")
    check_choice("qkv_order", qkv_order, QKV_ORDERS)
    return Lora(_text("A LoRA's name", name), float(strength), qkv_order)

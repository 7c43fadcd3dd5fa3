"""Which models to use, by name."""

import contextlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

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

SETTINGS = {
    name: f"H3_KILN_{name.upper()}"
    for name in ("model", "encoder", "vae", "precision", "encoder_precision", "upscaler")
}

MAX_LORAS = 32

Lora = tuple[Any, ...]  # name, strength and, unless it is auto, qkv_order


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
        """What is unset is left out, since the names of a list's pictures depend on this."""
        return {name: value for name, value in vars(self).items() if value is not None}

    @classmethod
    def choose(cls, **given: Any) -> Self:
        """What is not given comes from the environment. A model that is given brings its own encoder and VAE."""
        if unknown := given.keys() - {*SETTINGS, "loras"}:
            raise KilnError(f"Models have no {min(unknown)[:80]!r}. Give any of {', '.join(SETTINGS)} and loras.")
        loras = checked_loras(given.pop("loras", None) or ())
        chosen = {name: _text(name, value) for name, value in given.items() if value is not None}
        if chosen.get("model", served := os.environ.get(SETTINGS["model"], "").strip()) == served:
            chosen = {
                name: text for name, key in SETTINGS.items() if (text := os.environ.get(key, "").strip())
            } | chosen
        model = chosen.setdefault("model", OFFICIAL)
        models = cls(**{"encoder": model, "vae": model} | chosen, loras=loras)
        check_choice("precision", models.precision, TRANSFORMER_PRECISIONS)
        check_choice("encoder_precision", models.encoder_precision, ENCODER_PRECISIONS)
        return models

    def open(self, find: Callable[[str, str], Location]) -> "Handles":
        """Checks the files' headers, and reads no weights."""
        places = find("encoder", self.encoder), find("transformer", self.model), find("vae", self.vae)
        loras: list[Lora] = [(find("lora", name), *rest) for name, *rest in self.loras]
        transformer, warnings = open_transformer(places[1], self.precision), list[str]()
        from ..loaders.handles import Handles
        from ..loaders.lora.adapter import with_lora
        from ..loaders.models.upscaler import open_upscaler

        for place, strength, *order in loras:
            transformer = with_lora(transformer, place, strength, order[0] if order else "auto", warnings.append)
        encoder = open_encoder(places[0], self.encoder_precision)
        upscaler = open_upscaler(find("upscaler", self.upscaler)) if self.upscaler else None
        return Handles(encoder, transformer, open_vae(places[2]), tuple(warnings), upscaler)

    def by_name(self, find: Callable[[str, str], Location]) -> "Models":
        """With the names that a workflow would use in place of paths."""
        names = (
            find(*pair).name for pair in (("transformer", self.model), ("encoder", self.encoder), ("vae", self.vae))
        )
        model, encoder, vae = names
        loras = tuple((find("lora", name).name, *rest) for name, *rest in self.loras)
        upscaler = self.upscaler and find("upscaler", self.upscaler).name
        return Models(model, encoder, vae, self.precision, self.encoder_precision, loras, upscaler)


def parse_lora(text: str) -> Lora:
    """FILE[:STRENGTH][:QKV_ORDER]. From the right, since a file's name may hold colons."""
    rest, _, order = text.rpartition(":")
    rest, order = (rest, order) if order in QKV_ORDERS else (text, "auto")
    name, _, strength = rest.rpartition(":")
    with contextlib.suppress(ValueError):
        if name:
            return (name, float(strength), *[order] * (order != "auto"))
    return (rest, 1.0, *[order] * (order != "auto"))


def _text(name: str, value: object) -> str:
    if isinstance(value, os.PathLike):
        return os.path.abspath(os.path.expanduser(value))
    if not isinstance(value, str) or not value.strip():
        raise KilnError(f"{name} is {value!r:.80}. Give it as text, or leave it out.")
    return value


def checked_loras(given: Any) -> tuple[Lora, ...]:
    """From a name, a mapping of names to strengths, or a list of names and `Lora` tuples."""
    items = list(given.items()) if isinstance(given, Mapping) else given if isinstance(given, list | tuple) else [given]
    if len(items) > MAX_LORAS:
        raise KilnError(f"There are {len(items)} LoRAs, and the limit is {MAX_LORAS}. Leave some out.")
    loras = []
    for item in items:
        name, strength, *order = item if isinstance(item, list | tuple) and len(item) in (2, 3) else (item, 1.0)
        if isinstance(strength, bool) or not isinstance(strength, int | float) or not abs(strength) < 1e6:
            raise KilnError(f"A LoRA's strength is {strength!r:.80}. Give a number, such as 1.0.")
        check_choice("qkv_order", order[0] if order else "auto", QKV_ORDERS)
        loras.append((_text("A LoRA's name", name), float(strength), *(each for each in order if each != "auto")))
    return tuple(loras)

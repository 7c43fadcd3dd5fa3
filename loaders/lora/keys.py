"""The adapter dialects: which layer each key of a file belongs to, and what it is to that layer."""

import re
from dataclasses import dataclass

from ...errors import KilnError
from ..safetensors.header import Catalogue, Header

_PREFIX = re.compile(
    r"^(base_model\.model\.|(model\.)?diffusion_model\.|transformer\.|lora_(unet|transformer)_|lycoris_)+"
)
_KEY = re.compile(
    r"(?P<layer>.+?)\.(?:lora[._](?P<side>A|B|down|up)|(?P<magnitude>magnitude|dora_scale|lora_magnitude_vector)"
    r"|(?P<role>alpha|lokr_w[12](?:_[ab])?|hada_w[12]_[ab]))(?P<peft>\.default)?(?:\.weight)?"
)
# kohya writes "_" for ".", so every dialect is matched in that form.
_LAYER = re.compile(r"(?P<refiner>token_refiner_)?(?:transformer_|refiner_)?blocks_(?P<index>\d{1,4})_(?P<name>.+)")
FUSED = ("q", "k", "v")
# A layer's parts, in the order of its rows.
PARTS = {
    "attn_qkv_proj": FUSED,
    "attn_out_proj": ("out",),
    "mlp_fc1": ("gate", "value"),
    "mlp_fc2": ("down",),
    "attn_to_q": ("q",),
    "attn_to_k": ("k",),
    "attn_to_v": ("v",),
    "attn_to_out_0": ("out",),
    "ff_net_0_proj": ("value", "gate"),
    "ff_net_2": ("down",),
}
# Each kind's factors. A factor is one matrix or a product of two, in the order in which the input meets them.
_FORMS: dict[str, list[list[tuple[str, ...]]]] = {
    "LoRA": [[("down", "up")]],
    "LoHa": [[("hada_w1_b", "hada_w1_a"), ("hada_w2_b", "hada_w2_a")]],
    "LoKr": [
        [outer, inner]
        for outer in (("lokr_w1",), ("lokr_w1_b", "lokr_w1_a"))
        for inner in (("lokr_w2",), ("lokr_w2_b", "lokr_w2_a"))
    ],
}


@dataclass(frozen=True)
class Layer:
    name: str  # as the file has it
    unit: str | None  # None outside the blocks' linear layers
    parts: tuple[str, ...]
    kind: str
    factors: list[tuple[str, ...]]  # of roles
    tensors: Catalogue  # by role: the factors', and perhaps "alpha" and DoRA's "magnitude"
    peft: bool  # its keys carry peft's adapter name

    @property
    def module(self) -> str:
        return _PREFIX.sub("", self.name)

    @property
    def rank(self) -> int | None:
        """None for a LoKr whose factors are both whole."""
        downs = [self.tensors[factor[0]] for factor in self.factors if len(factor) == 2]
        return max(downs[-1].shape[:1] + (1,)) if downs else None


def place(layer: str) -> tuple[str | None, tuple[str, ...]]:
    """The transformer's unit, and the layer's parts."""
    match = _LAYER.fullmatch(_PREFIX.sub("", layer).replace(".", "_"))
    if not match or match["name"] not in PARTS:
        return None, ()
    return f"{'refiner' if match['refiner'] else 'block'}.{int(match['index'])}", PARTS[match["name"]]


def changes_a_linear(key: str) -> bool:
    words = key.split(".")
    return any(place(".".join(words[:-count]))[0] for count in (1, 2, 3, 4))


def layers_in(header: Header) -> tuple[list[Layer], list[str]]:
    """The file's layers, and its keys that belong to none."""
    path, strays, peft = header.file.path, [], set()
    found: dict[str, Catalogue] = {}
    for key, entry in header.tensors.items():
        if not (match := _KEY.fullmatch(key)):
            strays.append(key)
            continue
        role = match["role"] or {"A": "down", "B": "up", None: "magnitude"}.get(match["side"], match["side"])
        if found.setdefault(match["layer"], {}).setdefault(role, entry) is not entry:
            raise KilnError(f"{path} holds two LoRAs for {match['layer']}. Export one adapter to a file.")
        if match["peft"]:
            peft.add(match["layer"])
    layers = []
    for name, tensors in found.items():
        if tensors.keys() == {"alpha"}:
            strays.append(f"{name}.alpha")
            continue
        roles = tensors.keys() - {"alpha", "magnitude"}
        forms = ((kind, form) for kind, each in _FORMS.items() for form in each if {*sum(form, ())} == roles)
        if not (form := next(forms, None)) or ("alpha" in tensors and tensors["alpha"].count != 1):
            raise KilnError(
                f"{path}: {name} has {', '.join(sorted(tensors))}. A LoRA needs two matrices, a LoHa four and a LoKr "
                "two factors, each with at most one alpha. Export it again."
            )
        layers.append(Layer(name, *place(name), *form, tensors, name in peft))
    return layers, strays

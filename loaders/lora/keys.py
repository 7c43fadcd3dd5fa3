"""The adapter dialects: which layer each key of a file belongs to, and what it is to that layer."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from ...errors import KilnError
from .source import Source, Stored
from .targets import target_name

ALPHA, MAGNITUDE = "alpha", "magnitude"
LORA, LOHA, LOKR, DIFFERENCE, BIAS = "LoRA", "LoHa", "LoKr", "difference", "bias"

_KEY = re.compile(
    r"(?P<layer>.+?)\.(?P<role>lora[._](?:A|B|down|up)|magnitude|dora_scale|lora_magnitude_vector"
    r"|alpha|lokr_w[12](?:_[ab])?|hada_w[12]_[ab]|diff|diff_b)(?P<peft>\.default)?(?:\.weight)?"
)
_SAME_ROLES = {"lora_A": "lora_down", "lora_B": "lora_up", "dora_scale": MAGNITUDE, "lora_magnitude_vector": MAGNITUDE}

Factor = tuple[str, ...]  # the role of one matrix, or those of a product of two in the order that the input meets them


@dataclass(frozen=True)
class Form:
    kind: str
    factors: tuple[Factor, ...]

    @property
    def roles(self) -> set[str]:
        return {role for factor in self.factors for role in factor}


_FORMS = [
    Form(LORA, (("lora_down", "lora_up"),)),
    Form(LOHA, (("hada_w1_b", "hada_w1_a"), ("hada_w2_b", "hada_w2_a"))),
    Form(LOKR, (("lokr_w1",), ("lokr_w2",))),
    Form(LOKR, (("lokr_w1",), ("lokr_w2_b", "lokr_w2_a"))),
    Form(LOKR, (("lokr_w1_b", "lokr_w1_a"), ("lokr_w2",))),
    Form(LOKR, (("lokr_w1_b", "lokr_w1_a"), ("lokr_w2_b", "lokr_w2_a"))),
    Form(DIFFERENCE, (("diff",),)),
    Form(BIAS, (("diff_b",),)),
]


@dataclass(frozen=True, eq=False)
class Layer:
    """What an adapter holds for one weight or bias of the transformer."""

    name: str  # as the file has it
    target: str | None  # ComfyUI's name for it; None if no H3 transformer has such a layer
    form: Form
    tensors: Mapping[str, Stored]  # by role: the factors', and perhaps ALPHA and DoRA's MAGNITUDE
    named_by_peft: bool = False  # its keys carry peft's adapter name
    scale: float = 1.0
    strength: float = 1.0

    @property
    def kind(self) -> str:
        return self.form.kind

    @property
    def matrices(self) -> dict[str, Stored]:
        return {role: tensor for role, tensor in self.tensors.items() if role != ALPHA}

    @property
    def decomposed(self) -> bool:
        """Whether it is a DoRA."""
        return MAGNITUDE in self.tensors

    @property
    def by_column(self) -> bool:
        """Whether it is a DoRA with a magnitude for each column, not each row."""
        return self.decomposed and tuple(self.tensors[MAGNITUDE].shape[:-1]) == (1,)

    @property
    def rank(self) -> int | None:
        """None if no factor is a product."""
        downs = [self.tensors[factor[0]] for factor in self.form.factors if len(factor) == 2]
        if not downs or not downs[-1].shape:
            return None
        return downs[-1].shape[0] or None

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the change that it makes. Empty if its matrices do not fit each other."""
        if self.kind in (DIFFERENCE, BIAS):
            return tuple(self.tensors[self.form.factors[0][0]].shape)
        first = self._factor_shape(self.form.factors[0])
        last = self._factor_shape(self.form.factors[-1])
        if self.kind == LOKR and first and last:
            return first[0] * last[0], first[1] * last[1]
        return first if first == last else ()

    def _factor_shape(self, factor: Factor) -> tuple[int, ...]:
        first = self.tensors[factor[0]].shape
        last = self.tensors[factor[-1]].shape
        if len(first) != 2 or len(last) != 2 or not all(first):
            return ()
        if len(factor) == 2 and first[0] != last[1]:
            return ()
        return last[0], first[1]


def layer_of(file: str, name: str, tensors: Mapping[str, Stored], named_by_peft: bool = False) -> Layer:
    """The adapter that those tensors, by role, make up."""
    roles = tensors.keys() - {ALPHA, MAGNITUDE}
    form = next((form for form in _FORMS if form.roles == roles), None)
    one_alpha = ALPHA not in tensors or math.prod(tensors[ALPHA].shape) == 1
    if form is None or not one_alpha:
        raise KilnError(
            f"{file}: {name:.160} has {', '.join(sorted(tensors))}. A LoRA needs two matrices, a LoHa four and a LoKr "
            "two factors, each with at most one alpha. Export it again."
        )
    return Layer(name, target_name(name), form, tensors, named_by_peft)


def names_a_layer(key: str) -> bool:
    """Whether a key that is in no known form begins with the name of one of the transformer's layers."""
    words = key.split(".")
    return any(target_name(".".join(words[:-count])) for count in (1, 2, 3, 4))


def layers_in(source: Source) -> tuple[list[Layer], list[str]]:
    """The adapter's layers, and its keys that belong to none."""
    found: dict[str, dict[str, Stored]] = {}
    named_by_peft = set()
    strays = []
    for key, tensor in source.tensors.items():
        match = _KEY.fullmatch(key)
        if not match:
            strays.append(key)
            continue
        role = match["role"].replace(".", "_")
        role = _SAME_ROLES.get(role, role)
        tensors = found.setdefault(match["layer"], {})
        if role in tensors:
            raise KilnError(f"{source.name} holds two LoRAs for {match['layer']:.160}. Export one adapter to a file.")
        tensors[role] = tensor
        if match["peft"]:
            named_by_peft.add(match["layer"])
    layers = []
    for name, tensors in found.items():
        if "diff_b" in tensors:
            layers.append(layer_of(source.name, name, {"diff_b": tensors.pop("diff_b")}))
        if tensors.keys() - {ALPHA}:  # an alpha alone scales nothing
            layers.append(layer_of(source.name, name, tensors, name in named_by_peft))
    return layers, strays

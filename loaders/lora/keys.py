"""The four LoRA dialects: which layer each key of a file belongs to, and how strongly it acts."""

import contextlib
import json
import math
import re
from dataclasses import dataclass

import torch

from ...errors import KilnError
from ..safetensors.header import Entry, Header
from ..safetensors.reader import read

_PREFIX = re.compile(r"^(base_model\.model\.|(model\.)?diffusion_model\.|transformer\.|lora_(unet|transformer)_)+")
_KEY = re.compile(r"(?P<layer>.+?)\.(?:lora[._](?P<side>A|B|down|up)(?P<peft>\.default)?\.weight|alpha)")
# kohya writes "_" for ".", so every dialect is matched in that form.
_LAYER = re.compile(r"(?P<refiner>token_refiner_)?(?:transformer_|refiner_)?blocks_(?P<index>\d{1,4})_(?P<name>.+)")
# A layer's parts, in the order of its rows.
PARTS = {
    "attn_qkv_proj": ("q", "k", "v"),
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
_OTHER_KINDS = {"lokr_": "LoKr", "hada_": "LoHa", "dora_scale": "DoRA", "lora_magnitude": "DoRA", "oft_": "OFT"}


@dataclass(frozen=True)
class Pair:
    """One layer's two matrices."""

    layer: str  # as the file names it
    unit: str | None  # None outside the blocks' linear layers
    parts: tuple[str, ...]
    down: Entry
    up: Entry
    scale: float
    peft: bool  # its keys carry peft's adapter name


def other_kind(header: Header) -> str | None:
    return next((kind for mark, kind in _OTHER_KINDS.items() if any(mark in key for key in header.tensors)), None)


def pairs_in(header: Header) -> tuple[list[Pair], list[str]]:
    """The file's pairs, and its keys that belong to none."""
    path = header.file.path
    layers: dict[str, dict[str, Entry]] = {}
    strays, peft = [], set()
    for key, entry in header.tensors.items():
        if not (match := _KEY.fullmatch(key)):
            strays.append(key)
            continue
        role = {"A": "down", "B": "up", None: "alpha"}.get(match["side"], match["side"])
        if layers.setdefault(match["layer"], {}).setdefault(role, entry) is not entry:
            raise KilnError(f"{path} holds two LoRAs for {match['layer']}. Export one adapter to a file.")
        if match["peft"]:
            peft.add(match["layer"])
    for layer in [layer for layer, found in layers.items() if set(found) == {"alpha"}]:
        strays.append(f"{layer}.alpha")
        del layers[layer]
    for layer, found in layers.items():
        if not {"down", "up"} <= found.keys() or ("alpha" in found and found["alpha"].count != 1):
            raise KilnError(f"{path} is damaged: {layer} needs two matrices and at most one alpha. Export it again.")
    stored = {layer: found["alpha"] for layer, found in layers.items() if "alpha" in found}
    alphas = {layer: float(value) for layer, value in read(stored, torch.device("cpu"), torch.float64).items()}
    settings = _Settings.of(header)

    pairs = []
    for layer, found in layers.items():
        bare = _PREFIX.sub("", layer)
        match = _LAYER.fullmatch(bare.replace(".", "_"))
        parts = PARTS.get(match["name"], ()) if match else ()
        unit = f"{'refiner' if match['refiner'] else 'block'}.{int(match['index'])}" if match and parts else None
        rank = max(found["down"].shape[:1] + (1,))
        # As in diffusers, the header counts only in a file with no alphas of its own.
        scale = alphas.get(layer, rank) / rank if alphas else settings.scale(bare, rank)
        if not math.isfinite(scale):
            raise KilnError(f"{path} is damaged: the alpha of {layer} is not a finite number. Export it again.")
        pairs.append(Pair(layer, unit, parts, found["down"], found["up"], scale, layer in peft))
    return pairs, strays


@dataclass(frozen=True)
class _Settings:
    """The header's plain `alpha`, or peft's settings as diffusers saves them."""

    alpha: float | None
    by_layer: dict[str, float]
    rank_stabilised: bool

    @classmethod
    def of(cls, header: Header) -> "_Settings":
        try:
            saved = json.loads(header.metadata.get("lora_adapter_metadata", "{}"))
            peft = {key.removeprefix("transformer."): value for key, value in saved.items()}
            alpha = peft.get("lora_alpha", header.metadata.get("alpha"))
            by_layer = {str(key): float(value) for key, value in (peft.get("alpha_pattern") or {}).items()}
            return cls(None if alpha is None else float(alpha), by_layer, bool(peft.get("use_rslora")))
        except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise KilnError(
                f"{header.file.path} states its alpha in a form that cannot be read ({str(error)[:100]}). "
                "Mend the file's metadata, or export it again."
            ) from error

    def scale(self, layer: str, rank: int) -> float:
        alpha = next((value for pattern, value in self.by_layer.items() if _names(pattern, layer)), self.alpha)
        return 1.0 if alpha is None else alpha / (math.sqrt(rank) if self.rank_stabilised else rank)


def _names(pattern: str, layer: str) -> bool:
    with contextlib.suppress(re.error):
        return re.fullmatch(rf"(.*\.)?({pattern})", layer) is not None
    return False

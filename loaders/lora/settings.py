"""What trainers keep beside an adapter's matrices: its scale, and the settings that change its meaning."""

import contextlib
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...errors import KilnError
from ..find import ADAPTER_CONFIG, SAFETENSORS
from ..safetensors.header import File, Header, read_json
from ..safetensors.reader import read
from .keys import Layer

_HEADER_ALPHAS = ("alpha", "lora_alpha", "network_alpha", "ss_network_alpha")
# peft's settings that make an adapter something else when they are on.
_UNSUPPORTED = (
    "fan_in_fan_out",
    "use_qalora",
    "layer_replication",
    "alora_invocation_tokens",
    "arrow_config",
    "use_bdlora",
)
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


@dataclass(frozen=True)
class Settings:
    scales: dict[str, float]  # by layer
    gate_first: bool  # the rows of diffusers' ff.net.0.proj are [gate; value]
    files: tuple[File, ...] = ()

    @classmethod
    def of(cls, header: Header, layers: Sequence[Layer], warn: Callable[[str], None]) -> "Settings":
        """A layer's own alpha counts first, then peft's settings in the header or beside the file, then the header."""
        try:
            saved = json.loads(header.metadata.get("lora_adapter_metadata", "{}"))
            peft, files = {key.removeprefix("transformer."): value for key, value in saved.items()}, list[File]()
            stored = {layer.name: layer.tensors["alpha"] for layer in layers if "alpha" in layer.tensors}
            own = {name: float(value) for name, value in read(stored, torch.device("cpu"), torch.float64).items()}
            if not own and "lora_alpha" not in peft and (beside := _beside(header, layers, warn)):
                peft, files = beside | peft, [File.at(header.file.path.with_name(ADAPTER_CONFIG))]
            _check_meaning(header, peft, layers)
            if not own and not peft.keys() & {"lora_alpha", "alpha"}:
                peft |= _header_alpha(header, layers, warn)
            # As in diffusers, nothing else counts in a file that has alphas of its own.
            scales = {layer.name: _own_scale(layer, own) if own else _scale(layer, peft) for layer in layers}
            order = str(peft.get("swiglu_gate_first", header.metadata.get("swiglu_gate_first", False))).lower()
            gate_first = {"true": True, "1": True, "false": False, "0": False, "none": False}.get(order)
            if gate_first is None:
                raise ValueError(f"swiglu_gate_first is {order!r}")
        except KilnError:
            raise
        except (ValueError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
            raise KilnError(
                f"{header.file.path} states its settings or its alpha in a form that cannot be read ({error!s:.100}). "
                "Mend the file's metadata, or export it again."
            ) from error
        for name in (name for name, scale in scales.items() if not math.isfinite(scale)):
            raise KilnError(f"{header.file.path}: the alpha of {name} is not a finite number. Export it again.")
        return cls(scales, gate_first, tuple(files))


def _beside(header: Header, layers: Sequence[Layer], warn: Callable[[str], None]) -> dict[str, Any]:
    """In a shared folder the config may be another file's, so its ranks must fit."""
    path = header.file.path
    if not (config := path.with_name(ADAPTER_CONFIG)).exists():
        return {}
    found = read_json(config)
    for layer in layers:
        if layer.rank and (rank := _rank(layer, found)) not in (None, layer.rank):
            warn(f"{ADAPTER_CONFIG} beside {path.name} is for rank {rank}, not {layer.rank}, so it was not used.")
            return {}
    others = (other for other in path.parent.iterdir() if other != path and other.suffix.lower() in SAFETENSORS)
    if path.stem != "adapter_model" and any(others):
        warn(f"{path.name} takes its scale from the {ADAPTER_CONFIG} beside it. If that is another file's, move it.")
    return found


def _check_meaning(header: Header, peft: Mapping[str, Any], layers: Sequence[Layer]) -> None:
    wrong = {key: bool(peft.get(key)) for key in _UNSUPPORTED} | {
        "peft_type": str(peft.get("peft_type") or "lora").lower() not in ("lora", "loha", "lokr"),
        "init_lora_weights": str(peft.get("init_lora_weights")).lower().startswith(_CHANGES_THE_BASE),
        "use_dora": bool(peft.get("use_dora")) and not any("magnitude" in layer.tensors for layer in layers),
    }
    for key in filter(wrong.get, wrong):
        why = "but holds no magnitudes" if key == "use_dora" else "which H3 Kiln cannot apply"
        raise KilnError(
            f"{header.file.path} has {key} = {peft[key]!r:.60}, {why}. Export it as a LoRA, DoRA, LoKr or LoHa of "
            "the unchanged model."
        )


def _header_alpha(header: Header, layers: Sequence[Layer], warn: Callable[[str], None]) -> dict[str, float]:
    stated = {key: float(header.metadata[key]) for key in _HEADER_ALPHAS if header.metadata.get(key, "None") != "None"}
    if len(set(stated.values())) > 1 and all(map(math.isfinite, stated.values())):
        both = " and ".join(f"{key} = {value:g}" for key, value in stated.items())
        raise KilnError(f"{header.file.path} has {both} in its header. Remove the wrong one, or export it again.")
    if stated and len({layer.rank for layer in layers}) > 1:
        warn(f"{header.file.path.name} has one {min(stated)} for layers of several ranks. Each is scaled by it / rank.")
    return {"lora_alpha": stated.popitem()[1]} if stated else {}


def _own_scale(layer: Layer, alphas: Mapping[str, float]) -> float:
    return alphas[layer.name] / layer.rank if layer.rank and layer.name in alphas else 1.0


def _by_pattern(layer: Layer, patterns: Mapping[str, Any] | None, otherwise: Any) -> Any:
    for pattern, value in (patterns or {}).items():
        with contextlib.suppress(re.error):
            if re.fullmatch(rf"(.*\.)?({pattern})", layer.module):
                return value
    return otherwise


def _rank(layer: Layer, peft: Mapping[str, Any]) -> int | None:
    return _by_pattern(layer, peft.get("rank_pattern"), peft.get("r", peft.get("rank")))


def _scale(layer: Layer, peft: Mapping[str, Any]) -> float:
    alpha = _by_pattern(layer, peft.get("alpha_pattern"), peft.get("lora_alpha", peft.get("alpha")))
    if alpha is None or not (rank := layer.rank or _rank(layer, peft)):  # peft scales even a LoKr of whole factors
        return 1.0
    return float(alpha) / (math.sqrt(rank) if peft.get("use_rslora") else rank)

"""What trainers keep beside an adapter's matrices: its scale, and the settings that change its meaning."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ...errors import KilnError
from ..find import ADAPTER_CONFIG, SAFETENSORS
from ..safetensors.header import File, read_json
from .keys import ALPHA, BIAS, DIFFERENCE, Layer
from .patterns import values_by_module
from .source import Source, read_on_cpu
from .targets import without_prefix

PeftConfig = Mapping[str, Any]  # JSON, as peft writes it

PEFT_FILE = "adapter_model"  # the stem that peft gives the file beside its config
_ADAPTER_SUFFIXES = (*SAFETENSORS, ".bin", ".pt", ".pth", ".ckpt")
_HEADER_ALPHAS = ("alpha", "lora_alpha", "network_alpha", "ss_network_alpha")
_TRUTHS = {"true": True, "1": True, "false": False, "0": False, "none": False}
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
    scales: dict[Layer, float]
    gate_first: bool  # the rows of diffusers' ff.net.0.proj are [gate; value]
    config: File | None  # the adapter_config.json that was used


def read_settings(source: Source, layers: Sequence[Layer], warn: Callable[[str], None]) -> Settings:
    """A layer's own alpha counts first, then peft's settings in the header or beside the file, then the header."""
    scaled = [layer for layer in layers if layer.kind not in (DIFFERENCE, BIAS)]
    try:
        settings = _read(source, scaled, warn)
    except KilnError:
        raise
    except (ValueError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise KilnError(
            f"{source.name} states its settings or its alpha in a form that cannot be read ({error!s:.100}). "
            "Mend the file's metadata, or export it again."
        ) from error
    for layer, scale in settings.scales.items():
        if not math.isfinite(scale):
            raise KilnError(f"{source.name}: the alpha of {layer.name} is not a finite number. Export it again.")
    return settings


def own_config(path: Path) -> Path | None:
    """The adapter_config.json beside that file, if it is the file's: peft's own file, or the only one in its folder."""
    config = path.with_name(ADAPTER_CONFIG)
    if not config.exists():
        return None
    if path.stem.lower() == PEFT_FILE or len(_adapters_in(path.parent)) <= 1:
        return config
    return None


def _adapters_in(folder: Path) -> list[Path]:
    """Without hidden files, such as macOS leaves beside each, and without the state that trainers save."""
    visible = (path for path in folder.iterdir() if not path.name.startswith("."))
    weights = (path for path in visible if path.suffix.lower() in _ADAPTER_SUFFIXES)
    return [path for path in weights if not path.stem.startswith(("optimizer", "scheduler", "rng_", "training_args"))]


def _read(source: Source, layers: Sequence[Layer], warn: Callable[[str], None]) -> Settings:
    saved = json.loads(source.metadata.get("lora_adapter_metadata", "{}"))
    peft = {key.removeprefix("transformer."): value for key, value in saved.items()}
    alphas = read_on_cpu(
        {layer.name: layer.tensors[ALPHA] for layer in layers if ALPHA in layer.tensors}, torch.float64
    )
    config = None
    if source.file and not alphas and "lora_alpha" not in peft:
        config = _fitting_config(source.file.path, layers, warn)
    if config:
        peft = read_json(config.path) | peft
    _check_meaning(source.name, peft, layers)
    if alphas:  # as in diffusers, nothing else counts in a file that has alphas of its own
        scales = {layer: _own_scale(layer, alphas) for layer in layers}
    else:
        if not peft.keys() & {"lora_alpha", "alpha"}:
            peft["alpha"] = _header_alpha(source)
        scales = _peft_scales(peft, layers)
    order = str(peft.get("swiglu_gate_first", source.metadata.get("swiglu_gate_first", False))).lower()
    if order not in _TRUTHS:
        raise ValueError(f"swiglu_gate_first is {order!r}")
    return Settings(scales, _TRUTHS[order], config)


def _fitting_config(path: Path, layers: Sequence[Layer], warn: Callable[[str], None]) -> File | None:
    if not path.with_name(ADAPTER_CONFIG).exists():
        return None
    config = own_config(path)
    if config is None:
        if not any(other.stem.lower() == PEFT_FILE for other in _adapters_in(path.parent)):
            warn(
                f"The {ADAPTER_CONFIG} beside {path.name} lies among several LoRAs, and was not used. If it is this "
                "one's, move the two into a folder of their own."
            )
        return None
    for layer, rank in _stated_ranks(read_json(config), layers).items():
        if not layer.rank or rank in (None, layer.rank):
            continue
        mismatch = f"The {ADAPTER_CONFIG} beside {path.name} is for rank {rank}, not {layer.rank}"
        if path.stem.lower() == PEFT_FILE:  # peft keeps the scale nowhere else
            raise KilnError(f"{mismatch}, so the LoRA's scale is unknown. Put the LoRA's own config there.")
        warn(f"{mismatch}, so it is another LoRA's and was not used.")
        return None
    return File.at(config)


def _check_meaning(name: str, peft: PeftConfig, layers: Sequence[Layer]) -> None:
    wrong = [key for key in _UNSUPPORTED if peft.get(key)]
    if str(peft.get("peft_type") or "lora").lower() not in ("lora", "loha", "lokr"):
        wrong.append("peft_type")
    if str(peft.get("init_lora_weights")).lower().startswith(_CHANGES_THE_BASE):
        wrong.append("init_lora_weights")
    remedy = "Export it as a LoRA, DoRA, LoKr or LoHa of the unchanged model."
    if wrong:
        raise KilnError(f"{name} has {wrong[0]} = {peft[wrong[0]]!r:.60}, which H3 Kiln cannot apply. {remedy}")
    if peft.get("use_dora") and not any(layer.decomposed for layer in layers):
        raise KilnError(f"{name} has use_dora = {peft['use_dora']!r:.60}, but holds no magnitudes. {remedy}")


def _header_alpha(source: Source) -> float | None:
    metadata = source.metadata
    stated = {key: float(metadata[key]) for key in _HEADER_ALPHAS if metadata.get(key, "None") != "None"}
    values = set(stated.values())
    if len(values) > 1:
        both = " and ".join(f"{key} = {value:g}" for key, value in stated.items())
        raise KilnError(f"{source.name} has {both} in its header. Remove the wrong one, or export it again.")
    return values.pop() if values else None


def _own_scale(layer: Layer, alphas: Mapping[str, torch.Tensor]) -> float:
    if layer.rank and layer.name in alphas:
        return float(alphas[layer.name]) / layer.rank
    return 1.0


def _by_pattern(
    peft: PeftConfig, setting: str, layers: Sequence[Layer], otherwise: float | None
) -> dict[Layer, float | None]:
    modules = {layer: without_prefix(layer.name) for layer in layers}
    values = values_by_module(setting, peft.get(setting) or {}, list(modules.values()))
    return {layer: values.get(module, otherwise) for layer, module in modules.items()}


def _stated_ranks(peft: PeftConfig, layers: Sequence[Layer]) -> dict[Layer, float | None]:
    return _by_pattern(peft, "rank_pattern", layers, peft.get("r", peft.get("rank")))


def _peft_scales(peft: PeftConfig, layers: Sequence[Layer]) -> dict[Layer, float]:
    alphas = _by_pattern(peft, "alpha_pattern", layers, peft.get("lora_alpha", peft.get("alpha")))
    stated_ranks = _stated_ranks(peft, layers)
    scales = {}
    for layer, alpha in alphas.items():
        rank = layer.rank or stated_ranks[layer]  # peft scales even a LoKr whose factors are whole
        if alpha is None or not rank:
            scales[layer] = 1.0
        elif peft.get("use_rslora"):
            scales[layer] = float(alpha) / math.sqrt(rank)
        else:
            scales[layer] = float(alpha) / rank
    return scales

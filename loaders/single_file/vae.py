"""The VAE as a single file. Comfy-Org's has the original names and no config, so its sizes come from its shapes."""

import re
from dataclasses import replace
from typing import Any

from ...errors import KilnError
from ..find import CLASSES, CONFIG, Location
from ..handles import VaeHandle
from ..models.checkpoint import Checkpoint, blaming
from ..models.vae import vae_handle
from ..safetensors.header import Catalogue, Header, concat
from ..safetensors.reader import read_one
from .layers import Layers
from .parts import header_of

# fmt: off
LATENTS_MEAN = (
    0.858090341091156, -0.9606591463088989, 1.0661640167236328, -0.5090325474739075, -0.2727581858634949,
    -1.3675414323806763, -0.2553254961967468, -0.26907554268836975, -0.5376840829849243, -0.0464097298681736,
    0.6657370328903198, 0.19690127670764923, -0.5460608005523682, -0.4035342037677765, -0.23683024942874908,
    0.25928452610969543, -0.30133944749832153, 0.211341992020607, -1.1206848621368408, 0.3581933379173279,
    -0.04225143790245056, 0.2604829967021942, 0.22864092886447906, 0.7056031823158264,
)
LATENTS_STD = (
    1.2223774194717407, 1.2767263650894165, 1.6831774711608887, 1.7549455165863037, 1.5636216402053833,
    2.194143533706665, 0.9653137922286987, 1.0569885969161987, 0.841948926448822, 0.7729952931404114,
    1.8955937623977661, 0.946841835975647, 0.7996809482574463, 0.44988900423049927, 0.7197399735450745,
    0.6936293244361877, 2.961095094680786, 2.7694199085235596, 3.0496184825897217, 2.1088054180145264,
    3.276226282119751, 3.1627357006073, 2.2816812992095947, 2.6127843856811523,
)
# fmt: on
_HEAD_DIM = 64
_RENAMES = {
    r"^encoder\.down\.(\d+)\.block\.": r"encoder.down_blocks.\1.resnets.",
    r"^encoder\.down\.(\d+)\.downsample\.": r"encoder.down_blocks.\1.downsamplers.0.",
    r"\.nin_shortcut\.": ".conv_shortcut.",
    r"\.x_embedder\.": ".proj_in.",
    r"\.attn\.to_out\.": ".attn.to_out.0.",
    r"\.ff\.w1\.": ".ff.net.0.proj.",
    r"\.ff\.w2\.": ".ff.net.2.",
}


def _hub_name(name: str) -> str | None:
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return None if name == "decoder.mask_token" else name


def open_file(location: Location) -> VaeHandle:
    """The VAE of a single file, with its header checked."""
    with blaming(location.path):
        header = header_of(location, "vae")
        if "decoder.proj_in.weight" in header.tensors:
            return _in_diffusers_layout(location, header)
        layers = Layers.of(header, _hub_name)
        config = _config(layers)
        tensors = _in_hub_order(layers.tensors)
        # Comfy-Org's file has neither, but one that ComfyUI saved has both.
        for name in ("latents_mean", "latents_std"):
            if name in tensors:
                config[name] = read_one(tensors.pop(name)).flatten().tolist()
        return vae_handle(location, config, tensors, [header.file])


def _in_diffusers_layout(location: Location, header: Header) -> VaeHandle:
    """ComfyUI lists a diffusers folder under models/vae by the file in it."""
    if not location.path.with_name(CONFIG).exists():
        raise KilnError(
            f"{location.path} is a VAE in diffusers' layout, without its config. Put it in a folder of its own, with "
            f"its {CONFIG} beside it."
        )
    folder = Checkpoint(replace(location, path=location.path.parent), "vae")
    return vae_handle(location, folder.config(CLASSES["vae"]), header.tensors, [*folder.files, header.file])


def _config(layers: Layers) -> dict[str, Any]:
    """What the shapes cannot show is the released model's."""
    width, channels = layers.shape("decoder.proj_in.weight")
    levels = [f"encoder.down_blocks.{i}.resnets." for i in range(layers.count("encoder.down_blocks."))]
    return {
        "latent_channels": channels,
        "block_out_channels": [layers.shape(f"{level}0.conv1.weight")[0] for level in levels],
        "layers_per_block": layers.count("encoder.down_blocks.0.resnets."),
        "decoder_num_layers": layers.count("decoder.transformer_blocks."),
        "decoder_num_attention_heads": width // _HEAD_DIM,
        "decoder_attention_head_dim": _HEAD_DIM,
        "decoder_num_register_tokens": layers.shape("decoder.register_tokens")[1],
        "decoder_ffn_mult": layers.shape("decoder.transformer_blocks.0.ff.net.2.weight")[1] // width,
        "latents_mean": LATENTS_MEAN,
        "latents_std": LATENTS_STD,
    }


def _in_hub_order(stored: Catalogue) -> Catalogue:
    """Unlike the transformer's, this qkv has q, k and v head by head. Its halves are [gate; value]."""
    tensors: Catalogue = {}
    for name, entry in stored.items():
        if ".to_qkv." in name and entry.shape[0] % (3 * _HEAD_DIM) == 0:
            runs = [entry.rows(start, start + _HEAD_DIM) for start in range(0, entry.shape[0], _HEAD_DIM)]
            tensors |= {name.replace("to_qkv", f"to_{part}"): concat(runs[i::3]) for i, part in enumerate("qkv")}
        elif ".ff.net.0.proj." in name:
            tensors[name] = entry.halves_swapped()
        else:
            tensors[name] = entry
    return tensors

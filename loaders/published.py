"""The published files that `h3-kiln download` can fetch."""

from collections.abc import Mapping
from dataclasses import dataclass

from . import checksums

OFFICIAL = "MiniMaxAI/MiniMax-H3-Image"
COMFY_ORG = "Comfy-Org/MiniMax-H3-Image"
# With the encoder's unused shards left out.
OFFICIAL_BYTES = {"encoder": 56_960_000_000, "transformer": 66_290_000_000, "vae": 2_340_000_000}

_NVFP4_ENCODER = "qwen3vl_32b_minimax_h3_nvfp4_awq.safetensors"
_INT8_ENCODER = "qwen3vl_32b_minimax_h3_int8_convrot.safetensors"
_W4A8 = "minimax_h3_image_pruned_w4a8.safetensors"
_INT8 = "minimax_h3_image_pruned_int8_convrot.safetensors"
_BF16 = "minimax_h3_image_pruned_bf16.safetensors"
_VAE = "minimax_h3_image_vae_fp16.safetensors"
COMFY_FILES = {"encoder": (_NVFP4_ENCODER, _INT8_ENCODER), "transformer": (_W4A8, _INT8, _BF16), "vae": (_VAE,)}


@dataclass(frozen=True)
class ModelSet:
    """A name for each loader."""

    encoder: str
    transformer: str
    vae: str
    suits: str

    @property
    def names(self) -> dict[str, str]:
        """By kind."""
        return {"encoder": self.encoder, "transformer": self.transformer, "vae": self.vae}


SETS = {
    "official": ModelSet(OFFICIAL, OFFICIAL, OFFICIAL, "a GB10"),
    "comfy-small": ModelSet(_NVFP4_ENCODER, _W4A8, _VAE, "a card of 12 or 16 GB"),
    "comfy-medium": ModelSet(_NVFP4_ENCODER, _INT8, _VAE, "a card of 24 or 32 GB"),
    "comfy-int8": ModelSet(_INT8_ENCODER, _INT8, _VAE, "a card of 32 GB or more"),
    "comfy-bf16": ModelSet(_INT8_ENCODER, _BF16, _VAE, "a card of 48 GB or more, or a GB10"),
}


def comfy_file(kind: str, name: str) -> str | None:
    """Which of Comfy-Org's files a loader's name means. It may have a subfolder, and another letter case."""
    last = name.replace("\\", "/").rpartition("/")[2].casefold()
    return last if last in COMFY_FILES[kind] else None


def gigabytes(names: Mapping[str, str]) -> int:
    """What those published models, named by kind, take together."""
    sizes = {file.name: file.size for file in checksums.published()}
    total = 0
    for kind, name in names.items():
        file = comfy_file(kind, name)
        total += sizes[file] if file else OFFICIAL_BYTES[kind]
    return round(total / 1e9)

"""The published sets of files that `h3-kiln download` offers."""

from dataclasses import dataclass

OFFICIAL_GB = 126  # without the encoder's unused shards
_ENCODER, _TRANSFORMER = "qwen3vl_32b_minimax_h3_", "minimax_h3_image_pruned_"


@dataclass(frozen=True)
class ComfySet:
    encoder: str
    transformer: str
    gigabytes: int
    suits: str

    @property
    def files(self) -> dict[str, str]:
        """By kind, without the suffix."""
        names = _ENCODER + self.encoder, _TRANSFORMER + self.transformer, "minimax_h3_image_vae_fp16"
        return dict(zip(("encoder", "transformer", "vae"), names, strict=True))


COMFY_SETS = {
    "comfy-small": ComfySet("nvfp4_awq", "w4a8", 29, "a card of 12 or 16 GB"),
    "comfy-medium": ComfySet("nvfp4_awq", "int8_convrot", 38, "a card of 24 or 32 GB"),
    "comfy-int8": ComfySet("int8_convrot", "int8_convrot", 49, "a card of 32 GB or more"),
    "comfy-bf16": ComfySet("int8_convrot", "bf16", 69, "a card of 48 GB or more, or a GB10"),
}

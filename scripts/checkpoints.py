"""Random checkpoints of the real architecture in the Hub's layout, written by stock diffusers and transformers.

The tests, the benchmarks and the miniature's training all start from these.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLMiniMaxH3Image, MiniMaxH3ImageTransformer2DModel, MiniMaxH3Scheduler
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import (
    Qwen2Tokenizer,
    Qwen2VLImageProcessor,
    Qwen3VLConfig,
    Qwen3VLForConditionalGeneration,
    Qwen3VLProcessor,
    Qwen3VLVideoProcessor,
)

SIGMAS = (1.0, 0.9675236940383911, 0.8875485062599182, 0.75, 0.5327739119529724, 0.23200887441635132, 0.0)
MARKERS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
OUTLIER_CHANNEL = 7
ORDINARY_STATE = 1.75  # the size of a channel of the smallest encoder's result
COMPONENTS = {
    "text_encoder": ("transformers", "Qwen3VLForConditionalGeneration", "text_encoder"),
    "tokenizer": ("transformers", "Qwen2TokenizerFast", "tokenizer"),
    "processor": ("transformers", "Qwen3VLProcessor", "processor"),
    "vae": ("diffusers", "AutoencoderKLMiniMaxH3Image", "vae_diffusers"),
    "transformer": ("diffusers", "MiniMaxH3ImageTransformer2DModel", "transformer_diffusers"),
    "scheduler": ("diffusers", "MiniMaxH3Scheduler", "scheduler"),
}
TEXT = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 51,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
}
VISION = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "num_position_embeddings": 64}
TRANSFORMER = {
    "num_attention_heads": 2,
    "attention_head_dim": 64,
    "hidden_size": 64,
    "num_layers": 3,
    "num_refiner_layers": 1,
    "ffn_dim": 128,
    "freq_dim": 32,
    "time_embed_hidden_dim": 64,
    "time_embed_dim": 32,
    "rope_freq_dim": 8,
}
VAE = {
    "block_out_channels": (8, 8, 16, 16, 32, 32),
    "layers_per_block": 1,
    "norm_num_groups": 4,
    "decoder_num_layers": 2,
    "decoder_num_attention_heads": 2,
    "decoder_attention_head_dim": 32,
    "decoder_ffn_mult": 2,
}


@dataclass
class Recipe:
    """What differs from the smallest checkpoint. The dicts override the configs above."""

    seed: int = 0
    text: dict[str, Any] = field(default_factory=dict)
    vision: dict[str, Any] = field(default_factory=dict)
    transformer: dict[str, Any] = field(default_factory=dict)
    vae: dict[str, Any] = field(default_factory=dict)
    pipeline: dict[str, Any] = field(default_factory=dict)
    corpus: Iterable[str] = ("a red circle on a blue background, in Picture 1",)
    shard_size: str = "5GB"
    vision_min_pixels: int = 65536
    real_magnitudes: bool = False  # see `add_outliers`


def make_tokenizer(corpus: Iterable[str]) -> Qwen2Tokenizer:
    """Byte-level BPE, so any text can be written, with one token for each word of the corpus."""
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    bpe.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=500, initial_alphabet=alphabet, show_progress=False))
    learned = json.loads(bpe.to_str())["model"]
    tokenizer = Qwen2Tokenizer(vocab=learned["vocab"], merges=[tuple(pair) for pair in learned["merges"]])
    tokenizer.add_tokens(MARKERS, special_tokens=True)
    return tokenizer


@torch.no_grad()
def enliven(model: torch.nn.Module, gain: float = 1.0) -> None:
    """Make every weight matter: at default initialisation a picture barely reacts to its prompt."""
    for name, weight in model.named_parameters():
        if "embed_tokens" in name or "register_tokens" in name:
            weight.normal_()
        elif weight.ndim > 1:
            branch = name.endswith(("o_proj.weight", "down_proj.weight"))
            weight.normal_(std=weight[0].numel() ** -0.5 * (gain if branch else 1.0))
        elif name.endswith("bias"):
            weight.normal_(std=0.1)
        else:
            weight.normal_(mean=0.5 if "scale" in name else 1.0, std=0.1)


@torch.no_grad()
def add_outliers(parts: "Parts") -> None:
    """The outliers that are reported of the real weights, for a prompt that begins with the word "a".

    Its state in the encoder is about 57 times the other tokens'. In the transformer it is embedded near 100,000, and
    the first block's feed-forward takes its row into the millions. One channel carries that, and no other row has it.
    """
    language = parts.encoder.model.language_model
    language.embed_tokens.weight[:, OUTLIER_CHANNEL] = 0
    for layer in language.layers:
        layer.self_attn.o_proj.weight[OUTLIER_CHANNEL] = 0
        layer.mlp.down_proj.weight[OUTLIER_CHANNEL] = 0
    token = parts.processor.tokenizer.convert_tokens_to_ids("a")
    ordinary_norm = ORDINARY_STATE * language.config.hidden_size**0.5
    language.embed_tokens.weight[token, OUTLIER_CHANNEL] = 57 * ordinary_norm

    model = parts.transformer
    first = model.transformer_blocks[0]
    writers = [model.proj_in, model.context_embedder, first.attn.to_out[0]]
    for block in model.token_refiner.refiner_blocks:
        writers += [block.attn.to_out[0], block.ff.net[2]]
    for layer in writers:
        for tensor in layer.parameters():
            tensor[OUTLIER_CHANNEL] = 0
    model.context_embedder.weight[OUTLIER_CHANNEL, OUTLIER_CHANNEL] = 100_000 / (57 * ordinary_norm)
    first.norm2.weight[OUTLIER_CHANNEL] = 2000


@dataclass
class Parts:
    recipe: Recipe
    processor: Qwen3VLProcessor
    encoder: Qwen3VLForConditionalGeneration
    transformer: MiniMaxH3ImageTransformer2DModel
    vae: AutoencoderKLMiniMaxH3Image

    def set_published_dtypes(self) -> None:
        """bf16, but fp32 for the VAE and the transformer's ends."""
        self.encoder.bfloat16()
        for name, weight in self.transformer.named_parameters():
            if not name.startswith(("proj_in", "time_embedder", "pdd_proj_out")):
                weight.data = weight.data.bfloat16()

    def save(self, folder: Path) -> Path:
        self.set_published_dtypes()
        self.transformer.save_pretrained(folder / "transformer_diffusers", max_shard_size=self.recipe.shard_size)
        self.vae.save_pretrained(folder / "vae_diffusers")
        self.encoder.save_pretrained(folder / "text_encoder", max_shard_size=self.recipe.shard_size)
        return self.save_settings(folder)

    def save_settings(self, folder: Path) -> Path:
        self.processor.tokenizer.save_pretrained(folder / "tokenizer")
        self.processor.tokenizer.save_pretrained(folder / "processor")
        self.processor.image_processor.save_pretrained(folder / "processor")
        self.processor.video_processor.save_pretrained(folder / "processor")
        MiniMaxH3Scheduler(shift_provided_sigmas=False, euler_update_form="velocity").save_pretrained(
            folder / "scheduler"
        )
        index: dict[str, Any] = {
            "_class_name": "MiniMaxH3ImageModularPipeline",
            "_blocks_class_name": "MiniMaxH3ImageBlocks",
            "sample_sigmas": list(SIGMAS),
            **self.recipe.pipeline,
        }
        for name, (library, kind, subfolder) in COMPONENTS.items():
            where = {"pretrained_model_name_or_path": folder.name, "subfolder": subfolder}
            index[name] = [library, kind, {"type_hint": [library, kind], **where, "variant": None, "revision": None}]
        (folder / "modular_model_index.json").write_text(json.dumps(index, indent=2) + "\n")
        return folder


def build(recipe: Recipe, device: str = "cpu") -> Parts:
    """The three models and the processor, with random weights from the recipe's seed."""
    torch.manual_seed(recipe.seed)
    tokenizer = make_tokenizer(recipe.corpus)
    text: dict[str, Any] = {"vocab_size": 512, **TEXT, **recipe.text}
    pairs = text["head_dim"] // 2
    sections = [pairs - 2 * (pairs * 5 // 16), pairs * 5 // 16, pairs * 5 // 16]
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_interleaved": True, "mrope_section": sections}
    start, end, image, video = tokenizer.convert_tokens_to_ids(MARKERS)
    config = Qwen3VLConfig(
        text_config={**text, "rope_parameters": rope},
        vision_config={**VISION, "deepstack_visual_indexes": [0], "out_hidden_size": text["hidden_size"]}
        | recipe.vision,
        vision_start_token_id=start,
        vision_end_token_id=end,
        image_token_id=image,
        video_token_id=video,
        tie_word_embeddings=False,
    )
    patches: dict[str, Any] = {"patch_size": 16, "merge_size": 2, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    size = {"shortest_edge": recipe.vision_min_pixels, "longest_edge": 16777216}
    processor = Qwen3VLProcessor(
        Qwen2VLImageProcessor(size=size, **patches), tokenizer, Qwen3VLVideoProcessor(**patches)
    )
    channels = recipe.vae.get("latent_channels", 24)
    moments = {
        "latents_mean": (torch.randn(channels) / 2).tolist(),
        "latents_std": (torch.rand(channels) + 0.5).tolist(),
    }
    with torch.device(device):
        parts = Parts(
            recipe,
            processor,
            Qwen3VLForConditionalGeneration(config).eval(),
            MiniMaxH3ImageTransformer2DModel(
                **{**TRANSFORMER, "text_dim": text["hidden_size"], "in_channels": channels, **recipe.transformer}
            ),
            AutoencoderKLMiniMaxH3Image(**{**VAE, **moments, **recipe.vae}),
        )
    enliven(parts.encoder, gain=0.2)
    enliven(parts.transformer)
    enliven(parts.vae)
    for block in parts.transformer.transformer_blocks:
        block.attn.norm_q.weight.data *= 3  # sharp attention, so that a few tokens among many still count
    if recipe.real_magnitudes:
        add_outliers(parts)
    return parts

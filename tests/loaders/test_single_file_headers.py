"""The published single files at their real sizes, as sparse files with real headers, and the files we cannot run."""

import json
import re

import comfy_files
import pytest
import torch
from comfy_files import DIT_METADATA, as_text, save
from diffusers import (
    AutoencoderKLMiniMaxH3Image,
    MiniMaxH3ImageTransformer2DModel,
)
from transformers import Qwen3VLConfig, Qwen3VLForConditionalGeneration

from h3_kiln.errors import KilnError
from h3_kiln.loaders.find import Location
from h3_kiln.loaders.open import open_encoder, open_transformer, open_vae


def hole(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.fixture(scope="module")
def real():
    """Tensor lists of the unquantised files. The classes' defaults are the released sizes."""
    text = {"hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 50}
    text |= {"num_attention_heads": 64, "num_key_value_heads": 8}
    config = Qwen3VLConfig(text_config=text, vision_config={"out_hidden_size": 5120})
    with torch.device("meta"):
        dit, vae = MiniMaxH3ImageTransformer2DModel(), AutoencoderKLMiniMaxH3Image()
        encoder = Qwen3VLForConditionalGeneration(config)
    lists = {"transformer": comfy_files.pruned_dit(dit), "encoder": comfy_files.encoder(encoder)}
    lists["whole"] = comfy_files.whole_dit(dit)
    return lists | {"vae": comfy_files.vae(vae), "hub_transformer": dit.state_dict(), "hub_vae": vae.state_dict()}


@pytest.fixture
def opened(tmp_path, comfyui_path, monkeypatch):
    monkeypatch.delenv("COMFYUI_PATH", raising=False)

    def opened(kind, tensors, metadata=None, precision="auto", comfyui=comfyui_path):
        location = Location("file", save(tmp_path / "file.safetensors", tensors, metadata), comfyui)
        if kind == "vae":
            return open_vae(location)
        return {"encoder": open_encoder, "transformer": open_transformer}[kind](location, precision)

    yield opened
    (tmp_path / "file.safetensors").unlink()


def held(handle):
    return handle.component.nbytes


def beside_adaln(tensors):
    """The bytes of a transformer's tensors that are held as they are. AdaLN's become tables, of another size."""
    return sum(tensor.nbytes for name, tensor in tensors.items() if not re.search("adaln|time_embedder", name))


@pytest.mark.parametrize(
    ("kind", "count", "size"),
    [("bf16", 578, 40_234_657_162), ("int8", 978, 20_979_314_802), ("w4a8", 1378, 12_549_794_530)],
)
def test_the_published_transformers_map(real, opened, kind, count, size):
    tensors = comfy_files.quantised_dit(real["transformer"], kind)[0]
    handle = opened("transformer", tensors, DIT_METADATA)
    assert (len(tensors), handle.location.path.stat().st_size) == (count, size)
    c = handle.config
    assert (c.hidden_size, c.num_attention_heads, c.ffn_dim, c.num_layers, c.rope_theta) == (5376, 56, 14336, 50, 1e4)
    assert handle.component.precision == kind and held(handle) == pytest.approx(beside_adaln(tensors), abs=1e5)
    # Three uses of six steps in bf16, and the rank-8 projections with their bias in fp32, for each of the rows.
    assert handle.adaln.nbytes <= (50 * 96768 + 10752) * (3 * 6 * 2 + 9 * 4) + 1e5


def test_the_unpruned_transformer_maps(real, opened):
    handle = opened("transformer", real["whole"], DIT_METADATA)
    assert handle.location.path.stat().st_size == pytest.approx(66.29e9, abs=5e6)
    assert held(handle) == pytest.approx(beside_adaln(real["whole"]), abs=1e5)
    assert handle.adaln.units["tables"].scratch < 0.6e9  # one projection of the 51 at a time


@pytest.mark.parametrize(
    ("kind", "count", "size"),
    [("bf16", 902, 51_506_295_256), ("int8", 1602, 27_141_342_152), ("nvfp4", 2054, 15_687_142_551)],
)
def test_the_published_encoders_map(real, opened, kind, count, size):
    tensors = comfy_files.quantised_encoder(real["encoder"], kind)[0]
    handle = opened("encoder", tensors, precision="bf16" if kind == "bf16" else "auto")
    metadata = size - handle.location.path.stat().st_size  # its text is not known, and the nvfp4 file has none
    assert len(tensors) == count and 0 <= metadata <= (0 if kind == "nvfp4" else 256)
    text = handle.config.text_config
    assert (text.num_attention_heads, text.num_key_value_heads) == (64, 8) and handle.no_vision is None
    assert text.rope_parameters["mrope_section"] == [24, 20, 20] and handle.config.image_token_id == 151655
    assert handle.component.precision == kind and held(handle) == pytest.approx(size, abs=1e6)
    # ComfyUI's tokenizer lacks the seven tokens that MiniMax added.
    assert handle.tokenizer("a<d><|caption_end|>")["input_ids"] == [64, 151669, 151675]


def test_the_published_vae_maps(real, opened):
    handle = opened("vae", real["vae"])
    assert (len(real["vae"]), handle.location.path.stat().st_size) == (416, 1_168_505_312)
    assert (handle.config["decoder_num_attention_heads"], handle.config["block_out_channels"][-1]) == (16, 1024)
    assert (
        handle.config["latents_mean"][0] == 0.858090341091156 and handle.config["latents_std"][-1] == 2.6127843856811523
    )
    saved_by_comfyui = real["vae"] | {"latents_mean": torch.zeros(24), "latents_std": torch.ones(24)}
    assert list(opened("vae", saved_by_comfyui).config["latents_std"]) == [1] * 24


def test_third_parties_variations_are_read(real, opened):
    fp8 = comfy_files.quantised_dit(real["transformer"], "fp8")[0]
    bare = {name: tensor for name, tensor in fp8.items() if "comfy_quant" not in name}
    prefixed = {f"model.diffusion_model.{name}": tensor for name, tensor in bare.items()}
    layers = {name.removesuffix(".weight_scale"): {"format": "float8_e4m3fn"} for name in prefixed if "_scale" in name}
    old = {name.replace("weight_scale", "scale_weight"): t for name, t in bare.items()} | {"scaled_fp8": hole(0)}
    listed = {"_quantization_metadata": json.dumps({"layers": layers})}
    for tensors, metadata in ((fp8 | {"blocks.0.mlp.fc1.input_scale": hole()}, None), (prefixed, listed), (old, None)):
        handle = opened("transformer", tensors, metadata)
        assert handle.component.precision == "fp8" and held(handle) == pytest.approx(beside_adaln(fp8), abs=1e5)
    nvfp4 = comfy_files.quantised_dit(real["transformer"], "nvfp4")[0]
    nvfp4["rope.inv_freq"] = nvfp4["rope.inv_freq"].bfloat16().float()
    handle = opened("transformer", nvfp4, precision="nvfp4")
    assert held(handle) == pytest.approx(beside_adaln(nvfp4), abs=1e5) and handle.config.rope_theta == 1e4


def test_auto_and_contradicting_precisions(real, opened):
    assert opened("encoder", real["encoder"]).component.precision == "nf4"
    published = beside_adaln(comfy_files.quantised_dit(real["transformer"], "int8")[0])
    assert held(opened("transformer", real["transformer"], precision="int8")) == pytest.approx(published, abs=1e5)
    with pytest.raises(KilnError, match="stored in w4a8 and cannot run in bf16. Set precision to auto"):
        opened("transformer", comfy_files.quantised_dit(real["transformer"], "w4a8")[0], precision="bf16")
    with pytest.raises(KilnError, match="stored in int8 and cannot run in nf4"):
        opened("encoder", comfy_files.quantised_encoder(real["encoder"], "int8")[0], precision="nf4")


def without(tensors, pattern):
    return {name: tensor for name, tensor in tensors.items() if not re.search(pattern, name)}


def test_a_file_that_cannot_run_is_named_with_a_remedy(real, opened):
    dit, encoder = real["transformer"], real["encoder"]
    one_head = {"final_layer.video_out.weight": hole(96, 5376), "final_layer.video_out.bias": hole(96)}
    original = real["whole"] | one_head
    for kind, tensors, words in [
        ("transformer", original, "original layout.*pruned"),
        ("transformer", without(original, r"^(?!blocks\.[4-7]\.)"), "one shard .* original layout"),
        ("transformer", {"video_out.weight": hole(6, 96, 5376), "video_out.bias": hole(6, 96)}, "output heads"),
        ("transformer", dit | {"audio_patch_proj.weight": hole(5376, 32)}, "video model, or P-H3-Image.*pruned"),
        ("transformer", real["hub_transformer"], "diffusers' layout.*models/diffusers"),
        ("transformer", {"blocks.0.mlp.fc1.lokr_w1": hole(4, 4)}, "a LoRA"),
        ("transformer", {"blocks.0.mlp.fc1.lora_A.weight": hole(4, 4)}, "a LoRA. Put it in models/loras"),
        ("transformer", real["vae"], "in the VAE loader"),
        ("transformer", {"double_blocks.0.img_attn.qkv.weight": hole(4, 4)}, "is not MiniMax-H3-Image's transformer"),
        ("encoder", dit, "in the transformer loader"),
        ("encoder", without(encoder, r"layers\.(3[6-9]|4\d)\."), "36 layers, such as P-H3-Image's.*qwen3vl_32b"),
        ("encoder", without(encoder, r"^(?!model\.layers\.[4-8]\.)"), "one shard of a text encoder"),
        ("vae", real["vae"] | {"post_quant_conv.weight": hole(24, 24, 1, 1, 1)}, "video model's VAE.*image_vae_fp16"),
        ("vae", real["hub_vae"], "diffusers' layout"),
        ("vae", {}, "is not MiniMax-H3-Image's VAE"),
    ]:
        with pytest.raises(KilnError, match=f"file.safetensors .*{words}"):
            opened(kind, tensors)


def test_nothing_may_be_missing_left_over_or_misshapen(real, opened):
    dit, layer = comfy_files.quantised_dit(real["transformer"], "int8")[0], "blocks.7.mlp.fc1"
    for kind, tensors, words in [
        ("transformer", without(dit, r"^blocks\.20\.norm2"), "lacks .*blocks.20.norm2"),
        ("transformer", without(dit, r"^blocks\.20\."), r"lacks .*blocks\.20\."),
        ("transformer", without(dit, f"{layer}.weight_scale"), f"{layer}: .*has no weight_scale"),
        ("transformer", without(dit, f"{layer}.comfy_quant"), f"{layer}.weight is stored as int8, with no known"),
        ("transformer", dit | {f"{layer}.bias": hole(28672)}, f"unknown .*{layer}.bias"),
        ("transformer", dit | {f"{layer}.weight": hole(28672, 256, dtype=torch.int8)}, r"is \[28672, 256\], not"),
        ("transformer", dit | {f"{layer}.comfy_quant": as_text({"format": "mxfp4"})}, "'mxfp4' is not supported"),
        ("transformer", dit | {f"{layer}.comfy_quant": as_text(7)}, "does not say how it is quantised"),
        ("transformer", dit | {f"{layer}.comfy_quant": hole(2**33, dtype=torch.uint8)}, "not a short text"),
        ("transformer", dit | {"rope.inv_freq": torch.zeros(16)}, "rotary frequencies"),
        ("transformer", dit | {"final_layer.video_out.weight": hole(96, 5376)}, "heads for 1 steps"),
        ("transformer", dit | {"final_layer.video_out.weight": hole(768, 5376)}, "heads for 8 steps"),
        ("encoder", without(real["encoder"], r"layers\.31\.mlp\.up"), "lacks .*layers.31.mlp.up"),
        ("vae", without(real["vae"], r"blocks\.3\.attn\.to_qkv\.bias"), "lacks .*blocks.3.attn.to_k.bias"),
        ("vae", real["vae"] | {"decoder.extra": hole(1)}, "unknown .*decoder.extra"),
    ]:
        with pytest.raises(KilnError, match=f"file.safetensors.*{words}"):
            opened(kind, tensors)


def test_an_encoder_says_what_it_lacks(real, opened):
    assert "no vision tower" in opened("encoder", without(real["encoder"], "^visual")).no_vision
    assert "another vision tower" in opened("encoder", without(real["encoder"], r"visual\.blocks\.26\.")).no_vision
    with pytest.raises(KilnError, match="h3-kiln download tokenizer"):
        opened("encoder", real["encoder"], comfyui=None)

"""GGUF, all-in-one, raw fp8, int8 VAE and nf4 files, each against its own decoded twin."""

import json
import re
import shutil

import comfy_files
import gguf_files
import numpy as np
import pytest
import torch
from api_tools import noise
from comfy_files import DIT_METADATA, FP8, save, swapped
from oracle import distance
from running import CPU, PROMPT, SMALL, at, encode, generate, graph
from safetensors.torch import load_file
from single_files import streaming
from transformers import BitsAndBytesConfig, Qwen3VLForConditionalGeneration

from h3_kiln import Kiln
from h3_kiln.engine.pictures.references import Picture
from h3_kiln.errors import KilnError
from h3_kiln.loaders.lora.adapter import with_lora
from h3_kiln.loaders.open import open_encoder, open_transformer, open_vae
from h3_kiln.pipeline.request import Request

ROUNDING = 0.006
LINEAR = re.compile(r"blocks\.\d+\.(attn\.\w+_proj|mlp\.fc\d)\.weight")


def without_hints(files):
    return {name: tensor for name, tensor in files.dit.items() if "comfy" not in name}


def embeddings(path, encoder="auto", images=()):
    return encode(path, encoder=encoder, images=images).segments[0].embeddings


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K", "IQ2_XS", "IQ3_S"])
def test_a_gguf_transformer_stays_packed_and_gives_its_twins_latent(files, tmp_path, kind):
    def kind_of(name):
        if name in ("video_patch_proj.weight", "condition_proj.weight"):
            return "Q8_0"
        return kind if LINEAR.search(name) else None

    reshaped = ["blocks.0.mlp.fc2.weight", "video_patch_proj.weight"]
    decoded = gguf_files.write(path := tmp_path / "dit.gguf", without_hints(files), kind_of, reshaped=reshaped)
    twin = files.make(save(tmp_path / "twin", decoded))
    for kernels in ("reference", "fast"):
        ours = files.make(path, kernels=kernels)
        assert distance(ours.latents, twin.latents) < ROUNDING
    sizes = [result.job.transformer.component.units["block.1"].nbytes for result in (ours, twin)]
    assert sizes[0] < 0.55 * sizes[1] and ours.job.transformer.component.precision == "gguf"
    wrong = {name: swapped(tensor) if "fc1" in name else tensor for name, tensor in decoded.items()}
    assert distance(ours.latents, files.make(save(tmp_path / "wrong", wrong)).latents) > 2 * ROUNDING


def test_a_gguf_transformer_takes_a_dora_and_streams(files, tmp_path, monkeypatch):
    decoded = gguf_files.write(
        path := tmp_path / "dit.gguf", without_hints(files), lambda name: LINEAR.search(name) and "Q8_0"
    )
    random, layer = torch.Generator().manual_seed(0), "blocks.0.mlp.fc2"
    tensors = {f"{layer}.lora_A.weight": (4, 512), f"{layer}.lora_B.weight": (256, 4), f"{layer}.magnitude": (256,)}
    dora = at(
        save(tmp_path / "dora", {name: 3 * torch.randn(shape, generator=random) for name, shape in tensors.items()})
    )

    def latent(model):
        handle = with_lora(open_transformer(at(model)), dora, 1)
        return generate(handle, open_vae(at(files.folder)), files.conditioning, Request(**SMALL), CPU).latents

    ours = latent(path)
    assert (
        distance(ours, latent(save(tmp_path / "twin", decoded))) < ROUNDING < distance(ours, files.make(path).latents)
    )
    with streaming(monkeypatch):
        assert torch.equal(latent(path), ours)


def encoder_kind(name):
    if re.search(r"^(model|blk).*down|embed_tok|token_embd", name):
        return "Q6_K"
    return "Q8_0" if re.search(r"^model.*_proj\.|^blk.*(attn_(.|output)\.|ffn_(up|gate))", name) else None


def test_a_gguf_encoder_with_its_tower_inside_beside_it_or_missing(files, tmp_path):
    shutil.copytree(files.folder / "tokenizer", tmp_path / "minimax_h3_tokenizer")
    decoded = gguf_files.write(path := files.root / "encoder.gguf", files.encoder, encoder_kind)
    twin, small = save(tmp_path / "twin.safetensors", decoded), [Picture(noise(), short_edge=64)]
    expected = embeddings(path, images=small)
    assert distance(expected, embeddings(twin, "bf16", small)) < 0.03
    assert distance(embeddings(path), embeddings(files.folder, "bf16")) > 0.1

    llama = tmp_path / "Qwen3-VL-32B-Instruct-UD-Q4_K_XL.gguf"
    language = gguf_files.llama_language(files.encoder)
    gguf_files.write(llama, language, encoder_kind, "qwen3vl", describe=lambda file: file.add_rope_freq_base(5e6))
    assert torch.equal(embeddings(llama), embeddings(path))
    with pytest.raises(KilnError, match="XL.gguf has no vision tower. .*its mmproj file beside it"):
        embeddings(llama, images=small)

    # Qwen3.5's tower has the same blocks, and no deepstack.
    tower = gguf_files.llama_tower(files.encoder)
    gguf_files.write(tmp_path / "mmproj-PE.gguf", {name: t for name, t in tower.items() if "deepstack" not in name})
    assert "mmproj-PE.gguf is another model's" in open_encoder(at(llama)).no_vision
    gguf_files.write(own := tmp_path / "mmproj-BF16.gguf", tower, architecture="clip")
    gguf_files.write(tmp_path / "mmproj-Q8_0.gguf", tower, lambda name: "Q8_0" if "qkv.weight" in name else None)
    assert torch.equal(embeddings(llama, images=small), expected)
    with pytest.raises(KilnError, match="mmproj, a vision tower alone. Leave it beside"):
        open_encoder(at(own))

    other = {"v.patch_embd.weight": tower["v.patch_embd.weight"].flip(0)}
    gguf_files.write(tmp_path / "Qwen3-VL-32B-Thinking.mmproj-f16.gguf", tower | other)
    assert "could each be its own" in open_encoder(at(llama)).no_vision
    own = own.rename(tmp_path / "mmproj-Qwen3VL-32B-Instruct-F16.gguf")
    assert open_encoder(at(llama)).component.files[-1].path == own
    thinking = llama.rename(tmp_path / "Qwen3-VL-32B-Thinking.i1-IQ3_XXS.gguf")
    assert distance(embeddings(thinking, images=small), expected) > 0.1


def test_a_gguf_that_cannot_be_used_says_why(files, tmp_path):
    gguf_files.write(path := tmp_path / "dit.gguf", without_hints(files), lambda name: LINEAR.search(name) and "TQ2_0")
    with pytest.raises(KilnError, match="stores blocks.0.* as TQ2_0. H3 Kiln decodes .*Q4_K"):
        open_transformer(at(path))
    gguf_files.write(path, without_hints(files), describe=lambda file: file.add_uint16("split.count", 2))
    with pytest.raises(KilnError, match="one part of a split GGUF. Join"):
        open_transformer(at(path))
    language = gguf_files.llama_language(files.encoder)
    gguf_files.write(path, language, architecture="qwen3", describe=lambda file: file.add_rope_freq_base(1e6))
    with pytest.raises(KilnError, match=r"another language model \(qwen3\)"):
        open_encoder(at(path))


def test_an_all_in_one_file_serves_all_three_loaders_and_gguf_is_listed(served, files):
    dit, encoder = files.dit_as("int8")[0], files.encoder_as("int8")[0]
    parts = {"model.diffusion_model.": dit, "text_encoders.qwen3vl_32b.transformer.": encoder, "vae.": files.vae}
    tensors = {prefix + name: tensor for prefix, path in parts.items() for name, tensor in load_file(path).items()}
    bundle = save(served.base / "models/checkpoints/all/a:b 猫.safetensors", tensors, DIT_METADATA)
    shutil.copytree(files.folder / "tokenizer", bundle.parent / "minimax_h3_tokenizer")
    expected = files.make(dit, vae=files.vae, conditioning=encode(encoder, encoder="auto")).images[0].tobytes()
    assert served.run(graph("all/a:b 猫.safetensors", kernels="reference")).images[0].tobytes() == expected
    with Kiln(bundle) as kiln:
        assert kiln.generate(PROMPT, seed=0, kernels="reference", **SMALL)[0].tobytes() == expected

    (folder := served.base / "models/diffusion_models").mkdir(exist_ok=True)
    gguf_files.write(folder / "h3.gguf", without_hints(files), lambda name: LINEAR.search(name) and "Q8_0")
    assert "h3.gguf" in str(served.get("/object_info/H3KilnTransformerLoader"))
    nodes = graph("all/a:b 猫.safetensors")
    nodes["transformer"]["inputs"]["model"] = "h3.gguf"
    assert "Transformer gguf" in served.run(nodes).text


def test_raw_fp8_runs_with_a_scale_of_one_and_lost_scales_are_noticed(files, tmp_path):
    raw = {name: t.to(FP8) if name.endswith(".weight") and "blocks" in name else t for name, t in files.dit.items()}
    twin = files.make(save(tmp_path / "twin", {name: t.to(files.dit[name].dtype) for name, t in raw.items()}))
    ours = files.make(save(tmp_path / "raw", raw), kernels="fast")
    assert distance(ours.latents, twin.latents) < ROUNDING and ours.job.transformer.component.precision == "fp8"
    stored = load_file(files.dit_as("fp8")[0])
    unmarked = {name: tensor for name, tensor in stored.items() if "comfy_quant" not in name}
    assert torch.equal(
        files.make(save(tmp_path / "unmarked", unmarked)).latents, files.make(files.dit_as("fp8")[0]).latents
    )
    with pytest.raises(KilnError, match="has lost their scales"):
        open_transformer(
            at(save(tmp_path / "lost", {name: t for name, t in unmarked.items() if "weight_scale" not in name}))
        )


def test_an_int8_vae_gives_its_twins_pixels(files, tmp_path):
    stored, decoded = comfy_files.quantised(load_file(files.vae), "rows", r"decoder\..*(to_qkv|to_out|w1)\.weight")
    stored, rotated = comfy_files.quantised(stored, "int8", r"decoder\..*w2\.weight")
    decoded |= {name: tensor for name, tensor in rotated.items() if name.endswith("w2.weight")}
    ours, twin = (
        files.make(vae=save(tmp_path / name, t)).pixels.numpy().astype(int)
        for name, t in (("int8", stored), ("twin", decoded))
    )
    assert np.abs(ours - twin).mean() < 0.5
    wrong = {name: swapped(tensor) if name.endswith("w1.weight_scale") else tensor for name, tensor in stored.items()}
    assert (
        np.abs(files.make(vae=save(tmp_path / "wrong", wrong)).pixels.numpy() - twin).mean()
        > np.abs(ours - twin).mean()
    )


@pytest.mark.parametrize("double", [False, True])
def test_an_encoder_that_bitsandbytes_quantised_loads_as_a_folder_and_as_a_file(files, tmp_path, double):
    options = {
        "bnb_4bit_use_double_quant": double,
        "llm_int8_skip_modules": ["lm_head", *["model.visual"] * (not double)],
    }
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16, **options
    )
    folder = shutil.copytree(files.folder, tmp_path / "nf4", ignore=shutil.ignore_patterns("text_encoder"))
    Qwen3VLForConditionalGeneration.from_pretrained(
        files.folder / "text_encoder", dtype=torch.bfloat16, quantization_config=config, device_map="cpu"
    ).save_pretrained(folder / "text_encoder")
    ours, own = embeddings(folder), embeddings(files.folder, "nf4")
    assert distance(ours, own) < 0.05 if double else torch.equal(ours, own)

    shutil.copytree(folder / "tokenizer", tmp_path / "minimax_h3_tokenizer")
    single, small = (
        shutil.copy(folder / "text_encoder/model.safetensors", tmp_path / "one.safetensors"),
        [Picture(noise(), short_edge=64)],
    )
    assert torch.equal(embeddings(single), ours) and open_encoder(at(single)).component.precision == "nf4"
    assert distance(embeddings(single, images=small), embeddings(files.encoder_as("bf16")[0], "nf4", small)) < (
        0.5 if double else 1e-6
    )
    for path in (folder, single):
        with pytest.raises(KilnError, match="stored in nf4 and cannot run in bf16"):
            open_encoder(at(path), "bf16")


@pytest.mark.parametrize(("kind", "bits"), [("F8_E8M0", 8), ("F4", 4), ("F6_E2M3", 6), ("U16", 16), ("C64", 64)])
def test_a_valid_type_is_named_and_never_called_damaged(files, tmp_path, kind, bits):
    name = "blocks.0.attn.q_norm.weight"
    data = save(
        path := tmp_path / "dit", files.dit | {name: torch.zeros(64 * bits // 8, dtype=torch.uint8)}
    ).read_bytes()
    length = int.from_bytes(data[:8], "little")
    header = json.loads(data[8 : 8 + length])
    header[name] |= {"dtype": kind, "shape": [64]}
    path.write_bytes(len(text := json.dumps(header).encode()).to_bytes(8, "little") + text + data[8 + length :])
    with pytest.raises(KilnError, match="q_norm.weight.* as .*Use .*bf16") as caught:
        open_transformer(at(path))
    assert not re.search("damaged|incomplete|again", str(caught.value))

"""A small model written in each of Comfy-Org's formats, against stock diffusers and ComfyUI core."""

import copy
import dataclasses
import json
import shutil
import subprocess
import sys
from pathlib import Path

import comfy_files
import gguf_files
import numpy as np
import oracle
import pytest
import torch
from comfy_files import by_head, save, swapped
from diffusers.loaders.single_file_utils import convert_minimax_h3_transformer_checkpoint_to_diffusers as convert
from diffusers.models.transformers.transformer_minimax_h3_image import MiniMaxH3ImageRotaryPosEmbed
from oracle import distance
from PIL import Image
from running import CPU, PROMPT, SMALL, at, encode, generate, graph, node
from safetensors.torch import load_file, save_file
from single_files import streaming
from skimage import data

from h3_kiln.engine.blocks.stock_block import StockBlocks
from h3_kiln.engine.layout import Layout
from h3_kiln.engine.pictures.references import EdgeLimits, Picture
from h3_kiln.engine.progress import Progress
from h3_kiln.engine.weights import Tables
from h3_kiln.errors import KilnError
from h3_kiln.loaders.comfyui import model_folders
from h3_kiln.loaders.open import open_encoder, open_transformer, open_vae
from h3_kiln.loaders.single_file.parts import installed
from h3_kiln.pipeline.encoding import Encoding
from h3_kiln.pipeline.executor import LocalExecutor
from h3_kiln.pipeline.request import Request
from h3_kiln.pipeline.vae_stages import encode_picture

# Bounds on the latent's distance from the unquantised model's, about twice what each format gives here.
DITS = {"bf16": 0.005, "int8": 0.007, "fp8": 0.012, "nvfp4": 0.035, "w4a8": 0.027}
DITS |= {"w3a8": 0.06, "w5a8": 0.018, "w6a8": 0.011, "w4a4": 0.055, "mxfp8": 0.013}
ENCODERS = {"int8": 0.006, "nvfp4": 0.03}


@pytest.mark.parametrize("kind", DITS)
def test_each_transformer_gives_the_latent_of_its_diffusers_form(files, kind):
    path, decoded = files.dit_as(kind)
    # diffusers' converter knows the blocks, but neither the pruned projections nor the stacked heads.
    known = {
        name: t for name, t in decoded.items() if not any(word in name for word in ("adaln", "video_out", "comfy"))
    }
    expected = files.stock_with("transformer", convert(known, files.stock.transformer.config))
    reference, fast = files.make(path), files.make(path, kernels="fast")
    assert reference.job.transformer.component.precision == kind
    assert distance(reference.latents, expected) < DITS["bf16"]
    assert max(distance(result.latents, files.latent) for result in (reference, fast)) < DITS[kind]


@pytest.mark.parametrize(("kind", "bits"), [("w3a8", 3), ("w5a8", 5), ("w6a8", 6), ("w4a4", 4), ("mxfp8", 8)])
def test_a_low_bit_file_stays_packed_and_streams_and_a_wrong_scale_shows(files, tmp_path, monkeypatch, kind, bits):
    path, _ = files.dit_as(kind)
    whole = files.make(path).latents
    held, plain = (open_transformer(at(each)).component.units["block.1"].nbytes for each in (path, files.folder))
    assert bits < 16 * held / plain < bits + 0.7

    def spoiled(name, tensor):
        if not name.endswith(("fc2.weight_s_channel", "fc2.weight_scale")):
            return tensor
        return tensor * 4 if tensor.dtype == torch.float32 else tensor.view(torch.uint8) + 2

    wrong = save(tmp_path / "wrong", {name: spoiled(name, tensor) for name, tensor in load_file(path).items()})
    assert distance(files.make(wrong).latents, whole) > 3 * DITS["bf16"]
    with streaming(monkeypatch):
        assert torch.equal(files.make(path).latents, whole)


def tables_of(path):
    return open_transformer(at(path)).adaln.units["tables"].read(CPU, lambda: None)


def test_an_unpruned_file_has_the_folders_tables_bit_for_bit(files, tmp_path):
    path = save(tmp_path / "whole", files.whole_dit, comfy_files.DIT_METADATA)
    ours, folder = tables_of(path), tables_of(files.folder)
    assert all(torch.equal(ours[name], table) for name, table in folder.items())
    assert not torch.equal(tables_of(files.dit_as("bf16")[0])["blocks"], folder["blocks"])
    assert distance(files.make(path).latents, files.latent) < 0.0015  # only its heads are rounded
    wrong = {name: swapped(tensor) if "adaln" in name else tensor for name, tensor in files.whole_dit.items()}
    assert distance(files.make(save(tmp_path / "wrong", wrong)).latents, files.latent) > 3 * DITS["bf16"]


def test_an_unpruned_int8_file_gives_its_twins_tables_and_latent(files, tmp_path):
    stored, decoded = comfy_files.quantised_dit(files.whole_dit, "int8")
    stored, projections = comfy_files.quantised(stored, "int8", r".*adaln_proj\.linear\.weight", group=16)
    decoded |= {name: tensor for name, tensor in projections.items() if "adaln" in name}
    path, twin = save(tmp_path / "int8", stored), save(tmp_path / "twin", decoded)
    assert distance(tables_of(path)["blocks"], tables_of(twin)["blocks"]) < 0.001
    result = files.make(path)
    assert result.job.transformer.component.precision == "int8"
    assert distance(result.latents, files.make(twin).latents) < DITS["bf16"]


def test_what_pruning_left_in_a_file_changes_nothing(files, tmp_path):
    left = {"adaln_basis": torch.randn(8, 32), "adaln_mean": torch.randn(32)}
    plain = files.make(files.dit_as("bf16")[0]).latents
    assert torch.equal(files.make(save(tmp_path / "left", files.dit | left)).latents, plain)
    tensors = {name: tensor for name, tensor in (files.dit | left).items() if "comfy" not in name}
    gguf_files.write(tmp_path / "left.gguf", tensors, lambda name: "Q8_0" if name == "adaln_basis" else None)
    assert torch.equal(files.make(tmp_path / "left.gguf").latents, plain)


@pytest.mark.parametrize("precision", ["int8", "fp8", "nvfp4"])
def test_a_bf16_file_is_quantised_as_the_folder_is(files, precision):
    ours, folder = files.make(files.dit_as("bf16")[0], precision), files.make(precision=precision)
    assert distance(ours.latents, folder.latents) < DITS["bf16"]
    assert not torch.equal(ours.latents, files.make(files.dit_as("bf16")[0]).latents)


def absolute(heads):
    first, *offsets = heads.chunk(6)
    return torch.cat([first, *(first + offset for offset in offsets)])


@pytest.mark.parametrize(
    ("word", "mistake"),
    [
        ("qkv_proj", lambda weight: by_head(*weight.chunk(3), 64)),
        ("fc1", swapped),
        ("video_out", absolute),
        ("adaln_t_table", lambda table: table.flip(0)),
        ("inv_freq", lambda frequencies: frequencies**2),
    ],
)
def test_a_wrong_layout_would_be_noticed(files, tmp_path, word, mistake):
    wrong = {name: mistake(tensor) if word in name else tensor for name, tensor in files.dit.items()}
    assert distance(files.make(save(tmp_path / "dit", wrong)).latents, files.latent) > 3 * DITS["bf16"]


@pytest.mark.parametrize("sigmas", [[1.0, 0.9, 0.7, 0.5, 0.3, 0.1, 0.0], [1.0, 12 / 13, 0.0]])
def test_the_files_own_sigmas_count(files, tmp_path, sigmas):
    path = save(tmp_path / "dit", files.dit, {"config": json.dumps({"transformer": {"pdd_sigmas": sigmas}})})
    stock = copy.copy(files.stock)
    stock.register_to_config(sample_sigmas=sigmas)
    expected = oracle.run(stock, PROMPT)[1]
    assert distance(files.make(path).latents, expected) < DITS["bf16"] < distance(files.latent, expected)


def saved_by_comfyui(lora, saved="lora"):
    """The metadata of a model that ComfyUI's ModelSave wrote."""
    nodes = {
        "model": node("UNETLoader", unet_name="minimax_h3_image_pruned_bf16.safetensors"),
        "lora": node("LoraLoaderModelOnly", model=["model", 0], lora_name=lora, strength_model=1.0),
        "save": node("ModelSave", model=[saved, 0]),
    }
    return {"prompt": json.dumps(nodes)}


@pytest.mark.parametrize(
    ("name", "metadata", "merged"),
    [
        ("minimax_h3_image_pdmd_2step_bf16", {}, "pdmd_video"),
        ("MiniMax-H3-Image-pdmd-merged-int8_convrot", {}, "pdmd_video"),
        ("mine", saved_by_comfyui("fast/minimax_h3_pdmd_2nfe_comfyui.safetensors"), "pdmd_video"),
        ("mine", {"modelspec.merged_from": "linoyts/MiniMax-H3-Image-pDMD-2steps"}, "pdmd_image"),
        ("h3_turbo_3step", {}, "unknown"),
        ("mine", saved_by_comfyui("minimax_h3_pdmd_2nfe_comfyui.safetensors", saved="model"), None),
        ("mine", saved_by_comfyui("watercolour.safetensors"), None),
        ("minimax_h3_image_pdd_6step", {"prompt": "a cat"}, None),
    ],
)
def test_a_merged_few_step_lora_is_known_by_the_metadata_or_the_published_name(files, tmp_path, name, metadata, merged):
    assert open_transformer(at(save(tmp_path / f"{name}.safetensors", files.dit, metadata))).few_step == merged


def test_the_published_merge_runs_its_own_schedule_and_says_so(files, tmp_path):
    merged = files.make(save(tmp_path / "minimax_h3_image_pdmd_2step_bf16.safetensors", files.dit))
    models = open_transformer(at(files.dit_as("bf16")[0])), open_vae(at(files.folder))
    asked = Request(**SMALL, kernels="reference", steps=2, spacing="pdmd_video")
    assert torch.equal(merged.latents, generate(*models, files.conditioning, asked).latents)
    assert any("its own 2 steps" in note for note in merged.warnings)


def test_the_bf16_encoder_is_the_folders_bit_for_bit(files):
    paths, picture = (files.encoder_as("bf16")[0], files.folder), Picture(Image.fromarray(data.astronaut()[:200, :160]))
    handles = [dataclasses.replace(open_encoder(at(path), "bf16"), limits=EdgeLimits(64, 64, 64, 64)) for path in paths]
    ours, folder = (
        LocalExecutor(CPU).encode(Encoding(handle, PROMPT, [picture], False), Progress()) for handle in handles
    )
    assert torch.equal(ours.segments[0].embeddings, folder.segments[0].embeddings)
    ours, folder = (open_encoder(at(path)).component.units["layer.49"].read(CPU, lambda: None) for path in paths)
    assert "mlp.up_proj.absmax" in ours and all(torch.equal(ours[name], tensor) for name, tensor in folder.items())


@pytest.mark.parametrize("kind", ENCODERS)
def test_each_quantised_encoder_gives_the_latent_of_its_diffusers_form(files, kind):
    path, decoded = files.encoder_as(kind)
    language = {"model.language_" + name: t for name, t in decoded.items() if name.startswith("model.")}
    ours = files.make(conditioning=encode(path, encoder="auto")).latents
    assert distance(ours, files.stock_with("text_encoder", language)) < DITS["bf16"]
    assert 0 < distance(ours, files.latent) < ENCODERS[kind]
    assert open_encoder(at(path)).component.precision == kind


def test_a_vae_or_transformer_loads_from_a_folder_of_its_own(files, tmp_path):
    shutil.copytree(files.folder / "vae_diffusers", tmp_path / "diffusers/ostris/vae")
    shutil.copytree(files.folder / "vae_diffusers", tmp_path / "vae/tuned")
    shutil.copytree(files.folder / "transformer_diffusers", tmp_path / "diffusers/tuned")
    shutil.copytree(files.folder / "text_encoder", tmp_path / "diffusers/qwen")
    folders, file = model_folders(tmp_path), "tuned/diffusion_pytorch_model.safetensors"
    assert folders.names("vae")[1:-1] == installed(folders, "vae") == ["ostris/vae", file]
    assert folders.names("transformer")[1:-1] == ["tuned"]
    dit = folders.find("transformer", "tuned").path
    for vae in (*(folders.find("vae", name).path for name in ("ostris/vae", file)), files.folder / "vae_diffusers"):
        assert np.array_equal(files.make(dit, vae=vae).pixels[0].numpy(), files.pixels)

    with pytest.raises(KilnError, match="describes MiniMax-H3-Image's VAE alone"):
        open_transformer(at(tmp_path / "vae/tuned"))
    with pytest.raises(KilnError, match="Qwen3-VL encoder alone.*as text_encoder/ beside"):
        open_encoder(folders.find("encoder", "qwen"))
    (tmp_path / "vae/tuned/config.json").unlink()
    with pytest.raises(KilnError, match="without its config.*config.json beside it"):
        open_vae(folders.find("vae", file))


def test_the_vae_gives_the_folders_pixels_and_moments(files, tmp_path):
    def error(path):
        return np.abs(files.make(vae=path).pixels[0].numpy().astype(int) - files.pixels).mean()

    assert error(files.vae) < 1
    photo = torch.from_numpy(data.astronaut()[:64, :96].copy())
    ours, folder = (
        encode_picture(open_vae(at(path)), photo, False, CPU, Progress()).sample(torch.Generator().manual_seed(0), CPU)
        for path in (files.vae, files.folder)
    )
    assert distance(ours, folder) < 0.01

    def stacked(weight):
        return weight.unflatten(0, (-1, 3, 64)).transpose(0, 1).flatten(0, 2)

    for word, mistake in (("to_qkv", stacked), ("w1", swapped)):
        wrong = {name: mistake(tensor) if word in name else tensor for name, tensor in load_file(files.vae).items()}
        assert error(save(tmp_path / word, wrong)) > 3


@torch.inference_mode()
def test_comfyui_core_reads_the_same_files_the_same_way(files, comfyui_path):
    kinds, random = ("bf16", "int8", "fp8", "nvfp4", "w4a4", "mxfp8"), torch.Generator().manual_seed(0)
    handles = {kind: open_transformer(at(files.dit_as(kind)[0])) for kind in kinds}
    config, step = handles["bf16"].config, 3  # its time is 0.25, on the table's grid
    positions = torch.rand(40, 3, generator=random) * 32
    cos, sin = MiniMaxH3ImageRotaryPosEmbed(config.rope_freq_dim, config.rope_theta)(positions)
    inputs = {
        "sizes": torch.tensor([256, 4, 64, 512]),
        "tokens": torch.randn(40, 256, generator=random).bfloat16().float(),
        "patches": torch.randn(1, 20, 128, generator=random),
        "angles": torch.atan2(sin, cos),
        "time": files.dit["adaln_t_table"][256:257].clone(),
    }
    save_file(inputs, files.root / "inputs.safetensors")
    subprocess.run(
        [sys.executable, Path(__file__).parents[1] / "support/core_reader.py", comfyui_path, files.root], check=True
    )
    core = load_file(files.root / "outputs.safetensors")

    def unit(handle, name):
        found = handle.component.units[name]
        return found.assemble(found.read(CPU, lambda: None))

    blocks = StockBlocks(config, Layout(cos, sin, torch.zeros(40, dtype=torch.long), ((0, 40, 0),), 0, 0))
    for kind, handle in handles.items():
        modulation = Tables(**handle.adaln.units["tables"].read(CPU, lambda: None)).blocks[1, step, 0]
        ours = blocks(inputs["tokens"].bfloat16(), unit(handle, "block.1"), modulation, False)
        assert distance(ours, core[kind]) < 0.005
    assert distance(core["nvfp4"], core["bf16"]) > 0.01
    block, prefix = copy.deepcopy(files.stock.vae.decoder.transformer_blocks[0]), "decoder.transformer_blocks.0."
    decoder = unit(open_vae(at(files.vae)), "decoder")
    block.load_state_dict({name.removeprefix(prefix): t for name, t in decoder.items() if name.startswith(prefix)})
    assert distance(block.float()(inputs["patches"]), core["vae"]) < 0.01


def test_sources_mix_through_comfyui(served, files):
    dit, encoder = files.dit_as("w4a8")[0], files.encoder_as("nvfp4")[0]
    links = {"diffusion_models/h3/dit.safetensors": dit, "text_encoders/h3/encoder.safetensors": encoder}
    links |= {"vae/h3/vae.safetensors": files.vae, "diffusers/released_like": files.folder}
    links |= {"diffusers/vae_alone": shutil.copytree(files.folder / "vae_diffusers", files.root / "vae_alone")}
    links |= {
        "text_encoders/h3/minimax_h3_tokenizer": files.folder / "tokenizer",
        "text_encoders/bare.safetensors": encoder,
    }
    for name, target in links.items():
        (link := served.base / "models" / name).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(target)

    def run(precision="auto", **models):
        stored = "auto" if "encoder" in models else "bf16"
        nodes = graph("released_like", encoder=stored, precision=precision, kernels="reference")
        for loader, model in models.items():
            nodes[loader]["inputs"]["model"] = model
        return served.run(nodes)

    result = run(transformer="h3/dit.safetensors", encoder="h3/encoder.safetensors", vae="h3/vae.safetensors")
    assert result.error is None and "Transformer w4a8, encoder nvfp4" in result.text
    here = files.make(dit, vae=files.vae, conditioning=encode(encoder, encoder="auto"))
    assert result.images[0].tobytes() == here.images[0].tobytes()
    here = files.make(dit)
    assert "vae_alone" in str(served.get("/object_info/H3KilnVAELoader"))
    assert run(transformer="h3/dit.safetensors", vae="vae_alone").images[0].tobytes() == here.images[0].tobytes()
    assert "stored in w4a8" in run("bf16", transformer="h3/dit.safetensors").error
    # With no tokenizer beside it, ComfyUI's is found, and is too large for this small encoder.
    assert "qwen25_tokenizer has 151676 tokens" in run(encoder="bare.safetensors").error


def test_a_pruned_file_serves_any_sigma_unless_it_is_valid_on_the_grid_alone(files, tmp_path):
    def latent(path, **asked):
        return generate(
            open_transformer(at(path)), open_vae(at(files.folder)), files.conditioning, Request(**SMALL, **asked)
        ).latents

    assert distance(latent(files.dit_as("bf16")[0], steps=9), latent(files.folder, steps=9)) < 2 * DITS["bf16"]
    times = torch.tensor([1 - sigma for sigma in comfy_files.SIGMAS[:-1]] + [0.999, 2])
    nearest = (torch.linspace(0, 1, 1025)[:, None] - times).abs().argmin(1)
    path = save(tmp_path / "exact", files.dit | {"adaln_t_table": torch.eye(8)[nearest]})
    assert latent(path, steps=4).isfinite().all()
    with pytest.raises(KilnError, match="exact holds AdaLN values for its own sigmas only.*0.116"):
        latent(path, steps=7)

"""Each fault is named with its remedy before any weight is read, and the next run works."""

import json
import os
import shutil
import unicodedata

import pytest
import torch
from comfy_host import Comfy
from PIL import Image
from running import at, encode, graph, make, node
from safetensors.torch import load_file, save_file

from h3_kiln.errors import KilnError, NotFiniteError
from h3_kiln.loaders.find import OFFICIAL, ModelFolders
from h3_kiln.loaders.open import open_encoder, open_transformer, open_vae
from h3_kiln.pipeline.encoding import Encoding
from h3_kiln.pipeline.job import Job
from h3_kiln.pipeline.request import Request

LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 4875990584\n"
OPENERS = {"text_encoder": open_encoder, "transformer_diffusers": open_transformer, "vae_diffusers": open_vae}


@pytest.fixture
def copy(sharded, tmp_path):
    return shutil.copytree(sharded, tmp_path / "copy")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, name, change):
    for path in folder.glob("*.safetensors"):
        tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
        if name in tensors:
            change(tensors)
            save_file(tensors, path)
            return
    raise AssertionError(name)


def shards_holding(folder, part):
    places = json.loads((folder / "text_encoder/model.safetensors.index.json").read_text())["weight_map"]
    return {shard for name, shard in places.items() if part(name)}


@pytest.mark.parametrize("part", OPENERS)
@pytest.mark.parametrize(
    ("damage", "says"),
    [
        (lambda path: os.truncate(path, path.stat().st_size - 1), "is cut off"),
        (lambda path: os.truncate(path, 0), "is empty"),
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_text(LFS), "Git LFS pointer"),
        (lambda path: (path.unlink(), path.symlink_to("gone")), "link to gone"),
    ],
)
def test_a_bad_shard_is_named(copy, part, damage, says):
    shard = sorted((copy / part).glob("*.safetensors"))[0 if part == "vae_diffusers" else 2]
    OPENERS[part](at(copy))  # a handle that was good must not be served again
    damage(shard)
    with pytest.raises(KilnError, match=f"{shard.name}.*{says}"):
        OPENERS[part](at(copy))


@pytest.mark.parametrize(
    ("file", "changes", "says"),
    [
        ("modular_model_index.json", {"_class_name": "MiniMaxH3ModularPipeline"}, "video model"),
        ("modular_model_index.json", {"_class_name": "FluxPipeline"}, r"another model \(FluxPipeline"),
        ("modular_model_index.json", {"sample_sigmas": [1, 0.2, 0.5, 0]}, "strictly decreasing"),
        ("modular_model_index.json", {"sample_sigmas": [1 - i / 7 for i in range(8)]}, "heads for 6"),
        ("modular_model_index.json", {"transformer": [0, 0, {"subfolder": "../x"}]}, "points outside"),
        ("transformer_diffusers/config.json", {"_class_name": "MiniMaxH3DiTModel"}, "original layout"),
        ("transformer_diffusers/config.json", {"num_layers": 5}, "lacks tensors"),
        ("transformer_diffusers/config.json", {"num_layers": 3}, "has unknown tensors"),
        ("transformer_diffusers/config.json", {"ffn_dim": 64}, r"is \[\d+, \d+\], not"),
        ("transformer_diffusers/config.json", {"hidden_size": "wide"}, "config.json cannot be used"),
        (
            "transformer_diffusers/diffusion_pytorch_model.safetensors.index.json",
            {"weight_map": {"a": "/x"}},
            "outside",
        ),
    ],
)
def test_a_wrong_config_is_named(copy, file, changes, says):
    edit_json(copy / file, **changes)
    with pytest.raises(KilnError, match=says):
        open_transformer(at(copy))


@pytest.mark.parametrize("file", ["text_encoder/config.json", "tokenizer/tokenizer.json", "modular_model_index.json"])
@pytest.mark.parametrize(("text", "says"), [(LFS, "LFS pointer"), ("{", "not valid JSON"), (None, "is missing")])
def test_a_bad_small_file_is_named(copy, file, text, says):
    (copy / file).unlink() if text is None else (copy / file).write_text(text)
    with pytest.raises(KilnError, match=f"{file}.*{says}"):
        open_encoder(at(copy))


def test_text_needs_neither_the_unused_shards_nor_the_vision_tower(copy, sharded):
    def needed(name):
        return "embed_tokens" in name or ("language_model.layers" in name and int(name.split(".")[3]) < 50)

    spare = shards_holding(copy, lambda _: True) - shards_holding(copy, needed)
    assert len(spare) >= 3
    index = copy / "text_encoder/model.safetensors.index.json"
    places = json.loads(index.read_text())["weight_map"]
    edit_json(index, weight_map=places | {name: max(spare) for name in places if "visual" in name})  # as released
    for shard in spare:
        (copy / "text_encoder" / shard).unlink()
    assert torch.equal(encode(copy).segments[0].embeddings, encode(sharded).segments[0].embeddings)
    with pytest.raises(KilnError, match=r"vision tower.*safetensors is missing"):
        encode(copy, images=[Image.new("RGB", (64, 64))])


@pytest.mark.parametrize("kernels", ["fast", "reference"])
@pytest.mark.parametrize(
    ("part", "name", "stage"),
    [
        ("text_encoder", "model.language_model.layers.7.input_layernorm.weight", "text encoder"),
        ("transformer_diffusers", "transformer_blocks.1.norm2.weight", "transformer"),
        ("vae_diffusers", "decoder.proj_out.bias", "VAE decoder"),
        ("vae_diffusers", "encoder.conv_in.bias", "VAE encoder"),
    ],
)
def test_nan_names_its_stage(copy, part, name, stage, kernels):
    edit_tensors(copy / part, name, lambda tensors: tensors[name][3:4].fill_(torch.nan))
    with pytest.raises(NotFiniteError, match=f"The {stage} gave NaN"):
        make(copy, images=[Image.new("RGB", (64, 64))], kernels=kernels)


@pytest.mark.parametrize(
    ("prompt", "says"),
    [
        ("", "blank"),
        (" \n\t\u200b\u3000", "blank"),
        ("a \ud83d", "half of a Unicode character"),
        ("a" * 1_000_001, "limit is 1,000,000"),
        ("a red circle " * 5000, r"has [\d,]+ tokens, and the model takes 4,096"),
        ("a <|image_pad|>", "vision marker"),
        ("<Picture 1> as a sketch", "no picture is given"),
    ],
    ids=lambda value: value[:12].encode("ascii", "replace").decode(),
)
def test_a_bad_prompt_is_refused_before_loading(plain, empty_cache, prompt, says):
    encoder = open_encoder(at(plain))
    with pytest.raises(KilnError, match=says):
        Job(open_transformer(at(plain)), open_vae(at(plain)), Encoding(encoder, prompt, [], False), Request())
    assert empty_cache.held() == 0


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"width": 12000, "height": 9000}, "at most 100 MP"),
        ({"width": 2049, "height": 256}, "thinner than 8:1"),
        ({"width": -1}, "width is -1"),
        ({"min_canvas": 4097}, "min_canvas"),
        ({"seed": 2**64}, "seed"),
        ({"seed": True}, "seed is True"),
        ({"seed": 2.0**60}, "Use a whole number"),
        ({"attention": "best"}, "exact, int8"),
        ({"sede": 1}, "no setting sede"),
        ({"reference_size": "0,16"}, "reference_size is '0,16'"),
        ({"reference_size": True}, "reference_size is True"),
        ({"prompt": "a", "images": ["a.png"] * 3, "reference_size": "0; 512"}, "2 numbers for 3 pictures"),
        ({"prompt": "(a:14)", "prompt_weights": True}, "Use -5 to 5"),
        ({"prompt": "a", "keep_unchanged": True}, "needs a picture"),
        ({"kernels": "reference", "nvfp4_steps": 1}, "no steps in 4 bits"),
        ({"batch_size": 0}, "batch_size"),
        ({"kernels": "quick"}, "one of fast, reference"),
        ({"kernels": "reference", "attention": "int8"}, "exact attention only"),
    ],
)
def test_a_bad_request_is_refused(settings, says):
    with pytest.raises(KilnError, match=says):
        Request(**settings)


def test_comfyui_refuses_before_it_loads_the_encoder_and_then_works(served, sharded):
    broken = shutil.copytree(sharded, served.base / "models/diffusers/broken")
    shard = sorted((broken / "transformer_diffusers").glob("*.safetensors"))[1]
    whole = shard.read_bytes()
    shard.write_bytes(whole[:-9])

    def with_models(transformer, vae, **sampler):
        wired = graph("broken", **sampler)
        wired["transformer"]["inputs"]["model"], wired["vae"]["inputs"]["model"] = transformer, vae
        return wired

    for wired, says in (
        (graph("broken"), f"{shard.name} is cut off"),
        (with_models("plain", "plain"), "width 128, but the transformer plain takes width 64"),
        (with_models("sharded", "plain"), "24 latent channels"),
        (with_models("sharded", "sharded", width=16384, height=8192), "at most 100 MP"),
        (with_models("sharded", "sharded", width=0, height=0), "follows Picture 1, but there is none"),
        (with_models("sharded", "sharded", prompt=" "), "The prompt is blank"),
        (graph("../../../etc"), "not a name inside the model folders"),
        (graph("absent"), "(126 GB), run: "),
    ):
        assert says in served.run(wired).error
    assert "broken" not in [part["model"] for part in served.get("/h3-kiln/status")["components"]]
    shard.write_bytes(whole)
    assert served.run(graph("broken")).images[0].size == (64, 64)


def test_another_vae_is_named(served):
    wired = graph() | {"vae": node("VAELoader", vae_name="pixel_space")}
    assert "Connect the H3 Kiln VAE Loader" in served.run(wired).error


@pytest.mark.parametrize("name", ["../x", "a/../../x", "/etc", "\\\\host\\share", "C:\\models", "..\\x", "a\0"])
def test_a_name_cannot_leave_the_model_folders(tmp_path, name):
    with pytest.raises(KilnError, match="not a name inside"):
        ModelFolders({"diffusers": [tmp_path]}).find("encoder", name)


def test_names_from_other_systems_resolve_through_links(plain, tmp_path):
    folder = tmp_path / "Modèles" / "H3"
    folder.parent.mkdir()
    folder.symlink_to(plain)
    (tmp_path / "Modèles" / "loop").symlink_to(tmp_path)
    folders = ModelFolders({"diffusers": [tmp_path / "nowhere", tmp_path]})
    assert folders.names("vae") == [OFFICIAL, "Modèles/H3", "miniature"]
    for name in ("Modèles\\H3", "modèles/h3/", unicodedata.normalize("NFD", "Modèles/H3")):
        assert folders.find("vae", name).path == folder


@pytest.mark.parametrize("place", ["hub", "MiniMax-H3-Image", "MiniMaxAI/MiniMax-H3-Image", "mine/minimax-h3-image"])
def test_the_official_name_finds_the_checkpoint_wherever_it_lives(plain, tmp_path, monkeypatch, place):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    folders = ModelFolders({"diffusers": [tmp_path / "models"]})
    with pytest.raises(KilnError, match=r"not found. .* download\nFound here: miniature\."):
        folders.find("encoder", OFFICIAL)
    cached = tmp_path / "hub/models--MiniMaxAI--MiniMax-H3-Image/snapshots/8ced6006"
    folder = cached if place == "hub" else tmp_path / "models" / place
    shutil.copytree(plain, folder, copy_function=lambda source, link: os.symlink(source, link))
    location = folders.find("encoder", OFFICIAL)
    assert location.path == folder
    assert open_encoder(location).component.precision == "nf4"


def broken_library(tmp_path, name, source):
    (tmp_path / "site" / name).mkdir(parents=True)
    (tmp_path / "site" / name / "__init__.py").write_text(source)
    return {"PYTHONPATH": str(tmp_path / "site")}


def test_without_bitsandbytes_only_nf4_fails_and_extra_model_paths_resolve(plain, tmp_path):
    env = broken_library(tmp_path, "bitsandbytes", "raise OSError('libcudart.so.13: cannot open')")
    paths = tmp_path / "extra_model_paths.yaml"
    paths.write_text(json.dumps({"elsewhere": {"base_path": str(plain.parent), "diffusers": "."}}))
    with Comfy(tmp_path / "comfy", ["--extra-model-paths-config", paths], env) as server:
        error = server.run(graph()).error
        assert all(part in error for part in ("bitsandbytes>=", "libcudart.so.13", "pip install"))
        assert server.run(graph(encoder="bf16")).error is None


def test_with_an_old_diffusers_the_nodes_register_and_say_so(tmp_path):
    with Comfy(tmp_path / "comfy", env=broken_library(tmp_path, "diffusers", "__version__ = '0.35.1'")) as server:
        error = server.run(graph("miniature")).error
        assert all(part in error for part in ("diffusers>=0.43", "0.35.1 is installed", "pip install --upgrade"))


def test_a_large_model_folder_is_listed_again_only_when_it_changes(tmp_path, monkeypatch):
    (tmp_path / "styles").mkdir()
    (tmp_path / "styles/a.safetensors").touch()
    for folder in (tmp_path, tmp_path / "styles"):
        os.utime(folder, (0, 0))
    walks, walk = [], os.walk
    monkeypatch.setattr(os, "walk", lambda *args, **options: walks.append(1) or walk(*args, **options))
    folders = ModelFolders({"loras": [tmp_path]})
    assert folders.names("lora") == folders.names("lora") == ["styles/a.safetensors"] and len(walks) == 1
    (tmp_path / "styles/b.safetensors").touch()
    assert len(folders.names("lora")) == 2

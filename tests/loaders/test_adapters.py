"""DoRA, LoKr, LoHa and every place that holds a scale. peft and lycoris write the files and merge their twins."""

import copy
import itertools
import json
import re
import shutil
import time

import oracle
import peft
import pytest
import torch
from api_tools import noise
from comfy_files import DIT_METADATA, save, swapped
from lycoris.functional import loha, lokr
from running import CPU, PROMPT, SMALL, at, encode, generate

from h3_kiln.errors import KilnError
from h3_kiln.loaders.lora import patterns
from h3_kiln.loaders.lora.adapter import with_lora
from h3_kiln.loaders.open import open_transformer, open_vae
from h3_kiln.pipeline.request import Request

TARGETS = ["to_q", "to_k", "to_v", "to_out.0", "net.0.proj", "net.2"]
FUSED = {"attn.qkv_proj": ("attn.to_q", "attn.to_k", "attn.to_v"), "attn.out_proj": ("attn.to_out.0",)}
FUSED |= {"mlp.fc1": ("ff.net.0.proj",), "mlp.fc2": ("ff.net.2",)}


class Bench:
    def __init__(self, folder):
        self.pipe, self.base = oracle.stock(folder, dtype=torch.float32), open_transformer(at(folder))
        self.rest = open_vae(at(folder)), encode(folder)
        self.bare = oracle.run(self.pipe, PROMPT)[1].flatten()

    def model(self):
        torch.manual_seed(0)
        return copy.deepcopy(self.pipe.transformer)

    def latent(self, handle, kernels="fast"):
        return generate(handle, *self.rest, Request(**SMALL, kernels=kernels), CPU).latents.flatten()

    def miss(self, path, twin, strength=1.0, kernels="fast", **options):
        """How far our change to the latent is from the merged twin's, as a share of that."""
        original = self.pipe.transformer
        self.pipe.update_components(transformer=twin)
        try:
            change = oracle.run(self.pipe, PROMPT)[1].flatten() - self.bare
        finally:
            self.pipe.update_components(transformer=original)
        adapted = with_lora(self.base, at(path), strength, **{"warn": pytest.fail} | options)
        return oracle.distance(self.latent(adapted, kernels) - self.latent(self.base, kernels), change)


@pytest.fixture(scope="module")
def bench(sharded):
    return Bench(sharded)


def trained_by_peft(bench, folder, config, spread=0.25):
    model = peft.get_peft_model(bench.model(), config)
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            weight.data = (
                weight.data * torch.empty_like(weight).uniform_(0.5, 1.5)
                if "magnitude" in name
                else torch.randn_like(weight) * spread
            )
    model.save_pretrained(folder, save_embedding_layers=False)
    return folder / "adapter_model.safetensors", model.merge_and_unload()


@pytest.mark.parametrize("kernels", ["fast", "reference"])
@pytest.mark.parametrize(
    ("config", "spread"),
    [
        (peft.LoraConfig(r=32, lora_alpha=8, target_modules=TARGETS), 0.2),
        (
            peft.LoraConfig(
                r=8,
                lora_alpha=2,
                use_rslora=True,
                alpha_pattern={"to_v": 6},
                rank_pattern={"to_k": 4},
                target_modules=TARGETS,
            ),
            0.15,
        ),
        (peft.LoraConfig(r=4, lora_alpha=8, use_dora=True, target_modules=TARGETS), 0.15),
        (peft.LoHaConfig(r=4, alpha=2, target_modules=TARGETS), 0.4),
        (peft.LoKrConfig(r=2, alpha=1, decompose_both=True, target_modules=TARGETS), 0.45),
        (peft.LoKrConfig(r=64, alpha=16, target_modules=TARGETS), 0.45),
    ],
    ids=["lora", "rslora", "dora", "loha", "lokr", "whole lokr"],
)
def test_what_peft_saves_gives_what_peft_merges(bench, tmp_path, config, spread, kernels):
    path, twin = trained_by_peft(bench, tmp_path, config, spread)
    assert bench.miss(path, twin, kernels=kernels) < 0.06
    (tmp_path / "adapter_config.json").unlink()
    assert bench.miss(path, twin, kernels=kernels) > 0.2


def fused_adapter(bench, make, strength):
    """On ComfyUI's layers. `make(weight)` gives a layer's tensors and its changed weight."""
    twin, tensors = bench.model(), {}
    for block in range(bench.base.config.num_layers):
        for name, parts in FUSED.items():
            weights = [twin.get_submodule(f"transformer_blocks.{block}.{part}").weight.data for part in parts]
            order = swapped if name == "mlp.fc1" else torch.clone
            own, changed = make(weight := order(torch.cat(weights)))
            tensors |= {f"diffusion_model.blocks.{block}.{name}.{role}": tensor for role, tensor in own.items()}
            for target, part in zip(weights, order(weight.lerp(changed, strength)).chunk(len(parts)), strict=True):
                target.copy_(part)
    return tensors, twin


def lora(weight):
    down, up = torch.randn(4, weight.shape[1]) / 6, torch.randn(len(weight), 4) / 6
    return {"lora_A.weight": down, "lora_B.weight": up}, weight + up @ down


def lycoris_loha(weight):
    w1d, w1u, w2d, w2u = (torch.randn_like(each) * 0.45 for each in loha.weight_gen(weight, 24, False)[:4])
    tensors = {"hada_w1_a": w1u, "hada_w1_b": w1d, "hada_w2_a": w2u, "hada_w2_b": w2d, "alpha": torch.tensor(2.0)}
    return tensors, weight + loha.diff_weight(w1d, w1u, w2d, w2u, None, None, gamma=torch.tensor(2 / 24))


def lycoris_lokr(whole):
    def make(weight):
        factors = lokr.weight_gen(weight, 2, False, factor=8, full_matrix=whole)
        factors = [None if each is None else torch.randn_like(each) * (0.25 if whole else 0.35) for each in factors]
        names = "lokr_w1", "lokr_w1_a", "lokr_w1_b", "lokr_w2", "lokr_w2_a", "lokr_w2_b"
        tensors = {name: each for name, each in zip(names, factors, strict=False) if each is not None}
        # Its gamma is alpha, which it divides by the rank only if a factor has one.
        return tensors | {"alpha": torch.tensor(3.0)}, weight + lokr.diff_weight(*factors, gamma=3.0)

    return make


def decomposed(make, key, shape):
    def made(weight):
        tensors, changed = make(weight)
        norms = changed.norm(dim=int(shape != (1, -1)), keepdim=True)
        magnitude = norms * torch.empty_like(norms).uniform_(0.3, 1.7)
        return tensors | {key: magnitude.view(shape)}, changed * magnitude / norms

    return made


KINDS = {
    "ai-toolkit DoRA": decomposed(lora, "magnitude", (-1,)),
    "lycoris DoRA": decomposed(lora, "dora_scale", (-1, 1)),
    "DoRA by column": decomposed(lora, "dora_scale", (1, -1)),
    "LoHa": lycoris_loha,
    "LoKr": lycoris_lokr(False),
    "whole LoKr": lycoris_lokr(True),
    "LoKr with DoRA": decomposed(lycoris_lokr(False), "dora_scale", (-1, 1)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_on_fused_layers_gives_its_merged_twin(bench, tmp_path, kind):
    tensors, twin = fused_adapter(bench, KINDS[kind], 0.7)
    path = save(tmp_path / "style", tensors)
    assert max(bench.miss(path, twin, 0.7, kernels) for kernels in ("fast", "reference")) < 0.06
    last = "magnitude|dora_scale" if "DoRA" in kind else "hada_w1_a|lokr_w1"
    if "DoRA" in kind:
        wrong = {name: tensor for name, tensor in tensors.items() if not re.search(last, name)}
    else:
        wrong = {
            name: swapped(tensor) if re.search(rf"fc1\.({last})", name) else tensor for name, tensor in tensors.items()
        }
    assert bench.miss(save(tmp_path / "wrong", wrong), twin, 0.7) > 0.2


@pytest.fixture(scope="module")
def plain_lora(bench, tmp_path_factory):
    from safetensors.torch import load_file

    config = peft.LoraConfig(r=32, lora_alpha=8, target_modules=TARGETS)
    return load_file(trained_by_peft(bench, tmp_path_factory.mktemp("peft"), config)[0])


def test_alpha_gives_the_same_bytes_wherever_it_is_kept(bench, plain_lora, tmp_path):
    def latent(name, tensors=plain_lora, beside=None, warn=pytest.fail, **metadata):
        path = save(tmp_path / name / "style.safetensors", tensors, metadata)
        if beside:
            path.with_name("adapter_config.json").write_text(json.dumps(beside))
        return bench.latent(with_lora(bench.base, at(path), 1, warn=warn))

    alphas = {name.replace("lora_A.weight", "alpha"): torch.tensor(8.0) for name in plain_lora if "lora_A" in name}
    expected, warnings = latent("tensor", plain_lora | alphas, alpha="99"), []
    for key in ("alpha", "lora_alpha", "network_alpha", "ss_network_alpha"):
        assert torch.equal(latent(key, **{key: "8"}), expected)
    assert torch.equal(latent("config", beside={"r": 32, "lora_alpha": 8}), expected)
    assert torch.equal(latent("taomate", beside={"rank": 32, "alpha": 8}), expected)
    other = latent("another's", beside={"r": 16, "lora_alpha": 8}, warn=warnings.append)
    assert torch.equal(other, latent("none")) and not torch.equal(other, expected) and "rank 16, not 32" in warnings[0]

    turned = {name: swapped(tensor) if "proj.lora_B" in name else tensor for name, tensor in plain_lora.items()}
    settings = json.dumps({"transformer.lora_alpha": 8, "transformer.swiglu_gate_first": True})
    assert torch.equal(latent("gate first", turned, lora_adapter_metadata=settings), expected)
    assert torch.equal(latent("in the header", turned, alpha="8", swiglu_gate_first="true"), expected)
    assert oracle.distance(latent("unmarked", turned, alpha="8"), expected) > 0.02


@pytest.mark.parametrize(
    ("tensor", "settings", "words"),
    [
        ("lora_B.bias", {}, "lora_B.bias, which H3 Kiln cannot apply"),
        ("lora_mid.weight", {}, "lora_mid.weight, which"),
        ("oft_blocks", {}, "oft_blocks, which"),
        ("set_weight", {}, "set_weight, which"),
        (None, {"fan_in_fan_out": True}, "fan_in_fan_out = True"),
        (None, {"init_lora_weights": "pissa_niter_4"}, "init_lora_weights = 'pissa"),
        (None, {"peft_type": "ADALORA"}, "peft_type = 'ADALORA'"),
        (None, {"use_dora": True}, "use_dora = True, but holds no magnitudes"),
        (None, {"swiglu_gate_first": "maybe"}, "swiglu_gate_first is 'maybe'"),
        (None, {}, "alpha = 8 and lora_alpha = 4"),
    ],
)
def test_what_changes_the_meaning_and_cannot_be_applied_is_refused_by_name(
    bench, plain_lora, tmp_path, tensor, settings, words
):
    extra = {f"base_model.model.transformer_blocks.0.attn.to_q.{tensor}": torch.ones(4)} if tensor else {}
    metadata = {"lora_adapter_metadata": json.dumps(settings), "alpha": "8", "lora_alpha": "8" if settings else "4"}
    with pytest.raises(KilnError, match=words):
        with_lora(bench.base, at(save(tmp_path / "style", plain_lora | extra, metadata)), 1)


def scale_of(bench, path, warn=pytest.fail):
    (lora,) = with_lora(bench.base, at(path), 1, warn=warn).adapters
    (scale,) = {placed.layer.scale for placed in lora.all_placed}
    return scale


def test_adapter_config_belongs_to_adapter_model_or_to_a_lone_file(bench, plain_lora, tmp_path):
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps({"r": 32, "lora_alpha": 256}))
    style = save(tmp_path / "style.safetensors", plain_lora)
    for no_lora in ("._style.safetensors", "optimizer.pt", "README.md"):
        (tmp_path / no_lora).touch()
    assert scale_of(bench, style) == 8

    save(tmp_path / "other.SAFETENSORS", plain_lora)
    warnings = []
    assert scale_of(bench, style, warnings.append) == 1 and "folder of their own" in warnings[0]
    pefts = save(tmp_path / "adapter_model.safetensors", plain_lora)
    assert (scale_of(bench, style), scale_of(bench, pefts)) == (1, 8)

    config.write_text(json.dumps({"r": 16, "lora_alpha": 256}))
    with pytest.raises(KilnError, match="for rank 16, not 32, so the LoRA's scale is unknown"):
        scale_of(bench, pefts)


@pytest.mark.parametrize("setting", ["alpha_pattern", "rank_pattern"])
@pytest.mark.parametrize("pattern", ["(.*.*)*x", r"((.|..)+)+\1\d{5}", "((a{999}){999}){999}", "(", "a?" * 5000])
def test_no_pattern_hangs(bench, plain_lora, tmp_path, monkeypatch, setting, pattern):
    monkeypatch.setattr(patterns, "MATCHING_SECONDS", 0.1)
    settings = json.dumps({"lora_alpha": 32, setting: {pattern: 8}})
    path = save(tmp_path / "style", plain_lora, {"lora_adapter_metadata": settings})
    started = time.thread_time()
    try:
        assert scale_of(bench, path) == 1  # it matches no layer
    except KilnError as error:
        assert setting in str(error)
    assert time.thread_time() - started < 2


OUTSIDE = {
    "AdaLN": ["adaln_proj.linear", "norm_out.linear"],
    "heads": [f"pdd_proj_out.{step}" for step in range(6)],
    "inputs": ["proj_in", "context_embedder"],
    "time": ["linear_1", "linear_2"],
}


@pytest.mark.parametrize("kernels", ["fast", "reference"])
@pytest.mark.parametrize("layers", [*OUTSIDE, "all"])
def test_layers_outside_the_blocks_give_what_peft_merges(bench, tmp_path, layers, kernels):
    modules = OUTSIDE.get(layers) or [*TARGETS, *itertools.chain(*OUTSIDE.values())]
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=modules)
    path, twin = trained_by_peft(bench, tmp_path, config, 0.08 if layers == "all" else 0.15)
    assert bench.miss(path, twin, kernels=kernels) < 0.06
    assert bench.miss(path, twin, 0.5, kernels) > 0.2


def test_a_dora_outside_the_blocks_is_applied_or_refused_by_name(bench, tmp_path):
    config = peft.LoraConfig(r=4, use_dora=True, target_modules=OUTSIDE["heads"] + OUTSIDE["inputs"] + OUTSIDE["time"])
    assert bench.miss(*trained_by_peft(bench, tmp_path, config)) < 0.06
    path, _ = trained_by_peft(bench, tmp_path, peft.LoraConfig(r=4, use_dora=True, target_modules=OUTSIDE["AdaLN"]))
    with pytest.raises(KilnError, match="DoRA magnitudes for .*linear"):
        with_lora(bench.base, at(path), 1)


def test_adaln_keys_reach_references_and_steps_off_the_grid_and_reload_nothing(bench, sharded, tmp_path, empty_cache):
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=OUTSIDE["AdaLN"] + OUTSIDE["inputs"])
    path, twin = trained_by_peft(bench, tmp_path / "lora", config, 0.15)
    folder = shutil.copytree(sharded, tmp_path / "merged", ignore=shutil.ignore_patterns("transformer_diffusers"))
    twin.save_pretrained(folder / "transformer_diffusers")
    edit = encode(sharded, images=[noise()])

    def latent(handle):
        return generate(handle, bench.rest[0], edit, Request(**SMALL, sigmas=[1, 0.7, 0.3, 0]), CPU).latents

    def reads():
        kinds = ("transformer", "adaln")
        return [entry["units_read"] for entry in empty_cache.describe() if entry["kind"] in kinds]

    bare = latent(bench.base)
    before = reads()
    adapted = latent(with_lora(bench.base, at(path), 1))
    assert torch.equal(latent(bench.base), bare) and reads() == before
    assert oracle.distance(adapted - bare, latent(open_transformer(at(folder))) - bare) < 0.06


@pytest.mark.parametrize("head_rows", [96, 576])
def test_comfyuis_names_and_differences_give_the_merged_pruned_file(files, tmp_path, head_rows):
    torch.manual_seed(0)
    tensors = {}
    twin = dict(files.dit)
    linears = ["blocks.1.adaln_proj.linear", "final_layer.adaln_proj.linear", "final_layer.video_out"]
    for layer in [*linears, "video_patch_proj", "condition_proj"]:
        weight = twin[f"{layer}.weight"].float().clone()
        bias = twin[f"{layer}.bias"].float().clone()
        rows = head_rows if layer == "final_layer.video_out" else len(weight)
        down = torch.randn(4, weight.shape[1]) / 2
        up = torch.randn(rows, 4) * weight.std() / 3
        shift = torch.randn(rows) / 10
        flat = "lora_unet_" + layer.replace(".", "_")
        tensors |= {f"{flat}.lora_down.weight": down, f"{flat}.lora_up.weight": up, f"{flat}.diff_b": shift}
        weight[:rows] += 0.7 * up @ down
        bias[:rows] += 0.7 * shift
        twin |= {f"{layer}.weight": weight, f"{layer}.bias": bias}
    for layer in ("blocks.0.norm1", "blocks.1.attn.q_norm", "final_layer.norm", "blocks.0.mlp.fc1"):
        weight = twin[f"{layer}.weight"].float()
        difference = torch.randn_like(weight) * weight.abs().mean() / 2
        tensors[f"diffusion_model.{layer}.diff"] = difference
        twin[f"{layer}.weight"] = weight + 0.7 * difference
    pruned = files.dit_as("bf16")[0]
    bare = files.make(pruned, kernels="fast").latents
    change = files.make(save(tmp_path / "twin", twin, DIT_METADATA), kernels="fast").latents - bare

    def miss(chosen):
        handle = with_lora(open_transformer(at(pruned)), at(save(tmp_path / "style", chosen)), 0.7, warn=pytest.fail)
        latents = generate(handle, open_vae(at(files.folder)), files.conditioning, Request(**SMALL), CPU).latents
        return oracle.distance(latents - bare, change)

    assert miss(tensors) < 0.04
    for word in ("diff_b", "adaln", "video_out", "condition_proj", "norm", "fc1"):
        assert miss({name: tensor for name, tensor in tensors.items() if word not in name}) > 0.06, word


def test_keys_for_the_other_forms_time_embedding_are_refused_by_name(files, tmp_path):
    whole = open_transformer(at(files.folder))
    pruned = open_transformer(at(files.dit_as("bf16")[0]))

    def opened(handle, layer, rows, columns):
        tensors = {f"{layer}.lora_A.weight": torch.ones(2, columns), f"{layer}.lora_B.weight": torch.ones(rows, 2)}
        return with_lora(handle, at(save(tmp_path / "style", tensors)), 1)

    layer = "blocks.0.adaln_proj.linear"
    with pytest.raises(KilnError, match=f"{layer} takes a time embedding 8 wide.*Load a pruned"):
        opened(whole, layer, 18 * 256, 8)
    with pytest.raises(KilnError, match=f"{layer} takes a time embedding 2688 wide.*Load an unpruned"):
        opened(pruned, layer, 18 * 256, 2688)
    with pytest.raises(KilnError, match="time_embedder.proj_in.*Load an unpruned"):
        opened(pruned, "time_embedder.proj_in", 8, 8)

"""DoRA, LoKr, LoHa and every place that holds a scale. peft and lycoris write the files and merge their twins."""

import copy
import json
import re

import oracle
import peft
import pytest
import torch
from comfy_files import save, swapped
from lycoris.functional import loha, lokr
from running import CPU, PROMPT, SMALL, at, encode, generate

from h3_kiln.errors import KilnError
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
        ("diff", {}, "diff, which"),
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

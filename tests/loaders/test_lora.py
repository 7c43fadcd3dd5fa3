"""LoRAs in each dialect, against float32 stock diffusers with the delta merged."""

import copy
import dataclasses
import functools
import hashlib
import json
import re

import oracle
import pytest
import torch
from comfy_files import by_head, save, swapped
from diffusers.loaders.lora_conversion_utils import _convert_non_diffusers_minimax_h3_lora_to_diffusers as convert
from running import CPU, PROMPT, SMALL, at, encode, generate, graph, node

from h3_kiln.engine.progress import Progress
from h3_kiln.errors import KilnError, NoRoomError
from h3_kiln.loaders.lora import recognition
from h3_kiln.loaders.lora.adapter import with_lora
from h3_kiln.loaders.open import open_transformer, open_vae
from h3_kiln.pipeline.request import Request

RANK, ALPHA = 4, 10.0
LAYERS = ("attn.to_q", "attn.to_k", "attn.to_v", "attn.to_out.0", "ff.net.0.proj", "ff.net.2")
DIALECTS = ("diffusers", "peft", "diffusers with settings", "comfy", "comfy with header", "kohya", "diffsynth")


class Trained:
    """A LoRA on every block of a checkpoint. q, k and v share a down matrix, so that every dialect can hold it."""

    def __init__(self, folder, seed=0, gain=0.7):
        # This gain moves the latent by a quarter. bf16's own rounding, 0.6 % of it, would swamp a faint LoRA.
        self.folder, self.matrices = folder, {}
        model, random = oracle.stock(folder, dtype=torch.float32).transformer, torch.Generator().manual_seed(seed)
        self.head_dim = model.config.attention_head_dim
        self.blocks = [name for name, _ in model.named_modules() if re.search(r"_blocks\.\d+$", name)]
        for block in self.blocks:
            for layer in LAYERS:
                rows, columns = model.get_submodule(f"{block}.{layer}").weight.shape
                if layer not in ("attn.to_k", "attn.to_v"):
                    down = torch.randn(RANK, columns, generator=random) / columns**0.5
                self.matrices[block, layer] = down, torch.randn(rows, RANK, generator=random) * gain / RANK**0.5

    def tensors(self, dialect):
        has_alpha = dialect not in ("peft", "diffsynth")
        tensors, gain = {}, RANK / ALPHA if has_alpha else 1
        for block in self.blocks:
            pairs = {layer: self.matrices[block, layer] for layer in LAYERS}
            if not dialect.startswith(("diffusers", "peft")):
                (down, q), (_, k), (_, v), out, (ff_down, ff_up), last = pairs.values()
                qkv = by_head(q, k, v, self.head_dim) if dialect == "diffsynth" else torch.cat([q, k, v])
                pairs = {"attn.qkv_proj": (down, qkv), "attn.out_proj": out}
                pairs |= {"mlp.fc1": (ff_down, swapped(ff_up)), "mlp.fc2": last}
                block = re.sub(r"(transformer|refiner)_blocks", "blocks", block)
            for layer, (down, up) in pairs.items():
                name = f"{block}.{layer}"
                prefix, a, b = {
                    "diffusers": (f"transformer.{name}", "lora_A", "lora_B"),
                    "comfy": (f"diffusion_model.{name}", "lora_A", "lora_B"),
                    "kohya": ("lora_unet_" + name.replace(".", "_"), "lora_down", "lora_up"),
                }.get(dialect.split()[0], (name, "lora_A.default", "lora_B.default"))
                tensors |= {f"{prefix}.{a}.weight": down, f"{prefix}.{b}.weight": up * gain}
                if dialect in ("comfy", "kohya"):
                    tensors[f"{prefix}.alpha"] = torch.tensor(ALPHA if dialect == "kohya" else int(ALPHA))
        return tensors

    def save(self, path, dialect="comfy"):
        # Rank-stabilised, and with the alpha given by a pattern.
        peft = {"lora_alpha": 99, "use_rslora": True, "alpha_pattern": {r"(attn|ff)\..*": ALPHA / RANK**0.5}}
        settings = {"lora_adapter_metadata": json.dumps({f"transformer.{key}": value for key, value in peft.items()})}
        metadata = {"diffusers": {"alpha": str(ALPHA)}, "comfy with header": {"alpha": str(ALPHA)}}
        metadata |= {"diffusers with settings": settings, "comfy": {"alpha": "99"}}
        return at(save(path, self.tensors(dialect), metadata.get(dialect)))


@functools.cache
def merged(folder, *loras):
    """Float32 stock's latent with each (lora, strength) merged."""
    pipe = oracle.stock(folder, dtype=torch.float32)
    original, model = pipe.transformer, copy.deepcopy(pipe.transformer)
    for lora, strength in loras:
        for (block, layer), (down, up) in lora.matrices.items():
            model.get_submodule(f"{block}.{layer}").weight.data += strength * up @ down
    pipe.update_components(transformer=model)
    try:
        return oracle.run(pipe, PROMPT)[1].flatten()
    finally:
        pipe.update_components(transformer=original)


@pytest.fixture(scope="module")
def trained(sharded):
    return Trained(sharded)


@pytest.fixture(scope="module")
def base(sharded):
    return open_transformer(at(sharded))


@pytest.fixture(scope="module")
def latent(sharded):
    conditioning, vae = encode(sharded), open_vae(at(sharded))

    def latent(handle, kernels="fast"):
        return generate(handle, vae, conditioning, Request(**SMALL, kernels=kernels), CPU, Progress()).latents.flatten()

    return latent


def miss(latent, base, handle, *loras, kernels="fast"):
    """How far our change is from stock's, as a share of stock's."""
    folder = base.location.path
    change = merged(folder, *loras) - merged(folder)
    return oracle.distance(latent(handle, kernels) - latent(base, kernels), change)


@pytest.mark.parametrize("kernels", ["fast", "reference"])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_dialect_changes_the_latent_as_merged_float32_stock_does(
    trained, base, latent, tmp_path, dialect, kernels
):
    order = "interleaved" if dialect == "diffsynth" else "auto"
    handle = with_lora(base, trained.save(tmp_path / "style", dialect), 0.8, order, warn=pytest.fail)
    assert miss(latent, base, handle, (trained, 0.8), kernels=kernels) < 0.05


def test_a_diffsynth_loras_order_is_asked_for(trained, base, tmp_path):
    with pytest.raises(KilnError, match="style is a DiffSynth LoRA.*qkv_order.*interleaved.*stacked"):
        with_lora(base, trained.save(tmp_path / "style", "diffsynth"), 1)
    no_qkv = {name: tensor for name, tensor in trained.tensors("diffsynth").items() if "qkv" not in name}
    assert with_lora(base, at(save(tmp_path / "no_qkv", no_qkv)), 1, warn=pytest.fail).adapters


@pytest.mark.parametrize("dialect", ["comfy", "kohya", "diffsynth"])
def test_the_writer_agrees_with_diffusers_converter(trained, dialect):
    wide = copy.copy(trained)
    wide.head_dim = 128  # the converter assumes it
    theirs = convert(wide.tensors(dialect))
    for (block, layer), (down, up) in trained.matrices.items():
        name = f"transformer.{block}.{layer}"
        assert torch.allclose(theirs[f"{name}.lora_B.weight"] @ theirs[f"{name}.lora_A.weight"], up @ down, atol=1e-6)


def test_the_comparison_can_fail_and_the_user_can_choose_the_order(trained, base, latent, tmp_path):
    tensors = trained.tensors("comfy")
    halves = {name: swapped(t) if "fc1.lora_B" in name else t for name, t in tensors.items()}
    no_alpha = {name: t for name, t in tensors.items() if "alpha" not in name}
    no_refiner = {name: t for name, t in tensors.items() if "refiner" not in name}
    for i, (wrong, order) in enumerate(
        [(tensors, "interleaved"), (halves, "auto"), (no_alpha, "auto"), (no_refiner, "auto")]
    ):
        handle = with_lora(base, at(save(tmp_path / f"wrong{i}", wrong)), 0.8, order)
        assert miss(latent, base, handle, (trained, 0.8)) > 0.3
    on_comfy = {
        re.sub(r"^diffusion_model\.(.*)\.weight", r"\1.default.weight", name): t for name, t in no_alpha.items()
    }
    handle = with_lora(base, at(save(tmp_path / "style", on_comfy)), 0.8 * ALPHA / RANK, "stacked", warn=pytest.fail)
    assert miss(latent, base, handle, (trained, 0.8)) < 0.05


def test_loras_chain(trained, base, latent, sharded, tmp_path):
    other, first = Trained(sharded, seed=1), trained.save(tmp_path / "first")
    handle = with_lora(with_lora(base, first, 0.5), other.save(tmp_path / "second", "kohya"), -0.7)
    assert miss(latent, base, with_lora(handle, first, 0.3), (trained, 0.8), (other, -0.7)) < 0.05


@pytest.mark.parametrize("kernels", ["fast", "reference"])
@pytest.mark.parametrize(("precision", "bound"), [("int8", 0.1), ("fp8", 0.17), ("nvfp4", 0.5)])
def test_a_lora_acts_at_every_precision(trained, latent, sharded, tmp_path, precision, bound, kernels):
    base = open_transformer(at(sharded), precision)
    handle = with_lora(base, trained.save(tmp_path / "style"), 0.8)
    assert miss(latent, base, handle, (trained, 0.8), kernels=kernels) < bound


def reads(cache, kind):
    return [entry["units_read"] for entry in cache.describe() if entry["kind"] == kind]


def test_changes_reload_no_base_weights_and_leave_no_trace(trained, base, latent, tmp_path, empty_cache):
    before, file = latent(base), trained.save(tmp_path / "style")
    count = reads(empty_cache, "transformer")
    assert not torch.equal(latent(with_lora(base, file, 1)), latent(with_lora(base, file, 0.5)))
    assert reads(empty_cache, "lora") == [1]
    latent(with_lora(base, trained.save(tmp_path / "other", "kohya"), 1))
    assert torch.equal(latent(with_lora(base, file, 0)), before) and torch.equal(latent(base), before)
    assert count and reads(empty_cache, "transformer") == count


def test_streaming_gives_the_same_bytes(trained, base, latent, tmp_path, empty_cache, monkeypatch):
    handle = with_lora(base, trained.save(tmp_path / "style"), 1)
    resident, low, high = latent(handle), 0.0, 0.125
    for _ in range(9):  # the smallest budget that runs
        empty_cache.release()
        monkeypatch.setenv("H3_KILN_MEMORY_GB", str(middle := (low + high) / 2))
        try:
            latent(handle)
            high = middle
        except NoRoomError:
            low = middle
    monkeypatch.setenv("H3_KILN_MEMORY_GB", str(high))
    empty_cache.release()
    seen, block = [], base.component.units["block.0"]
    counted = dataclasses.replace(block, read=lambda *args: seen.append(1) or block.read(*args))
    monkeypatch.setitem(base.component.units, "block.0", counted)
    assert torch.equal(latent(handle), resident) and len(seen) == 6


def pair(layer):
    return {f"{layer}.lora_{side}.weight": torch.ones(4, 4) for side in "AB"}


def test_no_layer_of_the_transformer_is_left_out(trained, base, tmp_path):
    def opened(extra, warn=pytest.fail):
        return with_lora(base, at(save(tmp_path / "style", trained.tensors("comfy") | extra)), 1, warn=warn)

    for layer in ("blocks.9.mlp.fc1", "blocks.0.cross_attn.q"):
        with pytest.raises(KilnError, match=f"another model: it changes {layer}"):
            opened(pair(layer))
    assert opened(pair("diffusion_model.final_layer.audio_out")).adapters
    warnings = []
    opened(pair("lora_te_layers_0_self_attn_q_proj"), warnings.append)
    assert warnings == ["style also has 1 layers for a text encoder, which takes no LoRA."]


@pytest.mark.parametrize(
    ("name", "title", "kind"),
    [
        ("renamed", "minimax_h3_pdmd_2nfe_comfyui", "pdmd_video"),
        ("renamed", "MiniMax-H3-Image-pDMD-2steps", "pdmd_image"),
        ("MiniMax-H3-Image-pDMD-2steps", "", "unknown"),
        ("style", "watercolour, works with pDMD", "unknown"),
        ("fast_4-step", "", "unknown"),
        ("cat_1004steps", "", None),
        ("cat_step_00002", "", None),
    ],
)
def test_only_a_files_contents_give_it_a_schedule(trained, base, tmp_path, name, title, kind):
    path = save(tmp_path / f"{name}.safetensors", trained.tensors("comfy"), {"modelspec.title": title})
    assert with_lora(base, at(path), 1).adapters[0].few_step == kind


@pytest.mark.parametrize("dialect", ["diffusers", "comfy"])
def test_a_lora_like_pdmd_in_name_ranks_and_size_is_not_taken_for_it(trained, base, tmp_path, monkeypatch, dialect):
    tensors = {}
    for name, tensor in trained.tensors(dialect).items():
        times = (384 if "qkv" in name else 128) // RANK
        tensors[name] = tensor.repeat(*((times, 1) if "lora_A" in name else (1, times))) if tensor.ndim else tensor
    published = save(tmp_path / "renamed.safetensors", tensors)
    known = {hashlib.sha256(published.read_bytes()).hexdigest(): "pdmd_video"}
    monkeypatch.setitem(recognition.PUBLISHED, published.stat().st_size, known)
    alike = save(tmp_path / "lora_model_0.safetensors", {name: 2 * tensor for name, tensor in tensors.items()})
    assert alike.stat().st_size == published.stat().st_size
    assert with_lora(base, at(published), 1).adapters[0].few_step == "pdmd_video"
    assert with_lora(base, at(alike), 1).adapters[0].few_step is None


def test_a_file_that_cannot_apply_is_named(trained, base, latent, tmp_path):
    good, layer = trained.tensors("comfy"), "diffusion_model.blocks.1.mlp.fc2"
    for tensors, metadata, words in [
        (
            {f"double_blocks.0.img_attn.qkv.lora_{side}.weight": torch.ones(4, 4) for side in "AB"},
            None,
            "matches a layer",
        ),
        ({}, None, "matches a layer"),
        ({f"{layer}.lokr_w1": torch.ones(4, 4)}, None, "has lokr_w1. A LoRA needs"),
        (good | {f"{layer}.dora_scale": torch.ones(4)}, None, "made for another model"),
        (
            {"decoder.register_tokens": torch.ones(1), "decoder.x_embedder.weight": torch.ones(1)},
            None,
            "not a LoRA.*VAE",
        ),
        (good | {f"{layer}.lora_A.weight": torch.ones(4, 7)}, None, "made for another model"),
        (good | {f"{layer}.lora_A.weight": torch.ones(())}, None, "made for another model"),
        (good | {f"{layer}.lora_A.weight": good[f"{layer}.lora_A.weight"].char()}, None, "quantised to integers"),
        ({name: t for name, t in good.items() if name != f"{layer}.lora_B.weight"}, None, "needs two matrices"),
        (good | {f"{layer}.lora_down.weight": torch.ones(4, 7)}, None, "two LoRAs"),
        (good | {f"{layer}.alpha": torch.tensor(torch.nan)}, None, "not a finite number"),
        (trained.tensors("peft"), {"alpha": "high"}, "alpha in a form that cannot be read"),
        (good | {f"{layer}.lora_B.weight": good[f"{layer}.lora_B.weight"] * torch.inf}, None, "NaN or infinity"),
    ]:
        with pytest.raises(KilnError, match=f"my_style.*{words}"):
            latent(with_lora(base, at(save(tmp_path / "my_style", tensors, metadata)), 1))
    for strength, order in ((float("nan"), "auto"), ("1", "auto"), (1, "qkv")):
        with pytest.raises(KilnError, match="finite number|Choose one of"):
            with_lora(base, trained.save(tmp_path / "style"), strength, order)


def test_the_node_through_comfyui(served, trained, base, sharded):
    folder = served.base / "models/loras/kiln"
    first, second = trained.save(folder / "first.safetensors"), trained.save(folder / "second.safetensors", "diffsynth")

    def run(strength, name="kiln\\second.safetensors"):
        nodes = graph("sharded", encoder="bf16", kernels="reference")
        nodes["sampler"]["inputs"]["transformer"] = ["b", 0]
        nodes["a"] = node(
            "H3KilnLoRA", transformer=["transformer", 0], lora="kiln/first.safetensors", strength=strength
        )
        nodes["b"] = node("H3KilnLoRA", transformer=["a", 0], lora=name, strength=strength, qkv_order="interleaved")
        return served.run(nodes)

    result = run(0.4)
    assert result.error is None
    handle, request = (
        with_lora(with_lora(base, first, 0.4), second, 0.4, "interleaved"),
        Request(**SMALL, kernels="reference"),
    )
    here = generate(handle, open_vae(at(sharded)), encode(sharded), request, CPU, Progress())
    assert result.images[0].tobytes() == here.images[0].tobytes()
    bare = oracle.run(oracle.stock(sharded), PROMPT)[0].tobytes()
    assert run(0).images[0].tobytes() == bare != result.images[0].tobytes()
    assert "kiln/first.safetensors" in run(1, "absent.safetensors").error
    assert "models/loras" in run(1, "").error

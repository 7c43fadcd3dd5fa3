"""Other nodes' patches on To Model: each has its twin in diffusers, or is refused by name."""

import contextlib
import copy
import re

import oracle
import pytest
import torch
import torch.nn.functional as F
from core_graphs import ksampler, latent_of, patched, save_lora, with_the_packs_sampler
from oracle import distance
from running import PROMPT, make, node

KERNELS = ["fast", "reference"]
ROUNDING = 0.012  # between the pack's bf16 and diffusers'


def patch(kind):
    return node("TestPatch", change=kind)


@pytest.mark.parametrize("kernels", KERNELS)
def test_patches_that_change_nothing_give_the_plain_bytes(served, kernels):
    expected = latent_of(served, patched(model="sharded", kernels=kernels))
    for kind in ("a note", "idle wrapper", "idle attention", "idle blocks"):
        found = latent_of(served, patched(patch(kind), model="sharded", kernels=kernels))
        # Under a hook, `fast` runs the last block's attention over every row, which may round differently.
        assert torch.equal(found, expected) or (kernels == "fast" and distance(found, expected) < 1e-3), kind


@pytest.mark.parametrize("kernels", KERNELS)
def test_idle_hooks_keep_prompt_weights_soft_start_and_a_guided_batch(served, kernels):
    def latent(*patches, prompt="a (red:3) circle on a (blue background:-3)"):
        nodes = patched(*patches, kernels=kernels, batch=2, cfg=1.5, steps=2)
        nodes["encode"] = node(
            "H3KilnEncode", encoder=["encoder", 0], prompt=prompt, soft_start=True, prompt_weights=True
        )
        nodes["text"] = node("H3KilnToConditioning", conditioning=["encode", 0])
        return latent_of(served, nodes)

    expected = latent()
    hooked = latent(patch("idle wrapper"), patch("idle attention"), patch("idle blocks"))
    # Under an override, `reference` merges the weights in afterwards, where it otherwise uses a mask.
    assert distance(hooked, expected) < ROUNDING < distance(latent(prompt=PROMPT), expected)


def negate_values(block):
    block.attn.to_v.register_forward_hook(lambda module, inputs, values: -values)


def hide_text(model):
    """From the attention of the main blocks, which alone see more rows than the text's."""
    usual = F.scaled_dot_product_attention
    text_rows = []
    model.context_embedder.register_forward_pre_hook(lambda module, inputs: text_rows.append(inputs[0].shape[1]))

    def attention(query, key, value, **options):
        hidden = text_rows[-1] if text_rows and key.shape[2] == text_rows[-1] + 4 else 0
        return usual(query, key[:, :, hidden:], value[:, :, hidden:], **options)

    return attention


def change_stock(model, kind, monkeypatch):
    blocks = model.transformer_blocks
    if kind == "halved output":
        model.register_forward_hook(lambda module, inputs, outputs: (outputs[0] / 2,))
    elif kind == "reversed context":
        model.context_embedder.register_forward_pre_hook(lambda module, inputs: inputs[0].flip(1))
    elif kind == "negated values":
        for block in blocks:
            negate_values(block)
    elif kind == "hidden text":
        monkeypatch.setattr(F, "scaled_dot_product_attention", hide_text(model))
    elif kind == "skipped block":
        blocks[1].register_forward_hook(lambda module, inputs, output: inputs[0])
    else:
        negate_values(blocks[0])


@contextlib.contextmanager
def changed_stock(folder):
    pipe = oracle.stock(folder)
    original = pipe.transformer
    pipe.update_components(transformer=copy.deepcopy(original))
    try:
        yield pipe
    finally:
        pipe.update_components(transformer=original)


@pytest.mark.parametrize(
    "kind",
    ["halved output", "reversed context", "negated values", "hidden text", "skipped block", "one block's values"],
)
def test_a_patch_gives_diffusers_latent_with_the_same_change(served, sharded, monkeypatch, kind):
    plain = oracle.run(oracle.stock(sharded), PROMPT)[1]
    with changed_stock(sharded) as pipe:
        change_stock(pipe.transformer, kind, monkeypatch)
        expected = oracle.run(pipe, PROMPT)[1]
    assert distance(plain, expected) > 2 * ROUNDING
    for kernels in KERNELS:
        found = latent_of(served, patched(patch(kind), model="sharded", kernels=kernels))
        assert distance(found, expected) < ROUNDING, kernels


def test_skip_layer_guidance_is_the_difference_to_a_skipped_block(served):
    layers = {"double_layers": "1", "single_layers": "1", "start_percent": 0, "end_percent": 1}
    guidance = node("SkipLayerGuidanceDiT", **layers, scale=2, rescaling_scale=0)
    plain, skipped, guided = (
        latent_of(served, patched(*patches, steps=1)) for patches in ([], [patch("skipped block")], [guidance])
    )
    assert distance(guided, plain + 2 * (plain - skipped)) < 1e-5 < 0.01 < distance(guided, plain)


@pytest.mark.parametrize("kind", ["EasyCache", "LazyCache"])
def test_a_cache_skips_steps_only_as_its_threshold_says(served, kind):
    def cached(threshold):
        cache = node(kind, reuse_threshold=threshold, start_percent=0, end_percent=1, verbose=False)
        return latent_of(served, patched(cache))

    plain = latent_of(served, patched())
    assert torch.equal(cached(0), plain)
    assert 0.01 < distance(cached(3), plain) < 1
    none, some = map(int, re.findall(rf"{kind} - skipped (\d)/6", served.log())[-2:])
    assert none == 0 < some


def test_sigma_shift_and_noise_scale_set_the_samplers_sigmas_and_noise(served, plain):
    shift = node("MiniMaxH3SigmaShift", shift_video=12, shift_audio=3)
    assert distance(latent_of(served, patched(shift, steps=2)), make(plain, sigmas=[1, 12 / 13, 0]).latents) < 0.01
    assert torch.equal(latent_of(served, patched(node("ModelNoiseScale", noise_scale=1))), latent_of(served, patched()))
    noise = torch.randn(1, 24, 1, 4, 4, generator=torch.Generator().manual_seed(0))
    expected = oracle.run(oracle.stock(plain), PROMPT, latents=0.5 * noise)[1]
    assert distance(latent_of(served, patched(node("ModelNoiseScale", noise_scale=0.5))), expected) < ROUNDING


def test_the_device_selectors_pass_everything_on(served):
    expected = served.run(ksampler()).images[0]
    nodes = ksampler(model="plain")
    nodes["on0"] = node("SelectModelDevice", model=["model", 0], device="cpu")
    nodes["on1"] = node("SelectCLIPDevice", clip=["clip", 0], device="cpu")
    nodes["on2"] = node("SelectVAEDevice", vae=["vae", 0], device="default")
    nodes["sampler"]["inputs"]["model"] = ["on0", 0]
    nodes["text"]["inputs"]["clip"] = ["on1", 0]
    nodes["decode"]["inputs"]["vae"] = ["on2", 0]
    result = served.run(nodes)
    assert result.error is None and result.images[0].tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("inert", "says"),
    [
        (node("PerturbedAttentionGuidance", scale=3), "A guidance node patches attn1"),
        (node("TomePatchModel", ratio=0.3), "TomePatchModel (node patch0) patches attn1"),
        (node("FreeU_V2", b1=1.3, b2=1.4, s1=0.9, s2=0.2), "FreeU_V2 (node patch0) patches output_block"),
        (node("TorchCompileModel", backend="inductor"), "TorchCompileModel (node patch0) is left out"),
    ],
)
def test_a_patch_that_does_nothing_to_the_built_in_model_gets_a_note(served, inert, says):
    assert torch.equal(latent_of(served, patched(inert, patch("a note"))), latent_of(served, patched()))
    assert says in served.log()


@pytest.mark.parametrize(
    ("refused", "says"),
    [
        (patch("forward"), "TestPatch (node patch0) replaces diffusion_model.blocks.0.mlp.forward"),
        (patch("injection"), "TestPatch (node patch0) injects code"),
        (patch("missing part"), "TestPatch (node patch0) uses `double_blocks`"),
        (patch("other rope"), "TestPatch (node patch0) has a block replacement that changes the block's rope_freqs"),
        (patch("hooked layer"), "layer blocks.0.mlp"),
        (node("ModelComputeDtype", dtype="fp16"), "ModelComputeDtype (node patch0) asks for torch.float16"),
    ],
)
def test_a_patch_that_cannot_be_honoured_is_named(served, refused, says):
    assert says in served.run(patched(refused, patch("a note"))).error


def test_two_versions_of_the_model_and_another_models_sigmas_are_refused(served):
    def error(second, sigmas):
        nodes = patched(patch("a note"))
        conditionings = {"positive": ["text", 0], "negative": ["text", 0]}
        nodes["guider"] = node("DualModelGuider", model=["model", 0], model_negative=second, cfg=2, **conditionings)
        nodes["noise"] = node("RandomNoise", noise_seed=0)
        nodes["euler"] = node("KSamplerSelect", sampler_name="euler")
        nodes["sigmas"] = node("ManualSigmas", sigmas=sigmas)
        links = {name: [name, 0] for name in ("noise", "guider", "sigmas")}
        nodes["sampler"] = node("SamplerCustomAdvanced", sampler=["euler", 0], latent_image=["empty", 0], **links)
        return served.run(nodes).error

    assert error(["model", 0], "1, 0") is None
    assert "two versions of the model" in error(["patch0", 0], "1, 0")
    assert "sigmas end at 3" in error(["model", 0], "14, 3")


def test_nodes_that_need_the_weights_are_refused_by_name(served):
    model = {"model": ["model", 0]}
    hooks = node("CreateHookLora", lora_name="hook.safetensors", strength_model=1, strength_clip=1)
    save_lora(served, "hook.safetensors")
    train = defaults(served, "TrainLoraNode") | model | {"latents": ["empty", 0], "positive": ["text", 0]}
    generate = {"clip": ["clip", 0], "prompt": "hello", "max_length": 8, "sampling_mode": "off"}
    for kind, inputs, says in [
        ("ModelMergeSimple", {"model1": ["model", 0], "model2": ["model", 0], "ratio": 0.5}, "merges"),
        ("ModelSave", model | {"filename_prefix": "model"}, "saves"),
        ("TrainLoraNode", train, "needs its own copy"),
        ("SetClipHooks", {"clip": ["clip", 0], "hooks": ["hooks", 0]} | defaults(served, "SetClipHooks"), "puts hooks"),
        ("TextGenerate", generate, "writes text"),
        ("CLIPSetLastLayer", {"clip": ["clip", 0], "stop_at_clip_layer": -2}, "chooses"),
        ("CLIPMergeSimple", {"clip1": ["clip", 0], "clip2": ["clip", 0], "ratio": 0.5}, "merges"),
        ("VAESave", {"vae": ["vae", 0], "filename_prefix": "vae"}, "uses `get_sd`"),
    ]:
        nodes = {name: each for name, each in patched().items() if name not in ("sampler", "latent")}
        nodes |= {"hooks": hooks, "it": node(kind, **inputs)}
        if not kind.endswith("Save"):
            nodes["shown"] = node("PreviewAny", source=["it", 0])
        assert f"{kind} (node it) {says}" in served.run(nodes).error
    nodes = patched(positive=["hooked", 0]) | {"hooks": hooks}
    properties = {"strength": 1, "set_cond_area": "default", "hooks": ["hooks", 0]}
    nodes["hooked"] = node("ConditioningSetProperties", cond_NEW=["text", 0], **properties)
    assert "Create Hook LoRA" in served.run(nodes).error


def defaults(served, kind):
    values = {}
    for name, (type_, *rest) in served.get(f"/object_info/{kind}")[kind]["input"]["required"].items():
        options = rest[0] if rest else {}
        if "default" in options or "options" in options:
            values[name] = options["default"] if "default" in options else options["options"][0]
        elif isinstance(type_, list):
            values[name] = type_[0]
    return values


def test_the_packs_sampler_names_a_patch_that_it_cannot_apply(served):
    error = served.run(with_the_packs_sampler(patched(patch("idle attention"), patch("a note")))).error
    assert "TestPatch (node patch0) replaces the attention" in error and "use KSampler" in error

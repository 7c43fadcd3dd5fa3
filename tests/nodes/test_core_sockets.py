"""Core's samplers, text encode, conditioning and LoRA nodes on the pack's models."""

import copy

import pytest
import torch
from api_tools import noise
from core_graphs import ksampler, latent_of
from oracle import distance
from running import CPU, PROMPT, SMALL, at, encode, generate, graph, make, node
from safetensors.torch import save_file

from h3_kiln.engine.conditioning import Conditioning, Segment
from h3_kiln.engine.pictures.start import Start
from h3_kiln.loaders.lora.adapter import with_lora
from h3_kiln.loaders.open import open_transformer, open_vae
from h3_kiln.pipeline.request import Request

OTHER = "Two ferns, seen from above."


def near(found, result):
    return distance(found, result.latents) < 0.01


def as_sampler(nodes, conditioning):
    """The pack's Sampler in KSampler's place."""
    nodes["sampler"] = graph()["sampler"]
    nodes["sampler"]["inputs"]["conditioning"] = conditioning
    nodes["latent"]["inputs"]["samples"] = ["sampler", 1]
    return {name: each for name, each in nodes.items() if name not in ("decode", "save")}


@pytest.mark.parametrize("model", ["plain", "sharded"])
def test_ksampler_gives_the_samplers_picture_and_reloads_nothing(served, request, model):
    served.run(graph(model, encoder="bf16", seed=3))
    before = served.get("/h3-kiln/status")["components"]
    found, folder = latent_of(served, ksampler(model, seed=3)), request.getfixturevalue(model)
    assert near(found, make(folder, seed=3)) and not near(found, make(folder, OTHER, seed=3))
    assert sorted(map(str, served.get("/h3-kiln/status")["components"])) == sorted(map(str, before))


def with_encode(nodes, images=(), **options):
    nodes |= {f"image{n}": node("LoadImage", image=name) for n, name in enumerate(images, 1)}
    sockets = {f"images.image_{n}": [f"image{n}", 0] for n in range(1, len(images) + 1)}
    nodes["encode"] = node("H3KilnEncode", encoder=["encoder", 0], prompt=PROMPT, **sockets, **options)
    nodes["text"] = node("H3KilnToConditioning", conditioning=["encode", 0], vae=["vae", 0], width=64, height=64)
    return nodes


def test_an_edit_and_a_soft_start_through_to_conditioning(served, sharded, plain):
    photos = [noise(111, 79), noise(seed=1)]
    names = [served.upload(photo, f"core{n}.png") for n, photo in enumerate(photos)]
    expected = make(sharded, images=photos, seed=0, batch_size=2)
    assert near(latent_of(served, with_encode(ksampler("sharded", batch=2), names)), expected)
    assert near(
        latent_of(served, as_sampler(with_encode(ksampler("sharded"), names), ["text", 0])),
        make(sharded, images=photos),
    )
    following = with_encode(ksampler("sharded", latent_image=["text", 1]), names)
    following["text"]["inputs"] |= {"width": 0, "height": 0}
    assert near(latent_of(served, following), make(sharded, images=photos, width=0, height=0))
    soft = make(plain, conditioning=encode(plain, soft_start=True))
    assert near(latent_of(served, with_encode(ksampler(), soft_start=True)), soft) and not near(
        soft.latents, make(plain)
    )


def test_cores_conditioning_nodes_keep_their_meaning_in_both_samplers(served, plain):
    first, second = (encode(plain, prompt) for prompt in (PROMPT, OTHER))
    (a,), (b,) = first.segments, second.segments
    nodes = {
        "other": node("CLIPTextEncode", clip=["clip", 0], text=OTHER),
        "concat": node("ConditioningConcat", conditioning_to=["text", 0], conditioning_from=["other", 0]),
        "zero": node("ConditioningZeroOut", conditioning=["text", 0]),
        "early": node("ConditioningSetTimestepRange", conditioning=["text", 0], start=0, end=0.4),
        "late": node("ConditioningSetTimestepRange", conditioning=["other", 0], start=0.4, end=1),
        "ranges": node("ConditioningCombine", conditioning_1=["early", 0], conditioning_2=["late", 0]),
        "both": node("ConditioningCombine", conditioning_1=["text", 0], conditioning_2=["other", 0]),
    }
    for name, segments in {
        "concat": (a, b),
        "zero": (Segment(0 * a.embeddings, a.tags),),
        "ranges": (Segment(a.embeddings, a.tags, stop=3), Segment(b.embeddings, b.tags, start=3)),
    }.items():
        expected = make(plain, conditioning=Conditioning(segments, (), first.encoder))
        assert near(latent_of(served, ksampler(positive=[name, 0]) | nodes), expected), name
        assert near(latent_of(served, as_sampler(ksampler() | nodes, [name, 0])), expected), name
        assert not near(expected.latents, make(plain))
    assert "Use KSampler" in served.run(as_sampler(ksampler() | nodes, ["both", 0])).error
    assert latent_of(served, ksampler(positive=["both", 0]) | nodes).isfinite().all()


def custom(sampler, sigmas):
    links = {"noise": ["noise", 0], "guider": ["guider", 0], "sampler": ["method", 0], "sigmas": ["sigmas", 0]}
    return ksampler(kernels="reference") | {
        "noise": node("RandomNoise", noise_seed=0),
        "guider": node("BasicGuider", model=["model", 0], conditioning=["text", 0]),
        "method": sampler,
        "sigmas": sigmas,
        "sampler": node("SamplerCustomAdvanced", **links, latent_image=["empty", 0]),
    }


def test_lcm_is_cores_sample_lcm_and_sigmas_are_cores(served, plain):
    lcm = node("SamplerLCM", s_noise=1.1, s_noise_end=0.9, noise_clip_std=0)
    simple = node("BasicScheduler", model=["model", 0], scheduler="simple", steps=6, denoise=1)
    found = latent_of(served, custom(lcm, simple))
    assert near(found, make(plain, method="lcm", kernels="reference")) and not near(found, make(plain))
    manual = node("ManualSigmas", sigmas="1, 0.96, 0.8, 0.3, 0")
    nodes, expected = (
        custom(node("KSamplerSelect", sampler_name="euler"), manual),
        make(plain, sigmas=[1, 0.96, 0.8, 0.3, 0]),
    )
    assert near(latent_of(served, nodes), expected)
    nodes = as_sampler(
        nodes | {"schedule": node("H3KilnSchedule", steps=6, draft_steps=0, method="euler", sigmas=["sigmas", 0])},
        ["text", 0],
    )
    nodes["sampler"]["inputs"]["schedule"] = ["schedule", 0]
    assert near(latent_of(served, nodes), expected)


def test_denoise_a_noise_mask_and_two_stages(served, plain):
    start, mask = make(plain, seed=9).latents, torch.nn.functional.pad(torch.ones(1, 64, 32), (0, 32))
    first = {
        "first": ksampler(seed=9)["sampler"],
        "all": node("SolidMask", value=0, width=64, height=64),
        "left": node("SolidMask", value=1, width=32, height=64),
    }
    first["mask"] = node("MaskComposite", destination=["all", 0], source=["left", 0], x=0, y=0, operation="add")
    first["masked"] = node("SetLatentNoiseMask", samples=["first", 0], mask=["mask", 0])
    half = latent_of(served, ksampler(latent_image=["first", 0], steps=3, denoise=0.5) | first)
    assert near(half, make(plain, start=Start.of({"samples": start}, None), denoise=0.5))
    assert near(
        latent_of(served, ksampler(latent_image=["masked", 0]) | first),
        make(plain, start=Start.of({"samples": start}, mask)),
    )

    def stage(latent, begin, end):
        inputs = {
            name: value
            for name, value in ksampler(latent_image=latent)["sampler"]["inputs"].items()
            if name not in ("seed", "denoise")
        }
        on = ("disable", "enable")
        return node(
            "KSamplerAdvanced",
            **inputs,
            noise_seed=0,
            add_noise=on[not begin],
            start_at_step=begin,
            end_at_step=end,
            return_with_leftover_noise=on[end < 6],
        )

    assert near(
        latent_of(served, ksampler() | {"first": stage(["empty", 0], 0, 2), "sampler": stage(["first", 0], 2, 6)}),
        make(plain),
    )


def test_every_sampler_and_scheduler_runs(served):
    inputs = served.get("/object_info/KSampler")["KSampler"]["input"]["required"]
    samplers, schedulers = inputs["sampler_name"][0], inputs["scheduler"][0]
    for number, name in enumerate(samplers):
        if name != "dpm_adaptive":  # it takes hundreds of steps on random weights
            nodes = ksampler(sampler_name=name, scheduler=schedulers[number % len(schedulers)], steps=3, side=48)
            assert latent_of(served, nodes).shape == (1, 24, 1, 3, 3), name


def test_cfg_previews_cancel_and_unload(served, plain):
    events = served.events(ksampler(cfg=2.5, seed=4))
    assert events.result.error is None and events.previews
    assert any("distilled for 1" in m["data"]["text"] for m in events.messages if m["type"] == "h3-kiln.progress")
    sent = []

    def cancel(message):
        if message["type"] == "progress" and message["data"]["node"] == "sampler" and not sent:
            sent.append(served.post("/interrupt", {}))

    assert served.events(ksampler(side=1024, steps=500), cancel).result.error == "interrupted"
    served.post("/free", {"unload_models": True})
    served.run({"status": node("H3KilnStatus")})
    assert served.get("/h3-kiln/status")["resident_bytes"] == 0
    assert near(latent_of(served, ksampler(seed=5)), make(plain, seed=5))


@pytest.mark.parametrize(
    "layer", ["transformer.transformer_blocks.0.attn.to_out.0", "diffusion_model.blocks.1.attn.out_proj"]
)
def test_load_lora_gives_what_the_packs_node_gives(served, plain, layer):
    random, path = torch.Generator().manual_seed(0), served.base / f"models/loras/core-{layer[:4]}.safetensors"
    path.parent.mkdir(exist_ok=True)
    shapes = {f"{layer}.lora_A.weight": (4, 128), f"{layer}.lora_B.weight": (64, 4)}
    save_file({name: torch.randn(shape, generator=random) / 2 for name, shape in shapes.items()}, path, {"alpha": "2"})
    nodes = ksampler(model="plain")
    nodes["one"] = node("LoraLoaderModelOnly", model=["model", 0], lora_name=path.name, strength_model=0.5)
    nodes["two"] = node(
        "LoraLoader", model=["one", 0], clip=["clip", 0], lora_name=path.name, strength_model=0.3, strength_clip=1
    )
    nodes["sampler"]["inputs"]["model"], nodes["text"]["inputs"]["clip"] = ["two", 0], ["two", 1]
    handle = with_lora(open_transformer(at(plain)), at(path), 0.8)
    expected = generate(handle, open_vae(at(plain)), encode(plain), Request(**SMALL), CPU)
    assert near(latent_of(served, nodes), expected) and not near(expected.latents, make(plain))
    assert "lora key not loaded" not in served.log()
    assert near(latent_of(served, ksampler(steps=6, denoise=1.0, seed=2)), make(plain, seed=2))


@pytest.mark.parametrize(
    ("patch", "says"),
    [
        (node("TomePatchModel", ratio=0.3), "attn1_patch"),
        (node("PerturbedAttentionGuidance", scale=3), "patches_replace attn1"),
        (
            node("EasyCache", reuse_threshold=0.2, start_percent=0.15, end_percent=0.95, verbose=False),
            "cannot apply this patch",
        ),
        (node("ModelMergeSimple", model2=["model", 0], ratio=0.5), "merges the model's weights"),
    ],
    ids=lambda value: value["class_type"] if isinstance(value, dict) else "",
)
def test_a_patch_that_cannot_be_honoured_is_named(served, patch, says):
    patch["inputs"]["model1" if "model2" in patch["inputs"] else "model"] = ["model", 0]
    nodes = ksampler(model="plain") | {"patch": patch}
    nodes["sampler"]["inputs"]["model"] = ["patch", 0]
    assert says in served.run(nodes).error


def test_another_models_conditioning_or_a_controlnet_is_refused_before_the_load(served):
    from h3_kiln.nodes.host import conditioning

    served.post("/free", {"unload_models": True})
    nodes = ksampler()
    nodes["encoder"]["inputs"]["model"] = "sharded"
    for wired in (nodes, as_sampler(copy.deepcopy(nodes), ["text", 0])):
        assert "width 128, but the transformer plain takes width 64" in served.run(wired).error
    assert "transformer" not in [part["kind"] for part in served.get("/h3-kiln/status")["components"]]
    with pytest.raises(ValueError, match="a ControlNet"):
        conditioning.segments_of(torch.zeros(1, 3, 64), {"control": object()})

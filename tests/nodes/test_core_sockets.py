"""ComfyUI's own samplers, text encode and conditioning nodes on the pack's models."""

import copy
import dataclasses

import pytest
import torch
from api_tools import noise
from core_graphs import ksampler, latent_of
from oracle import distance
from running import CPU, PROMPT, at, encode, graph, make, node

from h3_kiln.engine.conditioning import Conditioning, EncodedReference, Segment
from h3_kiln.engine.pictures.start import Start
from h3_kiln.engine.progress import Progress
from h3_kiln.engine.size import Size
from h3_kiln.loaders.open import open_encoder
from h3_kiln.pipeline.encoding import Encoding
from h3_kiln.pipeline.executor import LocalExecutor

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
    # A prompt of this test's own, since one that the server remembers would not load the encoder.
    served.run(graph(model, "a prompt that loads everything", encoder="bf16", seed=3))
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
    first = {"first": ksampler(seed=9)["sampler"], **left_half()}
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


def test_status_shows_ksamplers_own_run(served):
    served.run(graph(encoder="bf16", width=96, height=96))
    nodes = {name: each for name, each in ksampler(seed=6).items() if name not in ("decode", "save")}
    assert served.run(nodes).error is None
    last_run = served.get("/h3-kiln/status")["last_run"]
    assert last_run["canvas"] == [64, 64] and "sampling" in str(last_run) and "decoding" not in str(last_run)


def test_prompt_weights_go_through_cores_conditioning_to_both_samplers(served, plain):
    weighted = "a (red:3) circle on a (blue background:-3)"
    encoder = open_encoder(at(plain), "bf16")
    own = LocalExecutor(CPU).encode(Encoding(encoder, weighted, [], False, prompt_weights=True), Progress())
    other = encode(plain, OTHER)
    nodes = ksampler(prompt=weighted)
    nodes["clip"]["inputs"]["prompt_weights"] = True
    nodes["other"] = node("CLIPTextEncode", clip=["clip", 0], text=OTHER)
    nodes["concat"] = node("ConditioningConcat", conditioning_to=["other", 0], conditioning_from=["text", 0])
    for name, segments in {"text": own.segments, "concat": other.segments + own.segments}.items():
        expected = make(plain, conditioning=Conditioning(segments, (), own.encoder))
        unweighted = tuple(dataclasses.replace(segment, weights=None) for segment in segments)
        assert not near(expected.latents, make(plain, conditioning=Conditioning(unweighted, (), own.encoder)))
        nodes["sampler"]["inputs"]["positive"] = [name, 0]
        assert near(latent_of(served, nodes), expected), name
        assert near(latent_of(served, as_sampler(copy.deepcopy(nodes), [name, 0])), expected), name


def test_a_blank_prompt_is_the_pad_token_or_the_pictures_alone(served, sharded):
    guided = ksampler("sharded", cfg=2)
    through_encode = copy.deepcopy(guided)
    through_encode["encode"] = node("H3KilnEncode", encoder=["encoder", 0], prompt="")
    through_encode["blank"] = node("H3KilnToConditioning", conditioning=["encode", 0])
    assert torch.equal(latent_of(served, guided), latent_of(served, through_encode))
    pictures_alone = with_encode(ksampler("sharded"), [served.upload(noise(), "alone.png")])
    pictures_alone["encode"]["inputs"]["prompt"] = ""
    assert near(latent_of(served, pictures_alone), make(sharded, "", [noise()]))


def test_inpaint_model_conditioning_is_a_noise_mask(served):
    nodes = ksampler(latent_image=["masked", 0]) | left_half()
    nodes["photo"] = node("LoadImage", image=served.upload(noise(64, 64), "inpaint.png"))
    nodes["start"] = node("VAEEncode", pixels=["photo", 0], vae=["vae", 0])
    nodes["masked"] = node("SetLatentNoiseMask", samples=["start", 0], mask=["mask", 0])
    expected = latent_of(served, nodes)
    links = {"positive": ["text", 0], "negative": ["blank", 0], "vae": ["vae", 0], "pixels": ["photo", 0]}
    nodes["inpaint"] = node("InpaintModelConditioning", **links, mask=["mask", 0], noise_mask=True)
    nodes["sampler"]["inputs"] |= {
        "positive": ["inpaint", 0],
        "negative": ["inpaint", 1],
        "latent_image": ["inpaint", 2],
    }
    assert torch.equal(latent_of(served, nodes), expected)


def test_set_reference_latent_gives_a_reference(served, plain):
    reference = make(plain, seed=9).latents
    text = encode(plain)
    encoded = (EncodedReference(reference[:, :, 0], False, Size(64, 64)),)
    expected = make(plain, conditioning=Conditioning(text.segments, (), text.encoder, encoded))
    nodes = ksampler(positive=["referring", 0])
    nodes["first"] = ksampler(seed=9)["sampler"]
    nodes["referring"] = node("ReferenceLatent", conditioning=["text", 0], latent=["first", 0])
    assert near(latent_of(served, nodes), expected) and not near(expected.latents, make(plain))
    assert near(latent_of(served, as_sampler(copy.deepcopy(nodes), ["referring", 0])), expected)
    nodes["referring"]["inputs"]["latent"] = ["empty", 0]
    assert "Set Reference Latent is [1, 4, 8, 8]" in served.run(nodes).error


def left_half():
    return {
        "all": node("SolidMask", value=0, width=64, height=64),
        "left": node("SolidMask", value=1, width=32, height=64),
        "mask": node("MaskComposite", destination=["all", 0], source=["left", 0], x=0, y=0, operation="add"),
    }


def test_an_area_is_that_part_of_the_frame_however_it_is_given(served):
    def one_step(area):
        nodes = ksampler(positive=["both", 0], side=128, steps=1) | left_half()
        nodes["other"] = node("CLIPTextEncode", clip=["clip", 0], text=OTHER)
        nodes["area"] = node(area.pop("kind"), conditioning=["other", 0], strength=1, **area)
        nodes["both"] = node("ConditioningCombine", conditioning_1=["text", 0], conditioning_2=["area", 0])
        return nodes

    whole = latent_of(served, ksampler(side=128, steps=1))
    in_pixels = latent_of(served, one_step({"kind": "ConditioningSetArea", "width": 64, "height": 128, "x": 0, "y": 0}))
    in_shares = latent_of(
        served, one_step({"kind": "ConditioningSetAreaPercentage", "width": 0.5, "height": 1, "x": 0, "y": 0})
    )
    in_bounds = latent_of(
        served, one_step({"kind": "ConditioningSetMask", "mask": ["mask", 0], "set_cond_area": "mask bounds"})
    )
    masked = latent_of(
        served, one_step({"kind": "ConditioningSetMask", "mask": ["mask", 0], "set_cond_area": "default"})
    )
    assert torch.equal(in_pixels, in_shares)
    for found in (in_pixels, in_bounds, masked):
        assert torch.allclose(found[..., 4:], whole[..., 4:], atol=1e-5)
        assert all(distance(found[..., column], whole[..., column]) > 0.005 for column in range(4))
    outside = one_step({"kind": "ConditioningSetArea", "width": 64, "height": 64, "x": 128, "y": 0})
    assert "outside the picture, which is 128x128" in served.run(outside).error


def test_another_models_conditioning_or_a_controlnet_is_refused_before_the_load(served):
    from h3_kiln.nodes.host import conditioning

    served.post("/free", {"unload_models": True})
    nodes = ksampler()
    nodes["encoder"]["inputs"]["model"] = "sharded"
    for wired in (nodes, as_sampler(copy.deepcopy(nodes), ["text", 0])):
        assert "width 128, but the transformer plain takes width 64" in served.run(wired).error
    assert "transformer" not in [part["kind"] for part in served.get("/h3-kiln/status")["components"]]
    with pytest.raises(ValueError, match="a ControlNet"):
        conditioning.check_usable({"control": object()})

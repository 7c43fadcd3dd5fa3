"""What a user of the canvas sees: progress, previews, Cancel, core's VAE nodes, and a PNG that remakes itself."""

import json
import time

import numpy as np
import oracle
import pytest
import torch
from PIL import Image
from running import graph, make, node
from skimage import data

from h3_kiln.engine.progress import Progress


def test_loading_sampling_and_decoding_show_progress_and_six_previews(served):
    served.post("/free", {"unload_models": True})
    events = served.events(graph(prompt="a prompt of its own, {kept|as} (written:1.2)", width=300, height=301))
    stages = [m["data"]["text"].split("...")[0] for m in events.messages if m["type"] == "h3-kiln.progress"]
    for stage in ("Loading the encoder", "Encoding", "Sampling", "Decoding"):
        assert stage in stages
    assert "(written:1.2) is taken as written" in events.result.text
    served.post("/free", {"unload_models": True})
    events = served.events(graph(prompt="a prompt of its own, {kept|as} (written:1.2)", width=300, height=301, seed=1))
    finished = {bar["max"] for bar in events.progress if bar["node"] == "sampler" and bar["value"] == bar["max"]}
    assert {1000, 6 * 3, 4} <= finished  # loading, blocks and tiles
    assert len(events.previews) == 6
    assert "Canvas 288x288, resized to 300x301\nTransformer bf16, encoder nf4, kernels fast" in events.result.text


def test_cancel_stops_the_sampler_and_the_next_run_is_right(served):
    before, sent = served.run(graph(seed=11)).images[0], []

    def cancel(message):
        if message["type"] == "progress" and message["data"]["max"] == 64 * 18 and not sent:
            sent.append(served.post("/interrupt", {}))

    events = served.events(graph(width=1024, height=1024, batch_size=64), cancel)
    assert events.result.error == "interrupted"
    assert max(bar["value"] for bar in events.progress if bar["max"] == 64 * 18) < 200
    served.post("/free", {"free_memory": True})
    assert served.run(graph(seed=11)).images[0].tobytes() == before.tobytes()


class Stop(BaseException):
    """Like ComfyUI's own, it is not an Exception."""


class Recorder(Progress):
    def __init__(self, stop_at=None):
        self.updates, self.stop_at = [], stop_at

    def update(self, stage, done, total):
        self.updates.append((stage, done))
        if (stage, done) == self.stop_at:
            raise Stop


@pytest.mark.parametrize(("kernels", "tiles"), [("reference", list(range(13))), ("fast", [0, 8, 12])])
def test_cancel_is_heard_at_every_layer_block_and_tile(plain, empty_cache, kernels, tiles):
    progress = Recorder()
    make(plain, progress=progress, kernels=kernels, width=832, height=512)
    for stage, expected in (("encoding", range(1, 51)), ("sampling", range(19)), ("decoding", tiles)):
        assert sorted({done for name, done in progress.updates if name == stage}) == list(expected)
    with pytest.raises(Stop):
        make(plain, progress=(progress := Recorder(("sampling", 4))), kernels=kernels)
    assert progress.updates[-1] == ("sampling", 4)


def test_a_saved_png_gives_its_picture_again(served):
    first = served.run(graph(seed=2**63 + 5, width=120, height=90)).images[0]
    served.post("/free", {"free_memory": True})
    served.run(graph(seed=1))  # ComfyUI frees between two jobs, which may be after this one
    again = served.run(json.loads(first.info["prompt"]))
    assert "sampler" not in again.cached
    assert again.images[0].tobytes() == first.tobytes()


@pytest.mark.parametrize("tiled", [False, True])
def test_cores_vae_nodes_take_our_vae(served, plain, tiled):
    photo = Image.fromarray(data.astronaut()).resize((250, 135))
    suffix = "Tiled" * tiled
    tiling = {"tile_size": 512, "overlap": 64, "temporal_size": 64, "temporal_overlap": 8} if tiled else {}
    wired = graph(width=320, height=288) | {
        "decode": node(f"VAEDecode{suffix}", samples=["sampler", 1], vae=["vae", 0], **tiling),
        "save2": node("SaveImage", images=["decode", 0], filename_prefix="test"),
        "photo": node("LoadImage", image=served.upload(photo, "vae.png")),
        "there": node(f"VAEEncode{suffix}", pixels=["photo", 0], vae=["vae", 0], **tiling),
        "back": node("VAEDecode", samples=["there", 0], vae=["vae", 0]),
        "save3": node("SaveImage", images=["back", 0], filename_prefix="test"),
    }
    sampled, decoded, round_trip = served.run(wired).images
    assert decoded.tobytes() == sampled.tobytes()
    mean, std = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    pixels = (torch.from_numpy(np.array(photo))[3:131, 5:245] / 255 - mean) / std
    with torch.no_grad():
        expected = oracle.stock(plain).vae(pixels.permute(2, 0, 1)[None]).sample[0].permute(1, 2, 0) * std + mean
    assert np.abs(np.array(round_trip) - expected.clamp(0, 1).numpy() * 255).mean() < 1.5


def test_a_latent_of_another_model_is_named(served):
    wired = {
        "vae": node("H3KilnVAELoader", model="plain"),
        "empty": node("EmptyLatentImage", width=64, height=64, batch_size=1),
        "decode": node("VAEDecode", samples=["empty", 0], vae=["vae", 0]),
        "save": node("SaveImage", images=["decode", 0], filename_prefix="test"),
    }
    assert "this VAE takes [batch, 24, 1, height, width]" in served.run(wired).error


def test_a_cancelled_run_is_not_part_of_the_last_one(served):
    served.post("/free", {"unload_models": True})
    sent = []

    def cancel(message):
        if message["type"] == "h3-kiln.progress" and "Sampling" in message["data"]["text"] and not sent:
            sent.append(served.post("/interrupt", {}))

    assert (
        served.events(graph(prompt="cancelled", width=1024, height=1024, batch_size=50), cancel).result.error
        == "interrupted"
    )
    served.run(graph(prompt="cancelled"))
    assert "encoding" not in [stage["name"] for stage in served.get("/h3-kiln/status")["last_run"]["stages"]]


def test_a_time_is_forecast_only_from_a_similar_run_and_a_batch_has_one_decode_bar(served):
    size = {"width": 1280, "height": 1280, "precision": "fp8"}
    first, second = served.run(graph(**size)), served.events(graph(**size, batch_size=2))
    assert "about" not in first.text and "sampling: about" in second.result.text
    bars = [bar["value"] for bar in second.progress if bar["max"] == 98]
    assert bars == sorted(bars) and bars[-1] == 98


def test_empty_lists_and_unknown_inputs_get_a_reason(served):
    nodes = graph() | {"lora": node("H3KilnLoRA", transformer=["transformer", 0], strength=1)}
    nodes["sampler"]["inputs"]["transformer"] = ["lora", 0]
    assert served.run(nodes).error == "Required input is missing: lora"  # core's words
    nodes["lora"]["inputs"]["lora"] = None
    assert "No lora is chosen" in served.run(nodes).error
    for given, reason in (({}, "Required input is missing: file"), ({"file": None}, "No conditioning is chosen")):
        assert reason in served.run(graph() | {"encode": node("H3KilnLoadConditioning", **given)}).error
    assert "Sampler has no input negative. Its inputs are" in served.run(graph(negative=["encode", 0])).error


def test_conditioning_in_a_dated_subfolder_is_listed(served):
    saving = node("H3KilnSaveConditioning", conditioning=["encode", 0], filename_prefix="a/b/%date:yyyy-MM%/c")
    assert served.run(graph() | {"keep": saving}).error is None
    assert f"a/b/{time.strftime('%Y-%m')}/c_00001_" in str(served.get("/object_info/H3KilnLoadConditioning"))


def test_the_sampler_shows_its_seeds_and_its_steps(served):
    schedule = node("H3KilnSchedule", steps=1, draft_steps=0, method="euler")
    text = served.run(graph(seed=5, batch_size=3, schedule=["schedule", 0]) | {"schedule": schedule}).text
    assert "Seeds 5 to 7" in text and "1 euler step: 1, 0" in text


def test_encode_gives_its_own_result_although_the_sampler_then_refuses(served):
    """ComfyUI keeps Encode's result, and shows it again after the run that is put right."""
    served.upload(Image.new("RGB", (512, 64)), "thin.png")
    nodes = graph("sharded", images=["thin.png"], width=0, height=16384)
    assert "a canvas is at most" in served.run(nodes).error
    nodes["sampler"]["inputs"]["height"] = 0
    result = served.run(nodes)
    assert "encode" in result.cached and "encoder tokens" in result.text


def test_the_sampler_takes_a_latent_with_an_odd_side(served):
    nodes = graph(width=0, height=0, start=["latent", 0], denoise=0.5) | {
        "photo": node("LoadImage", image=served.upload(Image.new("RGB", (128, 80), "red"), "odd.png")),
        "latent": node("VAEEncode", pixels=["photo", 0], vae=["vae", 0]),
    }
    assert served.run(nodes).images[0].size == (128, 80)


def test_a_start_with_a_mask_and_outpainting_keep_the_rest_exactly(served):
    photo = Image.fromarray(data.chelsea()).resize((96, 64))
    nodes = graph(width=0, height=0, start=["padded", 0], mask=["padded", 1]) | {
        "photo": node("LoadImage", image=served.upload(photo, "to widen.png")),
        "padded": node("ImagePadForOutpaint", image=["photo", 0], left=32, top=0, right=0, bottom=0, feathering=0),
    }
    (wider,) = served.run(nodes).images
    assert wider.size == (128, 64) and wider.crop((32, 0, 128, 64)).tobytes() == photo.tobytes()
    assert len(wider.crop((0, 0, 32, 64)).getcolors(4096)) > 100

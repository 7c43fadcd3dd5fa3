"""References, sizes, batches, soft start and saved conditioning. Parity of edits is in test_parity.py."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import oracle
import pytest
import torch
from diffusers.modular_pipelines.minimax_h3_image.encoders import get_qwen3vl_prompt_embeds
from PIL import Image
from running import PROMPT, at, encode, graph, make, node
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from skimage import data

from h3_kiln.engine.conditioning import Conditioning, Segment
from h3_kiln.engine.pictures.references import Picture, to_images
from h3_kiln.engine.size import Size
from h3_kiln.errors import KilnError
from h3_kiln.loaders import conditioning_file
from h3_kiln.loaders.open import open_encoder
from h3_kiln.pipeline.encoding import Encoding
from h3_kiln.pipeline.request import Request
from h3_kiln.pipeline.vae_stages import whole_tokens

CAT, COFFEE = (Image.fromarray(pixels).resize((96, 64)) for pixels in (data.chelsea(), data.coffee()))
SAVED = Path(__file__).parents[1].joinpath("frozen/conditioning-v1.h3kiln.safetensors")


@pytest.fixture(scope="module")
def photos(served):
    return [served.upload(CAT, "cat.png"), served.upload(COFFEE, "coffee.png")]


def rewired(wired, **sockets):
    inputs = {name: value for name, value in wired["encode"]["inputs"].items() if not name.startswith("images")}
    wired["encode"]["inputs"] = inputs | {f"images.{name}": [source, 0] for name, source in sockets.items()}
    return wired


def test_a_batch_on_one_socket_is_used_whole_and_in_order(served, photos):
    batch = {"batch": node("ImageBatch", image1=["image1", 0], image2=["image2", 0])}
    together = served.run(rewired(graph("sharded", images=photos) | batch, image_1="batch", image_2="image1"))
    apart = served.run(graph("sharded", images=[*photos, photos[0]]))
    assert together.images[0].tobytes() == apart.images[0].tobytes()
    assert "Picture 3: 96x64, 6 more tokens" in together.text


def test_nothing_is_dropped_or_renumbered(served, photos):
    def wired(prompt=PROMPT):
        many = node("RepeatImageBatch", image=["image1", 0], amount=16)
        return graph("sharded", prompt, images=photos) | {"many": many}

    for bad, says in (
        (rewired(wired(), image_1="image1", image_3="image2"), "image_2 is empty"),
        (wired("put <Picture 3> on the table"), "only Pictures 1 to 2"),
        (wired("<Picture 0>"), "only Pictures 1 to 2"),
        (rewired(wired(), image_1="many", image_2="image1"), "17 pictures"),
        (rewired(wired(), image_1="image1", image_17="image2"), "no input images.image_17"),
        (wired("<|vision_start|>"), "vision marker"),
    ):
        assert says in served.run(bad).error
    assert "Picture 16" in served.run(rewired(wired("<Picture 16>"), image_1="many")).text


def test_a_reference_can_be_shrunk_or_shown_to_the_encoder_alone(served, photos):
    def run(**settings):
        reference = {"ref": node("H3KilnReference", image=["image1", 0], **settings)}
        return served.run(rewired(graph("sharded", images=photos[:1]) | reference, image_1="ref"))

    usual, small, shown = (
        run(short_edge=0, use="both"),
        run(short_edge=32, use="both"),
        run(short_edge=0, use="encoder only"),
    )
    assert usual.images[0].tobytes() == served.run(graph("sharded", images=photos[:1])).images[0].tobytes()
    assert "Picture 1: 64x32, 2 more tokens" in small.text
    tokens = [int(result.text.split(" tokens. Predicted")[0].split()[-1]) for result in (usual, shown)]
    assert tokens[0] - tokens[1] == 6
    assert len({result.images[0].tobytes() for result in (usual, small, shown)}) == 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
def test_every_8_bit_value_survives_as_an_image(dtype):
    values = torch.arange(256, dtype=torch.uint8).view(1, 16, 16, 1)
    for channels, mode in ((1, "RGB"), (2, "RGBA"), (3, "RGB"), (4, "RGBA")):
        (image,) = to_images((values.expand(1, 16, 16, channels) / 255).to(dtype), "image")
        assert image.mode == mode
        assert np.array_equal(np.array(image), values[0].expand(16, 16, len(mode)))


@pytest.mark.parametrize(
    ("batch", "says"),
    [(torch.full((1, 40, 40, 3), torch.nan), "NaN"), (torch.zeros(0, 40, 40, 3), "shape"), ("text", "not an IMAGE")],
)
def test_what_is_not_a_picture_is_named(batch, says):
    with pytest.raises(KilnError, match=f"image_2.*{says}"):
        to_images(batch, "image_2")


def test_odd_pictures_work_or_are_refused_with_the_reason(sharded):
    clear = CAT.convert("RGBA")
    clear.putalpha(100)
    assert torch.equal(make(sharded, images=[clear]).pixels, make(sharded, images=[CAT]).pixels)
    assert (
        "Picture 1 has transparency" in Encoding(open_encoder(at(sharded)), PROMPT, [Picture(clear)], False).warnings[0]
    )
    assert encode(sharded, images=[CAT.resize((9000, 6000))]).references[0].pixels.shape == (128, 192, 3)
    for size, says in (((31, 100), "32 pixels or more"), ((2000, 40), "thinner than 8:1")):
        with pytest.raises(KilnError, match=f"Picture 2 is {size[0]}x{size[1]}.*{says}"):
            encode(sharded, images=[CAT, CAT.resize(size)])


def test_zero_sizes_return_the_sources_size(served):
    name = served.upload(Image.fromarray(data.astronaut()).resize((1477, 2056)), "tall.png")
    assert served.run(graph("sharded", images=[name], width=0, height=0)).images[0].size == (1477, 2056)
    assert Request(width=0, height=1028).size(Size(1477, 2056)) == (738, 1028)


def test_only_reference_with_a_typed_size_crops_a_rim_of_the_source_away(sharded):
    source = CAT.resize((111, 79))
    conditioning = encode(sharded, images=[source])
    marked = encode(sharded, images=[source])
    marked.references[0].pixels[-12:, -12:] = 0  # for the VAE only, in the rim that stock crops

    def same(**asked):
        return torch.equal(*(make(sharded, conditioning=c, **asked).pixels for c in (conditioning, marked)))

    assert same(width=111, height=79, kernels="reference")
    assert not same(width=111, height=79) and not same(width=0, height=0, kernels="reference")


def test_whole_tokens_moves_each_side_by_less_than_a_token():
    rng = random.Random(0)
    for _ in range(300):
        size = Size(rng.randint(1024, 2048), rng.randint(1024, 4000))
        canvas = Request().canvas(size, 32)
        fitted = whole_tokens(size, canvas, 32)
        assert all(new % 32 == 0 and abs(new - old) < 32 for new, old in zip(fitted, size, strict=True))
        assert fitted[0] / fitted[1] == pytest.approx(canvas[0] / canvas[1], rel=0.025)
        assert whole_tokens(fitted, canvas, 32) == fitted


@pytest.mark.parametrize("kernels", ["fast", "reference"])
def test_each_picture_of_a_batch_is_its_own_seeds(sharded, kernels):
    batch = make(sharded, images=[CAT], seed=2**64 - 1, batch_size=3, kernels=kernels)
    assert batch.latents.shape == (3, 16, 1, 4, 4)
    for picture, seed in zip(batch.pixels, (2**64 - 1, 0, 1), strict=True):
        assert torch.equal(picture, make(sharded, images=[CAT], seed=seed, kernels=kernels).pixels[0])
    assert not torch.equal(batch.pixels[1], batch.pixels[2])


def test_a_new_seed_runs_neither_encoder(sharded, empty_cache):
    first, second = ([stage.name for stage in make(sharded, images=[CAT], seed=seed).stages] for seed in (1, 2))
    assert {"encoding", "encoding pictures"} <= set(first)
    assert second == ["sampling", "decoding"]


def test_a_list_of_prompts_is_encoded_before_any_sampling(served):
    prompts = {"list": node("CreateList", **{"inputs.input0": ["a", 0], "inputs.input1": ["b", 0]})}
    prompts |= {name: node("PrimitiveString", value=f"list item {name}") for name in "ab"}
    events = served.events(graph(prompt=["list", 0]) | prompts)
    stages = [m["data"]["text"].split("...")[0] for m in events.messages if m["type"] == "h3-kiln.progress"]
    assert [stage for stage in stages if stage in ("Encoding", "Sampling")] == ["Encoding"] * 2 + ["Sampling"] * 2
    assert events.result.images[1].tobytes() == served.run(graph(prompt="list item b")).images[0].tobytes()


def test_soft_start_is_stocks_blank_picture_for_two_steps(served, plain):
    pipe = oracle.stock(plain)
    vision = dict(pipe.processor.image_processor(images=[Image.new("RGB", (512, 512))], return_tensors="pt"))
    ids = pipe.tokenizer("Picture 1: <|vision_start|>" + "<|image_pad|>" * 256 + "<|vision_end|>")["input_ids"]
    with torch.no_grad():
        expected = get_qwen3vl_prompt_embeds(pipe.text_encoder, pipe.processor, ids, vision)[0]
    soft = encode(plain, soft_start=True)
    blank, prompt = soft.segments
    assert torch.equal(blank.embeddings, expected)
    assert blank.tags.tolist() == [1] * (len(ids) - 258) + [0] * 258
    assert torch.equal(prompt.embeddings, encode(plain).segments[0].embeddings)
    joined = torch.cat([blank.embeddings, prompt.embeddings]), torch.cat([blank.tags, prompt.tags])
    spelled = Conditioning(
        (Segment(*joined, stop=2), Segment(prompt.embeddings, prompt.tags, start=2)), (), soft.encoder
    )
    wired = graph(encoder="bf16", kernels="reference")
    wired["encode"]["inputs"]["soft_start"] = True
    picture = np.array(served.run(wired).images[0])
    assert np.array_equal(picture, make(plain, conditioning=spelled, kernels="reference").pixels[0])
    assert not np.array_equal(picture, make(plain, kernels="reference").pixels[0])


def test_soft_start_gives_way_to_references_and_says_so(sharded):
    encoding = Encoding(open_encoder(at(sharded)), PROMPT, [Picture(CAT)], True)
    assert len(encoding.passages) == 1 and "soft_start is for text-only" in encoding.warnings[0]


def test_a_saved_conditioning_samples_without_an_encoder(served, photos):
    store = {"store": node("H3KilnSaveConditioning", conditioning=["encode", 0], filename_prefix="saved/mine")}
    first = served.run(graph("sharded", images=photos, width=0, height=0) | store)
    (saved,) = (served.base / "output/saved").iterdir()
    shutil.move(saved, served.base / "input/moved.h3kiln.safetensors")
    wired = graph("sharded", width=0, height=0)
    del wired["encoder"]
    wired["encode"] = node("H3KilnLoadConditioning", file="moved.h3kiln.safetensors")
    assert served.run(wired).images[0].tobytes() == first.images[0].tobytes()
    wired["encode"]["inputs"]["file"] = "../input/moved.h3kiln.safetensors"
    assert "not in ComfyUI's input or output folder" in served.run(wired).error


def test_the_first_saved_format_opens_whole(plain):
    """This file is never rewritten: users hold ones like it."""
    saved = conditioning_file.load(SAVED)
    assert [(s.start, s.stop, s.tags.tolist()) for s in saved.segments] == [(0, 2, [1, 0, 0]), (0, None, [1, 1])]
    assert torch.equal(saved.segments[1].embeddings, (torch.arange(128).view(2, 64) / 64).bfloat16())
    assert [(r.size, r.use, int(r.pixels.sum())) for r in saved.references] == [
        ((50, 40), "both", 7 * 3072),
        ((32, 32), "encoder only", 9 * 3072),
    ]
    assert (saved.encoder.model, saved.encoder.precision, saved.encoder.width) == ("miniature", "nf4", 64)
    assert make(plain, conditioning=saved, width=0, height=0).images[0].size == (50, 40)


@pytest.mark.parametrize(
    ("damage", "says"),
    [
        (lambda facts, tensors: facts.update(version=99), "format 99.*Update"),
        (lambda facts, tensors: facts.pop("segments"), "damaged"),
        (lambda facts, tensors: tensors["segment.0.tags"].fill_(7), "tags"),
        (lambda facts, tensors: tensors["segment.1.embeddings"].fill_(torch.nan), "finite"),
        (lambda facts, tensors: facts["references"].pop(), "too many tensors"),
    ],
)
def test_a_damaged_or_newer_conditioning_is_named(tmp_path, damage, says):
    with safe_open(SAVED, "pt") as file:
        facts = json.loads(file.metadata()[conditioning_file.KEY])
    tensors = {name: tensor.clone() for name, tensor in load_file(SAVED).items()}
    damage(facts, tensors)
    save_file(tensors, tmp_path / "bad", {conditioning_file.KEY: json.dumps(facts)})
    with pytest.raises(KilnError, match=says):
        conditioning_file.load(tmp_path / "bad")


def test_a_reference_setting_out_of_range_is_named():
    with pytest.raises(KilnError, match="short_edge is 16"):
        Picture(CAT, 16)

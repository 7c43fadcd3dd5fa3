"""`h3-kiln compare`, its sheet, and the sheet on the canvas."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from api_tools import TINY, command, noise, opened, pixels, write_lora
from PIL import Image
from running import PROMPT, SMALL, graph, node
from skimage.metrics import peak_signal_noise_ratio

from h3_kiln import Kiln
from h3_kiln.api import sheet
from h3_kiln.api.lettering import lettered
from h3_kiln.api.lists import variants
from h3_kiln.api.lists.makers import LocalMaker


@pytest.fixture
def compare(sharded, tmp_path, capsys):
    def compare(*words):
        out = tmp_path / "out"
        status = command("compare", *words, *TINY, "--model", sharded, "--device", "cpu", "-o", out)
        rows = json.loads((out / "compare.json").read_text()) if (out / "compare.json").exists() else None
        pictures = [opened((out / row["file"]).read_bytes()) for row in rows or ()]
        return SimpleNamespace(status=status, rows=rows, pictures=pictures, said=capsys.readouterr().err)

    return compare


@pytest.fixture
def written(monkeypatch):
    """The texts that are put on sheets."""
    texts = []

    def noting(text, *style, **options):
        texts.append(text)
        return lettered(text, *style, **options)

    monkeypatch.setattr(sheet, "lettered", noting)
    return texts


def test_every_combination_is_made_with_each_model_in_one_run_and_carries_on(
    compare, sharded, tmp_path, monkeypatch, written
):
    order, make = [], LocalMaker.make

    def noting(maker, tasks):
        order.extend(task.models["precision"] for task in tasks)
        return make(maker, tasks)

    monkeypatch.setattr(LocalMaker, "make", noting)
    (tmp_path / "list.txt").write_text("a cat\na dog")
    words = "-f", tmp_path / "list.txt", "--vary", "steps=2,1", "--vary", "precision=bf16,int8"
    run = compare(*words)
    assert run.status == 0
    assert order == ["bf16"] * 6 + ["int8"] * 6  # with one picture to warm up each prompt's length
    assert [row["settings"] for row in run.rows] == [
        {"prompt": prompt, "steps": steps, "precision": precision}
        for prompt in ("a cat", "a dog")
        for steps in (2, 1)
        for precision in ("bf16", "int8")
    ]
    for index, (row, picture) in enumerate(zip(run.rows, run.pictures, strict=True)):
        assert row["seconds"] > 0
        if index % 4:
            expected = peak_signal_noise_ratio(np.asarray(run.pictures[index // 4 * 4]), np.asarray(picture))
            assert row["psnr"] == pytest.approx(expected, abs=0.01)
        else:
            assert row["psnr"] is None
    with Kiln(sharded, precision="int8", device="cpu") as kiln:
        assert pixels(run.pictures[-1]) == pixels(kiln.generate("a dog", seed=0, steps=1, **SMALL)[0])
    assert written.count("steps 1\nprecision int8") == 2
    assert sum("valid bf16 runs" in text for text in written) == 6 + 1

    (tmp_path / "out" / run.rows[1]["file"]).unlink()
    later = compare(*words)
    assert "1 made, 7 already" in later.said
    assert later.rows[2:] == run.rows[2:]
    assert opened((tmp_path / "out/sheet.png").read_bytes()).width > 2 * 64


def test_loras_and_their_strengths(compare, tmp_path, written):
    lora = write_lora(tmp_path / "水墨.safetensors")
    by_strength = compare(PROMPT, "--steps", 1, "--lora", lora, "--vary", "strength=0,0.5")
    by_file = compare(PROMPT, "--steps", 1, "--vary", f"lora=none,{lora}:0.5")
    assert [row["settings"] for row in by_strength.rows] == [{"strength": 0}, {"strength": 0.5}]
    plain, adapted = map(pixels, by_strength.pictures)
    assert plain != adapted
    assert [*map(pixels, by_file.pictures)] == [plain, adapted]
    assert {"no LoRA", "水墨 at 0.5"} <= set(written)


def test_without_vary_it_compares_the_shortcuts_that_can_run(compare):
    run = compare(PROMPT, "--steps", 3)
    assert run.status == 0
    assert "Left out: draft_steps=3" in run.said
    assert [row["settings"] for row in run.rows] == [{"precision": "bf16"}, {"precision": "int8"}]


def test_a_gb10_is_offered_4_bits_and_an_older_card_is_not(monkeypatch):
    def offered(capability):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        return variants.shortcuts(torch.device("cuda"), has_references=True)

    assert offered((12, 1))[-1] == {"draft_steps": 3, "reference_size": 512, "precision": "int8", "nvfp4_steps": 3}
    assert {"precision": "fp8"} in offered((12, 1))
    assert "fp" not in str(offered((8, 6)))


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["--vary", "colour=red,blue"], "any of size"),
        (["--vary", "steps"], "empty or repeated"),
        (["--vary", "steps=2,2"], "empty or repeated"),
        (["--vary", "steps=2", "--vary", "steps=3"], "twice"),
        (["--vary", "steps=2,3", "--steps", 4], "contradict"),
        (["--vary", "strength=0,1"], "needs a LoRA"),
        (["--vary", "steps=2,3", "-n", 129], "at most 256"),
        ([f"--vary={name}={','.join(map(str, range(99)))}" for name in ("seed", "grow", "margin", "feather")], "256"),
    ],
)
def test_what_cannot_be_compared_is_refused_before_any_work(compare, tmp_path, words, reason):
    run = compare(PROMPT, *words)
    assert run.status == 1 and reason in run.said
    assert not list(tmp_path.glob("out/*"))


def test_a_value_may_hold_commas():
    axes = variants.parse_vary(['Reference size="0,512", 256'])
    assert axes == {"reference_size": ["0,512", "256"]}


def test_a_large_picture_is_shown_with_its_texture_at_full_size():
    picture = Image.new("RGB", (2000, 1500), "grey")
    patch = noise(200, 150)
    picture.paste(patch, (1400, 300))
    drawn = sheet.draw([sheet.Entry({"prompt": "a wall", "steps": steps}, lambda: picture) for steps in (6, 4)])
    assert drawn.psnr == [None, 100]
    assert drawn.image.tobytes().count(patch.crop((0, 75, 200, 76)).tobytes()) == 2


def test_long_labels_keep_what_differs(written):
    padding = "a very long and rather dull description, " * 100
    prompts = [f"{padding}<b>{word}</b> & \x00\ud800{padding}" for word in ("рыжий", "橘色")]
    drawn = sheet.draw([sheet.Entry({"prompt": prompt}, noise) for prompt in prompts])
    assert ["рыжий" in written[0], "橘色" in written[1]] == [True, True]
    assert drawn.image.height < 600


def test_on_the_canvas_a_batch_becomes_the_sheet_of_its_records(served):
    nodes = graph("sharded", seed=20, batch_size=2)
    pictures = served.run(nodes).images
    nodes["sheet"] = node("H3KilnSheet", images=["sampler", 0])
    nodes["save"]["inputs"]["images"] = ["sheet", 0]
    (drawn,) = served.run(nodes).images
    entries = [sheet.Entry({"prompt": PROMPT, "seed": 20 + n}, picture.copy) for n, picture in enumerate(pictures)]
    assert pixels(drawn) == pixels(sheet.draw(entries).image)

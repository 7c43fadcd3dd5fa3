"""Folders, tables, names and formats through the command, and what each picture says of itself."""

import csv
import io
import json
import pickle
import time
import tracemalloc

import pytest
import torch
from api_tools import command, noise, opened, pixels
from comfy_files import save
from running import PROMPT, SMALL, graph, node

from h3_kiln import Kiln
from h3_kiln.api.lists.names import Pattern
from h3_kiln.api.lists.prompt_file import read_prompts
from h3_kiln.errors import KilnError
from h3_kiln.pipeline.pictures import outputs

ROWS = [
    ["SKU", "Prompt", "Seed", "Draft steps"],
    ["007", 'a "red" mug, tall; glazed', "1", ""],
    ["8", "café\nin two lines", "2", "3"],
]
FIELDS = [
    {"sku": "007", "prompt": ROWS[1][1], "seed": "1"},
    {"sku": "8", "prompt": ROWS[2][1], "seed": "2", "draft_steps": "3"},
]


def table(rows, separator=",", **options):
    csv.writer(text := io.StringIO(), delimiter=separator, **options).writerows(rows)
    return text.getvalue()


def read(text, name="t.csv", encoding="utf-8"):
    return list(read_prompts(text.encode(encoding), name, None, pytest.fail))


@pytest.mark.parametrize("name", ["t.csv", "T.TSV"])
@pytest.mark.parametrize("separator", [",", ";", "\t", "|"])
def test_a_table_as_spreadsheets_save_it(separator, name):
    blank, title = [""] * 4, ["Autumn catalogue, draft", "", "", ""]
    for text, encoding in [
        (table(ROWS, separator), "utf-8-sig"),
        (table(ROWS, separator, quoting=csv.QUOTE_ALL, lineterminator="\n"), "utf-16"),
        (
            table(
                [title, blank, [f" {cell.upper()} " for cell in ROWS[0]], [], ROWS[1], blank, ROWS[2], blank], separator
            ),
            "utf-8",
        ),
        (f"sep={separator}\r\n" + table([[*row, "", ""] for row in ROWS], separator), "utf-8"),
    ]:
        assert [line.fields for line in read(text, name, encoding)] == FIELDS
    assert [line.fields for line in read(table(ROWS, separator), "-")] == FIELDS


def test_tables_that_could_be_misread():
    assert [line.fields["prompt"] for line in read('Prompt\na cat, sitting\n"a ""dog"", lying"')] == [
        "a cat, sitting",
        'a "dog", lying',
    ]
    stray, good, quote = read('prompt,seed\na cat, sitting,1\na dog,2\n"an owl,3')
    assert (stray.number, "column with no name" in stray.problem, good.problem, "quote" in quote.problem) == (
        2,
        True,
        None,
        True,
    )
    assert read("prompt;denoise;image 2;image 1\nx;0,5;b.png;a.png")[0].fields == {
        "prompt": "x",
        "denoise": "0.5",
        "images": ["a.png", "b.png"],
    }
    assert len(read("a sign that says, prompt, in neon\na cat", "p.txt")) == 2
    assert [line.fields for line in read('["a cat", "a dog"]', "-")] == [{"prompt": "a cat"}, {"prompt": "a dog"}]
    for text, words in (
        ("sku,text\n1,a cat", "no column named prompt"),
        ("prompt,Seed,seed\na,1,2", "two columns named seed"),
    ):
        with pytest.raises(KilnError, match=words):
            read(text)


@pytest.mark.parametrize(
    ("header", "line"), [("", "a cat\n"), ("", '{"prompt": "a cat"}\n'), ("prompt,seed\n", "a cat,1\n")]
)
def test_a_file_at_the_limit_gives_its_first_line_at_once(header, line):
    data = header.encode() + line.encode() * (63_900_000 // len(line))
    tracemalloc.start()
    started = time.process_time()
    assert next(read_prompts(data, "-", None, pytest.fail)).fields["prompt"]
    seconds, peak = time.process_time() - started, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert seconds < 15 and peak < 8 * len(data)


@pytest.fixture
def generate(sharded, tmp_path, capsys):
    def generate(*words, status=0):
        assert (
            command(
                "generate", *words, "--model", sharded, "--device", "cpu", "--min-canvas", 32, "-o", tmp_path / "out"
            )
            == status
        )
        return capsys.readouterr().err

    return generate


def names(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def test_a_folder_keeps_its_names_carries_on_and_replaces_nothing(generate, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    for seed, name in enumerate(["mug 2.JPG", "mug 10.png", "mug 2.png", "cup.v1.tif"]):
        noise(seed=seed).save(photos / name)
    (photos / "notes.txt").write_text("-")
    (photos / "torn.png").write_bytes(b"\x89PNG")
    (out := tmp_path / "out").mkdir()
    (out / "mug 10.webp").write_bytes(b"someone else's")
    words = "make <Picture 1> brass", "--each", photos, "--name", "{stem}.webp"
    said = generate(*words, status=1)
    assert "left out: notes.txt" in said and "torn.png: Picture 1 is" in said and "4 made, 0 already" in said
    assert names(out) == ["cup.v1.webp", "mug 10-2.webp", "mug 10.webp", "mug 2-2.webp", "mug 2.webp"]
    assert (out / "mug 10.webp").read_bytes() == b"someone else's" and opened(
        (out / "mug 2.webp").read_bytes()
    ).size == (96, 64)

    (photos / "torn.png").unlink()
    (out / "cup.v1.webp").unlink()
    assert "1 made, 3 already" in generate(*words) and len(names(out)) == 5
    assert "folder of --each" in generate("x", "--each", out, status=1)


def test_a_table_names_its_files_and_gives_each_line_its_loras(generate, sharded, tmp_path):
    layer = "blocks.0.mlp.fc2"
    save(
        tmp_path / "a:b.safetensors",
        {f"{layer}.lora_A.weight": torch.ones(1, 320), f"{layer}.lora_B.weight": torch.linspace(-1, 1, 192)[:, None]},
    )
    rows = [
        ["Product ID", "prompt", "seed", "LoRAs"],
        ["../../x", PROMPT, 4, ""],
        ["con", PROMPT, 4, "a:b.safetensors:0,5"],
        ["", PROMPT, 4, ""],
    ]
    (file := tmp_path / "t.csv").write_text(table(rows, ";"))
    said = generate("-f", file, "--size", "64x64", "--name", "set/{product id}_{line:03}_{seed}", status=1)
    assert "Line 4: --name has {product_id}, which has no value" in said and "no effect" not in said
    assert names(tmp_path / "out") == ["set/-..-x_002_4.png", "set/_con_003_4.png"]
    plain, adapted = (opened((tmp_path / "out" / name).read_bytes()) for name in names(tmp_path / "out"))
    with Kiln(sharded, loras={tmp_path / "a:b.safetensors": 0.5}, device="cpu") as kiln:
        assert pixels(plain) != pixels(adapted) == pixels(kiln.generate(PROMPT, seed=4, **SMALL)[0])


@pytest.mark.parametrize("pattern", ["../{stem}", "/tmp/{stem}", "a/../../b", "{stem", "{stem:>9999999}", "C:\\{stem}"])
def test_a_name_never_leaves_the_output_folder(pattern):
    with pytest.raises(KilnError, match="--name is"):
        Pattern(pattern)


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "tif"])
def test_a_picture_from_the_class_saves_its_record(sharded, tmp_path, suffix):
    with Kiln(sharded, device="cpu") as kiln:
        picture = pickle.loads(pickle.dumps(kiln.generate(PROMPT, seed=3, batch_size=2, **SMALL)[1]))
    picture.save(path := tmp_path / f"p.{suffix}")
    record = json.loads(outputs.texts_of(path)["h3-kiln"])
    assert (record["seed"], record["prompt"], record["model"], record["precision"]) == (
        4,
        PROMPT,
        "sharded",
        "bf16",
    )


def test_on_the_canvas_each_picture_has_its_own_seed_and_keeps_its_files_name(served):
    (folder := served.base / "input/shop").mkdir()
    for name in ("b 10.png", "b 9.jpg"):
        noise().save(folder / name)
    nodes = graph("sharded", seed=20, batch_size=2) | {"each": node("H3KilnLoadFromFolder", folder="shop", number=2)}
    nodes["encode"]["inputs"]["images.image_1"] = ["each", 0]
    nodes["save"] = node("H3KilnSave", images=["sampler", 0], filename_prefix="%date:yyyy%/x", name=["each", 1])
    result = served.run(nodes)
    assert [(path.parent.name, path.name) for path in result.paths] == [
        (time.strftime("%Y"), "b 10.png"),
        (time.strftime("%Y"), "b 10-2.png"),
    ]
    records = [json.loads(image.info["h3-kiln"]) for image in result.images]
    assert [(each["seed"], each["prompt"], each["encoder_precision"]) for each in records] == [
        (20, PROMPT, "nf4"),
        (21, PROMPT, "nf4"),
    ]
    nodes["save"] = node("SaveImage", images=["sampler", 0], filename_prefix="core")
    assert [*map(pixels, served.run(nodes).images)] == [*map(pixels, result.images)]
    nodes["each"]["inputs"]["number"] = 3
    assert "turn on whole_folder" in served.run(nodes).error

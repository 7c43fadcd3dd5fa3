"""`h3-kiln info`: a picture's record, and the command that makes it again."""

import json
import random
import shlex
import subprocess
from pathlib import Path

import pytest
from api_tools import command, noise, opened, pixels, saved, write_lora
from install import ROOT
from PIL.PngImagePlugin import PngInfo

from h3_kiln import Kiln
from h3_kiln.pipeline import record as records

RELEASED = ROOT / "tests/frozen/0.2/list"
RECORD = json.loads((RELEASED / "records.json").read_text())["png/set/1002-3.png"]


@pytest.fixture
def info(capsys):
    def info(path):
        capsys.readouterr()
        assert command("info", path) == 0
        return capsys.readouterr().out

    return info


def again(said, folder):
    words = shlex.split(said.splitlines()[-1])[2:]
    assert command("generate", "-o", folder, "--device", "cpu", *words) == 0
    (path,) = folder.iterdir()
    return pixels(opened(path.read_bytes()))


def with_record(path, text):
    texts = PngInfo()
    texts.add_text("h3-kiln", text)
    path.write_bytes(saved(noise(8, 8), pnginfo=texts))
    return path


@pytest.mark.parametrize("format", ["png", "jpeg", "webp", "tiff"])
def test_the_command_makes_the_same_picture_from_another_folder(sharded, tmp_path, info, monkeypatch, format):
    monkeypatch.setenv("H3_KILN_MODEL", str(sharded))
    (tmp_path / "my photos").mkdir()
    monkeypatch.chdir(tmp_path / "my photos")
    noise(64, 64).save("-sketch.png")
    write_lora(Path("-style.safetensors"))
    flags = ["--seed", 8, "-n", 2, "--sigmas", "0.8,0.3,0", "--start=-sketch.png", "--lora=-style.safetensors:-0.5"]
    flags += ["--precision", "int8", "--format", format, "--quality", 70, "--min-canvas", 32, "--name", "{seed}"]
    assert command("generate", *flags, "--device", "cpu", "-o", "../out", "--", "-it's 猫") == 0

    monkeypatch.chdir(tmp_path)
    (made,) = Path("out").glob("9.*")
    said = info(made)
    assert all(words in said for words in ("seed: 9\n", "used sigmas: [0.8", '"pointwise"', "precision: int8"))
    assert "Missing" not in said and "Changed" not in said
    assert again(said, tmp_path / "again") == pixels(opened(made.read_bytes()))

    write_lora(Path("my photos/-style.safetensors"), seed=1)
    Path("my photos/-sketch.png").unlink()
    said = info(made)
    assert "Changed: lora 1" in said and "Missing: start, -sketch.png" in said
    assert "--start=-sketch.png" in said


def test_a_picture_from_the_class_gives_its_command_and_no_home_folder(tmp_path, info, monkeypatch):
    home = tmp_path / "alice"
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(tmp_path)
    noise().save(home / "mug.png")
    with Kiln("miniature", device="cpu") as kiln:
        settings = {"sigmas": iter([1, 0.5, 0]), "reference_size": 64, "min_canvas": 32}
        (picture,) = kiln.generate("repaint it", images=home / "mug.png", **settings)
    assert "alice" not in str(picture.info)
    picture.save("made.png")
    assert again(info("made.png"), tmp_path / "again") == pixels(picture)


def test_a_strangers_record_sends_no_control_character_to_the_terminal(tmp_path, info):
    prompt = "a \x1b[2J'cat' \\n"
    said = info(with_record(tmp_path / "p.png", json.dumps(RECORD | {"prompt": prompt, "\x07": 1})))
    assert "\x1b" not in said and "\x07" not in said
    last_word = said.splitlines()[-1].partition(" -- ")[2]
    assert subprocess.run(["bash", "-c", f"printf %s {last_word}"], capture_output=True, text=True).stdout == prompt


def test_texts_are_strict_json_and_any_file_name_comes_back():
    record = {"images": ["\udcff猫.png"]}
    texts = records.texts(record, {"prompt": {"is_changed": [float("nan"), float("inf")], "text": "NaN"}})
    assert texts["prompt"] == '{"is_changed": [null, null], "text": "NaN"}'
    assert records.parse(texts["h3-kiln"]) == record


@pytest.mark.parametrize("text", ["[]", "{", "[" * 10**5, '{"loras": 3}', '{"images": [1]}', '{"used": []}'], ids=len)
def test_a_mistyped_record_is_refused_in_one_line(tmp_path, capsys, text):
    assert command("info", with_record(tmp_path / "p.png", text)) == 1
    assert "record cannot be read" in capsys.readouterr().err


def test_fuzzed_records_and_files_never_raise(tmp_path, capsys):
    chance = random.Random(0)
    odd = [None, True, -1, 10**400, float("nan"), "", "\0", "-x", "\ud800", "x" * 5000, [], {}, [[]], [["a"]], {"a": 1}]
    odd += [
        [["a", 1.0, "b"]],
        [["\0", 10**400]],
        ["\0", "/"],
        {"sigmas": [None, "a"]},
        {"image 1": "\0", "start": "~x"},
    ]
    names = [*RECORD, "sigmas", "files", "paths", "quality", "upscaler", "reference_size"]
    statuses = set()
    for _ in range(400):
        record = RECORD | {name: chance.choice(odd) for name in chance.sample(names, chance.randint(1, 2))}
        record.pop(chance.choice(names), None)
        statuses.add(command("info", with_record(tmp_path / "p.png", json.dumps(record))))
    for name in ("png/set/1002-3.png", "jpeg/1002.jpg", "webp/03.webp"):
        whole = (RELEASED / name).read_bytes()
        start = max(whole.find(b"EXIF"), 0)
        for _ in range(100):
            damaged = bytearray(whole)
            for _ in range(3):
                damaged[start + chance.randrange(80)] = chance.randrange(256)
            (tmp_path / "damaged").write_bytes(damaged)
            statuses.add(command("info", tmp_path / "damaged"))
    assert statuses == {0, 1}

"""A list's picture is done if it is whole, lies under its name and is from the very same files. Nothing else is."""

import os
import struct
import zlib

import pytest
from api_tools import TINY, command, noise, opened, saved, write_lora

from h3_kiln.api.lists.batch import Batch
from h3_kiln.pipeline.pictures import outputs

NAMINGS = pytest.mark.parametrize("naming", [[], ["--name", "p{line}"]], ids=["default names", "a pattern"])


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def generate(sharded, tmp_path, out, capsys):
    (tmp_path / "list.txt").write_text("a cat")

    def generate(*flags, status=0):
        common = ["-f", tmp_path / "list.txt", *TINY, "--steps", 1, "--model", sharded, "--device", "cpu", "-o", out]
        assert command("generate", *common, *flags) == status
        return capsys.readouterr().err

    return generate


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@NAMINGS
def test_a_retrained_lora_gives_a_new_picture_and_a_copied_one_does_not(generate, tmp_path, out, naming):
    lora = write_lora(tmp_path / "style.safetensors", seed=0)
    generate("--lora", lora, *naming)
    first = contents(out)
    write_lora(lora, seed=0)
    assert "0 made, 1 already" in generate("--lora", lora, *naming)
    write_lora(lora, seed=1)
    assert "1 made, 0 already" in generate("--lora", lora, *naming)
    assert "0 made, 1 already" in generate("--lora", lora, *naming)
    assert first.items() < contents(out).items()
    assert len(contents(out)) == 2


@NAMINGS
def test_quality_counts_only_where_it_changes_the_file(generate, naming):
    for format, again in (("jpeg", "1 made"), ("png", "0 made")):
        generate("--format", format, *naming)
        assert again in generate("--format", format, "--quality", 50, *naming)
        assert "0 made" in generate("--format", format, "--quality", 50, *naming)


def test_a_source_that_changes_during_the_run_leaves_no_picture_under_the_old_ones_mark(
    generate, tmp_path, out, monkeypatch
):
    source = tmp_path / "source.png"
    noise(seed=0).save(source)
    complete = Batch.complete

    def after_planning(*arguments):
        noise(seed=1).save(source)
        complete(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Batch, "complete", after_planning)
        assert "source.png changed during the run" in generate("-i", source, status=1)
    assert not contents(out)
    noise(seed=0).save(source)
    assert "1 made" in generate("-i", source)


@pytest.mark.parametrize("format", ["png", "jpeg", "webp", "tiff"])
@pytest.mark.parametrize("share", [0, 0.01, 0.9])
def test_a_result_that_was_cut_off_is_made_again_under_its_name(generate, out, format, share):
    flags = "--name", "cat", "--format", format, "--seed", 1
    generate(*flags)
    ((name, whole),) = contents(out).items()
    os.truncate(out / name, int(share * len(whole)))
    generate(*flags)
    found = contents(out)
    assert found.pop(name) == whole
    # Where too little is left to tell whose it was, it is kept aside.
    assert found in ({}, {f"{name}.cut-off": whole[: int(share * len(whole))]})


def test_a_cut_off_result_with_a_drawn_seed_in_its_name_does_not_stay(generate, out):
    generate("--name", "{seed}")
    (path,) = out.iterdir()
    os.truncate(path, path.stat().st_size - 20)
    generate("--name", "{seed}")
    assert [outputs.is_whole(each) for each in out.iterdir()] == [True]


def test_someone_elses_picture_with_a_trailer_is_left_alone(generate, out):
    out.mkdir()
    motion_photo = saved(noise(), "jpeg") + b"a film follows"
    (out / "cat.jpg").write_bytes(motion_photo)
    generate("--name", "cat.jpg")
    assert contents(out).keys() == {"cat.jpg", "cat-2.jpg"}
    assert (out / "cat.jpg").read_bytes() == motion_photo


@pytest.mark.parametrize("moved", ["set/rejects/cat.png", "rejects/cat.png"])
def test_a_result_that_was_moved_away_is_made_again(generate, out, moved):
    generate("--name", "set/cat")
    os.renames(out / "set/cat.png", out / moved)
    generate("--name", "set/cat")
    assert contents(out).keys() == {"set/cat.png", moved}


@pytest.mark.parametrize("naming", [[], ["--name", "cat"], ["--name", "cat [1]/{seed}"]])
def test_two_commands_on_one_folder_give_each_picture_once(generate, out, monkeypatch, naming):
    complete = Batch.complete

    def overtaken(*arguments):
        monkeypatch.setattr(Batch, "complete", complete)
        generate(*naming)
        complete(*arguments)

    monkeypatch.setattr(Batch, "complete", overtaken)
    assert "0 made, 1 already" in generate(*naming)
    (file,) = contents(out).values()
    assert opened(file).size == (64, 64)


@NAMINGS
def test_a_huge_picture_in_the_output_folder_is_passed_over(generate, out, naming):
    png = bytearray(saved(noise()))
    png[16:24] = struct.pack(">II", 14_000, 14_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    (out / "prints").mkdir(parents=True)
    for name in ("poster.png", "prints/poster.png"):
        (out / name).write_bytes(png)
    assert "1 made" in generate(*naming)

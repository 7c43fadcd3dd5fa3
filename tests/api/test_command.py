"""`h3-kiln generate` and `doctor`, and the command from a plain clone."""

import gc
import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from api_tools import TINY, command, noise, opened, pixels
from install import ROOT
from running import make
from server import free_port

from h3_kiln import libraries
from h3_kiln.api.lists.batch import Batch


@pytest.fixture
def generate(sharded, tmp_path, capsys):
    def run(*args, lines=None, name="list.txt"):
        if lines is not None:
            (tmp_path / name).write_text("\n".join(lines))
            args += ("--file", tmp_path / name)
        status = command("generate", *TINY, "--model", sharded, "--device", "cpu", "-o", tmp_path / "out", *args)
        files = {path.name: path.read_bytes() for path in sorted(tmp_path.glob("out/*"))}
        return SimpleNamespace(status=status, files=files, **capsys.readouterr()._asdict())

    return run


def settings(png):
    return json.loads(opened(png).info["h3-kiln"])


def test_a_picture_carries_its_settings(generate, sharded):
    run = generate("../猫 / CON: a cat?", "--precision", "int8")
    ((name, png),) = run.files.items()
    assert run.status == 0 and name.startswith("猫-con-a-cat-") and run.out.strip().endswith(name)
    assert "sampling" in run.err and "decoding" in run.err
    used = settings(png)
    assert (used["model"], used["precision"], used["width"]) == ("sharded", "int8", 64)
    expected = make(sharded, used["prompt"], encoder="auto", precision="int8", seed=used["seed"])
    assert pixels(opened(png)) == pixels(expected.images[0])
    assert len(generate("../猫 / CON: a cat?", "--precision", "int8").files) == 2


def test_an_interrupted_list_carries_on(generate, monkeypatch):
    lines, save = ["a cat", "a cat", "a dog"], Batch._save

    def interrupted(self, *args):
        if self.made == 1:
            monkeypatch.setattr(os, "fsync", lambda _: (_ for _ in ()).throw(KeyboardInterrupt))
        save(self, *args)

    monkeypatch.setattr(Batch, "_save", interrupted)
    first = generate(lines=lines)
    assert (first.status, len(first.files)) == (130, 1) and "2 left" in first.err
    monkeypatch.undo()
    second = generate(lines=["a new first line", *lines])
    assert second.status == 0 and "3 made, 1 already" in second.err
    assert first.files.items() < second.files.items() and len(set(second.files.values())) == 4
    assert generate(lines=lines).files == second.files
    assert len(generate("--kernels", "reference", lines=lines[:1]).files) == 5


def test_a_file_that_was_cut_short_is_made_again(generate, tmp_path):
    files = generate("a cat", "--seed", 1).files
    os.truncate(tmp_path / "out" / min(files), 100)
    assert generate("a cat", "--seed", 1).files == files


def test_a_bad_line_does_not_cost_the_rest(generate, tmp_path):
    (tmp_path / "refs").mkdir()
    noise().save(tmp_path / "refs/a.png")
    (tmp_path / "refs/b.png").write_text("not a picture")
    records = [
        {"prompt": "a cat", "seed": "7", "n": 2.0, "width": 96, "height": 32, "id": 1},
        {"prompt": "a dog", "steps": 300},
        {"prompt": "repaint", "images": ["refs/absent.png"]},
        {"prompt": "repaint", "images": ["refs/b.png"]},
        {"promt": "a cow"},
        {"prompt": "repaint <Picture 1>", "image": "refs\\a.png", "size": "auto", "seed": None, "id": 2},
    ]
    run = generate("--seed", 1, lines=[*map(json.dumps, records), '{"prompt": "cut'], name="list.jsonl")
    assert run.status == 1 and "3 made, 0 already" in run.err and "5 failed" in run.err
    for text in (
        "2: steps is 300",
        "3: A picture cannot",
        "4: Picture 1 is not",
        "5: There is no prompt",
        "7: It is not",
    ):
        assert f"Line {text}" in run.err
    assert run.err.count("no effect: id") == 1
    made = sorted((name[:4], settings(png)["seed"], opened(png).size) for name, png in run.files.items())
    assert made == [("0001", 7, (96, 32)), ("0001", 8, (96, 32)), ("0006", 1, (96, 64))]


@pytest.mark.parametrize(
    ("args", "reason"),
    [
        (["a cat", "--size", "wide"], "WIDTHxHEIGHT"),
        (["a cat", "-n", 0], "n is 0"),
        (["a cat", "-i", "absent.png"], "absent.png cannot be read"),
        (["a cat", "--lora", "absent:0.5"], "'absent' was not found"),
        (["a cat", "--server", "localhost"], "leave out --server"),
        (["a cat", "--negative-prompt", "blur"], "prompt_weights"),
        (["prompts.txt"], "Put --file before it"),
        (["--file", "absent.txt"], "absent.txt"),
        ([" "], "blank"),
    ],
)
def test_bad_options_give_one_line(generate, args, reason):
    run = generate(*args)
    assert (run.status, run.files, run.err.count("\n")) == (1, {}, 1) and reason in run.err


def test_a_server_that_is_not_there(tmp_path, capsys):
    assert command("generate", "a cat", "-o", tmp_path, "--server", f"127.0.0.1:{free_port()}") == 1
    assert "Check that it runs" in capsys.readouterr().err


def test_the_command_runs_from_a_clone_of_any_name_and_stays_light(tmp_path):
    clone = tmp_path / "ComfyUI-H3 Kiln.v2"
    for name in ("api", "cluster", "pipeline", "memory", "loaders", "engine"):
        shutil.copytree(ROOT / name, clone / name)
    for path in ROOT.glob("*.py"):
        shutil.copy(path, clone)
    (clone / "argparse.py").write_text("raise SystemExit('the clone hides other modules')")
    # -S leaves out every installed package: torch, and this pack itself.
    for folder, path in ((tmp_path, clone), (clone, "."), (clone, "__main__.py")):
        run = subprocess.run(
            [sys.executable, "-S", path, "serve", "--help"], cwd=folder, capture_output=True, text=True
        )
        assert "--stall-seconds" in run.stdout, run.stderr
    run = subprocess.run([sys.executable, "-S", clone, "doctor"], capture_output=True, text=True)
    assert run.returncode == 1 and "torch is not installed. Install" in run.stdout


AS_A_PROGRAM = """
import gc, runpy, sys
try:
    runpy.run_path(sys.argv.pop(1), run_name="__main__")
except SystemExit as end:
    print(end.code, "bitsandbytes" in sys.modules, gc.isenabled(), gc.get_freeze_count() > 0)
"""


def test_the_command_imports_only_what_its_job_needs_and_collects_garbage_afterwards(sharded, tmp_path):
    job = ["generate", "a cat", *TINY, "--model", sharded, "--encoder-precision", "bf16", "-o", tmp_path]
    run = subprocess.run([sys.executable, "-c", AS_A_PROGRAM, ROOT, *map(str, job)], capture_output=True, text=True)
    status, has_bitsandbytes, collects, froze = run.stdout.split()[-4:]
    assert (status, has_bitsandbytes, collects, froze) == ("0", "False", "True", "True"), run.stderr


def test_inside_another_program_importing_leaves_the_garbage_collector_alone():
    frozen = gc.get_freeze_count()
    with libraries.importing():
        assert gc.isenabled()
    assert gc.get_freeze_count() == frozen

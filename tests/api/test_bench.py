"""`h3-kiln bench`, on narrow blocks so that it takes seconds."""

import argparse
import json
import subprocess
import sys
from dataclasses import replace

import pytest
from install import ROOT
from kernel_tools import TINY

from h3_kiln.api.cli import bench
from h3_kiln.api.diagnostics import benchmark
from h3_kiln.engine.kernels import pointwise
from h3_kiln.errors import KilnError, NoRoomError

FOLDERS = ("tests", "tests/support", "tests/api", "scripts")
QUICK = ["--device", "cpu", "--cases", "quick", "--rounds", "1"]


def run(*arguments):
    parser = argparse.ArgumentParser()
    bench.add_arguments(parser)
    return bench.run(parser.parse_args([*QUICK, *map(str, arguments)]))


@pytest.fixture(autouse=True)
def narrow(monkeypatch):
    monkeypatch.setattr(benchmark, "RELEASED", replace(TINY, num_layers=50))
    monkeypatch.delenv("COMFYUI_PATH", raising=False)


def test_it_prints_a_table_and_json(capsys, monkeypatch):
    monkeypatch.setitem(bench.CASES, "edit", (9, 5, 4))
    assert run("--cases", "quick", "edit", "--layers", 2) == 0
    *table, last = capsys.readouterr().out.splitlines()
    report = json.loads(last)
    assert [case["rows"] for case in report["cases"].values()] == [296, 50]
    for case in report["cases"].values():
        assert {"stock", "floor bf16", *(f"ours {p}" for p in bench.PRECISIONS)} <= case["results"].keys()
        errors = [case["results"][who]["error"] for who in benchmark.LIMITS]
        assert 0 < errors[0] < errors[1] < errors[2] < errors[3]
    verdicts = {check["kernel"]: check["verdict"] for check in report["checks"]}
    assert verdicts["dense=native"].startswith("agrees") and verdicts["sdpa=native"] == "agrees; in use"
    assert sum(line.startswith("| ours nvfp4 + LoRA") for line in table) == 2


def test_a_wrong_block_fails_the_run(capsys, monkeypatch):
    monkeypatch.setattr(pointwise, "_partners", lambda x, half: x.clone())
    assert run("--precisions", "bf16") == 1
    assert "ours bf16 is WRONG in quick" in capsys.readouterr().out


def test_comfyuis_block_computes_the_same_thing(comfyui_path, tmp_path):
    # In a process of its own, because importing ComfyUI changes torch's and comfy-kitchen's settings.
    script = (
        "import conftest, sys, test_bench as t; t.benchmark.RELEASED = t.TINY; t.bench.CASES['quick'] = (9, 5, 4);"
        "sys.exit(t.run('--precisions', 'bf16', '--comfyui', sys.argv[1], '--json', sys.argv[2]))"
    )
    paths = f"import sys; sys.path[:0] = {[str(ROOT / name) for name in FOLDERS]!r};"
    subprocess.run(
        [sys.executable, "-c", paths + script, comfyui_path, tmp_path / "out.json"], check=True, cwd=tmp_path
    )
    assert json.loads((tmp_path / "out.json").read_text())["cases"]["quick"]["results"]["ComfyUI"]["error"] < 0.03


@pytest.mark.parametrize(
    "arguments, words",
    [
        (["--device", "cuda:99"], "cannot be used"),
        (["--device", "meta"], "cannot be used"),
        (["--device", "gpu"], "cannot be used"),
        (["--comfyui", ROOT / "docs"], "is no ComfyUI"),
        (["--json", ROOT / "absent" / "out.json"], "cannot be written"),
    ],
)
def test_bad_arguments_are_refused(arguments, words):
    with pytest.raises(KilnError, match=words):
        run(*arguments)


def test_it_keeps_to_the_memory_budget(monkeypatch):
    monkeypatch.setenv("H3_KILN_MEMORY_GB", "0.001")
    with pytest.raises(NoRoomError, match="fewer --layers"):
        run()


def test_whole_pictures_are_timed_by_stage_beside_the_peers(sharded, tmp_path, capsys):
    assert run("--picture", "128x128", "--model", sharded, "--json", tmp_path / "p.json") == 0
    cases = json.loads((tmp_path / "p.json").read_text())["pictures"]
    assert list(cases) == ["plain", "3 drafts", "LoRA", "edit"] and "encoding pictures" in cases["edit"]
    for seconds in cases.values():
        assert seconds["whole"] > sum(seconds[stage] for stage in ("encoding", "sampling", "decoding", "PNG")) > 0
    assert "Other people's published times" in capsys.readouterr().out

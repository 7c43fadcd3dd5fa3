"""`h3-kiln doctor`."""

import os
import re
import shutil
from types import SimpleNamespace

import psutil
import pytest
import torch
from api_tools import command
from install import ROOT
from running import CPU

from h3_kiln.api.diagnostics import checks, device_checks, model_checks
from h3_kiln.loaders.models import nf4
from h3_kiln.memory import budget


def test_a_sound_install_passes(capsys):
    assert command("doctor", "--model", "miniature", "--device", "cpu") == 0
    out = capsys.readouterr().out
    for text in ("diffusers 0.", "Budget:", "transformer miniature is whole", "resident", "nf4 works", "int8 uses"):
        assert text in out


def test_every_requirement_is_looked_for():
    required = re.findall(r"^[\w-]+", (ROOT / "requirements.txt").read_text(), re.MULTILINE)
    assert sorted(checks.REQUIRED) == sorted(required)


def test_a_cut_file_is_found_and_other_models_are_passed_over(plain, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("COMFYUI_PATH", str(tmp_path))
    broken = shutil.copytree(plain, tmp_path / "models/diffusers/mine")
    (file,) = broken.glob("vae_diffusers/*.safetensors")
    os.truncate(file, file.stat().st_size - 10)
    (tmp_path / "models/vae").mkdir()
    (tmp_path / "models/vae/other.safetensors").write_bytes((2).to_bytes(8, "little") + b"{}")
    assert command("doctor", "--model", "mine", "--skip-kernels") == 1
    out = capsys.readouterr().out
    for text in ("PROBLEM vae mine", "Download it again", "encoder mine is whole", "Problems: 1."):
        assert text in out
    assert "other.safetensors" not in out


@pytest.mark.parametrize(
    ("cap", "bf16", "nvfp4"),
    [(50, "resident", "resident"), (16, "streamed", "resident"), (0.5, "too large", "too large")],
)
def test_what_fits_follows_the_budget(cap, bf16, nvfp4, monkeypatch):
    monkeypatch.setattr(budget, "read_memory", lambda _: budget.Readings(128 * 10**9, 120 * 10**9))
    monkeypatch.setenv("H3_KILN_MEMORY_GB", str(cap))
    table, *problems = model_checks.check_fit(CPU, {"model": "absent"})
    assert f"bf16   {bf16}" in table.text
    assert f"nvfp4  {nvfp4}" in table.text
    assert bool(problems) == (cap < 1)


def test_wrong_arithmetic_is_noticed(monkeypatch):
    monkeypatch.setattr(nf4, "linear", lambda _, shape: torch.nn.Linear(*shape[::-1], dtype=torch.bfloat16))
    assert [finding.level for finding in device_checks.check_nf4(CPU)] == ["PROBLEM"]


@pytest.mark.parametrize("remedy", [None, "swapoff", "expandable_segments", "drop_caches", "proactiveness=0"])
def test_each_setting_that_slows_a_gb10_gets_its_remedy(monkeypatch, tmp_path, remedy):
    memory = SimpleNamespace(total=128e9, available=120e9, free=2e9 if remedy == "drop_caches" else 100e9)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(total=16e9 if remedy == "swapoff" else 0))
    monkeypatch.delenv("PYTORCH_ALLOC_CONF", raising=False)
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", f"expandable_segments:{remedy != 'expandable_segments'}")
    monkeypatch.setattr(device_checks, "COMPACTION", tmp_path / "compaction")
    device_checks.COMPACTION.write_text("20\n" if remedy == "proactiveness=0" else "0\n")
    found = [remedy in finding.text for finding in device_checks.check_unified_memory()]
    assert found == ([True] if remedy else [])

"""ComfyUI shares its process with other node packs, and the machine with other users."""

import os
import stat
import subprocess
import sys

import numpy as np
import oracle
import torch
import torch.nn.functional as F
from install import ROOT
from running import PROMPT, graph, make, node

from h3_kiln.memory import process_claims


def test_diffusers_is_not_left_offline():
    script = """
import conftest, os
del os.environ["HF_HUB_OFFLINE"]
from h3_kiln import libraries
libraries.require()
from diffusers.utils import hub_utils
assert hub_utils.HF_HUB_OFFLINE is False
"""
    paths = os.pathsep.join(str(ROOT / name) for name in ("tests", "tests/support", "scripts"))
    subprocess.run(
        [sys.executable, "-c", script], check=True, cwd=ROOT / "tests", env=os.environ | {"PYTHONPATH": paths}
    )


def test_another_packs_attention_changes_no_picture_and_stays_in_place(plain, empty_cache, monkeypatch):
    expected = {kernels: make(plain, kernels=kernels).pixels for kernels in ("reference", "fast")}
    real = F.scaled_dot_product_attention

    def theirs(*args, **options):
        return real(*args, **options) * 0.9

    monkeypatch.setattr(F, "scaled_dot_product_attention", theirs)
    assert not np.array_equal(oracle.run(oracle.stock(plain), PROMPT)[0], expected["reference"][0])
    monkeypatch.setenv("H3_KILN_CACHE_DIR", os.environ["H3_KILN_CACHE_DIR"] + "-2")
    empty_cache.release()
    for kernels, pixels in expected.items():
        assert torch.equal(make(plain, kernels=kernels).pixels, pixels)
    assert F.scaled_dot_product_attention is theirs


def test_no_user_can_replace_anothers_claim(tmp_path, monkeypatch):
    monkeypatch.setattr(process_claims, "FOLDER", tmp_path / "processes")
    process_claims.publish("host", 1, 1)
    (claim,) = process_claims.FOLDER.glob("*.json")
    assert process_claims.FOLDER.stat().st_mode & stat.S_ISVTX
    assert not claim.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def test_another_nodes_list_of_objects_does_not_disturb_encode(served):
    other = {"other": node("PrimitiveString", value=[{"lora": "a", "on": True}, [1]])}
    assert served.run(graph(prompt="beside a widget of objects") | other).error is None

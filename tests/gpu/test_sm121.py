"""The block's kernels compile for a GB10. This needs Triton, and no GPU."""

import json
import os
import subprocess
import sys

import pytest
from install import ROOT

SHARED_BYTES = 101_376  # the most that a block of threads may have on sm_121


def test_every_triton_kernel_compiles_for_sm_121():
    pytest.importorskip("triton")
    paths = os.pathsep.join([str(ROOT / "tests"), str(ROOT / "scripts"), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, ROOT / "tests/support/sm121.py", "bf16", "fp8", "int8"]
    run = subprocess.run(
        command,
        env=os.environ | {"PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        cwd=ROOT / "tests",
    )
    assert run.returncode == 0, run.stderr[-3000:]
    built = json.loads(run.stdout.splitlines()[-1])
    assert len(built) >= 20
    assert all(kernel["cubin"] > 1000 and kernel["shared"] <= SHARED_BYTES for kernel in built.values())

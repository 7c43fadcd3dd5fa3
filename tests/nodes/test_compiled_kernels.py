"""Really compiled kernels, on the CPU, through ComfyUI's queue and then after a restart of the machine."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from api_tools import noise
from comfy_host import Comfy
from core_graphs import ksampler
from install import ROOT
from running import graph, make

COUNTERS = """
from aiohttp import web
from server import PromptServer

NODE_CLASS_MAPPINGS = {}

@PromptServer.instance.routes.get("/graphs")
async def graphs(request):
    from torch._dynamo.utils import counters
    return web.json_response(counters["stats"]["unique_graphs"])
"""
SECOND_START = """
import conftest, json, os, pathlib, sys, running
from torch._dynamo.utils import counters
os.environ.update(json.loads(sys.argv[2]))
running.make(pathlib.Path(sys.argv[1]))
assert os.environ["TORCHINDUCTOR_CACHE_DIR"].endswith("after the restart")  # other node packs keep theirs
print(counters["inductor"]["fxgraph_cache_hit"], counters["inductor"]["fxgraph_cache_miss"])
"""
GRAPHS = 5 + 3  # the block's and the decoder's


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_kernels_are_compiled_once_and_kept_whichever_node_asks(sharded, tmp_path):
    settings = {"H3_KILN_KERNELS": "pointwise=compiled,vae=compiled", "H3_KILN_CACHE_DIR": str(tmp_path / "cache")}
    # Without a limit on its instructions, torch first builds a probe for each set that the CPU has.
    environment = {"ATEN_CPU_CAPABILITY": "default", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "before the restart")}
    server = Comfy(tmp_path / "comfy", env=environment | settings, extra_nodes={"counters.py": COUNTERS})
    (server.base / "models/diffusers/sharded").symlink_to(sharded)
    with server:
        assert server.run(ksampler("sharded")).error is None, server.log()[-3000:]
        assert server.get("/graphs") == GRAPHS
        card = server.run(graph("sharded", encoder="bf16"))
        assert card.error is None
        kernels = server.get("/h3-kiln/status")["last_run"]["kernels"]
        assert (kernels["pointwise"], kernels["vae"]) == ("compiled", "compiled")
        photo = server.upload(noise(), "photo.png")
        edit = server.run(graph("sharded", "another prompt", images=[photo], width=480, height=512))
        assert edit.error is None
        assert server.get("/graphs") == GRAPHS and "no checked kernel fits" not in server.log()

    def distance(picture):
        return np.abs(np.array(card.images[0]).astype(int) - picture.pixels[0].numpy()).mean()

    assert distance(make(sharded)) < 1 < distance(make(sharded, seed=1)) / 4

    environment["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path / "after the restart")
    environment["PYTHONPATH"] = os.pathsep.join(str(ROOT / name) for name in ("tests", "tests/support", "scripts"))
    command = [sys.executable, "-c", SECOND_START, sharded, json.dumps(settings)]
    said = subprocess.check_output(command, env=os.environ | environment, cwd=tmp_path, text=True)
    assert said.split()[-2:] == [str(GRAPHS), "0"]

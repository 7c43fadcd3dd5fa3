"""`serve` in this process, where its settings and files can be changed while it runs."""

import asyncio
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from aiohttp.test_utils import TestClient, TestServer
from api_tools import until
from install import ROOT
from running import PROMPT, make

from h3_kiln.api.http.standalone import Standalone, application
from h3_kiln.api.http.supervision import ProgressFile, Watchdog
from h3_kiln.api.models import Models


def serving(folder, scenario, **defaults):
    async def run():
        backend = Standalone(Models.choose(model=folder), {"device": "cpu"}, Watchdog(0, print), None, defaults)
        await backend.warm_up("64x64", ProgressFile(None))
        async with TestClient(TestServer(application(backend))) as client:

            async def ask(path="/v1/images/generations", **body):
                reply = await (
                    client.post(path, json={"prompt": PROMPT, **body}) if "images" in path else client.get(path)
                )
                return reply.status, await reply.json()

            await scenario(ask)
        backend.close()

    with ThreadPoolExecutor(1) as pool:  # Playwright may be holding this thread's event loop
        pool.submit(asyncio.run, run()).result()


def test_its_defaults_give_way_to_a_requests_own_fields(plain):
    async def scenario(ask):
        used = [
            (await ask(**own))[1]["params_used"]
            for own in ({}, {"size": "auto"}, {"size": "96x64", "num_inference_steps": 4})
        ]
        assert [(each["size"], each["num_inference_steps"]) for each in used] == [
            ("64x32", 3),
            ("64x32", 3),
            ("96x64", 4),
        ]
        assert (await ask("/v1/config"))[1]["params"]["size"] == "64x32"

    serving(plain, scenario, size="64x32", steps="3", min_canvas="32")


def test_the_status_says_whose_fault_it_is(plain, tmp_path, monkeypatch, empty_cache):
    folder = shutil.copytree(plain, tmp_path / "model")

    async def scenario(ask):
        for name in ("MEMORY_GB", "CACHE_GB", "IDLE_SECONDS", "KERNELS", "QUEUE_DEPTH"):
            with monkeypatch.context() as patch:
                patch.setenv(f"H3_KILN_{name}", "plenty")
                for status, reply in (await ask("/health"), await ask()):
                    assert (status, reply["error"]["code"]) == (503, "bad_setting") and name in reply["error"][
                        "message"
                    ]
        for cap, size, expected in (("0.2", "4096x4096", 400), ("0.001", "64x64", 503)):
            monkeypatch.setenv("H3_KILN_MEMORY_GB", cap)
            status, reply = await ask(size=size)
            assert (status, reply["error"]["code"]) == (expected, "insufficient_memory")
        monkeypatch.delenv("H3_KILN_MEMORY_GB")
        empty_cache.release()
        next(folder.glob("vae_diffusers/*.safetensors")).unlink()
        assert (await ask())[0] == 503

    serving(folder, scenario, size="64x64", min_canvas=32)


def test_idle_weights_are_freed_and_work_puts_that_off(plain, monkeypatch, empty_cache):
    monkeypatch.setenv("H3_KILN_IDLE_SECONDS", "0.2")
    before = make(plain)
    until(lambda: empty_cache.held() == 0, 30)
    monkeypatch.setenv("H3_KILN_IDLE_SECONDS", "1")
    make(plain)
    monkeypatch.setenv("H3_KILN_IDLE_SECONDS", "1000")
    assert make(plain).pixels.equal(before.pixels)
    time.sleep(1.2)
    assert empty_cache.held() > 0
    monkeypatch.delenv("H3_KILN_IDLE_SECONDS")
    make(plain)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_the_manuals_systemd_unit_is_valid(tmp_path):
    unit = re.search(r"```ini\n(.*?)```", (ROOT / "docs/service.md").read_text(), re.S)[1]
    (tmp_path / "h3-kiln.service").write_text(re.sub(r"ExecStart=\S+", f"ExecStart={sys.executable}", unit))
    run = subprocess.run(["systemd-analyze", "verify", tmp_path / "h3-kiln.service"], capture_output=True, text=True)
    assert run.returncode == 0 and "h3-kiln.service" not in run.stderr, run.stderr

"""Two Ray hosts, each in a network namespace of its own, and ComfyUI on the first."""

import contextlib
import secrets
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from cluster_tools import HEAD, SECOND, left_of, ray_host, sealed, second_namespace
from comfy_host import Comfy
from running import graph, make, node
from safetensors.torch import load_file, save_file
from server import link

ADDRESS = f"{HEAD}:6379"
TRANSFORMER = "transformer_diffusers/diffusion_pytorch_model.safetensors"
# It answers with every copy of the pack, and of Ray, that ComfyUI's process has imported.
SPY = """
import sys
from aiohttp import web
from server import PromptServer

NODE_CLASS_MAPPINGS = {}

@PromptServer.instance.routes.get("/imported")
async def imported(request):
    return web.json_response([name for name in sys.modules if name.endswith(".memory.weight_cache") or name == "ray"])
"""


class Site:
    def __init__(self, stack, base, plain):
        self.copy = shutil.copytree(
            plain, base / "models/diffusers/plain", ignore=shutil.ignore_patterns("text_encoder")
        )
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
        enter = stack.enter_context(second_namespace())
        self.head = stack.enter_context(ray_host(base / "a", HEAD, "--head", "--include-dashboard=false", env=token))
        settings = token | {"H3_KILN_WORKER_MODELS": str(base / "models"), "H3_KILN_CACHE_DIR": str(base / "cache")}
        self.second = stack.enter_context(
            ray_host(base / "b", SECOND, f"--address={ADDRESS}", enter=enter, env=settings)
        )
        settings = token | {"H3_KILN_CLUSTER": f"{ADDRESS}, {HEAD}:9", "RAY_TMPDIR": str(base / "a")}
        self.comfy = Comfy(base / "comfy", env=settings, pack_name="My.Pack", extra_nodes={"spy.py": SPY})
        (self.comfy.base / "models/diffusers/plain").symlink_to(plain)
        stack.enter_context(self.comfy)

    @staticmethod
    def workers(host):
        found = []
        for process in host.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                found += [process] * "".join(process.cmdline()).startswith("ray::Actor")
        return found


@pytest.fixture(scope="module")
def site(plain):
    # The paths of Ray's sockets must be short.
    with sealed(), tempfile.TemporaryDirectory(dir="/tmp") as base, contextlib.ExitStack() as stack:
        yield Site(stack, Path(base), plain)


def clustered(address=ADDRESS, workers=0, **sampler):
    nodes = graph(encoder="bf16", cluster=["cluster", 0], **sampler)
    nodes["encode"]["inputs"]["cluster"] = ["cluster", 0]
    return nodes | {"cluster": node("H3KilnCluster", workers=workers, address=address, mode="auto")}


def differs(first, second):
    return np.abs(np.array(first).astype(int) - np.array(second)).mean()


def test_a_workflow_cannot_choose_where_comfyui_connects(site):
    assert "H3_KILN_CLUSTER does not list" in site.comfy.run(clustered(f"{SECOND}:6379")).error
    linked = clustered(["text", 0]) | {"text": node("PrimitiveString", value=f"{SECOND}:6379")}
    assert "H3_KILN_CLUSTER does not list" in site.comfy.run(linked).error
    assert not psutil.Process(site.comfy.pid).children()


def test_a_missing_ray_and_too_many_workers_are_named(site):
    assert f"No Ray could be joined at {HEAD}:9" in site.comfy.run(clustered(f"{HEAD}:9")).error
    assert "3 workers need one CPU each, but Ray has 2" in site.comfy.run(clustered("auto", workers=3)).error


def test_the_cluster_node_splits_and_spreads_over_two_hosts(site, plain):
    events = site.comfy.events(clustered(width=160, height=96))
    assert events.result.error is None
    assert f"Split over 2: CPU at {HEAD}, CPU at {SECOND}" in events.result.text
    assert differs(events.result.images[0], make(plain, width=160, height=96).images[0]) < 1
    assert differs(events.result.images[0], make(plain, width=160, height=96, seed=1).images[0]) > 5
    assert (18, 18) in [(bar["value"], bar["max"]) for bar in events.progress]
    workers = site.workers(site.head) + site.workers(site.second)
    spread = site.comfy.run(clustered(batch_size=3))
    assert "Spread over 2" in spread.text
    assert [image.tobytes() for image in spread.images] == [i.tobytes() for i in make(plain, batch_size=3).images]
    assert len(workers) == 2 and workers == site.workers(site.head) + site.workers(site.second)
    (imported,) = site.comfy.get("/imported")
    assert "My" in imported


def test_the_list_sampler_spreads_a_list_and_the_sampler_points_to_it(site, plain):
    prompts, seeds = ["a red circle", "a blue background", "x"], [5, 6]
    nodes = clustered(seed=["seeds", 0])
    nodes["encode"]["inputs"]["prompt"] = ["prompts", 0]
    for name, kind, values in (("prompts", "PrimitiveString", prompts), ("seeds", "PrimitiveInt", seeds)):
        nodes |= {f"{name}{i}": node(kind, value=value) for i, value in enumerate(values)}
        nodes[name] = node("CreateList", **{f"inputs.input{i}": [f"{name}{i}", 0] for i in range(len(values))})
    assert site.comfy.run(nodes).text.count("List Sampler spreads it") == 1
    nodes["sampler"]["class_type"] = "H3KilnListSampler"
    events = site.comfy.events(nodes)
    assert events.result.error is None and "Spread over 2" in events.result.text
    expected = [make(plain, prompt, seed=seed).images[0] for prompt, seed in zip(prompts, (5, 6, 6), strict=True)]
    assert [image.tobytes() for image in events.result.images] == [image.tobytes() for image in expected]
    assert (300, 300) in [(bar["value"], bar["max"]) for bar in events.progress]  # one bar for all three
    nodes["cluster"]["inputs"]["workers"] = ["seeds", 0]
    del nodes["encode"]["inputs"]["cluster"]
    assert "Connect one Cluster node" in site.comfy.run(nodes).error


@pytest.mark.parametrize("sampler", ["H3KilnSampler", "H3KilnListSampler"])
def test_a_clusters_sampler_refuses_before_encode_runs(site, sharded, sampler):
    link(site.comfy.base / "models/diffusers/sharded", sharded)
    for name, changes, says in (
        ("sampler", {"width": 16384, "height": 16384}, "at most 100 MP"),
        ("sampler", {"width": 0}, "follows Picture 1, but there is none"),
        ("transformer", {"model": "sharded"}, "Choose the same model in both loaders"),
    ):
        nodes = clustered()
        nodes["sampler"]["class_type"] = sampler
        nodes["encode"]["inputs"]["prompt"] = f"not yet encoded for {sampler}: {says}"
        nodes[name]["inputs"] |= changes
        (error,) = [each["data"] for each in site.comfy.events(nodes).messages if each["type"] == "execution_error"]
        assert error["node_id"] == "sampler" and says in error["exception_message"]


def test_a_file_that_differs_or_is_missing_is_refused_by_name(site, plain):
    tensors = load_file(plain / TRANSFORMER)
    tensors["transformer_blocks.1.attn.to_k.weight"] = tensors["transformer_blocks.1.attn.to_k.weight"] * 2
    save_file(tensors, site.copy / TRANSFORMER)
    error = site.comfy.run(clustered(seed=2)).error
    assert f"On worker 2 ({SECOND}" in error and f"see {TRANSFORMER}." in error
    shutil.copy(plain / TRANSFORMER, site.copy / TRANSFORMER)
    site.copy.rename(site.copy.with_name("moved"))
    assert "The transformer plain is not under" in site.comfy.run(clustered(seed=2, batch_size=2)).error
    site.copy.with_name("moved").rename(site.copy)
    assert site.comfy.run(clustered(seed=2)).error is None


def test_comfyui_survives_a_killed_worker_and_unload_models_ends_the_next_ones(site):
    killed = []

    def kill(message):
        if message["type"] == "progress" and message["data"]["max"] == 100 * 64 and not killed:
            site.workers(site.second)[0].kill()
            killed.append(time.monotonic())

    long = clustered(width=1024, height=1024, batch_size=64)
    long["cluster"]["inputs"]["mode"] = "split"
    error = site.comfy.events(long, kill).result.error
    assert error.startswith(f"Worker 2 ({SECOND}") and "died" in error and time.monotonic() - killed[0] < 30
    assert site.comfy.run(graph(encoder="bf16", seed=3)).error is None
    assert "Split over 2" in site.comfy.run(clustered(seed=3)).text
    started = [*site.workers(site.head), *site.workers(site.second), *psutil.Process(site.comfy.pid).children()]
    site.comfy.post("/free", {"unload_models": True})
    assert len(started) == 3 and not left_of(started)

"""Ray only ever runs in a network namespace with no route out: by default it looks up outside addresses."""

import contextlib
import importlib.util
import os
import subprocess
import sys
import time

import psutil
import pytest
from namespaces import NoNamespaces, ip, isolated
from running import PROMPT, SMALL, at

from h3_kiln.engine.progress import Progress
from h3_kiln.loaders.open import open_encoder, open_transformer, open_vae
from h3_kiln.pipeline.encoding import Encoding
from h3_kiln.pipeline.job import Job
from h3_kiln.pipeline.request import Request

HEAD, SECOND = "192.0.2.1", "192.0.2.2"  # the two ends of a cable between our own namespaces


@contextlib.contextmanager
def sealed():
    # Under CI a skip would let the cluster break unnoticed.
    give_up = pytest.fail if os.environ.get("CI") else pytest.skip
    if not importlib.util.find_spec("ray"):
        give_up("Ray is not installed; it comes with the cluster extra")
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(isolated())
        except NoNamespaces as why:
            give_up(f"Ray is tested only where it has no route out, and {why}")
        assert ip("route") == ""
        yield


class Watcher(Progress):
    """Calls `act` once, part of the way through sampling."""

    def __init__(self, act=None, wants_preview=False):
        self.act, self.wants_preview, self.acted = act, wants_preview, None
        self.updates, self.previews, self.said, self.warnings = [], [], [], []
        self.preview, self.inform, self.warn = self.previews.append, self.said.append, self.warnings.append

    def update(self, stage, done, total):
        self.updates.append((stage, done, total))
        if self.act and not self.acted and stage == "sampling" and done:
            self.acted = time.monotonic()
            self.act()


def generate(group, folder, prompts=(PROMPT,), progress=None, mode="auto", **request):
    models = open_encoder(at(folder), "bf16"), open_transformer(at(folder)), open_vae(at(folder))
    group.mode = mode
    progress, request = progress or Progress(), Request(**SMALL | request)
    jobs = [Job(*models[1:], Encoding(models[0], prompt, [], False), request) for prompt in prompts]
    results = group.run(jobs, progress)
    for warning in results[0].warnings:
        progress.warn(warning)
    return [result.pixels for result in results]


def left_of(processes, seconds=20):
    """Those that still run after a while."""

    def runs(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + seconds
    while (left := [*filter(runs, processes)]) and time.monotonic() < deadline:
        time.sleep(0.1)
    return left


def end(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in [*process.children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


@contextlib.contextmanager
def ray_host(folder, address, *arguments, enter=(), env=None):
    """`ray start`, as the docs give it."""
    folder.mkdir()
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    settings = {"HOME": str(folder), "RAY_TMPDIR": str(folder), "RAY_memory_monitor_refresh_ms": "0", **(env or {})}
    command = [*enter, sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats"]
    command += [f"--node-ip-address={address}", "--num-cpus=1", "--num-gpus=0", "--object-store-memory=200000000"]
    log = folder / "log"
    with log.open("w") as output:
        settings = os.environ | settings | {"PYTHONUNBUFFERED": "1"}
        process = psutil.Popen([*command, *arguments], env=settings, stdout=output, stderr=output, cwd=folder)
    try:
        deadline = time.monotonic() + 200
        while "Ray runtime started" not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield process
    finally:
        end(process)


@contextlib.contextmanager
def second_namespace():
    """Cabled to this one. Yields the words that run a command in it."""
    holder = psutil.Popen(["unshare", "--net", "sh", "-c", "echo; exec sleep 3000"], stdout=subprocess.PIPE)
    try:
        holder.stdout.readline()
        enter = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
        ip(f"link add cable0 type veth peer name cable1 netns {holder.pid}")
        ip(f"address add {HEAD}/24 dev cable0")
        ip("link set cable0 up")
        for command in (f"address add {SECOND}/24 dev cable1", "link set cable1 up", "link set lo up"):
            subprocess.run([*enter, "ip", *command.split()], check=True)
        yield enter
    finally:
        end(holder)

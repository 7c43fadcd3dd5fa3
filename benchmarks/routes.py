"""What the routes add to a picture's time, and their memory under 50 clients, in ComfyUI and in `h3-kiln serve`.

    .venv/bin/python benchmarks/routes.py [--size 2048x2048] [--rounds 3] [--model miniature]

The overhead is the time that the client waits, less the engine's own stages in that same request (from /status) and
less the time to compress that picture. It includes the queue, the graph, previews, files, base64 and HTTP. In
ComfyUI, the wait is also set against the time that the same graph took to run.
"""

import argparse
import base64
import contextlib
import io
import json
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil
from PIL import Image

from h3_kiln.pipeline.pictures import outputs
from h3_kiln.pipeline.pictures.photo import Photo

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "scripts"))
from install import comfyui_for_tests  # noqa: E402
from server import OPENER, Server, free_port, link  # noqa: E402


class Timing(NamedTuple):
    """Of one request, in seconds."""

    engine: float
    encoding: float
    waited: float
    graph: float | None  # in ComfyUI


def ask(url, body=None):
    data = json.dumps(body).encode() if body else None
    try:
        with OPENER.open(urllib.request.Request(url, data), timeout=3600) as answer:
            return answer.status, json.load(answer)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


@contextlib.contextmanager
def comfyui(model):
    with tempfile.TemporaryDirectory() as base:
        server = Server(comfyui_for_tests(), Path(base), ["--cpu"], {"H3_KILN_MODEL": model})
        link(server.base / "custom_nodes/h3-kiln", ROOT)
        with server:
            yield f"{server.url}/h3-kiln", server.pid


@contextlib.contextmanager
def standalone(model):
    port = free_port()
    command = [sys.executable, ROOT, "serve", "--model", model, "--device", "cpu", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            if "Ready\n" not in process.stdout:
                raise SystemExit("h3-kiln serve did not start")
            yield f"http://127.0.0.1:{port}", process.pid
        finally:
            process.terminate()


def picture(url, size, seed):
    body = {"prompt": "a red circle on a blue background", "size": size, "seed": seed, "min_canvas": 32}
    return ask(f"{url}/v1/images/generations", body)


def overhead(url, size, seed):
    started = time.perf_counter()
    reply = picture(url, size, seed)[1]
    waited = time.perf_counter() - started
    png = base64.b64decode(reply["data"][0]["b64_json"])
    engine = sum(stage["seconds"] for stage in ask(f"{url}/status")[1]["last_run"]["stages"])
    photo = Photo.of(Image.open(io.BytesIO(png)))
    started = time.perf_counter()
    outputs.write(photo)
    encoding = time.perf_counter() - started
    return Timing(engine, encoding, waited, graph_seconds(url))


def graph_seconds(url):
    """How long ComfyUI took over the last graph, as it would for the canvas."""
    if not url.endswith("/h3-kiln"):
        return None
    (entry,) = ask(f"{url.removesuffix('/h3-kiln')}/history?max_items=1")[1].values()
    events = dict(entry["status"]["messages"])
    return (events["execution_success"]["timestamp"] - events["execution_start"]["timestamp"]) / 1000


def crowd(url, pid, first_seed):
    """Pictures served, the slowest /health, and the server's memory afterwards."""
    slowest = 0.0
    with ThreadPoolExecutor(50) as pool:
        clients = [pool.submit(picture, url, "256x256", first_seed + n) for n in range(50)]
        while not all(client.done() for client in clients):
            started = time.perf_counter()
            assert ask(f"{url}/health")[0] == 200
            slowest = max(slowest, time.perf_counter() - started)
            time.sleep(0.2)
    statuses = [client.result()[0] for client in clients]
    assert set(statuses) <= {200, 429}
    return statuses.count(200), slowest, psutil.Process(pid).memory_info().rss


def report_overhead(name, runs):
    engine = statistics.median(run.engine for run in runs)
    encoding = statistics.median(run.encoding for run in runs)
    print(f"{name}: engine {engine:.2f} s, PNG {encoding:.2f} s (medians)")
    beyond = {"engine and PNG": [run.waited - run.engine - run.encoding for run in runs]}
    if runs[0].graph is not None:
        beyond["graph"] = [run.waited - run.graph for run in runs]
    for base, added in beyond.items():
        shares = ", ".join(f"{seconds / run.engine:.1%}" for seconds, run in zip(added, runs, strict=True))
        print(f"  beyond the {base}: {statistics.median(added):.3f} s; of the engine's time: {shares}")


def main():
    servers = {"comfyui": comfyui, "standalone": standalone}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="2048x2048")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--model", default="miniature")
    parser.add_argument("--only", choices=servers)
    args = parser.parse_args()
    for name in [args.only] if args.only else servers:
        with servers[name](args.model) as (url, pid):
            picture(url, "256x256", 0)
            ask(f"{url}/health")
            for number in range(1, args.rounds + 1):
                served, slowest, memory = crowd(url, pid, 100 * number)
                print(f"{name}: {served} of 50 served, /health at most {slowest:.2f} s, {memory / 1e6:.0f} MB")
            report_overhead(name, [overhead(url, args.size, seed) for seed in range(args.rounds)])


if __name__ == "__main__":
    main()

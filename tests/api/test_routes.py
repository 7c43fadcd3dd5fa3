"""The routes, in a real ComfyUI and in `h3-kiln serve`, through OpenAI's own client."""

import base64
import contextlib
import csv
import http.client
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import openai
import psutil
import pytest
import torch
from api_tools import TINY, command, noise, opened, pixels, saved, soft_mask, until, write_lora
from comfy_host import Comfy
from install import ROOT
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from running import PROMPT, graph, make, node
from safetensors.torch import load_file, save_file
from server import free_port

from h3_kiln import Kiln
from h3_kiln.pipeline.request import Request

KEY, DEPTH = "sesame", 8
SETTINGS = {"H3_KILN_API_KEY": KEY, "H3_KILN_QUEUE_DEPTH": str(DEPTH)}
SMALL = {"prompt": PROMPT, "size": "64x64", "min_canvas": 32}
GENERATIONS, EDITS = "/v1/images/generations", "/v1/images/edits"
GATE = """
import os, time
class Gate:
    INPUT_TYPES = classmethod(lambda cls: {"required": {"path": ("STRING", {})}})
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "wait", True
    def wait(self, path):
        while not os.path.exists(path):
            time.sleep(0.02)
        return ()
NODE_CLASS_MAPPINGS = {"Gate": Gate}
"""


@dataclass
class Door:
    port: int
    prefix: str
    pid: int
    scratch: Path
    output: Path
    comfy: Comfy | None = None

    @property
    def client(self):
        plain = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(base_url=f"{self.url}{self.prefix}/v1", api_key=KEY, max_retries=0, http_client=plain)

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def send(self, path, body=None, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body) if isinstance(body, dict) else body
        headers = {"Authorization": f"Bearer {KEY}"} | {k.replace("_", "-"): v for k, v in headers.items()}
        connection.request("GET" if body is None else "POST", self.prefix + path, data, headers)
        return connection

    def ask(self, path, body=None, **headers):
        with contextlib.closing(self.send(path, body, **headers)) as connection:
            answer = connection.getresponse()
            data = answer.read()
            return answer.status, json.loads(data) if "json" in answer.getheader("Content-Type", "") else data

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.ask("/metrics")[1].decode())
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())

    def uploads(self):
        return [path for path in self.scratch.glob("h3-kiln-*/*") if "files" not in path.parent.name]


@pytest.fixture(scope="module")
def inside(tmp_path_factory, sharded, plain):
    base = tmp_path_factory.mktemp("routes")
    server = Comfy(base, env=SETTINGS | {"H3_KILN_MODEL": "sharded"}, extra_nodes={"gate.py": GATE})
    for folder in (sharded, plain):
        (base / "models/diffusers" / folder.name).symlink_to(folder)
    with server:
        yield Door(server.port, "/h3-kiln", server.pid, base / "temp", base / "output/h3-kiln", server)


@pytest.fixture(scope="module")
def alone(tmp_path_factory, sharded):
    base, port = tmp_path_factory.mktemp("serve"), free_port()
    flags = ["--port", port, "--progress-file", base / "progress.jsonl", "--warmup-size", "64x64", "--device", "cpu"]
    environment = os.environ | SETTINGS | {"H3_KILN_MODEL": str(sharded), "TMPDIR": str(base)}
    environment["H3_KILN_CACHE_DIR"] = str(base / "cache")
    with subprocess.Popen([sys.executable, ROOT, "serve", *map(str, flags)], env=environment) as process:
        door = Door(port, "", process.pid, base, base)
        door.early = []

        def ready():
            assert process.poll() is None
            with contextlib.suppress(ConnectionError):
                door.early.append(door.ask("/health"))
                return door.early[-1][0] == 200

        try:
            until(ready, 300)
            yield door
        finally:
            process.terminate()
        assert process.wait(60) == 0


@pytest.fixture(scope="module", params=["inside", "alone"])
def door(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def kiln(sharded):
    with Kiln(sharded, device="cpu") as made:
        yield made


def files(reply):
    return [base64.b64decode(item.b64_json) for item in reply.data]


def generate(door, extra=(), **fields):
    extra = {"min_canvas": 32, "seed": 5} | dict(extra)
    return door.client.images.generate(**{"prompt": PROMPT, "size": "64x64"} | fields, extra_body=extra)


def edit(door, image, **fields):
    return door.client.images.edit(prompt="repaint it", image=image, extra_body={"min_canvas": 32, "seed": 5}, **fields)


def test_every_door_gives_the_same_picture(inside, alone, kiln, sharded, tmp_path, monkeypatch):
    monkeypatch.setenv("H3_KILN_API_KEY", KEY)
    expected = [pixels(image) for image in make(sharded, encoder="auto", seed=5, batch_size=2).images]
    assert expected[0] != expected[1]
    assert [pixels(image) for image in inside.comfy.run(graph("sharded", seed=5, batch_size=2)).images] == expected
    assert (
        list(map(pixels, kiln.generate(PROMPT, seed=5, batch_size=2, width=64, height=64, min_canvas=32))) == expected
    )
    pngs = files(generate(inside, n=2))
    assert [pixels(opened(png)) for png in pngs] == expected
    assert files(generate(alone, n=2)) == pngs
    for n, where in enumerate(
        [["--model", sharded, "--device", "cpu"], ["--server", inside.url], ["--server", alone.url]]
    ):
        assert command("generate", PROMPT, *TINY, "--seed", 5, "-n", 2, "-o", tmp_path / str(n), *where) == 0
        assert {path.read_bytes() for path in (tmp_path / str(n)).iterdir()} == set(pngs)
    assert [pixels(image) for image in inside.comfy.run(json.loads(opened(pngs[1]).info["prompt"])).images] == expected[
        1:
    ]


@pytest.mark.parametrize("masked", [False, True])
def test_every_door_gives_the_same_edit(inside, alone, kiln, sharded, tmp_path, monkeypatch, masked):
    monkeypatch.setenv("H3_KILN_API_KEY", KEY)
    exif = Image.Exif()
    exif[0x0112] = 6
    given = {"phone.jpg": saved(noise(75, 331), "jpeg", exif=exif), "b.webp": saved(noise(seed=1), "webp")}
    mask = saved(soft_mask((331, 75), (10, 10, 50, 60))) if masked else None
    (expected,) = kiln.generate("repaint it", images=list(given.values()), mask=mask, seed=5, min_canvas=32)
    assert expected.size == (331, 75)
    (png,) = files(edit(inside, list(given.items()), **{"mask": ("mask.png", mask)} if masked else {}))
    assert pixels(opened(png)) == pixels(expected)
    assert files(edit(alone, list(given.items()), **{"mask": ("mask.png", mask)} if masked else {})) == [png]
    flags = ["repaint it", "--seed", 5, "--min-canvas", 32]
    for name, data in (given | {"mask.png": mask}).items():
        if data:
            (tmp_path / name).write_bytes(data)
            flags += ["--mask" if name == "mask.png" else "-i", tmp_path / name]
    for n, where in enumerate([["--model", sharded, "--device", "cpu"], ["--server", inside.url]]):
        assert command("generate", *flags, "-o", tmp_path / str(n), *where) == 0
        (made,) = [opened(path.read_bytes()) for path in (tmp_path / str(n)).iterdir()]
        record = json.loads(made.info["h3-kiln"])
        assert record.pop("paths")["image 1"] == "../phone.jpg"
        assert (pixels(made), record) == (pixels(expected), json.loads(opened(png).info["h3-kiln"]))
    source = opened(given["phone.jpg"]).transpose(Image.Transpose.ROTATE_270)
    for box, same in (((50, 0, 331, 75), masked), ((10, 30, 50, 60), False)):
        assert (expected.crop(box).tobytes() == source.crop(box).tobytes()) == same
    assert not inside.uploads() + alone.uploads()


def test_the_reply_says_what_was_used(door):
    status, reply = door.ask(GENERATIONS, SMALL | {"seed": None, "steps": 6, "guidance": 1, "negative_prompt": ""})
    assert (status, reply["model"], reply["warnings"]) == (200, "minimax-h3-image", [])
    assert abs(reply["created"] - time.time()) < 60 and reply["elapsed_seconds"] > 0
    used = {"size": "64x64", "num_inference_steps": 6, "guidance": 1, "text_encoder": "sharded", "seed": reply["seed"]}
    assert used.items() <= reply["params_used"].items()
    assert door.ask(GENERATIONS, SMALL | {"seed": reply["seed"], "steps": 6})[1]["data"] == reply["data"]
    assert door.ask(GENERATIONS, SMALL)[1]["seed"] != reply["seed"]


def test_nothing_is_passed_over_in_silence(door):
    warnings = generate(door, {"sed": 1}, model="dall-e-2", quality="hd", user="me").warnings
    assert len(warnings) == 2 and "dall-e-2" in warnings[0] and warnings[1].endswith("quality, sed.")
    clear = saved(Image.new("RGBA", (64, 64)))
    reply = door.client.images.edit(prompt="fill it", image=clear, extra_body={"min_canvas": 32, "soft_start": True})
    assert "transparency" in reply.warnings[0] and "soft_start" in reply.warnings[1]


@pytest.mark.parametrize("format", ["png", "jpeg", "webp", "tiff"])
def test_formats_and_links(door, format):
    (file,) = files(generate(door, output_format=format))
    assert opened(file).format == format.upper()
    url = generate(door, output_format=format, response_format="url").data[0].url
    assert door.ask(url.removeprefix(door.url + door.prefix), Authorization="") == (200, file)
    (kept,) = door.scratch.glob(f"h3-kiln-files-*/{url.rpartition('/')[2]}")
    shutil.rmtree(kept.parent)  # as a cleaner of temporary files would
    status, answer = door.ask(url.removeprefix(door.url + door.prefix))
    assert status == 404 and "Ask for it again" in answer["error"]["message"]


def test_what_the_server_tells_of_itself(door):
    assert [model.id for model in door.client.models.list()] == [door.client.models.retrieve("minimax-h3-image").id]
    config = door.ask("/v1/config")[1]
    assert config["params"]["size"] == "2048x2048" and "min_canvas" in config["request_fields"]
    assert door.ask("/health", Authorization="") == (200, {"status": "ok", "model": config["model"]})
    before = door.metric("h3_kiln_pictures_total"), door.metric("h3_kiln_request_seconds_count")
    generate(door, n=2)
    assert door.metric("h3_kiln_pictures_total") == before[0] + 2
    assert door.metric("h3_kiln_request_seconds_bucket", le="+Inf") == before[1] + 1
    assert door.ask("/status")[1]["resident_bytes"] == door.metric("h3_kiln_resident_bytes") > 0


@pytest.mark.parametrize("header", ["", "Bearer wrong", f"Basic {KEY}", "Bearer s\xe9same"])
def test_a_wrong_key_is_refused(door, header):
    asked = [(GENERATIONS, SMALL), (EDITS, SMALL)]
    asked += [(path, None) for path in ("/v1/models", "/v1/config", "/status", "/metrics")]
    if door.comfy:
        asked += [("/convert", {}), ("/missing?vae=absent", None)]
    for path, body in asked:
        status, reply = door.ask(path, body, Authorization=header)
        assert (status, reply["error"]["code"]) == (401, "invalid_api_key")


def test_the_canvas_keeps_its_helpers_without_the_key(inside):
    assert "absent" in inside.comfy.get("/canvas/h3-kiln/missing?vae=absent")["vae"]["download"]
    assert inside.ask("/missing?vae=absent")[1] == inside.comfy.get("/api/canvas/h3-kiln/missing?vae=absent")


def test_serve_keeps_nothing_of_a_request_on_disk(alone):
    def kept():
        return set((alone.scratch / "cache").rglob("*.safetensors"))

    before = kept()
    generate(alone, prompt="a secret")
    edit(alone, saved(noise(seed=9)))
    assert kept() == before
    assert not list(alone.scratch.glob("cache/prompts/**/*.safetensors"))


BAD = [
    ({"prompt": None}, "no prompt"),
    ({"prompt": " "}, "blank"),
    ({"prompt": ["a", 0]}, "must be text"),
    ({"prompt": "\ud800"}, "half of a Unicode"),
    ({"prompt": "like <Picture 1>"}, "no picture is given"),
    ({"num_inference_steps": 51}, "1 to 50"),
    ({"num_inference_steps": 4, "steps": 3}, "differ"),
    ({"denoise": 0.5}, "no start"),
    ({"draft_steps": 7}, "draft_steps is 7"),
    ({"start": "https://example.test/a.png"}, "never fetched"),
    ({"guidance_scale": 4.5}, "Guidance is distilled"),
    ({"negative_prompt": "blur"}, "without guidance.*prompt_weights"),
    ({"n": 11}, "1 to 10"),
    ({"n": True}, "1 to 10"),
    ({"seed": -2}, "seed is -2"),
    ({"seed": 1.5}, "seed is 1.5"),
    ({"seed": float("nan")}, "seed is nan"),
    ({"size": "big"}, "WIDTHxHEIGHT"),
    ({"size": "16384x16384"}, "100 MP"),
    ({"size": "2048x64"}, "8:1"),
    ({"width": 128}, "says otherwise"),
    ({"output_format": "gif"}, "png, jpeg, webp"),
    ({"stream": True, "partial_images": 4}, "0 to 3"),
    ({"size": "16384x2048", "output_format": "webp"}, "16383"),
    ({"sigmas": "1,x"}, "list of numbers"),
    ({"h3_kiln_notes": {"seed": 1}}, "only mark and paths"),
    ({"h3_kiln_notes": {"mark": 1}}, "mark as text"),
    ({"image": "data:"}, "/v1/images/edits"),
    ({"models": {"model": "absent"}}, "sharded"),
    ({"models": {"modle": "plain"}}, "(?i)models"),
    ({"attention": "sage"}, "Set attention to exact"),
]


def test_bad_requests_get_a_reason(door):
    for fields, reason in BAD:
        with pytest.raises(openai.BadRequestError, match=reason) as caught:
            door.client.post("/images/generations", cast_to=object, content=json.dumps(SMALL | fields).encode())
        assert caught.value.type == "invalid_request_error"
    for body in (b"{", b"[1]", b"\xff\xfe\x00", b"[" * 100_000):
        assert door.ask(GENERATIONS, body)[0] == 400
    assert door.ask(EDITS, SMALL)[1]["error"]["param"] == "image"
    assert door.ask(EDITS, b"--x\r\nbroken", Content_Type="multipart/form-data; boundary=x")[0] == 400
    assert door.ask(EDITS, b"none", Content_Type="multipart/form-data")[0] == 400
    assert [door.ask(path)[0] for path in (GENERATIONS, "/v1/chat", "/files/none.png")] == [405, 404, 404]


def test_bad_uploads_get_a_reason_and_are_deleted(door):
    png = saved(noise())
    for image, fields, reason in [
        (b"text", {}, "Picture 1 is not a PNG"),
        ([png, png[:400]], {}, "Picture 2 is damaged"),
        ([png] * 17, {}, "16 pictures"),
        (saved(noise(8, 8)), {}, "32 pixels"),
        (png, {"mask": png}, "no transparent pixels"),
        (png, {"mask": saved(Image.new("RGBA", (64, 64)))}, "Make them equal"),
    ]:
        with pytest.raises(openai.BadRequestError, match=reason):
            edit(door, image, **fields)
    assert not door.uploads()


def test_sixteen_pictures_keep_their_order(door, kiln):
    pngs = [saved(noise(64, 64, seed)) for seed in range(16)]
    (expected,) = kiln.generate("repaint it", images=pngs, seed=5, min_canvas=32)
    assert pixels(opened(files(edit(door, pngs))[0])) == pixels(expected)


def test_limits_on_size(door):
    assert door.ask(GENERATIONS, iter([b" " * 10**6] * 3))[0] == 413
    form = "multipart/form-data; boundary=x"
    assert door.ask(EDITS, b"", Content_Length="200000001", Content_Type=form)[0] == 413
    for image in (saved(Image.new("1", (13000, 13000))), [saved(Image.new("1", (9000, 9000)))] * 4):
        with pytest.raises(openai.APIStatusError, match="Shrink") as caught:
            edit(door, image)
        assert caught.value.status_code == 413


def test_fifty_clients_get_their_own_picture_or_429(door, kiln):
    prompts = [f"circle {n % 3}" for n in range(50)]
    health, done = [], threading.Event()

    def watch():
        while not done.wait(0.1):
            started = time.monotonic()
            health.append((door.ask("/health")[0], time.monotonic() - started))

    def client(n):
        return door.ask(GENERATIONS, SMALL | {"prompt": prompts[n], "seed": n})

    memory = []
    with ThreadPoolExecutor(51) as pool:
        watcher = pool.submit(watch)
        try:
            for _ in range(2):
                answers = list(pool.map(client, range(50)))
                memory.append(psutil.Process(door.pid).memory_info().rss)
        finally:
            done.set()
        watcher.result()
    assert {status for status, _ in answers} == {200, 429}
    served = [n for n, (status, _) in enumerate(answers) if status == 200]
    assert len(served) >= DEPTH
    for n in served:
        (expected,) = kiln.generate(prompts[n], seed=n, width=64, height=64, min_canvas=32)
        assert pixels(opened(base64.b64decode(answers[n][1]["data"][0]["b64_json"]))) == pixels(expected)
    assert {status for status, _ in health} == {200} and max(seconds for _, seconds in health) < 10
    assert memory[1] - memory[0] < 30e6
    assert door.metric("h3_kiln_queue_depth") == 0


@contextlib.contextmanager
def blocked(door, tmp_path):
    """ComfyUI is busy with someone else's graph."""
    job = door.comfy.queue({"1": node("Gate", path=str(tmp_path / "open"))})
    try:
        until(lambda: door.comfy.get("/queue")["queue_running"])
        yield lambda: door.comfy.get("/queue")["queue_pending"]
    finally:
        (tmp_path / "open").touch()
        door.comfy.history(job)


def test_a_request_waits_its_turn_and_can_be_cancelled(inside, tmp_path):
    with ThreadPoolExecutor(1) as pool, blocked(inside, tmp_path) as pending:
        retrying = inside.client.with_options(max_retries=2)
        asked = pool.submit(retrying.images.edit, prompt="repaint it", image=saved(noise()))
        (job,) = until(pending)
        assert job[2]["encode"]["inputs"]["prompt"] == "repaint it" and inside.uploads()
        inside.comfy.post("/queue", {"delete": [job[1]]})
        with pytest.raises(openai.ConflictError, match="cancelled"):
            asked.result(60)
        assert not pending() and not inside.uploads()


def test_a_running_request_can_be_interrupted(inside):
    with ThreadPoolExecutor(1) as pool:
        asked = pool.submit(inside.ask, GENERATIONS, SMALL | {"size": "1024x1024", "n": 10})
        until(lambda: inside.comfy.get("/queue")["queue_running"])
        until(lambda: inside.comfy.post("/interrupt") or asked.done())
        assert asked.result()[0] == 409


def test_a_client_that_leaves_takes_its_waiting_job(inside, tmp_path):
    with blocked(inside, tmp_path) as pending:
        connection = inside.send(GENERATIONS, SMALL)
        until(pending)
        connection.close()
        until(lambda: not pending(), 20)
    assert inside.metric("h3_kiln_requests_total", status="499") == 1


def test_serve_drops_the_work_of_clients_that_leave(alone):
    made = alone.metric("h3_kiln_pictures_total")
    connections = [alone.send(GENERATIONS, SMALL | {"size": "2048x2048", "n": 10}) for _ in range(2)]
    until(lambda: alone.metric("h3_kiln_queue_depth") == 2)
    for left, connection in zip((1, 0), reversed(connections), strict=True):
        connection.close()
        until(lambda left=left: alone.metric("h3_kiln_queue_depth") == left, 30)
    assert alone.metric("h3_kiln_pictures_total") == made


def test_pictures_are_saved_even_if_the_last_copy_was_deleted(inside):
    for _ in range(2):
        for path in inside.output.glob("*"):
            path.unlink()
        (png,) = files(generate(inside))
        assert [pixels(opened(path.read_bytes())) for path in inside.output.iterdir()] == [pixels(opened(png))]


def test_health_follows_the_model_files(inside):
    link = inside.comfy.base / "models/diffusers/sharded"
    hidden = link.rename(link.with_name(".hidden"))
    try:
        assert "was not found" in until(lambda: inside.ask("/health")[1].get("error"))["message"]
        assert inside.ask("/health")[0] == inside.ask(GENERATIONS, SMALL)[0] == 503
        status, reply = inside.ask("/health", Authorization="")
        assert (status, reply["error"]["code"]) == (503, "model_unavailable")
        assert not any(detail in str(reply) for detail in ("sharded", "plain", "/"))
    finally:
        hidden.rename(link)
    until(lambda: inside.ask("/health")[0] == 200)


def test_a_list_on_the_server_names_its_own_model(inside, plain, tmp_path, monkeypatch, capsys):
    (tmp_path / "list.txt").write_text(f"like <Picture 3>\n{PROMPT}\n")
    flags = [
        "generate",
        "-f",
        tmp_path / "list.txt",
        *TINY,
        "--seed",
        0,
        "-o",
        tmp_path / "out",
        "--server",
        inside.url,
    ]
    assert command(*flags) == 1 and "Set H3_KILN_API_KEY" in capsys.readouterr().err
    monkeypatch.setenv("H3_KILN_API_KEY", KEY)
    assert command(*flags, "--model", "absent") == 1 and "1 left" in capsys.readouterr().err
    for summary in ("1 made, 0 already", "0 made, 1 already"):
        assert command(*flags, "--model", "plain") == 1 and summary in capsys.readouterr().err
    (path,) = (tmp_path / "out").iterdir()
    assert pixels(opened(path.read_bytes())) == pixels(make(plain, encoder="auto").images[0])


def test_a_list_on_the_server_notices_a_retrained_lora(inside, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("H3_KILN_API_KEY", KEY)
    (inside.comfy.base / "models/loras").mkdir(exist_ok=True)
    flags = [*TINY, "--seed", 1, "--lora", "epoch.safetensors", "--name", "cat.webp", "--server", inside.url]
    for seed, count in ((0, 1), (0, 1), (1, 2)):
        write_lora(inside.comfy.base / "models/loras/epoch.safetensors", seed)
        assert command("generate", PROMPT, *flags, "-o", tmp_path) == 0
        assert len({path.read_bytes() for path in tmp_path.iterdir()}) == len(list(tmp_path.iterdir())) == count


def test_a_comparison_runs_on_a_server(inside, tmp_path, monkeypatch):
    monkeypatch.setenv("H3_KILN_API_KEY", KEY)
    assert command("compare", PROMPT, *TINY, "--vary", "steps=2,1", "--server", inside.url, "-o", tmp_path) == 0
    first, second = json.loads((tmp_path / "compare.json").read_text())
    assert first["seconds"] > 0 and 0 < second["psnr"] < 100


def test_serve_reports_its_start(alone):
    assert {(status, reply["status"]) for status, reply in alone.early[:-1]} == {(503, "loading")}
    events = [json.loads(line) for line in (alone.scratch / "progress.jsonl").read_text().splitlines()]
    assert list(dict.fromkeys(event["phase"] for event in events)) == ["loading", "warming", "ready"]
    progress = [event["progress"] for event in events]
    assert progress == sorted(progress) and (progress[0], progress[-1]) == (0, 1)
    assert {"loading the encoder", "sampling", "decoding"} <= {event["detail"] for event in events}


def test_serve_keeps_to_this_machine(alone):
    listening = [c.laddr.ip for c in psutil.Process(alone.pid).net_connections() if c.status == psutil.CONN_LISTEN]
    assert listening == ["127.0.0.1"]
    assert alone.ask(GENERATIONS, SMALL, Origin="http://example.test")[0] == 403


def test_serve_names_what_stops_it(tmp_path, capsys):
    flags = ["serve", "--progress-file", tmp_path / "p.jsonl", "--stall-seconds", 0, "--device", "cpu"]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert command(*flags, "--model", "miniature", "--port", taken.getsockname()[1]) == 1
    assert "Choose another" in capsys.readouterr().err
    assert command(*flags, "--model", tmp_path, "--port", 0) == 1
    last = json.loads((tmp_path / "p.jsonl").read_text().splitlines()[-1])
    assert last["phase"] == "error" and last["detail"] in capsys.readouterr().err


def test_serve_exits_when_a_step_stalls(tmp_path):
    flags = ["--model", "miniature", "--port", "0", "--stall-seconds", "0.05", "--progress-file", tmp_path / "p.jsonl"]
    assert subprocess.run([sys.executable, ROOT, "serve", *flags], capture_output=True, timeout=120).returncode == 3
    last = json.loads((tmp_path / "p.jsonl").read_text().splitlines()[-1])
    assert last["phase"] == "error" and "No progress" in last["detail"]


def test_the_watchdog_spares_slow_work_and_idleness(monkeypatch):
    from h3_kiln.api.http import supervision

    watchdog, reasons, readings = supervision.Watchdog(0.2, print), [], [0.0]
    monkeypatch.setattr(watchdog, "give_up", reasons.append)
    # On the real clock, a pause of the whole test process would count as a stall.
    monkeypatch.setattr(supervision, "time", SimpleNamespace(monotonic=lambda: readings[-1]))

    def elapse(seconds):
        readings.append(readings[-1] + seconds)
        time.sleep(seconds)

    with watchdog.watching("loading"):
        for _ in range(4):
            elapse(0.15)
            watchdog.beat("sampling")
    elapse(0.3)
    assert not reasons
    with watchdog.watching("decoding"):
        elapse(0.3)
        assert "while decoding" in until(lambda: reasons)[0]


def test_the_doctor_runs_the_miniature_in_comfyui(inside, monkeypatch, capsys):
    monkeypatch.setenv("H3_KILN_API_KEY", KEY)
    assert command("doctor", "--model", "miniature", "--skip-kernels", "--server", inside.url) == 0
    out = capsys.readouterr().out
    assert "A masked edit changed only" in out and "ok      ComfyUI's KSampler" in out


def test_the_example_collects_its_picture(inside, tmp_path):
    script = [sys.executable, ROOT / "docs/queue_workflow.py", ROOT / "workflows/api/miniature_demo.json"]

    def run(prompt):
        options = {"cwd": tmp_path, "env": os.environ | {"no_proxy": "*"}, "capture_output": True, "text": True}
        return subprocess.run([*script, prompt, "--server", inside.url], **options)

    picture = opened((tmp_path / run("a green square").stdout.strip()).read_bytes())
    assert picture.size == (256, 256) and "a green square" in picture.info["prompt"]
    assert (failed := run(" ")).returncode == 1 and "blank" in failed.stderr


def holds(now, then):
    """Whether a reply has all that a frozen one had, in which "<int>" stands for any int."""
    if isinstance(then, dict) and "body_bytes" in then:  # the limits, which may rise
        return all(now[key] >= value if isinstance(value, int) else key in now for key, value in then.items())
    if isinstance(then, dict):
        return all(key in now and holds(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return all(any(holds(each, value) for each in now) for value in then) and bool(now) == bool(then)
    return then == f"<{type(now).__name__}>" or now == then


@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_the_released_replies(door, release):
    for then in json.loads((ROOT / f"tests/frozen/{release}/replies.json").read_text()):
        status, reply = door.ask(then["path"], then["body"])
        assert status == then["status"] and holds(reply, then["reply"]), (then, reply)


def test_an_error_keeps_its_code_through_comfyuis_queue(inside, plain):
    folder = shutil.copytree(plain, inside.comfy.base / "models/diffusers/diverged")
    path = folder / "vae_diffusers/diffusion_pytorch_model.safetensors"
    save_file({name: tensor * float("nan") for name, tensor in load_file(path).items()}, path)
    status, reply = inside.ask(GENERATIONS, SMALL | {"models": {"model": "diverged"}})
    assert (status, reply["error"]["code"]) == (500, "not_finite")


def test_qkv_order_reaches_every_door(inside, sharded, tmp_path):
    random, layer = torch.Generator().manual_seed(0), "blocks.0.attn.qkv_proj"
    shapes = {f"{layer}.lora_A.default.weight": (4, 192), f"{layer}.lora_B.default.weight": (384, 4)}
    (path := inside.comfy.base / "models/loras/my:style.safetensors").parent.mkdir(exist_ok=True)
    save_file({name: torch.randn(shape, generator=random) / 4 for name, shape in shapes.items()}, path)
    found = {}
    for order in ("interleaved", "stacked"):
        with Kiln(sharded, loras=[(path, 0.5, order)], device="cpu") as kiln:
            found[order] = pixels(kiln.generate(PROMPT, seed=5, width=64, height=64, min_canvas=32)[0])
        picture = opened(files(generate(inside, {"models": {"loras": [[path.name, 0.5, order]]}}))[0])
        assert pixels(picture) == found[order]
        assert json.loads(picture.info["h3-kiln"])["loras"] == [[path.name, 0.5, order]]
    flags = ["--model", sharded, "--device", "cpu", "--lora", f"{path}:0.5:stacked", "-o", tmp_path]
    assert command("generate", PROMPT, *TINY, "--seed", 5, *flags) == 0
    assert (
        [pixels(opened(made.read_bytes())) for made in tmp_path.iterdir()]
        == [found["stacked"]]
        != [found["interleaved"]]
    )


def data_url(image):
    return f"data:image/png;base64,{base64.b64encode(saved(image)).decode()}"


def test_an_edit_as_json_with_data_urls_past_the_cap_on_text(door, kiln):
    photo, mask = noise(1000, 800), soft_mask((1000, 800), (10, 10, 90, 90))
    body = {"prompt": "repaint it", "images": [{"image_url": data_url(photo)}], "mask": {"image_url": data_url(mask)}}
    reply = door.client.post(
        "/images/edits", cast_to=openai.types.ImagesResponse, body=body | {"seed": 5, "min_canvas": 32}
    )
    assert pixels(opened(files(reply)[0])) == pixels(
        kiln.generate("repaint it", images=photo, mask=mask, seed=5, min_canvas=32)[0]
    )
    assert reply.size == "1000x800"
    status, reply = door.ask(EDITS, body | {"images": [{"image_url": "https://example.test/a.png"}]})
    assert status == 400 and "never fetched" in reply["error"]["message"]


def test_a_masked_edit_with_n8ns_default_size_keeps_its_shape(door):
    reply = edit(
        door, saved(noise()), mask=saved(soft_mask((96, 64), (0, 0, 32, 32))), size="1024x1024", quality="auto"
    )
    assert opened(files(reply)[0]).size == (96, 64) and "not 1024x1024" in reply.warnings[0]


def test_a_stream_has_partial_pictures_and_then_the_same_picture(door):
    *partial, last = generate(door, {"seed": 31}, stream=True, partial_images=3)
    assert [(event.type, event.partial_image_index) for event in partial] == [
        ("image_generation.partial_image", n) for n in range(3)
    ]
    assert len({event.b64_json for event in partial}) == 3 and opened(base64.b64decode(partial[0].b64_json)).size == (
        64,
        64,
    )
    assert (last.type, last.size, [base64.b64decode(last.b64_json)]) == (
        "image_generation.completed",
        "64x64",
        files(generate(door, {"seed": 31})),
    )
    assert [event.type for event in edit(door, saved(noise()), stream=True)] == ["image_edit.completed"]
    with pytest.raises(openai.BadRequestError, match="Set attention to exact"):
        generate(door, {"attention": "sage"}, stream=True, partial_images=1)
    assert generate(door, {"seed": -1}).seed != generate(door, {"seed": -1}).seed


def test_unload_frees_the_weights_and_the_next_request_loads_them(door):
    generate(door, {"seed": 40})
    status, reply = door.ask("/v1/unload", {})
    assert status == 200 and reply["freed_bytes"] > 0 == door.ask("/status")[1]["resident_bytes"]
    assert generate(door, {"seed": 41}).data and door.ask("/status")[1]["resident_bytes"] > 0
    assert door.ask("/v1/unload", {}, Authorization="")[0] == 401


def test_the_models_that_config_gives_are_accepted(door):
    assert door.ask(GENERATIONS, SMALL | {"models": door.ask("/v1/config")[1]["models"]})[0] == 200


def test_clearing_the_history_does_not_cancel_a_request(inside):
    with ThreadPoolExecutor(1) as pool:
        replies = pool.submit(lambda: [inside.ask(GENERATIONS, SMALL)[0] for _ in range(5)])
        while not replies.done():
            inside.comfy.post("/history", {"clear": True})
    assert replies.result() == [200] * 5


def test_a_loras_warnings_come_every_time_and_its_strength_is_explained(inside):
    (folder := inside.comfy.base / "models/loras").mkdir(exist_ok=True)
    tensors = {
        "blocks.0.mlp.fc2.lora_A.weight": torch.ones(1, 320),
        "blocks.0.mlp.fc2.lora_B.weight": torch.ones(192, 1),
    }
    save_file(tensors | {"stray": torch.ones(1)}, folder / "c:50% 猫 [v2].safetensors")

    def ask(strength):
        return inside.ask(GENERATIONS, SMALL | {"models": {"loras": [["c:50% 猫 [v2].safetensors", strength]]}})

    assert all("such as stray" in ask(0.1)[1]["warnings"][0] for _ in range(2))
    assert (ask(101)[0], ask(101)[1]["error"]["message"]) == (400, "strength is 101. Use a number from -100 to 100.")


# Each case has its pictures, and settings of which each changes the result.
CASES = {
    "text": ([], {"steps": 3, "draft_steps": 1, "method": "lcm", "soft_start": True, "prompt_weights": True}),
    "size": ([], {"width": 96, "height": 32, "min_canvas": 96, "seed": 6, "kernels": "reference"}),
    "sigmas": ([], {"sigmas": "1,0.7,0.3,0", "nvfp4_steps": 1}),
    "spacing": ([], {"spacing": "pdmd_video"}),
    "tiles": (["start"], {"tile_size": 64}),
    "inpainting": (["start", "mask"], {"denoise": 0.6}),
    "masked": (["image", "mask"], {"margin": 16, "grow": 4, "feather": 6, "match_colour": True, "reference_size": 96}),
    "found mask": (["image"], {"keep_unchanged": True}),
}


def test_the_cases_cover_every_setting():
    covered = {name for _, settings in CASES.values() for name in settings}
    # A batch is in test_every_door_gives_the_same_picture, and only a GPU has another attention: see BAD.
    assert covered | {"batch_size", "attention"} == {*Request.described(), "sigmas"}


@pytest.mark.parametrize("case", CASES)
def test_each_setting_reaches_every_door(inside, alone, kiln, sharded, tmp_path, monkeypatch, case):
    monkeypatch.setenv("H3_KILN_API_KEY", KEY)
    monkeypatch.chdir(tmp_path)
    roles, own = CASES[case]
    prompt = "a (red:3) circle"
    pictures = {role: soft_mask((128, 64), (8, 8, 48, 48)) if role == "mask" else noise(128, 64) for role in roles}
    paths = {role: f"{role}.png" for role in roles}
    for role, picture in pictures.items():
        picture.save(paths[role])
    usual = {"seed": 5, "min_canvas": 32} | ({} if roles else {"width": 64, "height": 64})
    if case != "sigmas":
        usual["steps"] = 2
    if case == "tiles":
        usual["denoise"] = 0.6

    def from_the_class(settings):
        given = {"images" if role == "image" else role: path for role, path in paths.items()}
        (picture,) = kiln.generate(prompt, **given, **usual | settings)
        return picture

    def seen(picture, mask):
        return pixels(picture), mask and pixels(mask)

    made = from_the_class(own)
    expected = seen(made, made.info.get("mask"))
    for name in own:
        other = from_the_class({each: value for each, value in own.items() if each != name})
        assert seen(other, other.info.get("mask")) != expected, name

    settings = usual | own
    for door in (inside, alone):
        body = {"prompt": prompt, **settings, **{role: data_url(picture) for role, picture in pictures.items()}}
        status, reply = door.ask(EDITS if roles else GENERATIONS, body)
        assert status == 200, reply
        entry = {name: opened(base64.b64decode(text)) for name, text in reply["data"][0].items() if "b64" in name}
        assert seen(entry["b64_json"], entry.get("mask_b64_json")) == expected

    row = {"prompt": prompt, **settings, **paths}
    Path("list.jsonl").write_text(json.dumps(row))
    with open("list.csv", "w", newline="") as table:
        csv.writer(table).writerows([row, row.values()])
    flags = [f"--{name.replace('_', '-')}={value}".removesuffix("=True") for name, value in (settings | paths).items()]
    here = ["--model", sharded, "--device", "cpu"]
    commands = [[prompt, *flags, *here], ["-f", "list.jsonl", *here], ["-f", "list.csv", "--server", alone.url]]
    for number, words in enumerate(commands):
        assert command("generate", *words, "--name", number, "-o", "out") == 0
        mask = Path(f"out/{number}.mask.png")
        found = opened(mask.read_bytes()) if mask.exists() else None
        assert seen(opened(Path(f"out/{number}.png").read_bytes()), found) == expected

    for role, picture in pictures.items():
        inside.comfy.upload(picture, paths[role])
    assert pixels(made) in map(pixels, inside.comfy.run(json.loads(made.info["prompt"])).images)


def test_no_door_chooses_the_steps_for_a_few_step_lora(inside, sharded, tmp_path, monkeypatch):
    monkeypatch.setenv("H3_KILN_API_KEY", KEY)
    (inside.comfy.base / "models/loras").mkdir(exist_ok=True)
    title = {"modelspec.title": "MiniMax-H3-Image-pDMD-2steps"}
    lora = write_lora(inside.comfy.base / "models/loras/quick.safetensors", metadata=title)
    with Kiln(sharded, loras=[lora], device="cpu") as kiln:
        (expected,) = kiln.generate(PROMPT, seed=5, method="lcm", width=64, height=64, min_canvas=32)
    assert json.loads(expected.info["h3-kiln"])["steps"] == 2

    asked = {"models": {"loras": [lora.name]}, "method": "lcm"}
    reply = generate(inside, asked)
    assert reply.params_used["num_inference_steps"] == 2
    assert pixels(opened(files(reply)[0])) == pixels(expected)
    with pytest.raises(openai.BadRequestError, match="2"):
        generate(inside, asked | {"steps": 6})
    flags = [PROMPT, *TINY, "--seed", 5, "--method", "lcm", "-o", tmp_path]
    here = ["--lora", lora, "--model", sharded, "--device", "cpu"]
    for where in (here, ["--lora", lora.name, "--server", inside.url]):
        assert command("generate", *flags, *where) == 0
    assert [pixels(opened(path.read_bytes())) for path in tmp_path.iterdir()] == [pixels(expected)] * 2

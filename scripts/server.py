"""Runs a ComfyUI process with this checkout as a node pack, and talks to it. Needs only the standard library."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

ROOT = Path(__file__).resolve().parent.parent
# The server is on loopback, where a proxy from the environment could not reach it.
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Refused(Exception):
    """ComfyUI found a graph invalid, in whole or in part."""


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def link(path: Path, target: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_symlink():
        path.unlink()
    path.symlink_to(target, target_is_directory=True)


def failure(entry: dict) -> str | None:
    """Why the run in this history entry did not finish."""
    for kind, detail in entry["status"]["messages"]:
        if kind == "execution_error":
            return detail["exception_message"].strip()
        if kind == "execution_interrupted":
            return "interrupted"
    return None


class Server:
    """A context manager. Models, inputs, outputs and settings all live under `base`."""

    def __init__(
        self,
        comfyui: Path,
        base: Path,
        args: Iterable[str] = (),
        env: Mapping[str, str] | None = None,
        python: str | Path = sys.executable,
        port: int = 0,
    ) -> None:
        self.base = Path(base)
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.env = {**os.environ, "PYTHONUNBUFFERED": "1", **(env or {})}
        self.log_path = self.base / "comfyui.log"
        self.command = [str(python), str(comfyui / "main.py"), "--listen=127.0.0.1", f"--port={self.port}"]
        self.command += [f"--base-directory={self.base}", "--database-url=sqlite:///:memory:", "--disable-api-nodes"]
        self.command += args
        for folder in ("custom_nodes", "input", "models/diffusers"):
            (self.base / folder).mkdir(parents=True, exist_ok=True)

    def __enter__(self) -> Self:
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(self.command, cwd=self.base, env=self.env, stdout=log, stderr=log)
        self.pid = self.process.pid
        try:
            deadline = time.monotonic() + 300
            # Its own log, not an answer on the port, which might come from some other server.
            while "To see the GUI go to" not in self.log():
                self.check(deadline, "start")
                time.sleep(0.1)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        try:
            self.process.wait(15)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()

    def check(self, deadline: float, action: str) -> None:
        if self.process.poll() is not None:
            raise RuntimeError(f"ComfyUI ended with status {self.process.returncode}:\n{self.log()[-4000:]}")
        if time.monotonic() > deadline:
            raise RuntimeError(f"ComfyUI did not {action} in time:\n{self.log()[-4000:]}")

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def request(self, path: str, data: bytes | None = None, content_type: str = "application/json") -> Any:
        """The answer, parsed if it is JSON and bytes otherwise. An error status raises urllib's HTTPError."""
        request = urllib.request.Request(self.url + path, data, {"Content-Type": content_type} if data else {})
        with OPENER.open(request, timeout=600) as answer:
            body = answer.read()
            return json.loads(body) if answer.headers.get_content_type() == "application/json" else body

    def get(self, path: str) -> Any:
        return self.request(path)

    def post(self, path: str, json: Any = None) -> Any:
        return self.request(path, encode(json or {}))

    def queue(self, graph: dict, **fields: Any) -> str:
        """Queues a graph in API form and returns its id. `fields` are further members of the request."""
        try:
            answer = self.post("/prompt", {"prompt": graph, **fields})
        except urllib.error.HTTPError as error:
            if error.code != 400:
                raise
            answer = json.load(error)
        # ComfyUI answers 200 as long as any one output is valid.
        problems = [problem for node in answer["node_errors"].values() for problem in node["errors"]]
        if problems or "error" in answer:
            raise Refused("\n".join(f"{each['message']}: {each['details']}" for each in problems or [answer["error"]]))
        return answer["prompt_id"]

    def history(self, prompt_id: str, timeout: float = float("inf")) -> dict:
        """Waits for a queued graph and returns its history entry."""
        deadline = time.monotonic() + timeout
        while True:
            self.check(deadline, "finish")
            if entry := self.get(f"/history/{prompt_id}").get(prompt_id):
                return entry
            time.sleep(0.05)

    def files(self, entry: dict) -> list[Path]:
        """The pictures of a history entry, in the order of their nodes' ids."""
        nodes = sorted(entry["outputs"], key=lambda node: (len(node), node))
        pictures = [picture for node in nodes for picture in entry["outputs"][node].get("images", [])]
        return [self.base / each["type"] / each["subfolder"] / each["filename"] for each in pictures]


def encode(value: Any) -> bytes:
    return json.dumps(value).encode()

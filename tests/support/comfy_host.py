"""A real ComfyUI for tests, on a free loopback port, with this checkout in custom_nodes."""

import asyncio
import io
import json
import struct
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import aiohttp
from install import comfyui_for_tests
from PIL import Image
from server import ROOT, Refused, Server, failure, link

PREVIEW, TEXT = 1, 3  # ComfyUI's binary websocket messages


@dataclass
class Result:
    images: list = field(default_factory=list)  # Pillow images, in the order of their nodes' ids
    outputs: dict = field(default_factory=dict)  # node id -> its ui dictionary
    error: str | None = None  # from validation or from the run; "interrupted" after Cancel
    cached: list = field(default_factory=list)  # ids of the nodes that did not run again
    paths: list = field(default_factory=list)
    finished: float = 0.0  # when ComfyUI reported success, as time.time()

    @property
    def text(self):
        """All that the nodes showed."""
        return "\n".join(line for output in self.outputs.values() for line in output.get("text", []))


@dataclass
class Events:
    result: Result | None = None
    messages: list = field(default_factory=list)  # every JSON message: {"type", "data"}
    previews: list = field(default_factory=list)  # Pillow images
    texts: list = field(default_factory=list)  # (node id, text) from send_progress_text

    @property
    def progress(self):
        """{"node", "value", "max"} for each move of a progress bar."""
        return [message["data"] for message in self.messages if message["type"] == "progress"]


def read_image(source):
    with Image.open(source) as image:
        image.load()
        return image


class Comfy(Server):
    """`extra_nodes` maps file names in custom_nodes to their source. `pack_name=None` leaves the checkout out."""

    def __init__(self, base_dir, args=(), env=None, pack_name="h3-kiln", extra_nodes=None, cpu=True, **options):
        super().__init__(comfyui_for_tests(), base_dir, [*["--cpu"] * cpu, *map(str, args)], env, **options)
        if pack_name:
            link(self.base / "custom_nodes" / pack_name, ROOT)
        for name, source in (extra_nodes or {}).items():
            (self.base / "custom_nodes" / name).write_text(source)

    def wait(self, prompt_id, timeout=600):
        entry = self.history(prompt_id, timeout)
        paths = self.files(entry)
        messages = dict(entry["status"]["messages"])
        cached = messages.get("execution_cached", {}).get("nodes", [])
        finished = messages.get("execution_success", {}).get("timestamp", 0) / 1000
        return Result([read_image(path) for path in paths], entry["outputs"], failure(entry), cached, paths, finished)

    def run(self, graph, **fields):
        try:
            return self.wait(self.queue(graph, **fields))
        except Refused as refusal:
            return Result(error=str(refusal))

    def upload(self, image, name):
        """Puts a Pillow image in the input folder, in the format that `name` ends with; returns LoadImage's value."""
        image.save(self.base / "input" / name)
        return name

    def events(self, graph, on_message=None):
        """Runs a graph and collects what a browser would be sent. `on_message` sees each JSON message as it comes."""
        with ThreadPoolExecutor(1) as pool:  # Playwright may be holding this thread's event loop
            return pool.submit(asyncio.run, self.listen(graph, on_message)).result()

    async def listen(self, graph, on_message):
        events, client = Events(), uuid.uuid4().hex
        async with aiohttp.ClientSession() as session, session.ws_connect(f"{self.url}/ws?clientId={client}") as socket:
            await socket.receive(60)  # the greeting: from here on the server knows this client
            prompt_id = self.queue(graph, client_id=client)
            while True:
                frame = await socket.receive(600)
                if frame.type == aiohttp.WSMsgType.BINARY:
                    kind, length = struct.unpack(">II", frame.data[:8])
                    body = frame.data[8:]
                    if kind == PREVIEW:
                        events.previews.append(read_image(io.BytesIO(body)))
                    elif kind == TEXT:
                        events.texts.append((body[:length].decode(), body[length:].decode()))
                    continue
                assert frame.type == aiohttp.WSMsgType.TEXT, self.log()[-4000:]
                message = json.loads(frame.data)
                events.messages.append(message)
                if on_message:
                    on_message(message)
                if message["type"] == "executing" and message["data"] == {"node": None, "prompt_id": prompt_id}:
                    break
        events.result = self.wait(prompt_id)
        return events

"""What `h3-kiln doctor --server` tries on a running ComfyUI."""

import io
import time
from typing import Any

from PIL import Image

from ...errors import KilnError
from ...loaders.find import MINIATURE, MINIATURE_SIDE
from ...pipeline.request import Request, random_seed
from ..graph import GraphNode, graph
from ..http.client import Remote
from ..models import Models
from .findings import OK, WARNING, Finding, Findings

MODELS = Models(MINIATURE, MINIATURE, MINIATURE)
SIDE = MINIATURE_SIDE
POLL_SECONDS = 0.2


def check_comfyui(url: str) -> Findings:
    """The routes queue real graphs, so these pictures try the nodes and the queue."""
    names = ("model", "encoder", "vae", "precision", "encoder_precision")
    remote = Remote(url, {name: getattr(MODELS, name) for name in names})
    version = _answer(remote, "/system_stats").get("system", {}).get("comfyui_version")
    if not version:
        raise KilnError(f"{remote.url} is not a ComfyUI. Give --server the address that you open in the browser.")
    yield Finding(OK, f"ComfyUI {version} at {remote.url} has loaded the pack")

    request = Request(prompt="a red circle on a blue background", width=SIDE, height=SIDE, min_canvas=32)
    png = _make(remote, request)
    picture = Image.open(io.BytesIO(png))
    if picture.size != (SIDE, SIDE) or picture.getcolors(1):
        raise KilnError("The miniature gave a blank or misshapen picture there. Read ComfyUI's log, and report it.")
    yield Finding(OK, "The miniature made a picture there")
    yield _masked_edit(remote, request, png)
    yield _built_in_sampler(remote, request)


def _answer(remote: Remote, path: str, **body: object) -> dict[str, Any]:
    return remote.call(remote.url + path, **body).body


def _make(remote: Remote, request: Request) -> bytes:
    return remote.make(request, waiting=lambda text: print(f"  waiting {text}", flush=True)).picture


def _masked_edit(remote: Remote, request: Request, png: bytes) -> Finding:
    margin = SIDE // 4
    mask = Image.new("RGBA", (SIDE, SIDE), "black")
    mask.paste((0, 0, 0, 0), (margin, margin, SIDE - margin, SIDE - margin))
    mask_file = io.BytesIO()
    mask.save(mask_file, "png")
    edit = request.replace(prompt="make the shape in <Picture 1> green", images=(png,), mask=mask_file.getvalue())
    before = Image.open(io.BytesIO(png))
    after = Image.open(io.BytesIO(_make(remote, edit)))
    top = (0, 0, SIDE, margin)
    if after.crop(top).tobytes() != before.crop(top).tobytes() or after.tobytes() == before.tobytes():
        raise KilnError(
            "A masked edit there did not change the masked area alone. Report this, with ComfyUI's version."
        )
    return Finding(OK, "A masked edit changed only what was masked")


def _ksampler_graph(request: Request) -> dict[str, GraphNode]:
    usual = graph(MODELS, request)
    nodes = {name: usual[name] for name in ("encoder", "transformer", "vae")}

    def add(name: str, kind: str, **inputs: object) -> list[str | int]:
        nodes[name] = GraphNode(class_type=kind, inputs=inputs)
        return [name, 0]

    model = add("model", "H3KilnToModel", transformer=["transformer", 0], kernels="fast")
    clip = add("clip", "H3KilnToClip", encoder=["encoder", 0])
    text = add("text", "CLIPTextEncode", clip=clip, text=request.prompt)
    empty = add("empty", "EmptyLatentImage", width=SIDE, height=SIDE, batch_size=1)
    # A new seed, or ComfyUI would answer from its cache.
    settings = {"seed": random_seed(), "steps": 6, "cfg": 1, "sampler_name": "euler", "scheduler": "simple"}
    latent = add(
        "sampler", "KSampler", model=model, positive=text, negative=text, latent_image=empty, denoise=1, **settings
    )
    add("show", "PreviewImage", images=add("decode", "VAEDecode", samples=latent, vae=["vae", 0]))
    return nodes


def _history(remote: Remote, prompt_id: str) -> dict[str, Any]:
    """Waits for that graph. Empty if it was taken out of the queue."""
    while True:
        busy = _answer(remote, "/prompt")["exec_info"]["queue_remaining"]
        entry = _answer(remote, f"/history/{prompt_id}").get(prompt_id, {})
        if entry or not busy:
            return entry
        time.sleep(POLL_SECONDS)


def _built_in_sampler(remote: Remote, request: Request) -> Finding:
    queued = _answer(remote, "/prompt", json={"prompt": _ksampler_graph(request)})
    entry = _history(remote, queued["prompt_id"]) if "prompt_id" in queued else {}
    if "show" in entry.get("outputs", {}):
        return Finding(OK, "ComfyUI's KSampler and CLIP Text Encode work on the pack's models")
    messages = dict(entry.get("status", {}).get("messages", ()))
    failure = messages.get("execution_error", {}).get("exception_message")
    why = str(failure or queued.get("error", "it was cancelled")).strip()
    return Finding(
        WARNING, f"KSampler does not work on the pack's models here ({why}). The H3 Kiln Sampler does; update H3 Kiln."
    )

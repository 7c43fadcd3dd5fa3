"""What `h3-kiln doctor --server` tries on a running ComfyUI."""

import functools
import io
import time
from typing import Any

from PIL import Image

from ...errors import KilnError
from ...loaders.find import MINIATURE
from ...pipeline.pictures import outputs
from ...pipeline.request import Request
from ..graph import graph
from ..http.client import Remote
from ..models import Models
from .findings import OK, WARNING, Finding, Findings


def check_comfyui(url: str) -> Findings:
    """The routes queue real graphs, so these two pictures try the nodes, the queue and core's picture nodes."""

    remote = Remote(
        url,
        {"model": MINIATURE, "encoder": MINIATURE, "vae": MINIATURE}
        | dict.fromkeys(("precision", "encoder_precision"), "auto"),
    )
    version = remote.call(f"{remote.url}/system_stats")[2].get("system", {}).get("comfyui_version")
    if not version:
        raise KilnError(f"{remote.url} is not a ComfyUI. Give --server the address that you open in the browser.")
    yield Finding(OK, f"ComfyUI {version} at {remote.url} has loaded the pack")
    made = functools.partial(remote.make, waiting=lambda text: print(f"  waiting {text}", flush=True))
    request = Request(prompt="a red circle on a blue background", width=256, height=256, min_canvas=32)
    png = made(request)[0]
    picture = Image.open(io.BytesIO(png))
    if picture.size != (256, 256) or all(low == high for low, high in picture.getextrema()):  # type: ignore[misc]
        raise KilnError("The miniature gave a blank or misshapen picture there. Read ComfyUI's log, and report it.")
    yield Finding(OK, "The miniature made a picture there, now in the output folder under h3-kiln")
    mask, kept = Image.new("RGBA", picture.size, "black"), (0, 0, 256, 64)
    mask.paste((0, 0, 0, 0), (64, 64, 192, 192))
    edit = request.replace(prompt="make the shape in <Picture 1> green", images=(png,), mask=outputs.encode(mask))
    edited = Image.open(io.BytesIO(made(edit)[0]))
    if edited.crop(kept).tobytes() != picture.crop(kept).tobytes() or edited.tobytes() == picture.tobytes():
        raise KilnError(
            "A masked edit there did not change the masked area alone. Report this, with ComfyUI's version."
        )
    yield Finding(OK, "A masked edit changed only what was masked")
    yield _core_sockets(remote, request)


def _core_sockets(remote: Remote, request: Request) -> Finding:
    nodes = graph(Models(MINIATURE, MINIATURE, MINIATURE), request)
    nodes = {name: nodes[name] for name in ("encoder", "transformer", "vae")}
    settings = {
        "seed": time.time_ns() % 2**31,
        "steps": 6,
        "cfg": 1,
        "sampler_name": "euler",
        "scheduler": "simple",
        "denoise": 1,
    }
    links = {"model": ["model", 0], "positive": ["text", 0], "negative": ["text", 0], "latent_image": ["empty", 0]}
    added: dict[str, tuple[str, dict[str, Any]]] = {
        "model": ("H3KilnToModel", {"transformer": ["transformer", 0], "kernels": "fast"}),
        "clip": ("H3KilnToClip", {"encoder": ["encoder", 0]}),
        "text": ("CLIPTextEncode", {"clip": ["clip", 0], "text": request.prompt}),
        "empty": ("EmptyLatentImage", {"width": 256, "height": 256, "batch_size": 1}),
        "sampler": ("KSampler", links | settings),
        "decode": ("VAEDecode", {"samples": ["sampler", 0], "vae": ["vae", 0]}),
        "show": ("PreviewImage", {"images": ["decode", 0]}),
    }
    nodes |= {name: {"class_type": kind, "inputs": inputs} for name, (kind, inputs) in added.items()}
    answer, entry = remote.call(f"{remote.url}/prompt", json={"prompt": nodes})[2], None
    while (
        "prompt_id" in answer and remote.call(f"{remote.url}/prompt")[2]["exec_info"]["queue_remaining"] and not entry
    ):
        time.sleep(0.2)
        entry = remote.call(f"{remote.url}/history/{answer['prompt_id']}")[2]
    entry = remote.call(f"{remote.url}/history/{answer.get('prompt_id')}")[2].get(answer.get("prompt_id", ""), {})
    if "show" in entry.get("outputs", {}):
        return Finding(OK, "Core's KSampler and CLIP Text Encode work on the pack's models")
    failure = dict(entry.get("status", {}).get("messages", ())).get("execution_error", {}).get("exception_message")
    why = (failure or str(answer.get("error", "it was cancelled"))).strip()
    return Finding(
        WARNING, f"Core's KSampler does not work on the pack's models here ({why}). The Sampler does; update H3 Kiln."
    )

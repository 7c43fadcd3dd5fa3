"""The routes without ComfyUI: one thread makes the pictures, one request at a time."""

import asyncio
import contextlib
import secrets
import signal
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from aiohttp import web

from ... import files, settings
from ...engine.devices import find_device, synchronize
from ...engine.progress import Progress
from ...errors import KilnError, unwrap
from ...loaders.comfyui import locate
from ...memory.encoding_cache import keep_prompts_off_disk
from ...pipeline import record as records
from ...pipeline.pictures import outputs
from ...pipeline.request import Request, random_seed
from ...pipeline.status import Status, status
from .. import fields, identities
from ..models import Models, checked_loras
from ..runner import Runner
from .backend import Preview
from .errors import ApiError, client_left
from .service import Handler, Service, check_settings
from .supervision import ProgressFile, Watchdog

if TYPE_CHECKING:
    from ...pipeline.planning import Made

# The share of the start that each stage stands for.
_SHARES = {
    "loading the encoder": (0.05, 0.3),
    "encoding": (0.3, 0.35),
    "loading the transformer": (0.35, 0.85),
    "sampling": (0.85, 0.93),
    "decoding": (0.95, 0.99),
}


class Standalone:
    def __init__(
        self,
        models: Models,
        hardware: Mapping[str, Any],
        watchdog: Watchdog,
        output: Path | None,
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        self.defaults = defaults or {}
        if isinstance(fields.check_alone(self.defaults).reference_size, tuple):
            raise KilnError("--reference-size applies to every request, whatever its pictures. Give one number.")
        keep_prompts_off_disk()  # they are other people's
        self.device = find_device(hardware.get("device"))
        self.stopping = False
        self._chosen = models
        self._named = models.by_name(locate)
        self._identities = identities.of_models(models, locate)  # it keeps to the files as they are now
        self._hardware = hardware
        self._watchdog = watchdog
        self._output = output
        self._thread = ThreadPoolExecutor(1, "h3-kiln")
        self._runner: Runner | None = None
        self._ready = False
        self._stage = "starting"
        if output:
            output.mkdir(parents=True, exist_ok=True)

    def models(self, wanted: Mapping[str, Any]) -> Models:
        asked = dict(wanted)
        if "loras" in asked:
            asked["loras"] = checked_loras(asked["loras"])
        if not any(asked == fields.among(vars(own), asked) for own in (self._named, self._chosen)):
            raise KilnError(f"This server keeps to {self._named.model}. Leave models out, or restart it.", "models")
        return self._named

    def identities(self, models: Models) -> dict[str, str]:
        return self._identities

    def status(self) -> Status:
        return status(self.device)

    def scratch(self) -> None:
        return None

    async def check(self) -> None:
        self._check()

    def _check(self) -> None:
        if self.stopping or not self._ready:
            doing = "stopping" if self.stopping else f"warming up ({self._stage})"
            raise ApiError(503, "not_ready", f"The server is {doing}. Try again shortly.", retry=True)

    def _make(self, request: Request, heard: Callable[[str, float], None], preview: Preview | None = None) -> "Made":
        def beat(stage: str, done: int, total: int) -> None:
            self._stage = stage
            self._watchdog.beat(stage)
            if self.stopping:
                self._check()
            heard(stage, done / max(total, 1))

        assert self._runner
        progress = Progress().replacing(update=beat)
        if preview:
            progress = progress.replacing(preview=preview)
            progress.wants_preview = True
        (outcome,) = self._runner.make([request], progress)
        return unwrap(outcome)

    async def warm_up(self, size: str, report: ProgressFile) -> None:
        # A prompt that no cache knows, or the encoder would stay unread until the first request.
        prompt = f"a grey square, number {random_seed()}"
        # These two bring weights or kernels of their own.
        costly = fields.among(self.defaults, ("nvfp4_steps", "attention"))
        request = fields.request_from({"prompt": prompt, "size": size, "min_canvas": 32, **costly}, print)
        phase = "loading"

        def heard(stage: str, part: float) -> None:
            nonlocal phase
            if stage == "sampling":
                phase = "warming"
            start, end = _SHARES.get(stage, (0, 0))
            report.write(phase, start + part * (end - start), stage)

        def work() -> None:
            with self._watchdog.watching("opening the models"):
                self._runner = Runner(self._chosen, **self._hardware)
                self._make(request, heard)

        await asyncio.wrap_future(self._thread.submit(work))
        self._ready = True

    async def unload(self) -> None:
        self._check()
        assert self._runner
        await asyncio.wrap_future(self._thread.submit(self._runner.close))

    async def run(
        self,
        models: Models,
        request: Request,
        gone: Callable[[], bool],
        preview: Preview | None,
        delivery: outputs.Delivery,
    ) -> list[str]:
        self._check()
        job = self._thread.submit(self._work, request, gone, preview)
        waited = asyncio.wrap_future(job)
        while not waited.done():
            await asyncio.wait([waited], timeout=0.1)
            if gone() and job.cancel():
                raise client_left()
        # On another thread, while the next picture is being made.
        return await asyncio.to_thread(self._deliver, waited.result(), delivery)

    def _work(self, request: Request, gone: Callable[[], bool], preview: Preview | None) -> "Made":
        def heard(*_: object) -> None:
            if gone() and not self._output:
                raise client_left()

        self._check()
        with self._watchdog.watching("reading the request"):
            try:
                return self._make(request, heard, preview)
            except (KilnError, ApiError):
                raise
            except Exception:
                self._check_device()
                raise

    def _check_device(self) -> None:
        """After some CUDA errors every later call fails too, and only a new process helps."""
        try:
            torch.ones(1, device=self.device).item()
            synchronize(self.device)
        except RuntimeError as error:
            self._watchdog.give_up(f"{self.device} no longer works ({error}). The server must be restarted.")

    def _deliver(self, made: "Made", delivery: outputs.Delivery) -> list[str]:
        warnings = list(made.warnings)
        stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"
        for index, record in enumerate(records.of_result(made.results[0])):
            file = delivery.add(made.picture(index), record)
            if found := made.found_mask(index):
                delivery.found_masks.append(found)
            if self._output:
                try:
                    files.write_new(self._output / f"{stem}-{record['seed']}{outputs.FORMATS[delivery.format]}", file)
                except OSError as error:
                    warnings.append(f"The server could not keep its own copy: {error.strerror}.")
        return warnings

    def close(self) -> None:
        self.stopping = True
        self._thread.shutdown()
        if self._runner:
            self._runner.close()


@web.middleware
async def _same_site(request: web.Request, handler: Handler) -> web.StreamResponse:
    """A browser lets any web page post to loopback."""
    origin = request.headers.get("Origin")
    if request.method == "POST" and origin and origin.partition("://")[2] != request.host:
        return ApiError(403, "cross_origin", "Requests from other sites' pages are refused.").response()
    return await handler(request)


def application(backend: Standalone) -> web.Application:
    app = web.Application(middlewares=[_same_site])
    app.add_routes(Service(backend).routes())
    return app


async def serve(backend: Standalone, host: str, port: int, warmup_size: str, report: ProgressFile) -> None:
    """Until SIGTERM or Ctrl+C."""
    stop = asyncio.Event()

    def stopping() -> None:
        backend.stopping = True
        stop.set()

    with contextlib.suppress(NotImplementedError):  # Windows
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stopping)
    runner = web.AppRunner(application(backend), access_log=None, shutdown_timeout=10)
    await runner.setup()
    try:
        check_settings()
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise KilnError(f"Cannot listen on {host}:{port} ({error}). Choose another --host or --port.") from error
        address, port = runner.addresses[0][:2]
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        print(f"Listening on {url}", flush=True)
        if not address.startswith(("127.", "::1")) and not settings.api_key():
            print("Warning: anyone who can reach this port can use it. Set H3_KILN_API_KEY.", file=sys.stderr)
        await backend.warm_up(warmup_size, report)
        report.write("ready", 1, url)
        print("Ready", flush=True)
        await stop.wait()
    except ApiError as error:
        if not stop.is_set():
            raise KilnError(str(error)) from error
    finally:
        backend.stopping = True
        await runner.cleanup()
        backend.close()

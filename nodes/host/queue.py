"""The /h3-kiln routes. Each request becomes a graph on ComfyUI's own queue."""

import asyncio
import time
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import execution
import folder_paths
from server import PromptServer

from ...api import identities
from ...api.graph import GraphNode, graph
from ...api.http.backend import Preview
from ...api.http.errors import ApiError, client_left
from ...api.models import Models
from ...engine.size import Size
from ...errors import KilnError
from ...memory.weight_cache import CACHE
from ...pipeline.pictures import outputs
from ...pipeline.pictures.inputs import followed_name, idle_controls, read_inputs
from ...pipeline.pictures.metadata import Metadata
from ...pipeline.pictures.outputs import Delivery
from ...pipeline.pictures.photo import Photo, Warn
from ...pipeline.request import MASK, Request
from ...pipeline.status import Status, status
from . import folders, model_management, workers
from .node import WATCHES, Watch

POLL_SECONDS = 0.02
WAITING_POLL_SECONDS = 0.1  # each look takes the interpreter from the job that runs, so those that wait look less often
Json = Mapping[str, Any]  # as ComfyUI's queue and history give it


def _served() -> Models:
    try:
        return Models.choose()
    except KilnError as error:
        raise _unavailable(str(error)) from error


def _unavailable(message: str) -> ApiError:
    return ApiError(503, "model_unavailable", f"{message} H3_KILN_MODEL chooses the model that the routes serve.")


def _model_fault(models: Models, message: str) -> ApiError:
    return _unavailable(message) if models == _served() else ApiError(400, "model_not_found", message, "models")


def _model_problem() -> str:
    try:
        Models.choose().open(folders.model_folders().find)
    except (KilnError, OSError) as error:
        return str(error)
    return ""


class QueueBackend:
    """Makes a route's pictures on ComfyUI's queue, in turn with the canvas's own work."""

    def __init__(self) -> None:
        self.defaults: Mapping[str, Any] = {}
        self._checking: asyncio.Future[str] | None = None
        self._problem: str | None = None
        self._reading = asyncio.Lock()  # one request's uploads in memory at a time

    def models(self, wanted: Mapping[str, Any]) -> Models:
        return Models.choose(**wanted) if wanted else _served()

    def identities(self, models: Models) -> dict[str, str]:
        return identities.of_models(models, folders.model_folders().find)

    def status(self) -> Status:
        return status(model_management.device())

    def scratch(self) -> Path:
        folder = Path(folder_paths.get_temp_directory())
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    async def check(self) -> None:
        """Looks at the files each time, but falls back on the last look when a busy machine makes that slow."""
        if self._checking is None or self._checking.done():
            self._checking = asyncio.ensure_future(asyncio.to_thread(_model_problem))
            self._checking.add_done_callback(lambda done: setattr(self, "_problem", done.result()))
        checking = self._checking
        await asyncio.wait([checking], timeout=None if self._problem is None else 0.5)
        problem = checking.result() if checking.done() else self._problem
        if problem:
            raise _unavailable(problem)

    async def unload(self) -> None:
        await asyncio.to_thread(CACHE.release)
        if not PromptServer.instance.prompt_queue.get_tasks_remaining():
            await asyncio.to_thread(workers.stop)

    async def run(
        self, models: Models, request: Request, gone: Callable[[], bool], preview: Preview | None, delivery: Delivery
    ) -> list[str]:
        """Hands the pictures to `delivery`, and returns the warnings. The request's pictures are files in `scratch`."""
        job = str(uuid.uuid4())
        warnings: list[str] = []
        uploads = _Uploads(request, None, None)
        if request.sources:
            async with self._reading:
                uploads = await asyncio.to_thread(_checked_uploads, request, warnings.append)
        delivery.source = uploads.metadata
        names = {name: f"{path.parent.name}/{path.name} [temp]" for name, path in uploads.request.sources.items()}
        # A name of its own, or ComfyUI would not run a repeated request's Save again.
        prefix = f"h3-kiln/{time.strftime('%Y%m%d-%H%M%S')}-{job[:8]}"
        nodes = graph(models, uploads.request.with_sources(names), prefix, uploads.size, delivery.format)
        watch = WATCHES[job] = Watch(preview, delivery=delivery)
        try:
            await _put(job, models, nodes)
            entry = await _wait(job, gone)
        finally:
            del WATCHES[job]
        if watch.error or len(delivery.files) < request.batch_size:
            raise _failure(entry, watch.error, models)
        # Only the history has the warnings of nodes that came from ComfyUI's cache.
        cached = [text for node in entry.get("outputs", {}).values() for text in node.get("warnings", ())]
        return list(dict.fromkeys([*warnings, *idle_controls(request), *cached, *watch.warnings]))


class _Uploads(NamedTuple):
    request: Request
    size: Size | None  # of the start, or else of Picture 1
    metadata: Metadata | None


def _checked_uploads(request: Request, warn: Warn) -> _Uploads:
    """Refuses a bad upload before it waits in the queue. The graph gets the files as they came, unless resized."""
    inputs = read_inputs(request, warn)
    assert inputs.photo
    sources = request.sources
    if inputs.resized:
        changed = {followed_name(request): inputs.photo}
        if inputs.mask is not None:
            changed[MASK] = Photo.of(inputs.mask)
        for name, photo in changed.items():
            sources[name] = sources[name].with_name(f"{sources[name].name}-resized.tif")
            sources[name].write_bytes(outputs.write(photo, "tiff"))
    return _Uploads(inputs.request.with_sources(sources), inputs.photo.size, inputs.photo.metadata)


async def _put(job: str, models: Models, nodes: dict[str, GraphNode]) -> None:
    """ComfyUI has no public way to queue from inside, so this follows its POST /prompt."""
    valid, error, output_ids, node_errors = await execution.validate_prompt(job, nodes, None)
    if not valid:
        problems = [problem for node in node_errors.values() for problem in node["errors"]]
        raise _refusal(problems[0] if problems else error, models)
    server = PromptServer.instance
    number = server.number
    server.number += 1
    server.prompt_queue.put((number, job, nodes, {"create_time": int(time.time() * 1000)}, output_ids, {}))


def _refusal(problem: Json, models: Models) -> Exception:
    """For a graph that ComfyUI will not take. The request has been checked, so the fault lies with the models."""
    if problem["type"] not in ("value_bigger_than_max", "value_smaller_than_min"):
        return _model_fault(models, problem["details"].split(" - ", 1)[-1] or problem["message"])
    about = problem["extra_info"]
    bounds = about["input_config"][1]
    remedy = f"Use a number from {bounds['min']:g} to {bounds['max']:g}."
    return KilnError(f"{about['input_name']} is {about['received_value']:g}. {remedy}", "models")


async def _wait(job: str, gone: Callable[[], bool]) -> Json:
    """A job that has started is seen to its end even without a client: it needs its uploads, and is saved."""
    queue = PromptServer.instance.prompt_queue
    while True:
        if gone() and queue.delete_queue_item(lambda item: item[1] == job):
            raise client_left()
        running, waiting = queue.get_current_queue_volatile()
        if not any(item[1] == job for item in (*running, *waiting)):
            return queue.get_history(job).get(job, {})
        behind_another = running and running[0][1] != job
        await asyncio.sleep(WAITING_POLL_SECONDS if behind_another else POLL_SECONDS)


def _failure(entry: Json, error: KilnError | None, models: Models) -> Exception:
    detail = dict(entry.get("status", {}).get("messages", ())).get("execution_error")
    if error and detail and detail["node_type"].endswith(("Loader", "LoRA")):
        return _model_fault(models, str(error))
    if error:
        return error
    if detail:
        message = f"{detail['node_type']} failed with {detail['exception_type']}: {detail['exception_message']}"
        return ApiError(500, "internal_error", message.strip())
    return ApiError(409, "cancelled", "The job was cancelled in ComfyUI. Send the request again if you still want it.")

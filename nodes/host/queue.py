"""The /h3-kiln routes. Each request becomes a graph on ComfyUI's own queue."""

import asyncio
import time
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import execution
import folder_paths
from server import PromptServer

from ...api.graph import graph
from ...api.http.errors import ApiError, client_left
from ...api.http.service import Finished, Preview
from ...api.models import Models
from ...errors import KilnError
from ...memory.weight_cache import CACHE
from ...pipeline.request import Request
from ...pipeline.status import status
from . import folders, model_management, workers
from .node import WATCHES, Watch

POLL_SECONDS = 0.02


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
    def __init__(self) -> None:
        self.defaults: Mapping[str, Any] = {}
        self._checking: asyncio.Future[str] | None = None
        self._problem: str | None = None

    def models(self, wanted: Mapping[str, Any]) -> Models:
        return Models.choose(**wanted) if wanted else _served()

    def status(self) -> dict[str, Any]:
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
        if problem := checking.result() if checking.done() else self._problem:
            raise _unavailable(problem)

    async def unload(self) -> None:
        await asyncio.to_thread(CACHE.release)
        if not PromptServer.instance.prompt_queue.get_tasks_remaining():
            await asyncio.to_thread(workers.stop)

    async def run(
        self, models: Models, request: Request, gone: Callable[[], bool], preview: Preview | None
    ) -> Finished:
        job = str(uuid.uuid4())
        uploads = {name: f"{path.parent.name}/{path.name} [temp]" for name, path in request.sources.items()}
        # A name of its own, or ComfyUI would not run a repeated request's Save again.
        prefix = f"h3-kiln/{time.strftime('%Y%m%d-%H%M%S')}-{job[:8]}"
        watch = WATCHES[job] = Watch(preview)
        try:
            await _put(job, models, graph(models, request.with_sources(uploads), prefix))
            entry = await _wait(job, gone)
        finally:
            del WATCHES[job]
        if len(watch.saved) < request.batch_size:
            raise _failure(entry, watch.error, models)
        # Only the history has the warnings of nodes that came from ComfyUI's cache.
        cached = [text for node in entry.get("outputs", {}).values() for text in node.get("warnings", ())]
        pngs, provenance = map(list, zip(*watch.saved, strict=True))
        return Finished(pngs, provenance, list(dict.fromkeys(cached + watch.warnings)))


async def _put(job: str, models: Models, nodes: dict[str, Any]) -> None:
    """ComfyUI has no public way to queue from inside, so this follows its POST /prompt."""
    server = PromptServer.instance
    valid, error, outputs, node_errors = await execution.validate_prompt(job, nodes, None)
    if not valid:
        problems = [problem for node in node_errors.values() for problem in node["errors"]] or [error]
        problem, about = problems[0], problems[0].get("extra_info", {})
        if problem["type"] in ("value_bigger_than_max", "value_smaller_than_min"):
            bounds, name = about["input_config"][1], about["input_name"]
            message = (
                f"{name} is {about['received_value']:g}. Use a number from {bounds['min']:g} to {bounds['max']:g}."
            )
            raise KilnError(message, "models")
        raise _model_fault(models, problem["details"].split(" - ", 1)[-1] or problem["message"])
    number, server.number = server.number, server.number + 1
    server.prompt_queue.put((number, job, nodes, {"create_time": int(time.time() * 1000)}, outputs, {}))


async def _wait(job: str, gone: Callable[[], bool]) -> dict[str, Any]:
    """A job that has started is seen to its end even without a client: it needs its uploads, and is saved."""
    queue = PromptServer.instance.prompt_queue
    while True:
        if gone() and queue.delete_queue_item(lambda item: item[1] == job):
            raise client_left()
        running, waiting = queue.get_current_queue_volatile()
        if not any(item[1] == job for item in (*running, *waiting)):
            return queue.get_history(job).get(job, {})
        # Each look takes the interpreter from the job that runs, so those that wait look less often.
        await asyncio.sleep(POLL_SECONDS * (1 if not running or running[0][1] == job else 5))


def _failure(entry: Mapping[str, Any], error: KilnError | None, models: Models) -> Exception:
    detail = dict(entry.get("status", {}).get("messages", ())).get("execution_error")
    if error:
        return (
            _model_fault(models, str(error)) if detail and detail["node_type"].endswith(("Loader", "LoRA")) else error
        )
    if detail:
        message = f"{detail['node_type']} failed with {detail['exception_type']}: {detail['exception_message']}"
        return ApiError(500, "internal_error", message.strip())
    return ApiError(409, "cancelled", "The job was cancelled in ComfyUI. Send the request again if you still want it.")

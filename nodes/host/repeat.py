"""Running a graph again from inside it, which is how one Run gets through a folder.

A list would hold every picture in memory at once, and its first failure would end it. Separate jobs do neither.
"""

import copy
import time
import uuid
from dataclasses import dataclass

from comfy_execution.graph_utils import ExecutionBlocker
from comfy_execution.utils import get_executing_context
from server import PromptServer

NOTHING = ExecutionBlocker(None)  # as an output, it skips the nodes that follow, without an error


@dataclass(frozen=True)
class Ending:
    """How a job ended. With neither, it succeeded."""

    cancelled: bool = False
    error: str = ""


def running_job() -> str:
    return get_executing_context().prompt_id


def queue_again() -> str:
    """Queue the running job once more, in its own place in the queue, and return the new job's id."""
    queue = PromptServer.instance.prompt_queue
    running, _ = queue.get_current_queue_volatile()
    item = next(item for item in running if item[1] == running_job())
    place, _, graph, extra_data, *rest = item
    job = str(uuid.uuid4())
    extra_data = extra_data | {"create_time": int(time.time() * 1000)}
    graph = copy.deepcopy(graph)  # a job writes into its graph
    for node in graph.values():
        node.pop("is_changed", None)  # a graph out of a picture has its old fingerprints, which would be trusted
    queue.put((place, job, graph, extra_data, *rest))
    return job


def withdraw(job: str) -> None:
    PromptServer.instance.prompt_queue.delete_queue_item(lambda item: item[1] == job)


def is_waiting(job: str) -> bool:
    _, waiting = PromptServer.instance.prompt_queue.get_current_queue_volatile()
    return any(item[1] == job for item in waiting)


def ending_of(job: str) -> Ending:
    history = PromptServer.instance.prompt_queue.get_history(job)
    messages = dict(history[job]["status"]["messages"]) if history else {}
    if "execution_error" in messages:
        failure = messages["execution_error"]
        return Ending(error=failure["exception_message"].strip() or failure["exception_type"])
    return Ending(cancelled="execution_interrupted" in messages)

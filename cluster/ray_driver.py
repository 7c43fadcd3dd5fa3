"""Ray's driver, run as a script. It places the workers, then passes bytes between them and the process that started it.

Ray ends its driver when the head or the local raylet goes, replaces signal handlers, and cannot be interrupted while it
connects. None of that may happen to ComfyUI.
"""

import contextlib
import functools
import importlib
import importlib.util
import os
import queue
import shutil
import socket
import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

PLACE_SECONDS, LEAVE_SECONDS, CONNECT_SECONDS = 30, 10, 10
OBJECT_STORE_BYTES = 500 * 10**6  # Ray would claim 30 % of memory. Anything larger goes through the disk.


class Refusal(Exception):
    """Why the workers cannot start, in words for the user."""


class Actor:
    """Sent to each host by value, where it loads that host's own copy of the pack."""

    def __init__(self, root: str) -> None:
        self.root = Path(root)
        self.worker: Any = None

    def load(self) -> dict[str, Any]:
        place = {"node": ray.get_runtime_context().get_node_id(), "pid": os.getpid()}
        try:
            self._import()
        except Exception as error:
            return place | {"fault": str(error)}
        return place

    def _import(self) -> None:
        if (self.root / "cluster/worker.py").is_file():
            spec = importlib.util.spec_from_file_location("h3_kiln", self.root / "__init__.py")
            assert spec and spec.loader
            sys.modules["h3_kiln"] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules["h3_kiln"])
        elif not importlib.util.find_spec("h3_kiln"):
            raise ImportError(f"It is neither at {self.root} nor installed for {sys.executable}. Install it there.")
        importlib.import_module("h3_kiln.libraries").require()
        self.worker = importlib.import_module("h3_kiln.cluster.worker").Worker()

    def answer(self, data: bytes) -> bytes:
        return self.worker.answer(data)


def _start_here(gpus: int, folder: str) -> None:
    if not all(hasattr(ray._private.node.Node, name) for name in ("start_api_server", "start_log_monitor")):
        raise Refusal(f"Ray {ray.__version__} cannot be kept from contacting other hosts. Install ray>=2.61,<2.62.")
    # With usage reporting and the dashboard off, this process of Ray's still asks three clouds' metadata services
    # where it runs. No option stops that, and nothing here needs the process.
    ray._private.node.Node.start_api_server = lambda *_, **__: None
    # This one polls for logs that the driver does not want, which holds up workers that wait on each other.
    ray._private.node.Node.start_log_monitor = lambda *_, **__: None
    # Ray starts an idle process for each CPU, and workers on GPUs reserve none.
    ray.init(
        "local",
        num_cpus=0 if gpus else None,
        num_gpus=gpus,
        object_store_memory=OBJECT_STORE_BYTES,
        include_dashboard=False,
        log_to_driver=False,
        _temp_dir=folder,
    )


def _join(address: str) -> None:
    try:
        if address != "auto":  # Ray itself would keep trying for many minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
        ray.init(address, log_to_driver=False)
    except Exception as error:
        raise Refusal(
            f"No Ray could be joined at {address} ({str(error).strip()[:600]}). Run `ray start` on every host, this "
            "one too, with the same versions of Ray and Python and the same token."
        ) from error


def _place(wanted: int | None, root: str) -> tuple[list[Any], list[dict[str, Any]]]:
    nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
    total = ray.cluster_resources()
    gpu = total.get("GPU", 0) > 0
    resource, units = ("GPU", "GPUs") if gpu else ("CPU", "CPU cores and no GPU")
    there = int(total.get(resource, 0))
    hosts = sum("CPU" in node["Resources"] for node in nodes.values())
    count = wanted or (there if gpu else max(hosts, 1))
    if count > there:
        raise Refusal(f"{count} workers need one {resource} each, but Ray has {there} {units}. Ask for fewer.")
    group = ray.util.placement_group([{resource: 1}] * count, strategy="SPREAD")
    if not group.wait(PLACE_SECONDS):
        raise Refusal(
            f"{count} of Ray's {there} {resource}s did not come free in {PLACE_SECONDS} s. Close what else uses the "
            "cluster; `ray status` shows what is taken."
        )
    # Ray would keep a record of every call, and a busy worker is asked several times a second.
    remote = ray.remote(num_cpus=int(not gpu), num_gpus=int(gpu), enable_task_events=False)(Actor)
    strategies = (PlacementGroupSchedulingStrategy(group, index) for index in range(count))
    actors = [remote.options(scheduling_strategy=strategy).remote(root) for strategy in strategies]
    places = ray.get([actor.load.remote() for actor in actors])
    for place in places:
        node = nodes.get(place["node"]) or next(node for node in ray.nodes() if node["NodeID"] == place["node"])
        cores = int(node["Resources"].get("CPU", os.cpu_count() or 1))
        place |= {"ip": node["NodeManagerAddress"], "cores": cores, "gpu": gpu}
    here = ray.get_runtime_context().get_node_id()
    order = sorted(range(count), key=lambda i: (places[i]["node"] != here, places[i]["ip"]))
    return [actors[i] for i in order], [places[i] for i in order]


def _pipes(connection: Connection) -> tuple[queue.SimpleQueue, queue.SimpleQueue]:
    """Both directions have a thread, so that neither side's large message blocks the other's."""
    inbox: queue.SimpleQueue = queue.SimpleQueue()
    outbox: queue.SimpleQueue = queue.SimpleQueue()

    def receive() -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                inbox.put(connection.recv())
        inbox.put(None)  # the parent has closed, or died
        threading.Event().wait(LEAVE_SECONDS)
        os._exit(1)  # Ray's processes end with the one that started them

    def send() -> None:
        with contextlib.suppress(OSError):
            while True:
                connection.send(outbox.get())

    for work in (receive, send):
        threading.Thread(target=work, daemon=True).start()
    return inbox, outbox


def main() -> None:
    os.set_inheritable(int(sys.argv[1]), False)
    inbox, outbox = _pipes(Connection(int(sys.argv[1])))
    options = inbox.get()
    folder = os.getcwd()
    actors: list[Any] = []

    def answered(rank: int, future: Any) -> None:
        error = future.exception()
        outbox.put(("died", rank, str(error)) if error else ("answer", rank, future.result()))

    try:
        if options["address"]:
            _join(options["address"])
        else:
            _start_here(options["gpus"], folder)
        actors, places = _place(options["workers"], options["root"])
        outbox.put(("ready", None, places))
    except Refusal as error:
        outbox.put(("refused", None, str(error)))
    except Exception as error:
        outbox.put(("refused", None, f"Ray could not start the workers: {type(error).__name__}: {error}"))
    for rank, data in iter(inbox.get, None):
        if data is None:
            ray.kill(actors[rank])
        else:
            actors[rank].answer.remote(data).future().add_done_callback(functools.partial(answered, rank))
    for actor in actors:
        ray.kill(actor)
    ray.shutdown()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()

"""Opened models and an executor: what the class, `generate` and `serve` work with."""

import functools
from collections.abc import Iterable, Iterator

import torch

from ..engine.devices import find_device
from ..engine.progress import Progress
from ..errors import KilnError
from ..loaders.comfyui import locate
from ..pipeline.job import Job, Result
from ..pipeline.request import Request
from .models import Models

Asked = Request | tuple[Models, Request]  # with other LoRAs than the runner's own


class Runner:
    def __init__(
        self,
        models: Models,
        device: str | torch.device | None = None,
        workers: int | None = None,
        cluster: str | None = None,
        cluster_mode: str = "auto",
    ) -> None:
        clustered = workers is not None or cluster is not None
        if clustered and device is not None:
            raise KilnError(
                "Workers take the GPUs that Ray gives them. Leave out device; CUDA_VISIBLE_DEVICES limits them."
            )
        if not clustered and cluster_mode != "auto":
            raise KilnError(f"cluster_mode is {cluster_mode!r}, but there is no cluster. Give workers or cluster too.")
        found = find_device(device)
        self.opened = functools.lru_cache(8)(lambda chosen: (chosen.open(locate), chosen.by_name(locate)))
        self.handles, self.models = self.opened(models)
        # Opening the models has checked the libraries that these import.
        from ..cluster.executor import ClusterExecutor
        from ..pipeline.executor import LocalExecutor

        self.executor = ClusterExecutor(workers, cluster, cluster_mode) if clustered else LocalExecutor(found)

    def plan(self, requests: Iterable[Asked]) -> Iterator[Job | KilnError]:
        from ..pipeline.planning import Planner

        planner = Planner()
        for request in requests:
            try:
                handles, asked = (
                    (self.opened(request[0])[0], request[1]) if isinstance(request, tuple) else (self.handles, request)
                )
                yield planner(handles, asked)
            except KilnError as error:
                yield error

    def run(self, requests: Iterable[Asked], progress: Progress) -> Iterator[Result | KilnError]:
        return self.executor.run_each(self.plan(requests), progress)

    def close(self) -> None:
        self.executor.close()

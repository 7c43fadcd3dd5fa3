from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import comfy.model_management as management
import torch
from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from ..cluster import options
from ..engine.errors import KilnError
from ..loaders.cache import CACHE
from . import host
from .residency import EVERYTHING
from .sockets import CATEGORY, ClusterType

if TYPE_CHECKING:
    from ..cluster.group import Group


class _Seat(management.LoadedModel):
    """The workers' place among ComfyUI's loaded models, so that Unload Models ends them."""

    def __init__(self, group: "Group") -> None:
        self.group, device = group, host.device()
        self._patcher = ModelPatcher(torch.nn.Module(), device, device)  # core keeps only a weak reference
        super().__init__(self._patcher)
        self.model_load()
        self.currently_used = False

    def model_unload(self, memory_to_free: float | None = None, unpatch_weights: bool = True) -> bool:
        if memory_to_free is None or memory_to_free >= EVERYTHING:
            self.group.close()
        return False


@dataclass(frozen=True)
class Cluster:
    workers: int | None
    address: str | None
    mode: str

    def __post_init__(self) -> None:
        options.check(self.workers, self.address, self.mode)
        options.check_allowed(self.address)

    def group(self) -> "Group":
        """One group outlives the graphs that use it, so that its workers keep their weights."""
        from ..cluster.group import Group

        seat: Any = next((seat for seat in management.current_loaded_models if isinstance(seat, _Seat)), None)
        if seat is None:
            seat = _Seat(Group(self.workers, self.address))
            management.current_loaded_models.insert(0, seat)
        if (seat.group.workers, seat.group.address) != (self.workers, self.address):
            seat.group.close()
            seat.group = Group(self.workers, self.address)
        if not seat.group.running:
            CACHE.release()  # a worker on this machine is about to need that memory
        seat.group.mode = self.mode
        return seat.group


def _cluster(workers: int, address: str, mode: str) -> Cluster:
    return Cluster(workers or None, address.strip() or None, mode)


class H3KilnCluster(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3KilnCluster",
            display_name="H3 Kiln Cluster",
            category=CATEGORY,
            description="Runs the Sampler, and Encode if wired too, on several GPUs or machines. It needs Ray.",
            inputs=[
                io.Int.Input(
                    "workers",
                    default=0,
                    min=0,
                    max=options.MAX_WORKERS,
                    tooltip="Each worker takes one GPU. 0 takes them all, or without GPUs one worker a machine.",
                ),
                io.String.Input(
                    "address",
                    default="",
                    tooltip="Empty uses this machine alone. auto joins the Ray that runs on this machine. HOST:PORT "
                    "joins that Ray, if ComfyUI was started with it in H3_KILN_CLUSTER.",
                ),
                io.Combo.Input(
                    "mode",
                    list(options.MODES),
                    default="auto",
                    tooltip="split: all workers share each picture, which may round differently. spread: each "
                    "picture goes to one worker, and is the same as on one machine. auto splits a lone picture and "
                    "spreads a batch.",
                ),
            ],
            outputs=[ClusterType.Output(display_name="cluster", tooltip="For the Sampler, and for Encode.")],
        )

    @classmethod
    def validate_inputs(cls, address: str | None) -> bool | str:
        try:
            _cluster(0, str(address or ""), "auto")
        except KilnError as error:
            return str(error)
        return True

    @classmethod
    def execute(cls, workers: int, address: str, mode: str) -> io.NodeOutput:
        return io.NodeOutput(_cluster(workers, address, mode))


NODES = [H3KilnCluster]

"""The node that sends the work to several GPUs."""

from comfy_api.latest import io

from ..cluster import options
from ..errors import KilnError
from .host.node import Node
from .host.workers import Cluster
from .sockets import CATEGORY, ClusterType


def _cluster(workers: int, address: str, mode: str) -> Cluster:
    return Cluster(workers or None, address.strip() or None, mode)


class H3KilnCluster(Node):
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

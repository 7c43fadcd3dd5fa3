from comfy_api.latest import ComfyExtension, io

from . import cluster, encode, framing, loaders, lora, sampler, saved, status
from .host import queue


class KilnExtension(ComfyExtension):
    async def on_load(self) -> None:
        queue.add_routes()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [
            node
            for module in (loaders, lora, encode, sampler, framing, saved, status, cluster)
            for node in module.NODES
        ]

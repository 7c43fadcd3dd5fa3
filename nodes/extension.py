"""The pack as ComfyUI loads it."""

from comfy_api.latest import ComfyExtension, io

from . import (
    builtin,
    cluster,
    core,
    encode,
    folder,
    framing,
    loaders,
    lora,
    photo,
    pictures,
    sampler,
    saved,
    schedule,
    sheet,
    status,
)
from .host import model_management, routes

MODULES = (
    loaders,
    lora,
    encode,
    sampler,
    schedule,
    framing,
    photo,
    pictures,
    folder,
    saved,
    sheet,
    status,
    core,
    builtin,
    cluster,
)


class KilnExtension(ComfyExtension):
    async def on_load(self) -> None:
        model_management.install()
        routes.add_routes()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [node for module in MODULES for node in module.NODES]

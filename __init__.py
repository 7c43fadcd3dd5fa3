"""H3 Kiln: MiniMax-H3-Image in ComfyUI. Importing this needs neither ComfyUI nor any heavy library."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api.kiln import Kiln
    from .errors import KilnError

__all__ = ["WEB_DIRECTORY", "Kiln", "KilnError", "comfy_entrypoint"]

WEB_DIRECTORY = "./web"


async def comfy_entrypoint() -> Any:
    from .nodes.extension import KilnExtension

    return KilnExtension()


def __getattr__(name: str) -> Any:
    if name == "Kiln":
        from .api.kiln import Kiln

        return Kiln
    if name == "KilnError":
        from .errors import KilnError

        return KilnError
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""Saved conditioning in ComfyUI's input and output folders."""

from pathlib import Path

import folder_paths

from ...errors import KilnError
from ...loaders.find import listing, relative_parts

SUFFIX = ".h3kiln.safetensors"
IN_OUTPUT = " [output]"  # ComfyUI's own way to say which folder a name is in


def names() -> list[str]:
    """The choices of Load Conditioning. Where both folders have a name, output's file is marked."""
    in_input = set(listing(Path(folder_paths.get_input_directory()), SUFFIX))
    in_output = listing(Path(folder_paths.get_output_directory()), SUFFIX)
    marked = [name + IN_OUTPUT if name in in_input else name for name in in_output]
    return sorted([*in_input, *marked])


def find(name: str | None) -> list[Path]:
    """The one or two files that a name can mean, with input's first."""
    if not isinstance(name, str) or not name:
        raise KilnError(
            f"No conditioning is chosen. Make one with H3 Kiln Save Conditioning, or put a {SUFFIX} file in "
            "ComfyUI's input folder. Then press R to refresh."
        )
    roots = [folder_paths.get_output_directory()]
    if not name.endswith(IN_OUTPUT):
        roots.insert(0, folder_paths.get_input_directory())
    parts = relative_parts(name.removesuffix(IN_OUTPUT))
    paths = [Path(root, *parts) for root in roots]
    found = [path for path in paths if path.is_file()]
    if not found:
        raise KilnError(f"The conditioning {name!r} is not in ComfyUI's input or output folder. Copy it into input.")
    return found

"""Saving and loading a conditioning."""

from pathlib import Path

import folder_paths
from comfy_api.latest import io

from ..engine.conditioning import Conditioning
from ..engine.errors import KilnError
from ..loaders import conditioning_file
from ..loaders.find import relative_parts
from ..loaders.header import File
from .encode import summary
from .sockets import CATEGORY, ConditioningType

SAVED_FOLDER, SAVED_SUFFIX = "conditioning", ".h3kiln.safetensors"


class H3KilnSaveConditioning(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3KilnSaveConditioning",
            display_name="H3 Kiln Save Conditioning",
            category=CATEGORY,
            description="Saves an encoded prompt with its pictures, so that another machine can sample it.",
            inputs=[
                ConditioningType.Input("conditioning", tooltip="From H3 Kiln Encode."),
                io.String.Input("filename_prefix", default=f"{SAVED_FOLDER}/H3", tooltip="Under the output folder."),
            ],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, conditioning: Conditioning, filename_prefix: str) -> io.NodeOutput:
        output = folder_paths.get_output_directory()
        folder, stem, counter, subfolder, _ = folder_paths.get_save_image_path(filename_prefix, output)
        name = f"{stem}_{counter:05}_{SAVED_SUFFIX}"
        conditioning_file.save(conditioning, Path(folder, name))
        saved = {"filename": name, "subfolder": subfolder, "type": "output"}
        return io.NodeOutput(ui={"text": [f"Saved {Path(subfolder, name).as_posix()}"], "files": [saved]})


def _saved_roots() -> list[Path]:
    return [Path(folder_paths.get_input_directory()), Path(folder_paths.get_output_directory())]


def _saved_names() -> list[str]:
    # Two levels only: output folders grow large, and this runs whenever the node list is asked for.
    paths = [
        (root, path) for root in _saved_roots() for depth in ("", "*/") for path in root.glob(f"{depth}*{SAVED_SUFFIX}")
    ]
    return sorted({path.relative_to(root).as_posix() for root, path in paths})


def _saved_path(name: str) -> Path:
    parts = relative_parts(name)
    for root in _saved_roots() if parts else ():
        if root.joinpath(*parts).is_file():
            return root.joinpath(*parts)
    raise KilnError(f"The conditioning {name!r} is not in ComfyUI's input or output folder. Copy it into input.")


class H3KilnLoadConditioning(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3KilnLoadConditioning",
            display_name="H3 Kiln Load Conditioning",
            category=CATEGORY,
            description="Loads a saved conditioning. No text encoder is needed.",
            inputs=[io.Combo.Input("file", _saved_names(), tooltip="Looked for in the input folder, then in output.")],
            outputs=[ConditioningType.Output(display_name="conditioning", tooltip="For the H3 Kiln Sampler.")],
            has_intermediate_output=True,
        )

    @classmethod
    def validate_inputs(cls, file: str | None) -> bool | str:
        try:
            return file is None or bool(_saved_path(file))
        except KilnError as error:
            return str(error)

    @classmethod
    def fingerprint_inputs(cls, file: str) -> object:
        return repr(File.at(_saved_path(file)))

    @classmethod
    def execute(cls, file: str) -> io.NodeOutput:
        conditioning = conditioning_file.load(_saved_path(file))
        return io.NodeOutput(conditioning, ui={"text": ["\n".join(summary(conditioning))]})


NODES = [H3KilnSaveConditioning, H3KilnLoadConditioning]

"""Saving and loading a conditioning."""

from pathlib import Path

from comfy_api.latest import io

from ..engine.conditioning import Conditioning
from ..errors import KilnError
from ..loaders import conditioning_file
from ..loaders.safetensors.header import File
from .encode import summary
from .host import folders, saved_files
from .host.node import Node
from .host.progress import NodeProgress
from .sockets import CATEGORY, ConditioningType


class H3KilnSaveConditioning(Node):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3KilnSaveConditioning",
            display_name="H3 Kiln Save Conditioning",
            category=CATEGORY,
            description="Saves an encoded prompt with its pictures, so that another machine can sample it.",
            inputs=[
                ConditioningType.Input("conditioning", tooltip="From H3 Kiln Encode."),
                io.String.Input("filename_prefix", default="conditioning/H3", tooltip="Under the output folder."),
            ],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, conditioning: Conditioning, filename_prefix: str) -> io.NodeOutput:
        place = folders.output_place(filename_prefix)
        path = place.folder / f"{place.stem}_{place.counter:05}_{saved_files.SUFFIX}"
        conditioning_file.save(conditioning, path)
        saved = {"filename": path.name, "subfolder": place.subfolder, "type": "output"}
        return io.NodeOutput(ui={"text": [f"Saved {Path(place.subfolder, path.name).as_posix()}"], "files": [saved]})


class H3KilnLoadConditioning(Node):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3KilnLoadConditioning",
            display_name="H3 Kiln Load Conditioning",
            category=CATEGORY,
            description="Loads a saved conditioning. No text encoder is needed.",
            inputs=[
                io.Combo.Input(
                    "file",
                    saved_files.names(),
                    tooltip="In the input or output folder. Where both have the name, output's is marked [output].",
                )
            ],
            outputs=[ConditioningType.Output(display_name="conditioning", tooltip="For the H3 Kiln Sampler.")],
            has_intermediate_output=True,
        )

    @classmethod
    def validate_inputs(cls, file: str | None = "") -> bool | str:
        try:
            if file is not None:  # None is a linked input
                saved_files.find(file)
        except KilnError as error:
            return str(error)
        return True

    @classmethod
    def fingerprint_inputs(cls, file: str | None = None) -> object:
        try:
            return repr([File.at(path) for path in saved_files.find(file)])
        except KilnError:
            return float("nan")

    @classmethod
    def execute(cls, file: str | None = None) -> io.NodeOutput:
        progress = NodeProgress()
        path, *others = saved_files.find(file)
        if others:
            progress.warn(
                f"Both input and output have {file}, and this is input's. For the other, press R to refresh and "
                f"choose {file}{saved_files.IN_OUTPUT}."
            )
        conditioning = conditioning_file.load(path)
        return io.NodeOutput(conditioning, ui=progress.ui(*summary(conditioning)))


NODES = [H3KilnSaveConditioning, H3KilnLoadConditioning]

"""Pictures from a folder: one by its number, or all that have no result yet."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from comfy_api.latest import io

from ..api.lists.folder_run import SOURCE, Entry, FolderRun, entries, with_results
from ..api.lists.folders import pictures_in
from ..errors import KilnError
from ..loaders.find import relative_parts
from ..loaders.safetensors.header import File
from ..pipeline.pictures import images
from .host import folders, repeat
from .host.node import Node, tell_canvas
from .host.progress import NodeProgress
from .photo import PhotoType, image_of
from .sockets import CATEGORY

NAME_OUTPUT = 1


@dataclass
class _Chain:
    """A folder's run, and the jobs that carry it: each takes one picture and queues the next job."""

    run: FolderRun
    node_id: str
    folder: str
    warnings: list[str]  # about the whole folder, for every job to show
    first_job: str
    job: str = ""
    next_job: str = ""


_chains: list[_Chain] = []


def source_texts() -> dict[str, str]:
    """For Save Image to write into a result of a folder's run, so that a later run knows whose it is."""
    for chain in _chains:
        if chain.job == repeat.running_job() and chain.run.current:
            return {SOURCE: chain.run.current.mark}
    return {}


def _numbered(folder: str, number: int, warn: images.Warn) -> tuple[Path, int]:
    """That picture of the folder, and how many there are."""
    found = pictures_in(folders.input_folder(folder), warn)
    if number > len(found):
        raise KilnError(
            f"number is {number}, and {folder} has {len(found)} pictures. Set it to 1, or turn on whole_folder to do "
            "all that have no result yet.",
            "number",
        )
    return found[number - 1], len(found)


def _done(pictures: Sequence[Entry], graph: Mapping[str, dict], node_id: str, warn: images.Warn) -> set[Entry]:
    """The pictures that have a result at every Save Image that this node's name leads to."""
    savers = [node["inputs"] for node in graph.values() if node["class_type"] == "H3KilnSave"]
    prefixes = [inputs["filename_prefix"] for inputs in savers if inputs.get("name") == [node_id, NAME_OUTPUT]]
    if prefixes and all(isinstance(prefix, str) for prefix in prefixes):
        return set.intersection(*(with_results(pictures, folders.saved_pictures(prefix)) for prefix in prefixes))
    warn(
        "Every picture is done, since earlier results cannot be found. To skip those, connect name straight to "
        "H3 Kiln Save Image, and type its filename_prefix."
    )
    return set()


def _chain_for(graph: Mapping[str, dict], node_id: str, folder: str) -> _Chain:
    """The chain that the running job belongs to, with the previous picture accounted for. Or a new one."""
    job = repeat.running_job()
    _chains[:] = [chain for chain in _chains if job in (chain.job, chain.next_job) or repeat.is_waiting(chain.next_job)]
    chain = next((chain for chain in _chains if job in (chain.job, chain.next_job)), None)
    if chain is None:
        warnings: list[str] = []
        paths = pictures_in(folders.input_folder(folder), warnings.append)
        pictures = entries("/".join(relative_parts(folder)), paths)
        run = FolderRun(pictures, _done(pictures, graph, node_id, warnings.append))
        chain = _Chain(run, node_id, folder, warnings, first_job=job)
        _chains.append(chain)
    elif chain.node_id != node_id or chain.folder != folder:
        repeat.withdraw(chain.next_job)
        raise KilnError("A graph can go through one whole folder. Turn off whole_folder for the others.")
    elif chain.job == job:  # with its cache off, ComfyUI may run a node twice in one job
        return chain
    else:
        _account_for(chain.run, repeat.ending_of(chain.job))

    chain.job = job
    chain.next_job = repeat.queue_again() if chain.run.advance() else ""
    tell_canvas("follows", first=chain.first_job, next=chain.next_job)
    return chain


def _account_for(run: FolderRun, ending: repeat.Ending) -> None:
    if ending.cancelled:
        run.cancelled()
    elif ending.error:
        run.failed(ending.error)
    else:
        run.succeeded()


def _next_picture(chain: _Chain, progress: NodeProgress) -> io.NodeOutput:
    """The outputs for the next picture that can be read. After the last, the report, and nothing for other nodes."""
    run = chain.run
    for warning in chain.warnings:
        progress.warn(warning)
    while entry := run.current:
        try:
            photo = images.read(entry.path, entry.path.name, progress.warn)
        except KilnError as error:
            run.failed(str(error))
            run.advance()
        else:
            return io.NodeOutput(image_of(photo), entry.name, photo, ui=progress.ui(run.status()))

    repeat.withdraw(chain.next_job)
    for failure in run.failures():
        progress.warn(failure)
    return io.NodeOutput(repeat.NOTHING, repeat.NOTHING, repeat.NOTHING, ui=progress.ui(run.status()))


class H3KilnLoadFromFolder(Node):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="H3KilnLoadFromFolder",
            display_name="H3 Kiln Load From Folder",
            category=CATEGORY,
            description="The pictures of a folder, with their names. Only one at a time is held in memory.",
            inputs=[
                io.String.Input("folder", default="photos", tooltip="Inside ComfyUI's input folder."),
                io.Int.Input(
                    "number",
                    default=1,
                    min=1,
                    max=10**6,
                    control_after_generate=io.ControlAfterGenerate.increment,
                    tooltip="Which picture, in the order of their names. Not used with whole_folder.",
                ),
                io.Boolean.Input(
                    "whole_folder",
                    default=False,
                    optional=True,
                    tooltip="One Run does every picture that has no result yet, and then lists those that failed. "
                    "Connect name to H3 Kiln Save Image, so that results can be found.",
                ),
            ],
            outputs=[
                io.Image.Output(display_name="image", tooltip="Upright, and in sRGB."),
                io.String.Output(display_name="name", tooltip="The file's name without its ending, for Save Image."),
                PhotoType.Output(display_name="photo", tooltip="For Save Image, to keep its depth, profile and alpha."),
            ],
            hidden=[io.Hidden.prompt, io.Hidden.unique_id],
            has_intermediate_output=True,
        )

    @classmethod
    def fingerprint_inputs(
        cls, folder: str | None = None, number: int | None = None, whole_folder: bool | None = False
    ) -> str:
        never_cached = uuid.uuid4().hex
        if whole_folder is not False or folder is None or number is None:  # None is a linked input
            return never_cached
        try:
            path, _ = _numbered(folder, number, warn=lambda _: None)
            return repr(File.at(path))
        except KilnError:
            return never_cached

    @classmethod
    def execute(cls, folder: str, number: int, whole_folder: bool = False) -> io.NodeOutput:
        progress = NodeProgress()
        if whole_folder:
            return _next_picture(_chain_for(cls.hidden.prompt, cls.hidden.unique_id, folder), progress)
        path, count = _numbered(folder, number, progress.warn)
        photo = images.read(path, path.name, progress.warn)
        return io.NodeOutput(image_of(photo), path.stem, photo, ui=progress.ui(f"{path.name}, {number} of {count}"))


NODES = [H3KilnLoadFromFolder]

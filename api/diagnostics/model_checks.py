"""What `h3-kiln doctor` looks at in the model files, from their headers: whether they are whole, and what fits."""

import contextlib
from collections.abc import Mapping

import torch

from ...engine.conditioning import EncoderIdentity, Outline
from ...engine.formats import matrix_bytes
from ...engine.kernels.kernel_set import KernelSet
from ...engine.pictures.sizes import MULTIPLE
from ...engine.weights import RELEASED, TransformerConfig
from ...errors import KilnError
from ...loaders.comfyui import locate, model_folders
from ...loaders.component import Component, Unit
from ...loaders.find import MINIATURE, OFFICIAL, SUBFOLDERS, Location, ModelFolders, is_bare
from ...loaders.handles import TransformerHandle, VaeHandle
from ...loaders.open import TRANSFORMER_PRECISIONS, open_encoder, open_transformer, open_vae
from ...loaders.single_file.parts import holds
from ...memory import estimates
from ...memory.budget import gigabytes
from ...memory.placement import Needs
from ...memory.weight_cache import CACHE
from ...pipeline.job import Job
from ...pipeline.needs import of_sampling
from ...pipeline.request import Request
from ..models import Models
from .findings import NOTE, OK, PROBLEM, WARNING, Finding, Findings

Wanted = Mapping[str, object]  # the model flags
PRECISIONS = [precision for precision in TRANSFORMER_PRECISIONS if precision != "auto"]
SIDES = (1024, 2048, 4096)
PROMPT_TOKENS = 200


def check_models(wanted: Wanted) -> Findings:
    """Whole means that every tensor is there, with its shape and all its bytes. `verify` checks the sums."""
    folders = model_folders()
    chosen = Models.choose(**wanted)
    if folders.comfyui is None:
        yield Finding(NOTE, "No ComfyUI was found, so its model folders were not searched. COMFYUI_PATH names one.")
    official_is_absent = False
    for kind, name in (("encoder", chosen.encoder), ("transformer", chosen.model), ("vae", chosen.vae)):
        if name == OFFICIAL and not _is_here(folders, kind, name):
            official_is_absent = True
        else:
            try:
                yield _whole(kind, name, locate(kind, name))
            except KilnError as error:
                yield Finding(PROBLEM, f"{kind} {name}: {error}")
        yield from _check_others(folders, kind, name)
    if official_is_absent:
        level = PROBLEM if OFFICIAL in wanted.values() else WARNING
        yield Finding(level, f"{OFFICIAL} is not on this machine. Run `h3-kiln download`, or choose a --model.")
    elif chosen.loras or (chosen.precision, chosen.encoder_precision) != ("auto", "auto"):
        for text in chosen.open(locate).warnings:
            yield Finding(WARNING, text)


def _is_here(folders: ModelFolders, kind: str, name: str) -> bool:
    try:
        folders.find(kind, name)
    except KilnError:
        return False
    return True


def _whole(kind: str, name: str, location: Location) -> Finding:
    if kind == "encoder":
        component = open_encoder(location).component
    elif kind == "transformer":
        component = open_transformer(location).component
    else:
        component = open_vae(location).component
    size = gigabytes(component.nbytes)
    return Finding(OK, f"The {kind} {name} is whole: {size} as {component.precision}, from {location.path}")


def _check_others(folders: ModelFolders, kind: str, chosen: str) -> Findings:
    """This model's other files of that kind. ComfyUI's folders hold other models too, which are only counted."""
    foreign = 0
    for name in folders.names(kind):
        if name == chosen or (name == OFFICIAL and not _is_here(folders, kind, name)):
            continue
        try:
            location = folders.find(kind, name)
            if _looks_like_ours(kind, location):
                yield _whole(kind, name, location)
            else:
                foreign += 1
        except KilnError as error:
            yield Finding(WARNING, f"{kind} {name}: {error}")
    if foreign:
        yield Finding(NOTE, f"{foreign} more of the {kind} files and folders belong to other models.")


def _looks_like_ours(kind: str, location: Location) -> bool:
    """The name counts too, so that a damaged file or a related model's is explained."""
    if "h3" in location.name.lower() or location.name == MINIATURE:
        return True
    if location.path.is_dir():
        return (location.path / SUBFOLDERS["transformer"]).exists() or is_bare(location.path, kind)
    return holds(location, kind)


def _transformers(wanted: Wanted) -> dict[str, TransformerHandle]:
    """The chosen model in each precision that it offers. Empty if it cannot be opened, which Models reports."""
    handles = {}
    for precision in (*PRECISIONS, "auto"):
        with contextlib.suppress(KilnError):
            handle = open_transformer(locate("transformer", Models.choose(**wanted).model), precision)
            handles[handle.component.precision] = handle
    return handles


def configs(wanted: Wanted) -> dict[str, TransformerConfig]:
    """By precision, the chosen model's shapes, or the released ones before the download."""
    found = {precision: handle.config for precision, handle in _transformers(wanted).items()}
    return found or dict.fromkeys(PRECISIONS, RELEASED)


def _released_needs(precision: str, side: int, device: torch.device) -> Needs:
    """From the published shapes alone, for before the download."""

    def block(stored_as: str) -> Unit:
        return Unit(sum(matrix_bytes(shape, stored_as) for shape in RELEASED.matrix_shapes), lambda device, tick: {})

    units = {name: block(precision) for name in RELEASED.block_units}
    units |= {name: block("bf16") for name in RELEASED.refiner_units}
    tokens = PROMPT_TOKENS + (side // MULTIPLE) ** 2
    working = estimates.sampling(RELEASED, tokens, precision, KernelSet(), device)
    return Needs("sampling", Component("transformer", OFFICIAL, precision, (), units), [], list(units), working)


def _needs(transformer: TransformerHandle, vae: VaeHandle, side: int, device: torch.device) -> Needs:
    outline = Outline(EncoderIdentity("", "", transformer.config.text_dim), PROMPT_TOKENS)
    job = Job(transformer, vae, outline, Request(width=side, height=side, min_canvas=32))
    return of_sampling(job, KernelSet(), device)


def _cell(needs: Needs, room: int, device: torch.device) -> str:
    whole = needs.whole(device)
    least = needs.least(device)
    if least > room:
        return f"too large ({gigabytes(least)})"
    return f"{'resident' if whole <= room else 'streamed'} ({gigabytes(whole)})"


def check_fit(device: torch.device, wanted: Wanted) -> Findings:
    """A table of how sampling would run, by precision and size."""
    room = CACHE.budget(device).device
    chosen = Models.choose(**wanted)
    stages: dict[str, list[Needs]] = {}
    with contextlib.suppress(KilnError):  # Models reports it
        vae = open_vae(locate("vae", chosen.vae))
        for precision, transformer in _transformers(wanted).items():
            stages[precision] = [_needs(transformer, vae, side, device) for side in SIDES]
    what = chosen.model
    if not stages:
        what = f"{OFFICIAL}, estimated from its published shapes"
        stages = {precision: [_released_needs(precision, side, device) for side in SIDES] for precision in PRECISIONS}

    rows = {"": [f"{side}x{side}" for side in SIDES]}
    rows |= {precision: [_cell(needs, room, device) for needs in row] for precision, row in stages.items()}
    lines = [title.ljust(7) + "".join(cell.ljust(23) for cell in cells).rstrip() for title, cells in rows.items()]
    key = "Each figure is with all weights resident, or for too large the least. Streamed reads the rest at each step."
    yield Finding(NOTE, "\n".join([f"Sampling within {gigabytes(room)}, for {what}:", *lines, key]))
    if all(needs.least(device) > room for row in stages.values() for needs in row):
        yield Finding(PROBLEM, "None of these fits. Close other programs, or raise H3_KILN_MEMORY_GB if it is set.")

"""What a graph tells about a Sampler's conditioning before Encode has spent a minute loading."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from comfy_execution.utils import get_executing_context

from ...engine.conditioning import EncoderIdentity, Outline, is_blank
from ...errors import KilnError
from ...loaders.open import open_encoder
from . import folders

Graph = Mapping[str, Mapping[str, Any]]  # ComfyUI's API form: by id, each node's class_type and inputs


@dataclass(frozen=True)
class Foreseen:
    outline: Outline  # the least that the conditioning can be
    may_have_pictures: bool


def foresee(graph: Graph | None, text_width: int) -> Foreseen:
    """For the running node's conditioning. What only a run can tell is assumed to fit a model of that width."""
    graph = graph or {}
    fitting = EncoderIdentity("", "", text_width)
    sampler = graph.get(get_executing_context().node_id, {}).get("inputs", {})
    encode = _source(graph, sampler.get("conditioning"), "H3KilnEncode")
    if encode is None:
        return Foreseen(Outline(fitting, 1), may_have_pictures=True)
    pictures = any(name.startswith("images.") for name in encode)
    prompt = encode.get("prompt")
    blank = isinstance(prompt, str) and is_blank(prompt) and not pictures
    encoder = _encoder(_source(graph, encode.get("encoder"), "H3KilnEncoderLoader"))
    return Foreseen(Outline(encoder or fitting, 1, blank=blank), pictures)


def _source(graph: Graph, link: object, kind: str) -> Mapping[str, Any] | None:
    """The inputs of the node that a link comes from, if it is of that kind."""
    node = graph.get(link[0], {}) if isinstance(link, list) else {}
    return node["inputs"] if node.get("class_type") == kind else None


def _encoder(loader: Mapping[str, Any] | None) -> EncoderIdentity | None:
    if loader is None or not all(isinstance(loader.get(name), str) for name in ("model", "precision")):
        return None
    with contextlib.suppress(KilnError):  # the loader shows its own error
        return open_encoder(folders.model_folders().find("encoder", loader["model"]), loader["precision"]).identity
    return None

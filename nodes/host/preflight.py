"""Before Encode spends a minute loading, look down the graph for a Sampler that would refuse."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from comfy_execution.utils import get_executing_context

from ...loaders.open import open_transformer, open_vae
from ...pipeline.request import Request
from . import folders, model_management

if TYPE_CHECKING:
    from ...pipeline.job import Outline

Graph = Mapping[str, Any]
SAMPLERS = ("H3KilnSampler", "H3KilnListSampler")


def _source(graph: Graph, link: object) -> Graph | None:
    return graph.get(link[0]) if isinstance(link, list) else None


def _loader(graph: Graph, link: object, kind: str, name: str) -> Graph | None:
    """The typed-in inputs of the loader behind a link, past any LoRAs."""
    node = _source(graph, link)
    for _ in graph:
        if node is None or node["class_type"] == kind:
            break
        node = _source(graph, node["inputs"].get(name)) if node["class_type"] == "H3KilnLoRA" else None
    return node["inputs"] if node and all(isinstance(value, str) for value in node["inputs"].values()) else None


def check_samplers(graph: Graph | None, outline: "Outline") -> None:
    """Check each Sampler that the running node feeds, as far as the graph spells out. Linked sizes count as small."""
    from ...pipeline.job import Job

    context = get_executing_context()
    graph, node_id = graph or {}, context and context.node_id
    used = {v[0] for node in graph.values() for v in node.get("inputs", {}).values() if isinstance(v, list) and v}
    for sampler_id in sorted(used & graph.keys()):
        inputs = graph[sampler_id].get("inputs", {})
        if graph[sampler_id].get("class_type") not in SAMPLERS or inputs.get("conditioning") != [node_id, 0]:
            continue
        transformer = _loader(graph, inputs.get("transformer"), "H3KilnTransformerLoader", "transformer")
        vae = _loader(graph, inputs.get("vae"), "H3KilnVAELoader", "vae")
        if transformer and vae:
            names = (field.name for field in dataclasses.fields(Request))
            typed: dict[str, Any] = {"min_canvas": 32}
            typed |= {name: inputs[name] for name in names if isinstance(inputs.get(name), int | str)}
            if not {"width", "height"} <= typed.keys():
                typed |= {"width": 32, "height": 32}
            job = Job(
                open_transformer(
                    folders.model_folders().find("transformer", transformer["model"]), transformer["precision"]
                ),
                open_vae(folders.model_folders().find("vae", vae["model"])),
                outline,
                Request(**typed),
                model_management.device(),
            )
            if "cluster" in inputs:
                job.check_inputs()  # the memory that counts is the workers'
            else:
                job.check()

"""Before Encode spends a minute loading, look down the graph for a Sampler that would refuse."""

from collections.abc import Mapping
from typing import Any

from comfy_execution.utils import get_executing_context

from ...engine.conditioning import Outline
from ...loaders.open import open_transformer, open_vae
from ...pipeline.job import Job
from ...pipeline.request import Request
from . import folders, model_management

Graph = Mapping[str, Any]
SAMPLERS = ("H3KilnSampler", "H3KilnListSampler")


def _source_id(value: object) -> str | None:
    """A link is [node id, output]. Other packs' widgets may hold lists of anything."""
    return value[0] if isinstance(value, list) and value and isinstance(value[0], str) else None


def _source(graph: Graph, link: object) -> Graph | None:
    return graph.get(_source_id(link) or "")


def _loader(graph: Graph, link: object, kind: str, name: str) -> Graph | None:
    """The typed-in inputs of the loader behind a link, past any LoRAs."""
    node = _source(graph, link)
    for _ in graph:
        if node is None or node["class_type"] == kind:
            break
        node = _source(graph, node["inputs"].get(name)) if node["class_type"] == "H3KilnLoRA" else None
    return node["inputs"] if node and all(isinstance(value, str) for value in node["inputs"].values()) else None


def check_samplers(graph: Graph | None, outline: Outline) -> None:
    """Check each Sampler that the running node feeds, as far as the graph spells out. Linked sizes count as small."""
    from ...pipeline import needs

    context = get_executing_context()
    graph, node_id = graph or {}, context and context.node_id
    used = {_source_id(value) for node in graph.values() for value in node.get("inputs", {}).values()}
    for sampler_id in sorted(graph.keys() & used):
        inputs = graph[sampler_id].get("inputs", {})
        if graph[sampler_id].get("class_type") not in SAMPLERS or inputs.get("conditioning") != [node_id, 0]:
            continue
        transformer = _loader(graph, inputs.get("transformer"), "H3KilnTransformerLoader", "transformer")
        vae = _loader(graph, inputs.get("vae"), "H3KilnVAELoader", "vae")
        if transformer and vae:
            typed: dict[str, Any] = {"min_canvas": 32}
            typed |= {name: inputs[name] for name in Request.described() if isinstance(inputs.get(name), int | str)}
            if not {"width", "height"} <= typed.keys():
                typed |= {"width": 32, "height": 32}
            job = Job(
                open_transformer(
                    folders.model_folders().find("transformer", transformer["model"]), transformer["precision"]
                ),
                open_vae(folders.model_folders().find("vae", vae["model"])),
                outline,
                Request(**typed),
            )
            if "cluster" not in inputs:  # there, the memory that counts is the workers'
                needs.check(job, model_management.device())

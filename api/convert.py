"""A workflow for ComfyUI's built-in H3-Image nodes becomes one on the pack's loaders. The rest stays as it is."""

import copy
import itertools
from typing import Any

from ..errors import KilnError
from .workflows import ApiGraph, CanvasGraph, Graph

# Core's loaders: their widgets, the pack's loader and its socket, and the node that gives core's socket back.
_LOADERS = {
    "UNETLoader": (("unet_name", "weight_dtype"), "Transformer", "H3KilnToModel", "MODEL"),
    "CLIPLoader": (("clip_name", "type", "device"), "Encoder", "H3KilnToClip", "CLIP"),
    "VAELoader": (("vae_name",), "VAE", None, "VAE"),
}
_CONDITIONING = "MiniMaxH3ImageConditioning"
_RENAMED = {"unet_name": "model", "clip_name": "model", "vae_name": "model"}


def _is_ours(kind: str, values: dict[str, Any]) -> bool:
    """A workflow may load other models too, such as a language model that writes the prompt."""
    if kind == "CLIPLoader":
        return values.get("type") == "minimax"
    name = "".join(filter(str.isalnum, str(next(iter(values.values()), "")).lower()))
    return "h3image" in name and "ph3image" not in name


def _loader(graph: Graph, node_id: Any, kind: str, notes: list[str]) -> None:
    (file, *_), title, adapter, socket = _LOADERS[kind]
    values, linked = graph.values(node_id, _LOADERS[kind][0]), graph.sources(node_id).get(file)
    inputs: dict[str, Any] = {"model": ("COMBO", values.get(file, ""), linked)}
    ours = f"H3KILN_{title.upper()}" if adapter else socket
    if adapter:
        inputs["precision"] = ("COMBO", "fp8" if str(values.get("weight_dtype")).startswith("fp8") else "auto", None)
        wiring: dict[str, Any] = {title.lower(): (ours, None, None)}
        wiring |= {"kernels": ("COMBO", "fast", None)} if socket == "MODEL" else {}
        added = graph.put(None, adapter, wiring, [socket], beside=node_id)
        graph.redirect((node_id, 0), (added, 0))
        graph.put(added, adapter, wiring | {title.lower(): (ours, None, (node_id, 0))}, [socket])
    graph.put(node_id, f"H3Kiln{title}Loader", inputs, [ours])
    notes.append(f"{kind} {node_id} is now the H3 Kiln {title} Loader, with {values.get(file, 'the same file')}.")


def _conditioning(graph: Graph, node_id: Any, encoder: Any, notes: list[str]) -> None:
    values, sources = graph.values(node_id, ("prompt", "width", "height")), graph.sources(node_id)
    # Core closes gaps between picture sockets, and Encode refuses them.
    numbered = sorted(
        (int(name.rpartition("_")[2]), source) for name, source in sources.items() if name.startswith("images.")
    )
    inputs: dict[str, Any] = {"encoder": ("H3KILN_ENCODER", None, (encoder, 0))}
    inputs |= {f"images.image_{n}": ("IMAGE", None, source) for n, (_, source) in enumerate(numbered, 1)}
    inputs |= {
        "prompt": ("STRING", values.get("prompt", ""), sources.get("prompt")),
        "soft_start": ("BOOLEAN", False, None),
    }
    rest = {"conditioning": ("H3KILN_CONDITIONING", None, None), "vae": ("VAE", None, sources.get("vae"))}
    rest |= {side: ("INT", values.get(side, 0), sources.get(side)) for side in ("width", "height")}
    added = graph.put(None, "H3KilnToConditioning", rest, ["CONDITIONING", "LATENT"], beside=node_id)
    for slot in range(2):
        graph.redirect((node_id, slot), (added, slot))
    graph.put(node_id, "H3KilnEncode", inputs, ["H3KILN_CONDITIONING"])
    rest["conditioning"] = ("H3KILN_CONDITIONING", None, (node_id, 0))
    graph.put(added, "H3KilnToConditioning", rest, ["CONDITIONING", "LATENT"])
    notes.append(f"{_CONDITIONING} {node_id} is now H3 Kiln Encode and To Conditioning, with {len(numbered)} pictures.")


def _convert(graph: Graph, notes: list[str], left: list[str]) -> list[Any]:
    """Gives the ids of the loaders that it replaced."""
    nodes = graph.nodes()
    ours = [(n, kind) for n, kind in nodes if kind in _LOADERS and _is_ours(kind, graph.values(n, _LOADERS[kind][0]))]
    encoder = next((node_id for node_id, kind in ours if kind == "CLIPLoader"), None)
    for node_id, kind in nodes:
        if (node_id, kind) in ours:
            _loader(graph, node_id, kind, notes)
        elif kind == _CONDITIONING and encoder is not None:
            _conditioning(graph, node_id, encoder, notes)
        elif kind != "ModelAttentionBackend":
            left.append(kind)
    for node_id in [node_id for node_id, kind in nodes if kind == "ModelAttentionBackend"]:
        graph.redirect((node_id, 0), graph.sources(node_id)["model"])
        notes.append(
            f"ModelAttentionBackend {node_id} is disconnected. H3 Kiln To Model has its own attention setting."
        )
    return [node_id for node_id, _ in ours]


def convert(workflow: Any) -> tuple[Any, list[str]]:
    """The converted copy, and what was done and left."""
    workflow, notes, left = copy.deepcopy(workflow), list[str](), list[str]()
    try:
        if "nodes" not in workflow:
            _convert(ApiGraph(workflow), notes, left)
        else:
            subgraphs = workflow.get("definitions", {}).get("subgraphs", [])
            _convert_canvas([*subgraphs, workflow], notes, left)
            left = [kind for kind in left if kind not in {each["id"] for each in subgraphs}]
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise KilnError(f"This is not a ComfyUI workflow ({error!r}). Export it again from ComfyUI.") from error
    if not any("Loader" in note for note in notes):
        raise KilnError(
            "This workflow has none of core's loaders for MiniMax-H3-Image: no CLIPLoader of type minimax, and no "
            "UNETLoader or VAELoader whose file's name holds h3_image. There is nothing to convert."
        )
    return workflow, [*notes, f"Left as they were: {', '.join(sorted(set(left))) or 'none'}."]


def _convert_canvas(graphs: list[dict[str, Any]], notes: list[str], left: list[str]) -> None:
    items = (item for graph in graphs for item in (*graph["nodes"], *graph["links"]))
    taken = (item[0] if isinstance(item, list) else item["id"] for item in items)
    numbers = itertools.count(1 + max((number for number in taken if isinstance(number, int)), default=0))
    replaced = {}
    for graph in graphs:
        replaced[graph.get("id")] = {*map(str, _convert(canvas := CanvasGraph(graph, numbers), notes, left))}
        canvas.finish()
    # A subgraph's node may show the widgets of the nodes inside it.
    for node in (node for graph in graphs for node in graph["nodes"]):
        for shown in node.get("properties", {}).get("proxyWidgets", ()):
            if str(shown[0]) in replaced.get(node["type"], ()):
                shown[1] = _RENAMED.get(shown[1], shown[1])

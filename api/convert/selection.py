"""Which nodes to replace. It works back from each sampler along its links, and takes only what feeds H3-Image.

Each step is one walk over the graph from a set of nodes, so the time is linear however many samplers share a loader.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

from ...errors import KilnError
from .loaders import ENCODER, KNOWN, TRANSFORMER, VAE, Loader, Part
from .wiring import Load, Node, downstream, upstream

CONDITIONING = "MiniMaxH3ImageConditioning"
ENHANCERS = ("TextGenerate", "TextGenerateV2")
_VIDEO = "the MiniMax-H3 video model"
# Nodes that make the conditioning or the latent of a related model, whose loaders look like ours.
_RELATIVES = {
    "PH3ImageConditioning": "P-H3-Image",
    "MiniMaxMusic3TextEncode": "MiniMax Music 3",
    "EmptyMiniMaxMusic3LatentAudio": "MiniMax Music 3",
    "MiniMaxH3ImageToVideo": _VIDEO,
    "MiniMaxH3ReferenceToVideo": _VIDEO,
    "EmptyMiniMaxH3LatentAV": _VIDEO,
}
_PROMPTS = (Load.CONDITIONING, Load.CLIP)
_LATENTS = (Load.LATENT, Load.GUIDER)


@dataclass
class Selection:
    samplers: set[Node]  # those that run H3-Image
    loaders: list[Loader] = field(default_factory=list)
    conditionings: list[Node] = field(default_factory=list)
    left: dict[Node, str] = field(default_factory=dict)  # feeds H3-Image and stays, with the reason


def select(nodes: list[Node], loaders: list[Loader]) -> Selection:
    """Refuses a workflow in which there is nothing to replace."""
    samplers = {node for node in nodes if _is_sampler(node)}
    transformers = _transformers(nodes, loaders, samplers)
    sources = [*(loader.node for loader in transformers), *_of_kind(nodes, "H3KilnToModel")]
    ours = samplers & downstream(sources, [Load.MODEL])
    if not ours:
        raise _nothing_to_convert(nodes, loaders)
    selection = Selection(ours)
    others = samplers - ours

    chosen = transformers + _encoders(nodes, loaders, selection, others) + _vaes(loaders, selection, others)
    uses = Counter(id(loader.node.saved) for loader in loaders)
    uses.subtract(id(loader.node.saved) for loader in chosen)
    for loader in chosen:
        if uses[id(loader.node.saved)]:
            selection.left[loader.node] = "its subgraph is also used for another model. Unpack it, and convert again"
        elif loader.is_set_from_outside:
            selection.left[loader.node] = "a setting besides its file comes from outside. Undo that, and convert again"
        else:
            selection.loaders.append(loader)
    selection.conditionings = _conditionings(nodes, selection)
    if not selection.loaders and not selection.conditionings:
        reasons = [f"{node} stays, since {reason}." for node, reason in selection.left.items()]
        raise KilnError(" ".join(["There is nothing to convert.", *(reasons[:3] or ["It is on H3 Kiln already."])]))
    return selection


def _of_kind(nodes: list[Node], *kinds: str) -> list[Node]:
    return [node for node in nodes if node.kind in kinds]


def _is_sampler(node: Node) -> bool:
    """Whether a model meets its prompt there, as in a sampler, a guider or a bundle for one."""
    return {Load.MODEL, Load.CONDITIONING} <= {wire.load for wire in node.inputs}


def _feeding(samplers: set[Node], loaders: list[Loader], part: Part, loads: Collection[Load]) -> list[Loader]:
    reached = upstream(samplers, loads)
    return [loader for loader in loaders if loader.part is part and loader.node in reached]


def _transformers(nodes: list[Node], loaders: list[Loader], samplers: set[Node]) -> list[Loader]:
    """A file's header decides. For a file that is not here, the sampler's conditioning does, and last the name."""
    for_us = samplers & downstream(_of_kind(nodes, CONDITIONING), [Load.CONDITIONING])
    relatives = _of_kind(nodes, *_RELATIVES)
    for_relatives = samplers & downstream(relatives, [Load.CONDITIONING, Load.LATENT]) - for_us
    possible = set(_feeding(samplers - for_relatives, loaders, TRANSFORMER, [Load.MODEL]))
    known = [
        loader
        for loader in _feeding(samplers, loaders, TRANSFORMER, [Load.MODEL])
        if loader.is_ours and (loader.location or loader in possible)
    ]
    # Where a switch chooses between ours and another, the conditioning says nothing about the other.
    undecided = for_us - downstream((loader.node for loader in known), [Load.MODEL])
    renamed = [loader for loader in _feeding(undecided, loaders, TRANSFORMER, [Load.MODEL]) if loader.is_ours is None]
    return known + renamed


def _encoders(nodes: list[Node], loaders: list[Loader], selection: Selection, others: set[Node]) -> list[Loader]:
    shared = upstream(others, _PROMPTS) | upstream(_of_kind(nodes, *ENHANCERS), [Load.CLIP])
    chosen = []
    for loader in _feeding(selection.samplers, loaders, ENCODER, _PROMPTS):
        unknown = loader.is_ours is None or loader.location is None
        if loader.is_ours is False or (unknown and loader.setting("type") != "minimax"):
            continue
        if loader.node in shared:
            selection.left[loader.node] = "it also serves another model. Its conditioning works on the pack's"
        else:
            chosen.append(loader)
    return chosen


def _vaes_of(samplers: set[Node], others: set[Node]) -> set[Node]:
    """All that feeds a VAE to those samplers, to their conditioning, or to what makes or takes their latents."""
    around = upstream(samplers, [Load.CONDITIONING, Load.LATENT], others) | downstream(samplers, _LATENTS, others)
    return upstream(around, [Load.VAE])


def _vaes(loaders: list[Loader], selection: Selection, others: set[Node]) -> list[Loader]:
    reached = _vaes_of(selection.samplers, others)
    candidates = [loader for loader in loaders if loader.part is VAE and loader.node in reached]
    known = [loader for loader in candidates if loader.is_ours]
    if known:
        return known
    shared = _vaes_of(others, selection.samplers)
    unknown = [loader for loader in candidates if loader.is_ours is None and loader.node not in shared]
    return unknown if len({loader.file for loader in unknown}) == 1 else []


def _conditionings(nodes: list[Node], selection: Selection) -> list[Node]:
    """The built-in conditioning nodes whose CLIP and VAE will be the pack's, on every branch of a switch."""
    reached = upstream(selection.samplers, [Load.CONDITIONING, Load.LATENT])
    every = _of_kind(nodes, CONDITIONING)  # another use of the same subgraph would change with it
    candidates = [node for node in every if node in reached]
    replaced = {loader.node for loader in selection.loaders}
    foreign: set[Node] = set()
    for part in (ENCODER, VAE):
        origins = [node for node in upstream(every, [part.load]) if _is_origin(node, part)]
        strangers = [node for node in origins if node not in replaced and not node.kind.startswith("H3Kiln")]
        foreign |= downstream(strangers, [part.load])
    unchanged = {id(node.saved) for node in every if node in foreign}
    for node in candidates:
        if id(node.saved) in unchanged:
            selection.left[node] = "its CLIP or its VAE is not the pack's"
    return [node for node in candidates if id(node.saved) not in unchanged]


def _is_origin(node: Node, part: Part) -> bool:
    """Whether that part begins at this node, as it does at any pack's loader."""
    if node.kind in KNOWN:
        return KNOWN[node.kind][0] is part
    passes_on = any(wire.load in (part.load, Load.ANY) for wire in node.inputs)
    return not passes_on and any(wire.load is part.load for wire in node.outputs) and node.saved is not None


def _nothing_to_convert(nodes: list[Node], loaders: list[Loader]) -> KilnError:
    transformers = [loader for loader in loaders if loader.part is TRANSFORMER]
    relatives = [_RELATIVES[node.kind] for node in _of_kind(nodes, *_RELATIVES)]
    relatives += [loader.relative for loader in transformers if loader.relative]
    if relatives:
        return KilnError(
            f"This workflow is for {relatives[0]}, and H3 Kiln runs only MiniMax-H3-Image. There is nothing to convert."
        )
    if _of_kind(nodes, "H3KilnSampler"):
        return KilnError("There is nothing to convert. It is on H3 Kiln already.")
    return KilnError(
        "No sampler in this workflow gets MiniMax-H3-Image from Load Diffusion Model or from ComfyUI-GGUF's loader, "
        "so there is nothing to convert. If the file was renamed and is not on this machine, convert where it is."
    )

"""ComfyUI's CONDITIONING, to and from the pack's. It is a list of [embeddings, extras]."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F

from ...engine.conditioning import TEXT_TAG, Conditioning, EncodedReference, EncoderIdentity, Segment
from ...engine.sampling.schedule import GRID_STEPS, REFERENCE_TIME
from ...errors import KilnError
from .weighted_embeddings import WeightedEmbeddings

if TYPE_CHECKING:  # it imports diffusers, and ComfyUI imports this file as it starts
    from ...engine.vae.autoencoder import Posterior

Extras = Mapping[str, Any]  # any node may add to them
CoreConditioning = Sequence[Sequence[Any]]

PIXELS_PER_LATENT = 16  # along a side. A MODEL does not know its VAE, and ComfyUI asks it.
TAGS, REFERENCES, REFERENCE_LATENTS = "minimax_token_tags", "minimax_refs", "reference_latents"
SEGMENTS, WEIGHTS, POSTERIOR = "h3_kiln_segments", "h3_kiln_weights", "h3_kiln_posterior"  # ComfyUI passes them along
READ = (TAGS, REFERENCES, REFERENCE_LATENTS, SEGMENTS, WEIGHTS)  # all the extras that reach the transformer

# By extra: what it is, and the node that adds it. InpaintModelConditioning's extras are for models with a mask
# input; as with ComfyUI's own loader, its latent's noise mask does the work here.
_UNUSABLE = {
    "control": ("a ControlNet", "Apply ControlNet"),
    "gligen": ("GLIGEN boxes", "GLIGENTextBoxApply"),
    "minimax_keyframes": ("a video's keyframes", "the video model's conditioning node"),
}
_FOR_CORES_SAMPLERS = {"area": "an area", "mask": "a mask", "default": "a default prompt", "hooks": "hooks"}
_USE_KSAMPLER = "which only ComfyUI's samplers can apply. Use KSampler with H3 Kiln To Model."


def token_extras(segments: Sequence[Segment]) -> dict[str, Any]:
    """What is known of each token beside its embedding."""
    extras = {TAGS: torch.cat([segment.tags for segment in segments])}
    if any(segment.weights is not None for segment in segments):
        extras[WEIGHTS] = torch.cat([segment.token_weights for segment in segments])
    return extras


def to_core(conditioning: Conditioning, posteriors: Sequence["Posterior"], device: torch.device) -> list[list[Any]]:
    """With the tensors that other nodes work on put on that device."""
    segments = conditioning.segments
    extras: dict[str, Any] = {"pooled_output": None, **token_extras(segments)}
    if len(segments) > 1:
        extras[SEGMENTS] = [(len(segment.tags), segment.start, segment.stop) for segment in segments]
    if posteriors:
        extras[REFERENCES] = [_reference_entry(posterior, device) for posterior in posteriors]
    embeddings = torch.cat([segment.embeddings for segment in segments])[None].to(device, torch.float32)
    if WEIGHTS in extras:
        embeddings = WeightedEmbeddings.of(embeddings, extras[WEIGHTS])
    return [[embeddings, extras]]


def _reference_entry(posterior: "Posterior", device: torch.device) -> dict[str, Any]:
    width, height = posterior.size.divided(2).times(2)  # ComfyUI's model takes whole patches
    latent = posterior.moments if posterior.config is None else posterior.mean()
    latent = latent[:, :, None, :height, :width].to(device)
    return {"kind": "image", "latent_h": height, "latent_w": width, "latent": latent, POSTERIOR: (posterior, latent)}


def check_usable(extras: Extras) -> None:
    for name, (what, node) in _UNUSABLE.items():
        if extras.get(name) is not None:
            raise KilnError(f"The conditioning carries {what}, which this model cannot use. Remove {node}.")
    if extras.get("minimax_visual_cond_noise_aug") not in (None, REFERENCE_TIME):
        raise KilnError(
            f"The conditioning sets the references' noise level, which H3 Kiln keeps at the model's {REFERENCE_TIME}. "
            "Remove the node that sets minimax_visual_cond_noise_aug."
        )


def identity_of(segments: Sequence[Segment]) -> EncoderIdentity:
    return EncoderIdentity("of this CONDITIONING", "from core", segments[0].embeddings.shape[1])


def segments_of(embeddings: torch.Tensor, extras: Extras) -> list[Segment]:
    if embeddings.ndim != 3 or len(embeddings) != 1 or not embeddings.numel():
        raise KilnError(f"The conditioning has the shape {list(embeddings.shape)}. Give one prompt's, from this model.")
    rows = embeddings[0].to("cpu", torch.bfloat16)
    tags = _for_each_row(extras.get(TAGS), len(rows), TEXT_TAG).long()
    given_weights = embeddings.token_weights if isinstance(embeddings, WeightedEmbeddings) else extras.get(WEIGHTS)
    weights = _for_each_row(given_weights, len(rows), 1).float()
    segments = []
    first_row = 0
    for length, start, stop in [*extras.get(SEGMENTS, ()), (len(rows), 0, None)]:
        own = slice(first_row, first_row + length)
        first_row += length
        if len(rows[own]):
            own_weights = weights[own] if (weights[own] != 1).any() else None
            segments.append(Segment(rows[own], tags[own], start, stop, own_weights))
    return segments


def _for_each_row(values: torch.Tensor | None, rows: int, usual: int) -> torch.Tensor:
    """Concat appends another prompt's tokens, and keeps only the first one's extras."""
    known = torch.zeros(0) if values is None else values.flatten().cpu()
    return F.pad(known, (0, rows - len(known)), value=usual)


def references_of(extras: Extras, channels: int) -> list["Posterior"]:
    """The pictures of the model's own conditioning, and then those of Set Reference Latent."""
    posteriors = []
    for entry in extras.get(REFERENCES) or ():
        if entry.get("kind") != "image":
            raise KilnError("The conditioning has audio or video as a reference. This model takes only pictures.")
        posterior, its_latent = entry.get(POSTERIOR, (None, None))
        if posterior is None or not torch.equal(its_latent, entry["latent"].to(its_latent)):  # a node has changed it
            posterior = _as_reference(entry["latent"], channels, "The conditioning's reference")
        posteriors.append(posterior)
    for latent in extras.get(REFERENCE_LATENTS) or ():
        posteriors.append(_as_reference(latent, channels, "The latent of Set Reference Latent"))
    return posteriors


def _as_reference(latent: torch.Tensor, channels: int, name: str) -> "Posterior":
    from ...engine.vae.autoencoder import Posterior

    one_picture = latent.ndim in (4, 5) and latent.shape[:2] == (1, channels) and latent.shape[2:-2].numel() == 1
    if not one_picture or min(latent.shape[-2:]) < 2:
        raise KilnError(
            f"{name} is {list(latent.shape)}, which is not one picture from this model's VAE. Encode one picture with "
            "the H3 Kiln VAE, or give the pictures to H3 Kiln Encode."
        )
    return Posterior(latent.flatten(1, -3).cpu().float(), None)


def from_core(entries: CoreConditioning, channels: int, ratio: int) -> Conditioning:
    """For the Sampler, which runs the model once a step. So each step must have exactly one entry."""
    segments: list[Segment] = []
    covered: list[int] = []
    for embeddings, extras in entries:
        check_usable(extras)
        for name, what in _FOR_CORES_SAMPLERS.items():
            if extras.get(name) is not None:
                raise KilnError(f"The conditioning carries {what}, {_USE_KSAMPLER}")
        steps = range(_step_at(extras.get("start_percent", 0)), _step_at(extras.get("end_percent", 1)))
        covered += steps
        segments += [_within(segment, steps) for segment in segments_of(embeddings, extras)]
    if sorted(covered) != list(range(GRID_STEPS)):
        raise KilnError(f"The conditioning has no prompt, or several at once, for some of the steps, {_USE_KSAMPLER}")
    pictures = {_picture_ids(extras) for _, extras in entries}
    widths = {segment.embeddings.shape[1] for segment in segments}
    if len(pictures) > 1 or len(widths) > 1:
        raise KilnError(f"The conditioning joins prompts with different pictures or encoders, {_USE_KSAMPLER}")
    encoded = tuple(
        EncodedReference(posterior.moments, posterior.config is not None, posterior.size.times(ratio))
        for posterior in references_of(entries[0][1], channels)
    )
    return Conditioning(tuple(segments), (), identity_of(segments), encoded)


def _step_at(share: float) -> int:
    """The first step that begins at or after that share of the schedule."""
    return math.ceil(round(GRID_STEPS * share, 2))


def _within(segment: Segment, steps: range) -> Segment:
    stop = segment.stop
    if steps.stop < GRID_STEPS:
        stop = steps.stop if stop is None else min(stop, steps.stop)
    return replace(segment, start=max(segment.start, steps.start), stop=stop)


def _picture_ids(extras: Extras) -> tuple[int, ...]:
    latents = [entry.get("latent") for entry in extras.get(REFERENCES) or ()]
    return tuple(map(id, [*latents, *(extras.get(REFERENCE_LATENTS) or ())]))

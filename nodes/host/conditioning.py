"""Core's CONDITIONING, to and from the pack's. It is a list of [embeddings, extras]."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ...engine.conditioning import TEXT_TAG, Conditioning, EncodedReference, EncoderIdentity, Segment
from ...engine.sampling.schedule import GRID_STEPS
from ...errors import KilnError

TAGS, REFERENCES = "minimax_token_tags", "minimax_refs"
SEGMENTS, POSTERIOR = "h3_kiln_segments", "h3_kiln_posterior"  # the pack's own, which core passes along
UNSUPPORTED = ("control", "gligen", "hooks", "minimax_keyframes", "reference_latents", "concat_latent_image")
FOR_CORES_SAMPLERS = ("area", "mask", "default")


def to_core(conditioning: Conditioning, posteriors: Sequence[Any] = ()) -> list[list[Any]]:
    segments = conditioning.segments
    extras: dict[str, Any] = {"pooled_output": None, TAGS: torch.cat([segment.tags for segment in segments])}
    if len(segments) > 1:
        extras[SEGMENTS] = [(len(segment.tags), segment.start, segment.stop) for segment in segments]
    for posterior in posteriors:
        width, height = (side // 2 * 2 for side in posterior.size)
        entry = {"kind": "image", "latent_h": height, "latent_w": width, POSTERIOR: posterior}
        extras.setdefault(REFERENCES, []).append(entry | {"latent": posterior.mean()[:, :, None, :height, :width]})
    return [[torch.cat([segment.embeddings for segment in segments])[None].float(), extras]]


def _refuse(extras: Mapping[str, Any], names: Sequence[str], remedy: str) -> None:
    if name := next((name for name in names if extras.get(name) is not None), None):
        raise KilnError(f"The conditioning carries {'a ControlNet' if name == 'control' else name}, {remedy}")


def segments_of(embeddings: torch.Tensor, extras: Mapping[str, Any]) -> list[Segment]:
    _refuse(extras, UNSUPPORTED, "which this model cannot use. Remove the node that adds it.")
    if embeddings.ndim != 3 or len(embeddings) != 1 or not embeddings.numel():
        raise KilnError(f"The conditioning has the shape {list(embeddings.shape)}. Give one prompt's, from this model.")
    rows = embeddings[0].to("cpu", torch.bfloat16)
    # Concat appends another prompt's tokens, and keeps only the first one's extras.
    tags = extras.get(TAGS, torch.zeros(0)).flatten().cpu().long()
    tags, segments, at = F.pad(tags, (0, len(rows) - len(tags)), value=TEXT_TAG), [], 0
    for length, start, stop in [*extras.get(SEGMENTS, ()), (len(rows), 0, None)]:
        if at < len(rows):
            segments.append(Segment(rows[at : at + length], tags[at : at + length], start, stop))
        at += length
    return segments


def references_of(extras: Mapping[str, Any], channels: int) -> list[Any]:
    """As `Posterior`s."""
    from ...engine.vae.autoencoder import Posterior

    found = []
    for entry in extras.get(REFERENCES) or ():
        latent = entry.get("latent")
        if entry.get("kind") != "image" or latent.shape[:2] != (1, channels) or latent.shape[2:-2].numel() != 1:
            raise KilnError("The conditioning has a reference that is no picture from this model's VAE. Remove it.")
        found.append(entry.get(POSTERIOR) or Posterior(latent.flatten(1, -3).cpu().float(), None))
    return found


def from_core(entries: Sequence[Sequence[Any]], channels: int, ratio: int) -> Conditioning:
    """For the Sampler, which runs the model once a step. So each step must have exactly one entry."""
    remedy = "which only core's samplers can apply. Use KSampler with H3 Kiln To Model."
    segments, covered = list[Segment](), list[int]()
    for embeddings, extras in entries:
        _refuse(extras, FOR_CORES_SAMPLERS, remedy)
        first, last = (
            math.ceil(round(GRID_STEPS * extras.get(*end), 2)) for end in (("start_percent", 0), ("end_percent", 1))
        )
        covered += range(first, last)
        for each in segments_of(embeddings, extras):
            stop = each.stop if last == GRID_STEPS else min(last, each.stop or last)
            segments.append(Segment(each.embeddings, each.tags, max(first, each.start), stop))
    if sorted(covered) != list(range(GRID_STEPS)):
        raise KilnError(f"The conditioning has no prompt, or several at once, for some of the steps, {remedy}")
    given = [[id(each.get("latent")) for each in extras.get(REFERENCES) or ()] for _, extras in entries]
    if any(each != given[0] for each in given) or len({each.embeddings.shape[1] for each in segments}) > 1:
        raise KilnError(f"The conditioning joins prompts with different pictures or encoders, {remedy}")
    identity = EncoderIdentity("of this CONDITIONING", "from core", segments[0].embeddings.shape[1])
    encoded = tuple(
        EncodedReference(each.moments, each.config is not None, each.size.times(ratio))
        for each in references_of(entries[0][1], channels)
    )
    return Conditioning(tuple(segments), (), identity, encoded)

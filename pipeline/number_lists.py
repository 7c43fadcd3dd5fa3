"""The two settings that are lists of numbers. Flags, forms and tables give them as text."""

import itertools
import math
import re
from typing import Any

from ..engine.pictures.references import MAX_PICTURES, MAX_SHORT_EDGE, MIN_SIDE
from ..engine.sampling.schedule import SIGMA_TOLERANCE
from ..errors import KilnError

MAX_SIGMAS = 200


def read_sigmas(given: Any) -> tuple[float, ...] | None:
    """From text, a list, a tensor or any other iterable of numbers."""
    if given is None:
        return None
    if isinstance(given, str):
        given = _split(given, MAX_SIGMAS)
    try:
        # One more than the limit is enough to refuse it, and a generator may have no end.
        sigmas = tuple(map(float, itertools.islice(given, MAX_SIGMAS + 1)))
    except (TypeError, ValueError, OverflowError) as error:
        raise KilnError(f"sigmas is {given!r:.80}. Give a list of numbers.", "sigmas") from error
    if len(sigmas) > MAX_SIGMAS:
        raise KilnError(f"sigmas has more than {MAX_SIGMAS} values. Give 2 to {MAX_SIGMAS}.", "sigmas")
    if len(sigmas) < 2:
        raise KilnError(f"sigmas has {len(sigmas)} values. Give 2 to {MAX_SIGMAS}.", "sigmas")
    for number, (before, sigma) in enumerate(itertools.pairwise((math.inf, *sigmas)), 1):
        if not 0 <= sigma <= 1 + SIGMA_TOLERANCE or sigma > before - SIGMA_TOLERANCE:
            raise KilnError(
                f"Value {number} of sigmas is {sigma:g}. This model's sigmas lie from 1 to 0, and each must be "
                "lower than the one before.",
                "sigmas",
            )
    return sigmas


def read_reference_size(given: object) -> int | tuple[int, ...]:
    """From text, a number or a list of numbers."""
    items = given if isinstance(given, list | tuple) else _split(str(given), MAX_PICTURES)
    if not 1 <= len(items) <= MAX_PICTURES or not all(map(_is_short_edge, items)):
        raise KilnError(
            f"reference_size is {given!r:.80}. Give 0 or a whole number from {MIN_SIDE} to {MAX_SHORT_EDGE}, or "
            "one for each picture, as in 0,512,512.",
            "reference_size",
        )
    edges = tuple(int(float(item)) for item in items)
    return edges[0] if len(edges) == 1 else edges


def _split(text: str, limit: int) -> list[str]:
    """The items of a typed list, with or without brackets. Past `limit`, the rest stays one item."""
    items = re.split(r"\s*[,;\s]\s*", text.strip().strip("[]()").strip(), maxsplit=limit + 1)
    return items[:-1] if items[-1] == "" else items


def _is_short_edge(item: object) -> bool:
    # Spreadsheets write 512 as 512.0.
    if not (match := re.fullmatch(r"([0-9]{1,4})(?:\.0)?", str(item))):
        return False
    edge = int(match[1])
    return edge == 0 or MIN_SIDE <= edge <= MAX_SHORT_EDGE

"""Prompt weights: reading `(phrase:1.4)`, and finding each phrase's tokens."""

import bisect
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

from ...errors import KilnError

MAX_WEIGHT = 5  # a weight of 5 already makes a phrase 3,000 times as likely to be attended to
_BRACKET = re.compile(r"\\?[()]")
_NUMBER = r"[-+\u2212]?(?:[0-9]{1,20}(?:[.,][0-9]{0,20})?|\.[0-9]{1,20})(?:e[-+]?[0-9]{1,4})?"
# After a space only what looks like a weight is one, so that (age: 25) and (price: 3.50) stay text.
_SPACED_NUMBER = r" (?:[-+\u2212][0-4](?:\.[0-9]{1,20})?|[0-2]?\.[0-9]{1,20})"
# Between digits a colon is a time or a ratio, unless a sign follows it.
_WEIGHT = re.compile(rf"(?:(?<![0-9]):|:(?=[-+\u2212]))({_NUMBER}|{_SPACED_NUMBER})(?![0-9]|[.,:][0-9])")
_RATIO_OR_WEIGHT = re.compile(r"\([^()]{0,200}(?:[0-9]:[0-4]\.[0-9]{1,3}|[A-Za-z][0-9]{1,3}:[0-5])\)")
# As Chinese and Japanese keyboards and word processors write one, or a whole number after a space.
_NEARLY_A_WEIGHT = re.compile(
    r"\uff08[^()\uff08\uff09]{1,200}[:\uff1a] ?-?[0-5](?:[.\u3002][0-9]{1,3})?[)\uff09]"
    r"|\([^()]{1,200}?(?:\uff1a ?-?|: ?[\u2013\u2014]|: )[0-5](?:\.[0-9])?\)"
    r"|\([^()]{1,200}?[:\uff1a] ?-?[0-5](?:\.[0-9]{1,3})?\uff09"
)


@dataclass(frozen=True)
class Phrase:
    """A part of a prompt's plain text that has a weight."""

    text: str
    start: int
    weight: float

    @property
    def stop(self) -> int:
        return self.start + len(self.text)


@dataclass(frozen=True)
class WeightedText:
    text: str  # as the encoder reads it: without the weights, their brackets and the escapes
    phrases: tuple[Phrase, ...] = ()

    def token_weights(self, offsets: Sequence[tuple[int, int]]) -> list[float]:
        """For tokens with these character ranges. A token that touches a phrase has its weight."""
        stops = [phrase.stop for phrase in self.phrases]
        weights = []
        for start, stop in offsets:
            index = bisect.bisect_right(stops, start)
            touches = index < len(stops) and self.phrases[index].start < stop
            weights.append(self.phrases[index].weight if touches else 1.0)
        return weights


@dataclass(frozen=True)
class _Group:
    """Where a weighted phrase stands in the prompt as it was typed."""

    opening: int
    colon: int
    closing: int
    weight: float


def parse_weights(prompt: str) -> WeightedText:
    """Takes the weights out of a prompt. One that is nested, unclosed or absurd is refused."""
    parts: list[str] = []
    phrases: list[Phrase] = []
    length = position = 0
    for group in _groups(prompt):
        before = _unescaped(prompt[position : group.opening])
        inside = _unescaped(prompt[group.opening + 1 : group.colon]).rstrip()
        text = inside.lstrip()
        length += len(before) + len(inside)
        phrases.append(Phrase(text, length - len(text), group.weight))
        parts += [before, inside]
        position = group.closing + 1
    parts.append(_unescaped(prompt[position:]))
    return WeightedText("".join(parts), tuple(phrases))


def doubts(text: WeightedText) -> list[str]:
    """Warnings about what stayed text, and may have been meant as a weight."""
    warnings = []
    if match := _RATIO_OR_WEIGHT.search(text.text):
        warnings.append(f"The prompt's {match[0]:.80} is taken as a ratio. For a weight, put a space before the colon.")
    if match := _NEARLY_A_WEIGHT.search(text.text):
        warnings.append(f"The prompt's {match[0]:.80} is taken as text. For a weight, type it as (hat:2) or (hat:-1).")
    return warnings


def _groups(prompt: str) -> list[_Group]:
    """The weighted phrases, in order."""
    weights = {match.end(): match for match in _WEIGHT.finditer(prompt)}
    groups: list[_Group] = []
    openings: list[int] = []
    for bracket in _BRACKET.finditer(prompt):
        if bracket[0] == "(":
            openings.append(bracket.start())
        elif bracket[0] == ")":
            opening = openings.pop() if openings else None
            if weight := weights.get(_before_spaces(prompt, bracket.start())):
                groups.append(_group(prompt, opening, weight, bracket.start(), groups))
    if openings:
        _check_closed(prompt, openings, groups)
    return groups


def _before_spaces(prompt: str, position: int) -> int:
    while prompt[position - 1 : position] == " ":
        position -= 1
    return position


def _group(prompt: str, opening: int | None, weight: re.Match[str], closing: int, earlier: Sequence[_Group]) -> _Group:
    """One weighted phrase, checked."""
    if opening is None:
        _refuse(prompt, weight.start(), "has no opening bracket. Put one before its phrase")
    if earlier and earlier[-1].opening > opening:
        _refuse(prompt, earlier[-1].opening, "lies inside another. Write the two side by side")
    if not prompt[opening + 1 : weight.start()].strip():
        _refuse(prompt, opening, "has no phrase. Write it as (red hat:1.4)")
    if "," in weight[1]:
        _refuse(prompt, opening, "has a comma. Write it with a point, as in (red hat:1.4)")
    value = float(weight[1].replace("\u2212", "-"))
    if abs(value) > MAX_WEIGHT:
        _refuse(prompt, opening, f"is {value:g}. Use -{MAX_WEIGHT} to {MAX_WEIGHT}; -1 to 2 is usual")
    return _Group(opening, weight.start(), closing, value)


def _check_closed(prompt: str, openings: Sequence[int], groups: Sequence[_Group]) -> None:
    """A bracket that is never closed is text, as in a smiley, unless a weight follows it."""
    colons = {group.colon for group in groups}
    for weight in _WEIGHT.finditer(prompt, openings[0]):
        if weight.start() not in colons and not prompt.startswith("\\)", weight.end()):
            opening = openings[bisect.bisect(openings, weight.start()) - 1]
            _refuse(prompt, opening, "is not closed. Put a bracket after its number")


def _refuse(prompt: str, position: int, fault: str) -> NoReturn:
    raise KilnError(
        f"The weight at character {position + 1} of the prompt, {prompt[position : position + 40]!r}, {fault}. "
        "For brackets that are only text, write \\( and \\).",
        "prompt",
    )


def _unescaped(text: str) -> str:
    return text.replace("\\(", "(").replace("\\)", ")")

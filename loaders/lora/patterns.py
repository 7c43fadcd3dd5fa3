"""peft's `alpha_pattern` and `rank_pattern`: regular expressions from a file, so they are matched under a deadline."""

import re
import time
from collections.abc import Mapping, Sequence

MATCHING_SECONDS = 1.0  # of processor time, for all of one setting's patterns
MAX_LENGTH = 1000
_PLAIN_NAME = re.compile(r"[\w.]+")
# A counted repeat is unrolled when it is compiled, which no deadline covers.
_COUNT = re.compile(r"\{(\d+)")
MAX_UNROLLED = 1000


def values_by_module(setting: str, patterns: Mapping[str, float], modules: Sequence[str]) -> dict[str, float]:
    """For each module that has one, the value of the first pattern that matches a whole dotted tail of its name."""
    by_tail: dict[str, list[str]] = {}
    for module in modules:
        words = module.split(".")
        for start in range(len(words)):
            by_tail.setdefault(".".join(words[start:]), []).append(module)
    deadline = time.thread_time() + MATCHING_SECONDS
    values: dict[str, float] = {}
    for pattern, value in patterns.items():
        if _PLAIN_NAME.fullmatch(pattern):  # trainers list hundreds of these
            matched = by_tail.get(pattern, [])
        else:
            matched = _matching(setting, pattern, modules, deadline)
        for module in matched:
            values.setdefault(module, value)
    return values


def _matching(setting: str, pattern: str, modules: Sequence[str], deadline: float) -> list[str]:
    import regex

    too_slow = ValueError(f"{setting} {pattern!r:.40} takes too long to match")
    unrolled = 1
    for count in _COUNT.findall(pattern[:MAX_LENGTH]):
        unrolled *= max(int(count), 1)
    if len(pattern) > MAX_LENGTH or unrolled > MAX_UNROLLED or time.thread_time() > deadline:
        raise too_slow
    try:
        compiled = regex.compile(rf"(.*\.)?({pattern})")
        matched = []
        for module in modules:
            if compiled.fullmatch(module, timeout=MATCHING_SECONDS):
                matched.append(module)
            if time.thread_time() > deadline:
                raise too_slow
    except TimeoutError:
        raise too_slow from None
    except regex.error as error:
        raise ValueError(f"{setting} {pattern!r:.40} is no regular expression") from error
    return matched

"""Lets a Sampler refuse before Encode spends a minute loading.

A Sampler asks for its conditioning last, and leaves here how it will judge it. If that would fail, Encode hands on its
work undone, so that the error comes from the Sampler.
"""

from collections.abc import Callable, Mapping
from typing import Any

from comfy_execution.utils import get_executing_context

from ...engine.conditioning import Outline
from ...errors import KilnError
from ...pipeline.job import Job

_checks: dict[
    tuple[str, str], list[Callable[[Outline], Job | None]]
] = {}  # by prompt and by the node that they wait for


def expect(graph: Mapping[str, Any] | None, check: Callable[[Outline], Job | None]) -> None:
    """For the node that the running one takes its conditioning from."""
    context = get_executing_context()
    for key in [key for key in _checks if key[0] != context.prompt_id]:
        del _checks[key]
    if link := (graph or {}).get(context.node_id, {}).get("inputs", {}).get("conditioning"):
        _checks.setdefault((context.prompt_id, link[0]), []).append(check)


def check(outline: Outline) -> list[Job] | None:
    """The jobs that wait for this conditioning in this process, or None if one of them would be refused."""
    context = get_executing_context()
    try:
        return [*filter(None, [each(outline) for each in _checks.get((context.prompt_id, context.node_id), ())])]
    except KilnError:
        return None


def forget() -> None:
    """The checks hold their nodes' inputs."""
    _checks.clear()

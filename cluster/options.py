"""What a user may ask of a cluster. This needs no heavy library."""

import os
import re

from ..errors import KilnError

MODES = ("auto", "split", "spread")
MAX_WORKERS = 64
_ADDRESS = re.compile(r"auto|(?:[A-Za-z0-9][A-Za-z0-9.-]{0,252}|\[[0-9A-Fa-f:]{2,45}\]):([0-9]{1,5})")


def check(workers: object, address: object, mode: object) -> None:
    if workers is not None and (type(workers) is not int or not 1 <= workers <= MAX_WORKERS):
        raise KilnError(f"workers is {workers!r}. Use a whole number from 1 to {MAX_WORKERS}.")
    if address is not None:
        match = _ADDRESS.fullmatch(address) if isinstance(address, str) else None
        if not match or not 0 < int(match[1] or 1) < 65536:
            raise KilnError(
                f"The cluster's address is {address!r:.100}. Give the Ray head's HOST:PORT, such as "
                "192.168.100.10:6379, or auto for the Ray that runs on this machine."
            )
    if mode not in MODES:
        raise KilnError(f"The cluster's mode is {mode!r}. Choose one of {', '.join(MODES)}.")


def check_allowed(address: str | None) -> None:
    """A stranger may have written the workflow, and whoever runs a Ray can run code on all who join it."""
    allowed = [item.strip() for item in os.environ.get("H3_KILN_CLUSTER", "").split(",")]
    if address not in (None, "auto", *allowed):
        raise KilnError(
            f"The workflow names the cluster {address}, which H3_KILN_CLUSTER does not list. A cluster sees your "
            "prompts and can run code on this machine. If it is yours, start ComfyUI with that address in "
            "H3_KILN_CLUSTER, or set address to auto."
        )

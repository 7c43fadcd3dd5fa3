"""Asking the Hugging Face Hub: a failed request is tried again, and a refusal is explained."""

import contextlib
import errno
import sys
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from huggingface_hub import constants
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, OfflineModeIsEnabled

from ..errors import KilnError

RESUME = "Run the command again: it carries on where it stopped."
PAUSES = (1, 2, 4, 8, 16, 30, 30, 30)  # seconds before each further try of a request
T = TypeVar("T")


def patiently(request: Callable[[], T]) -> T:
    """Try until the pauses run out. huggingface_hub resumes a dropped connection, but gives up at the first 5xx."""
    for pause in PAUSES:
        try:
            return request()
        except Exception as error:  # its transports raise their own kinds
            if not _may_pass(error):
                raise
            cause = _status(error) or type(error).__name__
            print(f"The Hub failed ({cause}). Trying again in {pause} s.", file=sys.stderr)
            time.sleep(pause)
    return request()


def _may_pass(error: Exception) -> bool:
    if status := _status(error):
        return status >= 500 or status in (408, 429)
    is_local = getattr(error, "errno", None) is not None  # such as a full disk
    return not is_local and not isinstance(error, KilnError | OfflineModeIsEnabled)


def _status(error: BaseException | None) -> int | None:
    """The Hub's answer behind an error, if it gave one."""
    while error:
        if isinstance(error, HfHubHTTPError):
            return error.response.status_code
        error = error.__cause__
    return None


@contextlib.contextmanager
def explained(repository: str) -> Iterator[None]:
    """Turn any error into one that names its remedy."""
    try:
        yield
    except OfflineModeIsEnabled as error:
        raise KilnError("HF_HUB_OFFLINE is set, so nothing can be downloaded. Unset it for this command.") from error
    except KilnError:
        raise
    except Exception as error:
        raise KilnError(_explanation(error, repository)) from error


def _explanation(error: Exception, repository: str) -> str:
    status = _status(error)
    page = f"https://huggingface.co/{repository}"
    if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
        login = "run `hf auth login` or set HF_TOKEN" if status == 401 else "wait until the access is granted"
        return f"{repository} is gated. Accept its terms at {page} with your account, then {login}."
    if status:
        remedies = {
            401: "Your token is missing or no longer valid: run `hf auth login`, or set HF_TOKEN.",
            403: f"Your token may not read it, or it is closed to your region. See {page}, and run `hf auth login`.",
            404: "Check --revision.",
            451: "It is closed to your region.",
        }
        return f"The Hub answered {status} for {repository}. {remedies.get(status, RESUME)}"
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        return f"The disk is full. Make room. {RESUME}"
    return f"The download from {constants.ENDPOINT} stopped ({error!s:.300}). {RESUME}"

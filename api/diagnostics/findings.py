"""What `doctor` and `verify` report."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ...errors import KilnError

OK, NOTE, WARNING, PROBLEM = "ok", "note", "warning", "PROBLEM"


@dataclass(frozen=True)
class Finding:
    level: str
    text: str  # for a warning or a problem, with its remedy


Findings = Iterator[Finding]


def guarded(check: Findings) -> Findings:
    """The check's findings, and its failure as one more, so that the next check still runs."""
    try:
        yield from check
    except KilnError as error:
        yield Finding(PROBLEM, str(error))
    except Exception as error:  # a broken native library can raise anything
        yield Finding(PROBLEM, f"{type(error).__name__}: {error}. Reinstall the library that this names.")


def report(sections: Iterable[tuple[str, Iterable[Finding]]]) -> int:
    """Prints each finding as it comes. The exit status is 1 if there is a problem; warnings do not count."""
    counts = Counter[str]()
    for title, findings in sections:
        print(title, flush=True)
        for finding in findings:
            counts[finding.level] += 1
            print(f"  {finding.level:8}{textwrap.indent(finding.text, ' ' * 10).lstrip()}", flush=True)
    print(f"Problems: {counts[PROBLEM]}. Warnings: {counts[WARNING]}.")
    return int(counts[PROBLEM] > 0)

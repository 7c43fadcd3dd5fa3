"""One line of a list, whatever the format of its file."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Line:
    number: int  # in a JSON array the item's, and in a table the row's
    fields: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None  # why it cannot be used

    @classmethod
    def of(cls, number: int, value: object) -> "Line":
        """From a prompt, or from fields by name."""
        fields = {"prompt": value} if isinstance(value, str) else value
        if not isinstance(fields, dict):
            return cls(number, problem=f"It is {value!r:.60}, and not a prompt or an object with one.")
        prompt = fields.get("prompt")
        if isinstance(prompt, str) and "\0" in prompt:
            return cls(number, problem="It holds a NUL character, as damaged or joined files do. Retype the line.")
        return cls(number, fields)

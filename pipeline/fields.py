"""Settings as pydantic models whose errors name the field and the remedy."""

import functools
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from ..errors import KilnError

Schema = dict[str, Any]  # one field's JSON schema: type, default, minimum, maximum, enum and description


class Fields(BaseModel):
    """Numbers and flags may come as text, as forms send them, and choices in any letter case."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __init__(self, /, **given: Any) -> None:
        try:
            super().__init__(**given)
        except ValidationError as error:
            first = error.errors()[0]
            if isinstance(cause := first.get("ctx", {}).get("error"), KilnError):
                raise cause from None
            name = str(first["loc"][0])
            known = self.described()
            if name not in known:
                raise KilnError(f"There is no setting {name:.80}. Use any of {', '.join(known)}.", name) from None
            raise KilnError(f"{name} is {given[name]!r:.80}. {_remedy(known[name])}.", name) from None

    @classmethod
    @functools.cache
    def described(cls) -> dict[str, Schema]:
        """The fields that a widget, a flag or a table's cell can hold."""
        return cls.model_json_schema()["properties"]

    @field_validator("*", mode="before")
    @classmethod
    def _as_typed(cls, value: Any, info: ValidationInfo) -> Any:
        schema = cls.described().get(info.field_name or "", {})
        if isinstance(value, str) and ("enum" in schema or schema.get("type") == "boolean"):
            return value.strip().lower()
        inexact = isinstance(value, bool) or (isinstance(value, float) and abs(value) >= 2**53)
        if inexact and "minimum" in schema:
            raise ValueError("not an exact number")
        return value

    def replace(self, **changes: Any) -> Self:
        """A copy with those changes, checked again. What was not given stays so."""
        given = {name: getattr(self, name) for name in self.model_fields_set}
        return type(self)(**given | changes)


def _remedy(schema: Schema) -> str:
    if "enum" in schema:
        return f"Choose one of {', '.join(schema['enum'])}"
    if "minimum" in schema:
        kind = "whole number" if schema["type"] == "integer" else "number"
        return f"Use a {kind} from {schema['minimum']} to {schema['maximum']}"
    return "Use true or false"

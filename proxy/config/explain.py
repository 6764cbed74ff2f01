"""Validation errors in words for the person who wrote the input. No value is ever quoted."""

import difflib
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

_LONGEST_KEY = 255
_HINTS = {
    "missing": "this key is required",
    "string_type": "expected text in quotes",
    "model_type": "expected a table of keys",
    "dict_type": "expected a table of keys",
    "list_type": "expected a list",
}


def explain(
    error: ValidationError, model: type[BaseModel], most: int | None = None
) -> list[tuple[str, str]]:
    """Each faulty key, as a dotted path, with what is wrong there."""
    faults = []
    for fault in error.errors(include_url=False)[:most]:
        place = [_cut(part) for part in fault["loc"] if part != "[key]"]
        if fault["type"] == "extra_forbidden":
            text = "unknown key; " + suggest(str(place[-1]), _keys_at(model, place[:-1]))
        else:
            text = _HINTS.get(fault["type"], fault["msg"].removeprefix("Value error, "))
        faults.append((key_path(*place), text))
    return faults


def _cut(part: str | int) -> str | int:
    return part if isinstance(part, int) else part[:_LONGEST_KEY]


def suggest(wrong: str, known: Iterable[str]) -> str:
    choices = list(known)
    if close := difflib.get_close_matches(wrong.lower(), choices, n=1):
        return f"did you mean {close[0]}?"
    return f"expected one of {', '.join(choices)}" if choices else "there are none"


def key_path(*parts: str | int) -> str:
    def spell(part: str | int) -> str:
        if isinstance(part, int):
            return f"[{part}]"
        return "." + (part if re.fullmatch(r"[\w-]+", part) else json.dumps(part))

    return "".join(map(spell, parts)).removeprefix(".")


def _keys_at(model: type[BaseModel], place: Sequence[str | int]) -> list[str]:
    parts = iter(place)
    for part in parts:
        fields = {field.alias or name: field for name, field in model.model_fields.items()}
        kind: Any = fields[str(part)].annotation
        while not (isinstance(kind, type) and issubclass(kind, BaseModel)):
            if getattr(kind, "__origin__", None) in (list, dict):
                next(parts)  # the index or name within the collection
            kind = [each for each in get_args(kind) if each is not type(None)][-1]
        model = kind
    return [field.alias or name for name, field in model.model_fields.items()]

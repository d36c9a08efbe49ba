"""From text on the command line to the JSON value that a schema wants."""

from collections.abc import Iterator
from typing import Any

import msgspec

_TYPES: dict[type, set[str]] = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    str: set(),  # Quotes that got past the shell are part of the text.
}


def read_value(text: str, schema: Any, root: dict[str, Any]) -> Any:
    """The text as JSON if the schema takes that, and otherwise as it is."""
    try:
        value = msgspec.json.decode(text)
    except msgspec.DecodeError:
        return text
    allowed = set(_types(schema, root, frozenset()))
    return value if "any" in allowed or allowed & _TYPES[type(value)] else text


def _types(schema: Any, root: dict[str, Any], seen: frozenset[str]) -> Iterator[str]:
    match schema:
        case {"type": str(name)}:
            yield name
        case {"type": list(names)}:
            yield from names
        case {"enum": values}:
            yield from (name for value in values for name in _TYPES[type(value)])
        case {"const": value}:
            yield from _TYPES[type(value)]
        case {"anyOf": members} | {"oneOf": members} | {"allOf": members}:
            yield from (name for member in members for name in _types(member, root, seen))
        case {"$ref": reference}:
            if reference not in seen:
                target = root.get("$defs", {}).get(reference.rpartition("/")[2])
                yield from _types(target, root, seen | {reference})
        case _:
            yield "any"

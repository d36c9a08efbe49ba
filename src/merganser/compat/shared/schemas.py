"""JSON Schemas as the peers publish and enforce them."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from merganser.compat.shared.wire import Json

_DEFINITION = "#/$defs/"
# Copies of copies grow exponentially.
_MOST_COPIES = 1_000
_MAPS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SINGLES = (
    "items",
    "additionalProperties",
    "propertyNames",
    "contains",
    "not",
    "if",
    "then",
    "else",
)


class Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def with_parts(schema: Json, change: Callable[[Json], Json]) -> Json:
    """A copy in which each schema directly inside has been changed. Data is left alone."""

    def part(found: Any) -> Any:
        return change(found) if isinstance(found, dict) else found

    copy = dict(schema)
    for key, value in schema.items():
        if key in _MAPS and isinstance(value, dict):
            copy[key] = {name: part(inner) for name, inner in value.items()}
        elif key in _LISTS and isinstance(value, list):
            copy[key] = [part(inner) for inner in value]
        elif key in _SINGLES:
            copy[key] = part(value)
    return copy


def with_root_inlined(schema: Json) -> Json:
    """A recursive model's schema is a bare `$ref`, where the protocol wants `"type": "object"`."""
    if not schema.get("$ref", "").startswith(_DEFINITION):
        return schema
    rest = {key: value for key, value in schema.items() if key != "$ref"}
    return {**schema["$defs"][schema["$ref"].removeprefix(_DEFINITION)], **rest}


def _references(schema: Json) -> Iterator[str]:
    if isinstance(reference := schema.get("$ref"), str):
        yield reference.removeprefix(_DEFINITION)
    inner: list[Json] = []
    with_parts({k: v for k, v in schema.items() if k != "$defs"}, lambda s: inner.append(s) or s)  # type: ignore[func-returns-value]
    for part in inner:
        yield from _references(part)


def without_unused_definitions(schema: Json) -> Json:
    definitions, used, waiting = schema.get("$defs", {}), set(), list(_references(schema))
    while waiting:
        if (name := waiting.pop()) in definitions and name not in used:
            used.add(name)
            waiting += _references(definitions[name])
    kept = {name: found for name, found in definitions.items() if name in used}
    return {k: kept if k == "$defs" else v for k, v in schema.items() if k != "$defs" or kept}


def with_references_inlined(schema: Json) -> Json:
    """For clients that follow no `$ref`. A recursive or a vast schema has to keep them."""
    definitions, copies = schema.get("$defs", {}), itertools.count()

    def inlined(part: Json, inside: tuple[str, ...]) -> Json:
        name = str(part.get("$ref", "")).removeprefix(_DEFINITION)
        part = with_parts(part, lambda inner: inlined(inner, inside))
        if isinstance(part.get("discriminator"), dict):
            del part["discriminator"]  # Its mapping points into the definitions.
        if name not in definitions:
            return part
        if name in inside or next(copies) > _MOST_COPIES:
            raise RecursionError
        del part["$ref"]
        return inlined(definitions[name], (*inside, name)) | part

    if not definitions:
        return schema
    try:
        return inlined({key: value for key, value in schema.items() if key != "$defs"}, ())
    except RecursionError:
        return with_root_inlined(schema)


class Check:
    """Says why a value does not fit, in the words of the jsonschema package, as `mcp` 1.x does."""

    def __init__(self, schema: Json) -> None:
        import jsonschema_rs

        self.schema = schema
        self._validator = jsonschema_rs.validator_for(schema, validate_formats=False, offline=True)

    def problem(self, value: Any) -> str | None:
        if self._validator.is_valid(value):
            return None
        import jsonschema

        try:
            jsonschema.validate(value, self.schema)
        except jsonschema.ValidationError as error:
            return str(error.message)
        return None

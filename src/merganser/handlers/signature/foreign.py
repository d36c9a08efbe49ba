"""Types that pydantic validates. It is imported here only when the user's types come from it."""

import functools
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from merganser.handlers.signature.scalars import naive_pattern
from merganser.handlers.signature.schemas import REF_PREFIX, Definitions, Schema, map_children
from merganser.handlers.signature.shape import (
    MOST_PROBLEMS,
    Misfit,
    Problem,
    Reading,
    Shape,
    cut,
    show,
    unquote,
)

_EXPECTED = {
    "object": "an object",
    "array": "an array",
    "string": "a string",
    "integer": "an integer",
    "number": "a number",
    "boolean": "true or false",
}
_DATES = ("date", "date-time")
_NUMERAL = re.compile(r"\s*[-+]?[0-9.]+([eE][-+]?[0-9]+)?\s*")
# Each round uncovers one more level of JSON inside strings.
_MENDING_ROUNDS = 4


@functools.cache
def _schema_writer() -> Any:
    from pydantic.json_schema import GenerateJsonSchema

    class Writer(GenerateJsonSchema):
        ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

        def field_title_should_be_set(self, schema: Any) -> bool:
            return False

        def generate_inner(self, schema: Any) -> Schema:
            written = super().generate_inner(schema)
            offset = schema.get("tz_constraint")
            unkept = offset != "aware" if self.mode == "serialization" else offset == "naive"
            if unkept and schema.get("type") in ("datetime", "time", "timedelta"):
                written.pop("format", None)
                if offset == "naive":
                    written["pattern"] = naive_pattern(with_date=schema["type"] == "datetime")
            return written

    return Writer


class Foreign(Shape):
    def __init__(self, annotation: Any, output: bool) -> None:
        import pydantic

        self._error = pydantic.ValidationError
        try:
            self._adapter = pydantic.TypeAdapter(annotation)
            self._schema = self._adapter.json_schema(
                mode="serialization" if output else "validation", schema_generator=_schema_writer()
            )
        except Exception as error:
            raise TypeError(f"pydantic cannot describe it: {error}") from error
        self._named: dict[str, Schema] = self._schema.pop("$defs", {})
        self.expected = _EXPECTED.get(str(self._follow(self._schema).get("type")), "a value")
        self._has_dates = False
        self._optional: set[str] = set()
        for schema in (self._schema, *self._named.values()):
            self._survey(schema)

    def _survey(self, schema: Schema) -> Schema:
        self._has_dates |= schema.get("format") in _DATES
        self._optional |= schema.get("properties", {}).keys() - schema.get("required", ())
        return map_children(schema, self._survey)

    def schema(self, definitions: Definitions) -> Schema:
        def adopt(schema: Schema) -> Schema:
            schema = map_children(schema, adopt)
            if "properties" in schema:
                schema.pop("title", None)
            name = schema.get("$ref", "").removeprefix(REF_PREFIX)
            if name not in self._named:
                return schema
            return schema | definitions.refer((self, name), name, lambda: named(name))

        def named(name: str) -> Schema:
            return {k: v for k, v in adopt(self._named[name]).items() if (k, v) != ("title", name)}

        return adopt(self._schema)

    def choices(self) -> tuple[str, ...]:
        values = self._follow(self._schema).get("enum", ())
        return tuple(value if isinstance(value, str) else show(value) for value in values)

    def read(self, value: Any, reading: Reading) -> Any:
        given = value
        for round_number in range(_MENDING_ROUNDS + 1):
            if self._has_dates and (problems := list(self._timestamps(value, self._schema, ()))):
                raise Misfit(problems)
            # As JSON, or a strict model would refuse the only form that a date can arrive in.
            json = msgspec.json.encode(value)
            try:
                return self._adapter.validate_json(json)
            except self._error as error:
                errors = error.errors(include_url=False, include_context=False)
            copy = [msgspec.json.decode(json)]
            if not reading.lenient or round_number == _MENDING_ROUNDS:
                break
            if not sum(_mend(copy, found, self._optional, reading.text) for found in errors):
                break
            value = copy[0]
        raise Misfit(
            (Problem(found["loc"], cut(found["msg"], 500)) for found in errors[:MOST_PROBLEMS]),
            wrong_kind=given is None or (not errors[0]["loc"] and "_type" in errors[0]["type"]),
        )

    def _follow(self, schema: Schema) -> Schema:
        return self._named.get(schema.get("$ref", "").removeprefix(REF_PREFIX), schema)

    def _members(self, schema: Any) -> Iterator[Schema]:
        if isinstance(schema, dict):
            schema = self._follow(schema)
            members = schema.get("anyOf") or schema.get("oneOf")
            for member in members or ():
                yield from self._members(member)
            if not members and schema.get("type") != "null":
                yield schema

    def _timestamps(
        self, value: Any, schema: Schema, path: tuple[str | int, ...]
    ) -> Iterator[Problem]:
        """Numbers where only a date may be. pydantic would read "20260101" as a day in 1970."""
        members = list(self._members(schema))
        if isinstance(value, dict):
            for key, item in value.items():
                inner = [
                    m.get("properties", {}).get(key, m.get("additionalProperties")) for m in members
                ]
                if any(inner):
                    yield from self._timestamps(item, {"anyOf": inner}, (*path, key))
        elif isinstance(value, list):
            for at, item in enumerate(value):
                inner = [(*m.get("prefixItems", ())[at:], m.get("items"))[0] for m in members]
                if any(inner):
                    yield from self._timestamps(item, {"anyOf": inner}, (*path, at))
        elif _NUMERAL.fullmatch(str(value)):
            formats = [member.get("format") for member in members]
            if formats and all(found in _DATES for found in formats):
                yield Problem(path, f"expected an ISO 8601 {formats[0]}, got {show(value)}")


def _mend(root: list[Any], error: Any, optional: set[str], text: bool) -> bool:
    """Be lenient at the place of one of pydantic's errors. True if that changed anything."""
    holder: Any = root
    key: Any = 0
    for step in error["loc"]:
        inner = holder[key]
        # Other steps name the member of a union.
        if (isinstance(inner, dict) and step in inner) or (
            isinstance(inner, list) and isinstance(step, int) and step < len(inner)
        ):
            holder, key = inner, step
    value = holder[key]
    if error["type"] == "missing" or value != error["input"]:
        return False
    if value is None and key in optional:
        del holder[key]
    elif error["type"] == "int_type" and isinstance(value, float) and value.is_integer():
        holder[key] = int(value)
    elif error["type"].endswith("_type") and (parsed := unquote(value)) is not value:
        # A type that refuses "3" is strict on purpose, but text has no other way to say 3.
        if not (text or isinstance(parsed, list | dict)):
            return False
        holder[key] = parsed
    else:
        return False
    return True

"""The shape of a union, including those that msgspec refuses."""

from collections.abc import Sequence
from typing import Any

from merganser.handlers.signature.records import Record
from merganser.handlers.signature.scalars import Choice, Scalar
from merganser.handlers.signature.schemas import Definitions, Schema, any_of
from merganser.handlers.signature.shape import Misfit, Problem, Reading, Shape, show, unquote


class Union(Shape):
    def __init__(self, members: Sequence[Shape]) -> None:
        self.members = members
        self.expected = " or ".join(dict.fromkeys(member.expected for member in members))
        self._records = [member for member in members if isinstance(member, Record)]

    def schema(self, definitions: Definitions) -> Schema:
        return any_of(member.schema(definitions) for member in self.members)

    def choices(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(c for member in self.members for c in member.choices()))

    def read(self, value: Any, reading: Reading) -> Any:
        if not isinstance(value, list | dict):
            return self._choose(value, reading)
        key = (id(self), id(value), reading.lenient)
        if key not in reading.seen:
            # The value is kept so that its id is not used again.
            try:
                reading.seen[key] = value, self._choose(value, reading)
            except Misfit as misfit:
                reading.seen[key] = value, misfit
        outcome = reading.seen[key][1]
        if isinstance(outcome, Misfit):
            raise Misfit(outcome.problems, outcome.wrong_kind)
        return outcome

    def _choose(self, value: Any, reading: Reading) -> Any:
        members = self._likeliest_first(value, reading)
        # A member that fits as it is beats one that needs coercion: "3" stays text in `int | str`.
        strict = Reading(False, reading.text, reading.seen)
        misfits: list[Misfit] = []
        for attempt in (strict, reading) if reading.lenient else (strict,):
            misfits.clear()
            for member in members:
                try:
                    return member.read(value, attempt)
                except Misfit as misfit:
                    misfits.append(misfit)
        near = [misfit for misfit in misfits if not misfit.wrong_kind]
        raise near[0] if near else self.refuse(value)

    def _likeliest_first(self, value: Any, reading: Reading) -> Sequence[Shape]:
        if type(value) is int:
            return sorted(self.members, key=lambda m: isinstance(m, Scalar) and m.kind is float)
        if len(self._records) < 2:
            return self.members
        given = unquote(value) if reading.lenient else value
        if not isinstance(given, dict):
            return self.members
        wrong = {record: _wrong_tag(record, given) for record in self._records}
        # Classes drop unknown keys, so the first that fits may lose what another would keep.
        records = sorted(
            (record for record in self._records if wrong[record] is None),
            key=lambda record: len(given.keys() - record.fields.keys),
        )
        others = [member for member in self.members if not isinstance(member, Record)]
        if records or any(member.expected != "null" for member in others):
            return [*records, *others]
        tags = [tag for tag in wrong.values() if tag is not None]
        key = tags[0][0]
        allowed = Choice(value for found, choice in tags if found == key for value in choice.values)
        raise Misfit([Problem((key,), f"expected {allowed.expected}, got {show(given[key])}")])


def _wrong_tag(record: Record, given: dict[str, Any]) -> tuple[str, Choice] | None:
    for field in record.fields.fields:
        shape = field.shape
        if isinstance(shape, Choice) and len(shape.values) == 1:
            tag = given.get(field.key, shape.values[0])
            if tag not in shape:
                return field.key, shape
    return None

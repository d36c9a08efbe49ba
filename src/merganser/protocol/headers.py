from collections.abc import Iterable, Iterator, Mapping


def _text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


class Headers(Mapping[str, str]):
    """A request's headers, by name in any case. Repeated ones are joined with commas."""

    def __init__(self, pairs: Iterable[tuple[object, object]]) -> None:
        values: dict[str, list[str]] = {}
        for name, value in pairs:
            values.setdefault(_text(name).lower(), []).append(_text(value).strip(" \t"))
        self._values = {name: ", ".join(parts) for name, parts in values.items()}

    def __getitem__(self, name: str) -> str:
        return self._values[name.lower()]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

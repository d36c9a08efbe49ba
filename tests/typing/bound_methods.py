"""A view's prompts and resources, called as methods."""

from typing import assert_type

from tests.typing.usage import View


async def check(view: View) -> None:
    assert_type(view.greet(name="a"), str)
    assert_type(view.notes(), str)
    assert_type(await view.note(1), bytes)
    view.greet(1)  # type: ignore[arg-type]

from collections.abc import Callable
from typing import Any, Unpack

import msgspec

from merganser.handlers.completions import Completions
from merganser.handlers.content import to_messages, to_plain
from merganser.handlers.handler import Handler, ListingOptions, Style, name_of
from merganser.protocol.revisions import Revision
from merganser.schema import GetPromptResult, PromptArgument, PromptInfo


class Prompt:
    def __init__(
        self,
        function: Callable[..., Any],
        name: str | None,
        style: Style,
        **options: Unpack[ListingOptions],
    ) -> None:
        self.key = name or name_of(function)
        self.handler = Handler(function, style, options, text_arguments=True)
        self.completions = Completions(self.handler)
        arguments = [
            PromptArgument(found.name, description=found.description, required=found.required)
            for found in self.handler.signature.parameters
        ]
        self._info = PromptInfo(self.key, arguments=arguments, **self.handler.listed)

    def listing(self, revision: Revision) -> PromptInfo:
        return self._info

    def present(self, value: object, revision: Revision) -> dict[str, Any]:
        result: dict[str, Any] = {}
        if isinstance(value, GetPromptResult):
            result, value = to_plain(msgspec.structs.replace(value, messages=[])), value.messages
        return result | {"messages": to_messages(value, revision)}

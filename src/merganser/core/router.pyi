from collections.abc import Awaitable, Callable
from typing import Any, final

from merganser.core.call import Call
from merganser.core.codec import Reply
from merganser.core.request import Request
from merganser.limits import Limits
from merganser.protocol.revisions import Revision

@final
class Route:
    handler: Callable[[Any], Awaitable[bytes]]
    name_field: str | None
    page: Callable[[Revision, object], bytes] | None
    tools: dict[str, Any] | None
    def __init__(
        self,
        handler: Callable[[Any], Awaitable[bytes]],
        *,
        name_field: str | None = None,
        page: Callable[[Revision, object], bytes] | None = None,
        tools: dict[str, Any] | None = None,
    ) -> None: ...

@final
class Router:
    def __init__(
        self,
        stateless_routes: dict[str, Route],
        session_routes: dict[str, Route],
        stateless_tail: bytes,
        limits: Limits,
    ) -> None: ...
    def route(self, body: bytes, request: Request) -> Reply | Call | list[bytes]: ...

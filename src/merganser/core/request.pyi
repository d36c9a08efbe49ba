from collections.abc import Iterable, Mapping
from typing import Any, Self, TypeVar, final, overload

_Default = TypeVar("_Default")

@final
class Request:
    method: str
    pairs: Iterable[tuple[Any, Any]] | None
    host: str | None
    origin: str | None
    accept: str | None
    authorization: str | None
    version: str | None
    mcp_method: str | None
    mcp_name: str | None
    session_id: str | None
    last_event_id: str | None
    content_length: int
    over_http: bool
    can_open_session: bool
    can_listen: bool
    # The floors above own these.
    auth: Any
    session: Any
    view: Any
    extensions: Any
    client: Any
    def __new__(
        cls, pairs: Iterable[tuple[Any, Any]] | None = None, method: str = "POST"
    ) -> Self: ...
    @property
    def headers(self) -> Mapping[str, str]: ...
    @overload
    def get_header(self, name: str) -> str | None: ...
    @overload
    def get_header(self, name: str, default: _Default) -> str | _Default: ...

def lone_request(headers: Mapping[str, str] | None) -> Request: ...

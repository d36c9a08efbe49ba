from collections.abc import Callable
from typing import Any

from typing_extensions import disjoint_base

from merganser.protocol.mirrors import Mirror
from merganser.protocol.revisions import Revision

@disjoint_base
class CompiledTool:
    function: Callable[..., Any]
    decode: Callable[[Any], Any]
    recover: Callable[[Any], dict[str, Any]]
    mirrors: tuple[Mirror, ...]
    scopes: frozenset[str]
    plain: bool
    is_async: bool
    threaded: bool
    is_method: bool
    needs_run: bool
    context_parameter: str | None
    exact: type | None
    check: Callable[[bytes], object] | None
    trim: Callable[[bytes], bytes] | None
    explain: Callable[[Any, Any], str]
    has_schema: bool
    wraps: bool
    content_types: tuple[type, ...]
    def read_arguments(self, raw: Any) -> dict[str, Any]: ...
    def render(self, value: object, revision: Revision, tail: bytes) -> bytes | None: ...
    def checked_json(self, value: object) -> bytes: ...

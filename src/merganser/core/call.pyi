from collections.abc import Coroutine
from typing import Any, final

from merganser.core.codec import Reply
from merganser.core.request import Request
from merganser.core.router import Route
from merganser.errors import MCPError
from merganser.protocol.envelope import Params
from merganser.protocol.revisions import Revision

@final
class Call:
    request: Request
    body: bytes
    id: Any
    id_json: bytes | None
    tail: bytes
    method: str | None
    name: str | None
    fields: Params
    revision: Revision
    route: Route | None
    tool: Any
    stateless: bool
    plain: bool
    started: bool
    coroutine: Coroutine[Any, Any, Any] | None
    awaited: Any
    returned: Any
    raised: BaseException | None
    def start_on_loop(self) -> Reply | None: ...
    def start_in_run(self, context: object) -> Reply | None: ...
    def start_on_thread(self) -> Reply | None: ...
    def succeed(self, result: bytes) -> Reply: ...
    def fail(self, error: MCPError) -> Reply: ...

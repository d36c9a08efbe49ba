"""The extension points: middleware, hooks and capabilities."""

import copy
import inspect
from collections.abc import Awaitable, Callable
from typing import Any, ClassVar, Literal, TypeAlias, TypeVar, get_args

from merganser.errors import METHOD_NOT_FOUND, MCPError
from merganser.handlers.context import Context, Invocation
from merganser.protocol.envelope import parse, quoted

T = TypeVar("T")

HookName: TypeAlias = Literal[
    "before_dispatch",
    "after_dispatch",
    "before_sse_send",
    "after_sse_send",
    "on_session_create",
    "on_session_delete",
]
SSE_HOOKS = ("before_sse_send", "after_sse_send")
Result: TypeAlias = dict[str, Any]
Next: TypeAlias = Callable[["Call"], Awaitable[Result]]
Middleware: TypeAlias = Callable[["Call", Next], Awaitable[Result]]

_BUILT_IN_NAMESPACES = frozenset(
    [
        "completion",
        "elicitation",
        "initialize",
        "logging",
        "notifications",
        "ping",
        "prompts",
        "resources",
        "roots",
        "sampling",
        "server",
        "subscriptions",
        "tools",
    ]
)


async def settled(value: Awaitable[T] | T) -> T:
    """What a user's `def` or `async def` gave."""
    return await value if inspect.isawaitable(value) else value


class Call:
    """A request, as middleware sees it."""

    __slots__ = ("_run", "ctx", "id", "method", "name")

    def __init__(self, run: Invocation) -> None:
        self._run = run
        self.id: str | int = run.call.id
        self.method: str = run.call.method or ""
        self.name: str | None = run.call.name
        self.ctx = Context(run)

    @property
    def params(self) -> dict[str, Any]:
        """Decoded on first use. Changes to `params["arguments"]` reach the handler."""
        return self._run.params


class Capability:
    """The methods under one namespace. Fill `handlers` in `setup`."""

    extension: ClassVar[str | None] = None
    """If set, the capability is advertised under this id among the protocol's extensions."""

    def __init__(self, view: Any = None) -> None:
        self.view = view
        self.namespace: str | None = None
        self.handlers: dict[str, Callable[..., Any]] = {}
        self.setup()

    def setup(self) -> None:
        """A handler takes `params`, and may take a Context named `ctx`."""

    def cleanup(self) -> None:
        """Called when the capability is unregistered."""

    def describe(self) -> dict[str, Any]:
        """The settings to advertise."""
        return {}

    async def before_request(self, action: str, params: dict[str, Any]) -> Any:
        """Anything but None is the result, and the handler does not run."""

    async def after_request(self, action: str, result: Any) -> Any:
        return result

    async def _answer(self, action: str, params: dict[str, Any], ctx: Context) -> Any:
        handler = self.handlers.get(action)
        if handler is None:
            method = quoted(f"{self.namespace}/{action}")
            raise MCPError(METHOD_NOT_FOUND, f"Method not found: {method}")
        if (early := await self.before_request(action, params)) is not None:
            return early
        extra = {"ctx": ctx} if "ctx" in inspect.signature(handler).parameters else {}
        return await self.after_request(action, await settled(handler(params, **extra)))


class Extensions:
    """Those of a server, or a copy of them to which one view instance adds its own."""

    def __init__(self, innermost: Next) -> None:
        self.hooks: dict[str, tuple[Callable[..., Any], ...]] = {}
        self.capabilities: dict[str, Capability] = {}
        self.aliases: dict[str, str] = {}
        self.chain = self._innermost = innermost
        self.intercepts = False
        self._middleware: tuple[Middleware, ...] = ()

    def copy(self) -> "Extensions":
        other = copy.copy(self)
        other.hooks = dict(self.hooks)
        other.capabilities = dict(self.capabilities)
        other.aliases = dict(self.aliases)
        return other

    def add_middleware(self, middleware: Middleware) -> None:
        self._middleware += (middleware,)
        self._fold()

    def add_hook(self, name: HookName, callback: Callable[..., Any]) -> None:
        if name not in get_args(HookName):
            raise ValueError(f"No hook is named {name!r}; there are {get_args(HookName)}")
        self.hooks[name] = (*self.hooks.get(name, ()), callback)
        self._fold()

    def remove_hook(self, name: HookName, callback: Callable[..., Any]) -> None:
        self.hooks[name] = tuple(hook for hook in self.hooks.get(name, ()) if hook != callback)
        self._fold()

    def add_capability(self, name: str, capability: Capability, alias: str | None) -> None:
        if not name or "/" in name:
            raise ValueError(f"{name!r} is not a namespace: give the part before the slash")
        for taken in filter(None, (name, alias)):
            if taken in _BUILT_IN_NAMESPACES or self.find_capability(taken):
                raise ValueError(f"The name {taken!r} already belongs to a capability")
        capability.namespace = name
        self.capabilities[name] = capability
        if alias:
            self.aliases[alias] = name

    def remove_capability(self, name: str) -> Capability:
        if name in _BUILT_IN_NAMESPACES:
            raise ValueError(f"{name!r} is built in: change its methods with middleware")
        capability = self.capabilities.pop(name)
        self.aliases = {alias: owner for alias, owner in self.aliases.items() if owner != name}
        capability.cleanup()
        return capability

    def find_capability(self, name: str) -> Capability | None:
        return self.capabilities.get(self.aliases.get(name, name))

    async def run_hooks(self, name: HookName, *leading: Any, value: Any) -> Any:
        """Pass `value` through the hooks. One that returns None leaves it as it is."""
        for hook in self.hooks.get(name, ()):
            changed = await settled(hook(*leading, value))
            value = value if changed is None else changed
        return value

    async def notify_hooks(self, name: HookName, value: Any) -> None:
        for hook in self.hooks.get(name, ()):
            await settled(hook(value))

    async def before_dispatch(self, call: Call) -> tuple[bool, Any]:
        for hook in self.hooks.get("before_dispatch", ()):
            body = parse(call._run.call.body) | {"params": call.params}
            verdict = await settled(hook(body, call.id, call.method, call.params))
            handled, response = verdict or (False, None)
            if handled:
                return True, response
        return False, None

    def _fold(self) -> None:
        layers = self._middleware
        if self.hooks.get("before_dispatch") or self.hooks.get("after_dispatch"):
            layers += (self._dispatch_hooks,)
        self.intercepts = bool(layers) or any(map(self.hooks.get, SSE_HOOKS))
        self.chain = self._innermost
        for layer in reversed(layers):
            self.chain = _link(layer, self.chain)

    @staticmethod
    async def _dispatch_hooks(call: Call, next: Next) -> Result:
        extensions: Extensions = call._run.call.request.extensions
        handled, response = await extensions.before_dispatch(call)
        result = _as_result(response) if handled else await next(call)
        result = await extensions.run_hooks("after_dispatch", call.id, call.method, value=result)
        return _as_result(result)


def _link(layer: Middleware, rest: Next) -> Next:
    return lambda call: layer(call, rest)


def _as_result(response: Any) -> Result:
    """A hook answers with a result, a whole JSON-RPC response or an MCPError."""
    if isinstance(response, MCPError):
        raise response
    if isinstance(response, dict) and "jsonrpc" in response:
        if error := response.get("error"):
            raise MCPError(error["code"], error["message"], error.get("data"))
        response = response["result"]
    result: Result = {} if response is None else response
    return result

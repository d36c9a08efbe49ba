"""The methods by which a client finds out about a server, opens a session and sets it up."""

from collections.abc import Mapping
from typing import Any

import msgspec

from merganser.core.codec import encode
from merganser.errors import INVALID_REQUEST, MCPError, RefusalError
from merganser.handlers.extensions import Call, Extensions
from merganser.protocol import revisions
from merganser.protocol.envelope import quoted, read_params
from merganser.runtime import failures
from merganser.runtime.run import Run
from merganser.runtime.sessions import Session
from merganser.schema import SERVER_INFO_META_KEY, LogLevel


def _about(run: Run, stateless: bool) -> dict[str, Any]:
    request, service = run.call.request, run.service
    capabilities = service.capabilities(notifies=request.can_listen)
    if request.extensions is not None:
        for name, capability in request.extensions.capabilities.items():
            if capability.extension is None:
                capabilities[name] = capability.describe()
            elif stateless:
                capabilities.setdefault("extensions", {})[capability.extension] = (
                    capability.describe()
                )
    instructions = {"instructions": service.instructions} if service.instructions else {}
    return {"capabilities": capabilities, **instructions}


async def discover(run: Run) -> bytes:
    results = run.service.results
    return run.encode_result(
        {
            "supportedVersions": revisions.supported(run.call.request),
            **_about(run, stateless=True),
            **results.cache_hints,
            "_meta": {SERVER_INFO_META_KEY: results.identity},
        }
    )


class _InitializeParams(msgspec.Struct):
    protocolVersion: str | None = None
    capabilities: dict[str, Any] | None = None


async def initialize(run: Run) -> bytes:
    """Leaves the new session on the request, for the transport to find."""
    request, sessions = run.call.request, run.worker.sessions
    if run.session is not None:
        raise MCPError(INVALID_REQUEST, "The session is already initialized")
    params = read_params(run.params, _InitializeParams)
    if len(encode(params.capabilities)) > (limit := run.service.limits.capabilities_bytes):
        reason = f"The capabilities are over {limit} bytes (Limits.capabilities_bytes)"
        raise RefusalError(413, reason)
    revision = revisions.negotiate(params.protocolVersion)
    about = _about(run, stateless=False)
    session = request.session = sessions.open(revision, run.principal, params.capabilities or {})
    if request.extensions is not None:
        await request.extensions.notify_hooks("on_session_create", session.id)
        session.extensions = request.extensions
    identity = run.service.results.identity
    return run.encode_result({"protocolVersion": revision.version, "serverInfo": identity, **about})


async def ping(run: Run) -> bytes:
    return b"{}"


def session_of(run: Run) -> Session:
    assert run.session is not None, "the router lets only initialize and ping come without one"
    return run.session


class _SetLevelParams(msgspec.Struct):
    level: LogLevel


async def set_log_level(run: Run) -> bytes:
    session_of(run).log_level = read_params(run.params, _SetLevelParams).level
    return b"{}"


async def receive_one_way(run: Run, calls: Mapping[object, Run] | None) -> None:
    """Act on a notification, or on the answer to an ask. Neither is ever replied to.

    `calls` are those that the sender may cancel.
    """
    call = run.call
    extensions: Extensions | None = call.request.extensions
    try:
        if call.method is None:
            if call.request.session is not None:
                call.request.session.receive_answer(call)
            return
        if call.method == "notifications/cancelled" and calls is not None:
            request_id = run.params.get("requestId")
            target = calls.get(request_id) if isinstance(request_id, str | int | float) else None
            if target is not None:
                target.withdraw()
        if extensions is not None:
            namespace, _, action = call.method.partition("/")
            capability = extensions.capabilities.get(namespace)
            if capability is not None and action in capability.handlers:
                # Or a client could get past middleware by leaving out its request's id.
                await extensions.chain(Call(run))
            else:
                await extensions.before_dispatch(Call(run))
    except BaseException as error:
        failures.as_refusal(quoted(call.method), error, run.service.debug)

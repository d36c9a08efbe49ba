"""`subscriptions/listen`, and the session revisions' resource subscriptions."""

from typing import Any, cast

import msgspec

from merganser.core.codec import encode, one_line
from merganser.core.ring import Framing
from merganser.errors import MCPError, RefusalError
from merganser.protocol.envelope import notification, parse, read_params
from merganser.protocol.revisions import unknown_method
from merganser.runtime import hub
from merganser.runtime.lifecycle import session_of
from merganser.runtime.methods import find_resource
from merganser.runtime.outlets import Sink
from merganser.runtime.run import Run

_SUBSCRIPTION_ID = "io.modelcontextprotocol/subscriptionId"


class _Filter(msgspec.Struct):
    toolsListChanged: bool | None = None
    promptsListChanged: bool | None = None
    resourcesListChanged: bool | None = None
    resourceSubscriptions: list[str] | None = None
    taskIds: list[str] | None = None


class _ListenParams(msgspec.Struct):
    notifications: _Filter


async def listen(run: Run) -> bytes:
    if not run.call.request.can_listen:
        raise unknown_method(run.call.method or "", run.call.request)
    if not run.outlet.streams:
        raise RefusalError(406, "subscriptions/listen needs Accept: text/event-stream")
    sink = cast(Sink, run.outlet)  # On this revision an outlet is its connection.
    meta = {"_meta": {_SUBSCRIPTION_ID: run.call.id}}
    framing = Framing(sink.prefix, sink.suffix, slot=one_line(encode(meta))[1:-1])
    listener = hub.Listener(run.worker.hub)
    with run.worker.open_stream(listener.close):
        run.worker.listening += 1
        try:
            agreed = await _subscribe(run, listener)
            run.is_subscription = True
            params = {**meta, "notifications": agreed}
            await sink.emit(
                encode(notification("notifications/subscriptions/acknowledged", params))
            )
            while not listener.closed:
                await listener.wait()
                if frames := listener.take(framing):
                    await sink.write(frames)
                if listener.lost:
                    raise MCPError("Notifications were lost: read again, and listen again")
        finally:
            run.worker.listening -= 1
            listener.close()
    return run.encode_result(meta)


async def _subscribe(run: Run, listener: hub.Listener) -> dict[str, Any]:
    """Subscribe to what the client wants and we have, and say what that is."""
    # Not run.params, which would stay in memory for as long as the stream is open.
    wanted = read_params(parse(run.call.body)["params"], _ListenParams).notifications
    uris, task_ids = wanted.resourceSubscriptions or [], wanted.taskIds or []
    hub.check_subscription_count(len(uris) + len(task_ids), run.service.limits.subscriptions)
    offered = run.service.offered
    agreed: dict[str, Any] = {}
    for kind in hub.LISTS:
        if kind in offered and getattr(wanted, f"{kind}ListChanged"):
            agreed[f"{kind}ListChanged"] = True
            listener.subscribe(kind)
    if uris and "resources" in offered:
        agreed["resourceSubscriptions"] = uris
        for uri in uris:
            find_resource(run, uri)
            listener.subscribe_to_resource(uri, run.auth.scopes)
    if task_ids and "tasks" in offered:
        agreed["taskIds"] = await run.worker.tasks.subscribe(run, listener, task_ids)
    return agreed


async def subscribe(run: Run) -> bytes:
    uri = run.call.name or ""
    find_resource(run, uri)
    session_of(run).listener.subscribe_to_resource(uri, run.auth.scopes)
    return b"{}"


async def unsubscribe(run: Run) -> bytes:
    session_of(run).listener.unsubscribe(hub.RESOURCE + (run.call.name or ""))
    return b"{}"

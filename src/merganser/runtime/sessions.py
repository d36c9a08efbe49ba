"""The sessions of the revisions that open with `initialize`."""

import asyncio
import functools
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from merganser.core.call import Call
from merganser.errors import AskError, MCPError, busy
from merganser.handlers.extensions import Extensions
from merganser.protocol.envelope import parse, quoted
from merganser.protocol.revisions import Revision
from merganser.runtime import failures, hub, ids
from merganser.runtime.streams import Streams

if TYPE_CHECKING:
    from merganser.runtime.run import Run
    from merganser.runtime.worker import Worker


class Session:
    def __init__(
        self,
        id: str,
        worker: "Worker",
        revision: Revision,
        principal: str | None,
        capabilities: dict[str, Any],
    ) -> None:
        self.id = id
        self.state = SimpleNamespace()
        self.revision = revision
        self.principal = principal
        self.capabilities = capabilities
        self.log_level = "info"
        self.last_used = worker.now
        self.expires = True
        self.extensions: Extensions | None = None
        self.calls: dict[object, Run] = {}
        self.asks: dict[object, asyncio.Future[dict[str, Any]]] = {}
        self.asked = 0
        self.listener = hub.Listener(worker.hub)
        self._worker = worker
        for key in (*hub.LISTS, hub.BROADCAST):
            self.listener.subscribe(key)

    @functools.cached_property
    def streams(self) -> Streams:
        return Streams(self.listener, self._worker.limits, self.revision.primes_streams)

    @property
    def streams_if_any(self) -> Streams | None:
        return self.__dict__.get("streams")

    @property
    def listening(self) -> bool:
        return self.streams_if_any is not None and self.streams.standalone.connected

    def has_room(self) -> bool:
        """For another call's stream."""
        return "streams" not in self.__dict__ or self.streams.has_room()

    def post(self, head: bytes) -> None:
        """Send a message that has no call's stream to go on."""
        key = hub.SESSION + self.id
        self.listener.subscribe(key)
        self._worker.hub.publish(key, head)

    def receive_answer(self, call: Call) -> None:
        """An answer to an ask that is no longer open is dropped."""
        waiting = self.asks.get(call.id)
        if waiting is None or waiting.done():
            return
        try:
            message = parse(call.body)
        except MCPError as unreadable:
            waiting.set_exception(AskError(f"The client's answer is malformed. {unreadable}"))
            return
        if isinstance(result := message.get("result"), dict):
            waiting.set_result(result)
        else:
            error = message.get("error")
            reason = error.get("message") if isinstance(error, dict) else "a malformed answer"
            waiting.set_exception(AskError(f"The client refused the request: {quoted(reason)}"))

    def fail_asks(self, reason: str) -> None:
        for waiting in self.asks.values():
            if not waiting.done():
                waiting.set_exception(AskError(reason))


class Sessions:
    """Those of one worker."""

    def __init__(self, worker: "Worker") -> None:
        self._worker = worker
        self._limits = worker.limits
        self._next_sweep = 0.0
        self.by_id: dict[str, Session] = {}

    def open(
        self, revision: Revision, principal: str | None, capabilities: dict[str, Any]
    ) -> Session:
        worker = self._worker
        if len(self.by_id) >= self._limits.sessions:
            raise busy(f"The server has {self._limits.sessions} sessions (Limits.sessions)")
        new_id = ids.new_id(worker.service.signer, b"session", worker.id)
        session = self.by_id[new_id] = Session(new_id, worker, revision, principal, capabilities)
        return session

    def owner_of(self, id: str) -> str | None:
        return ids.owner_of(self._worker.service.signer, b"session", id)

    async def close(self, session: Session) -> None:
        if self.by_id.pop(session.id, None) is None:
            return
        for run in list(session.calls.values()):
            run.stop(MCPError("The session has ended"))
        session.listener.close()
        if session.extensions is not None:
            try:
                await session.extensions.notify_hooks("on_session_delete", session.id)
            except BaseException as error:
                failures.as_refusal("An on_session_delete hook", error, debug=False)

    def sweep(self, now: float) -> None:
        if now < self._next_sweep:
            return
        limits = self._limits
        self._next_sweep = now + min(limits.session_idle_seconds, limits.replay_seconds) / 10
        for session in self.by_id.values():
            if session.streams_if_any is not None:
                session.streams.make_room(now)
            if session.calls or session.listening or not session.expires:
                session.last_used = now
            elif now - session.last_used > limits.session_idle_seconds + self._worker.tick:
                self._worker.spawn(self.close(session))

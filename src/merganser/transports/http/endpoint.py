"""The MCP endpoint on one worker: from a request with its body to the response."""

import asyncio
import functools
from typing import Any

from merganser.core.call import Call
from merganser.core.codec import Reply, error_reply
from merganser.core.request import Request
from merganser.errors import MCPError, RefusalError
from merganser.protocol import revisions
from merganser.protocol.envelope import id_in
from merganser.protocol.revisions import REVISIONS, STATELESS_VERSIONS
from merganser.runtime import failures
from merganser.runtime.batches import run_batch
from merganser.runtime.lifecycle import receive_one_way
from merganser.runtime.outlets import NOWHERE, Outlet
from merganser.runtime.run import Run
from merganser.runtime.streams import ResumableOutlet
from merganser.runtime.worker import Worker
from merganser.transports.http.bodies import BodyReader
from merganser.transports.http.exchange import Exchange, Exchanges
from merganser.transports.http.forwarding import Forwarder, session_not_found
from merganser.transports.http.hooked import SSE_HOOKS, HookedExchange
from merganser.transports.http.types import Receive, Send

_ACCEPTED = Reply(202)


class Endpoint:
    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.bodies = BodyReader(worker)
        self.exchanges = Exchanges(worker)
        self._service = worker.service
        self._route = worker.service.router.route
        self._forwarder = Forwarder(self.exchanges, self.serve)

    async def serve(
        self, request: Request, body: bytes, receive: Receive, send: Send, task: Any
    ) -> Reply | None:
        """The reply to send; None if the response has been sent. `task` is the current one."""
        worker = self.worker
        session_id = None if request.version in STATELESS_VERSIONS else request.session_id
        if session_id is not None:
            request.session = worker.sessions.by_id.get(session_id)
            if request.session is None and (owner := self._forwarder.owner_of(session_id)):
                await self._forwarder.forward(owner, request, body, receive, send)
                return None
        try:
            if (verdict := self._service.identify(request)) is not None:
                await verdict
            if session_id is not None:
                self._enter_session(request)
        except BaseException as error:
            refusal = failures.as_refusal("Authentication", error, self._service.debug)
            return error_reply(refusal, id_in(body))
        if request.method != "POST":
            return await self._serve_session_method(request, receive, send)

        call = self._route(body, request)
        if type(call) is not Call:
            if not isinstance(call, list):
                return call
            await self._serve_batch(call, request, receive, send)
            return None
        can_start = call.plain and worker.has_room()
        if can_start and (reply := call.start_on_loop()) is not None:
            return reply
        if call.id_json is None or call.method is None:
            return await self._receive_one_way(call)

        # Nothing may be awaited before `execute`: the handler may have taken its first step.
        exchange = self._new_exchange(request, receive, send)
        outlet: Outlet = exchange
        if not call.stateless and request.session is not None:
            outlet = ResumableOutlet(request.session, exchange)
        run = Run(self._service, worker, call, outlet)
        reply = run.start(task) if can_start and not call.started else None
        if reply is not None and not exchange.started:
            return reply

        self.exchanges.add(exchange)
        if isinstance(outlet, ResumableOutlet):
            exchange.open_stream = outlet.open
        elif call.stateless:
            exchange.on_gone = run.withdraw
            if call.method == "subscriptions/listen":
                self._end_with_token(request, exchange, lambda: run.stop(self._expired()))
        else:
            exchange.streams = False  # A new session's id has yet to go into the headers.
        try:
            await (run.execute(task) if reply is None else outlet.finish(reply))
        finally:
            await exchange.close()
        return None

    def _enter_session(self, request: Request) -> None:
        session, auth = request.session, request.auth
        # Another caller's session looks like none at all.
        if session is None or session.principal != (auth and auth.subject):
            raise session_not_found()
        if request.version is not None and request.version not in REVISIONS:
            raise revisions.unsupported(request.version, request)
        session.last_used = self.worker.now

    def _new_exchange(self, request: Request, receive: Receive, send: Send) -> Exchange:
        extensions = request.extensions
        hooked = extensions is not None and any(map(extensions.hooks.get, SSE_HOOKS))
        return (HookedExchange if hooked else Exchange)(self.exchanges, request, receive, send)

    def _expired(self) -> MCPError:
        return self._service.guard.expired()

    @staticmethod
    def _end_with_token(request: Request, exchange: Exchange, end: Any) -> None:
        if request.auth is not None and request.auth.expires_at is not None:
            exchange.expiry = (request.auth.expires_at, end)

    async def _receive_one_way(self, call: Call) -> Reply:
        request = call.request
        version, session = request.version, request.session
        if session is None and version is not None and version not in STATELESS_VERSIONS:
            return error_reply(revisions.without_session(version, request))
        run = Run(self._service, self.worker, call, NOWHERE)
        await receive_one_way(run, None if session is None else session.calls)
        return _ACCEPTED

    async def _serve_batch(
        self, messages: list[bytes], request: Request, receive: Receive, send: Send
    ) -> None:
        exchange = self._new_exchange(request, receive, send)
        self.exchanges.add(exchange)
        outlet = ResumableOutlet(request.session, exchange)
        exchange.open_stream = outlet.open
        try:
            await run_batch(self.worker, messages, request, outlet)
        finally:
            await exchange.close()

    async def _serve_session_method(
        self, request: Request, receive: Receive, send: Send
    ) -> Reply | None:
        """GET and DELETE."""
        session = request.session
        if session is None:
            return _not_allowed(f"{request.method} needs a session. POST requests to this URL.")
        if request.method == "DELETE":
            await self.worker.sessions.close(session)
            return Reply(200)
        if not request.can_listen and request.last_event_id is None:
            return _not_allowed("This server has no stream of notifications.")

        exchange = self._new_exchange(request, receive, send)
        self.exchanges.add(exchange)
        self._end_with_token(request, exchange, exchange.hang_up)
        try:
            if not exchange.streams:
                raise RefusalError(406, "GET needs Accept: text/event-stream")
            end = functools.partial(_end_unless_awaited, exchange, session)
            with self.worker.open_stream(end):
                await session.streams.serve(exchange, request.last_event_id)
        except MCPError as error:
            await exchange.finish(error_reply(error))
        finally:
            session.last_used = self.worker.now
            await exchange.close()
        return None


def _end_unless_awaited(exchange: Exchange, session: Any) -> None:
    """At shutdown. The resumed stream of a running call stays, to deliver the result."""
    if session.streams.standalone.sink is exchange:
        asyncio.get_running_loop().call_soon(exchange.hang_up)


def _not_allowed(message: str) -> Reply:
    return error_reply(RefusalError(405, message, headers={"allow": "POST"}))

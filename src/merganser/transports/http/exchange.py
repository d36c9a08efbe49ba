"""The response to a request that did not finish at once: JSON, or from its first write a stream."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from merganser.core.codec import Reply, one_line
from merganser.core.request import Request
from merganser.runtime.worker import Worker
from merganser.transports.http.types import Message, Receive, Send

EVENT_STREAM = "text/event-stream"
_STREAM_HEADERS = (
    (b"content-type", EVENT_STREAM.encode()),
    (b"cache-control", b"no-cache, no-transform"),
    (b"x-accel-buffering", b"no"),
)
_HEARTBEAT = b":\n\n"
# Watching for a disconnect takes a task, which most calls are too short to be worth.
_WATCH_AFTER_SECONDS = 0.025


class Exchanges:
    """Those that are open on one worker, and the timers that they share."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.open: set[Exchange] = set()
        self._unwatched: dict[Exchange, bool] = {}
        """Each with whether the timer has found it open before."""
        self._timer_is_set = False
        worker.sweepers.append(self._sweep)
        worker.cleanups.callback(self._hang_up_all)

    def add(self, exchange: "Exchange") -> None:
        """From now on it gets heartbeats, deadlines and a watch for its client's leaving."""
        self.open.add(exchange)
        self._unwatched[exchange] = False
        if not self._timer_is_set:
            self._timer_is_set = True
            self.worker.loop.call_later(_WATCH_AFTER_SECONDS, self._watch)

    def discard(self, exchange: "Exchange") -> None:
        self.open.discard(exchange)
        self._unwatched.pop(exchange, None)

    def _watch(self) -> None:
        for exchange, seen in self._unwatched.items():
            if seen:
                exchange.watch()
        self._unwatched = {exchange: True for exchange, seen in self._unwatched.items() if not seen}
        self._timer_is_set = bool(self._unwatched)
        if self._timer_is_set:
            self.worker.loop.call_later(_WATCH_AFTER_SECONDS, self._watch)

    def _sweep(self, now: float) -> None:
        limits, clock = self.worker.limits, time.time()
        # Times are noted a tick early at most: a heartbeat may come sooner, a deadline never.
        quiet_since = now - limits.heartbeat_seconds
        blocked_since = now - limits.send_seconds - self.worker.tick
        for exchange in list(self.open):
            if exchange.writer is not None:
                if exchange.last_write < blocked_since:
                    exchange.hang_up()
            elif exchange.last_write < quiet_since and exchange.streams and not exchange.ended:
                exchange.last_write = now
                self.worker.spawn(exchange.beat())
            if exchange.expiry is not None and exchange.expiry[0] <= clock:
                expire, exchange.expiry = exchange.expiry[1], None
                expire()

    def _hang_up_all(self) -> None:
        for exchange in list(self.open):
            exchange.hang_up()


class Exchange:
    """An EventSink. Add it to its Exchanges before it waits for anything; `close` it at last."""

    prefix = b"data: "
    suffix = b"\n\n"

    # Class-level defaults keep a short call's exchange cheap.
    started = gone = ended = False
    on_gone: Callable[[], object] | None = None
    open_stream: Callable[[], Awaitable[object]] | None = None
    """What to do, in place of the first heartbeat, for a call that has been silent."""
    expiry: tuple[float, Callable[[], object]] | None = None
    """The Unix time at which the caller's token ends, and what to do then."""
    writer: asyncio.Task[Any] | None = None
    _complete = _interrupted = False
    _lock: asyncio.Lock | None = None
    _watcher: asyncio.Task[None] | None = None
    _ending: asyncio.Future[None] | None = None

    def __init__(self, owner: Exchanges, request: Request, receive: Receive, send: Send) -> None:
        self._owner = owner
        self._request = request
        self._receive = receive
        self._send = send
        self.streams = request.accept is not None and EVENT_STREAM in request.accept.lower()
        self.last_write = owner.worker.now

    async def emit(self, message: bytes, answer: asyncio.Future[Any] | None = None) -> None:
        await self.write(self.prefix + one_line(message) + self.suffix)

    async def write(self, frames: bytes) -> None:
        if not (self.gone or self.ended):
            await self._transmit({"type": "http.response.body", "body": frames, "more_body": True})

    async def beat(self) -> None:
        if self.open_stream is None or self.started or self.ended:
            await self.write(_HEARTBEAT)
        else:
            await self.open_stream()

    async def finish(self, reply: Reply | None) -> None:
        if self.started or reply is None:
            if reply is not None and reply.body:
                await self.emit(reply.body)
            await self.end()
            return
        self.started = self._complete = True
        self._mark_ended()
        start = reply._asgi_start()
        if self._request.session_id is None and self._request.session is not None:
            start["headers"].append((b"mcp-session-id", self._request.session.id.encode()))
        try:
            await self._send(start)
            await self._send({"type": "http.response.body", "body": reply.body})
        except OSError:  # how some ASGI servers say that the client has gone
            self.gone = True

    async def end(self) -> None:
        if not (self.started or self.streams):
            await self.finish(Reply(204))
        elif not self._complete:
            self._mark_ended()
            await self._transmit({"type": "http.response.body", "body": b""})

    async def until_ended(self) -> None:
        if not self.ended:
            self._ending = self._ending or self._owner.worker.loop.create_future()
            await self._ending

    def hang_up(self) -> None:
        if self.writer is not None and not self._interrupted:
            self._interrupted = True
            self.writer.cancel()
        if not self.gone:
            self.gone = True
            if not self.ended:
                self._report_gone()
            self._owner.worker.spawn(self.end())

    def watch(self) -> None:
        if not self.ended:
            self._watcher = self._owner.worker.loop.create_task(self._await_disconnect())

    async def close(self) -> None:
        try:
            if not self._complete:
                await self.end()
        finally:
            self._owner.discard(self)
            self.on_gone = self.open_stream = self.expiry = None
            if self._watcher is not None:
                self._watcher.cancel()
                self._watcher = None

    async def _await_disconnect(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        # ASGI also reports a disconnect once the response is complete.
        if not self.ended:
            self.hang_up()

    def _report_gone(self) -> None:
        if self.on_gone is not None:
            self.on_gone()

    def _mark_ended(self) -> None:
        self.ended = True
        if self._ending is not None and not self._ending.done():
            self._ending.set_result(None)

    async def _transmit(self, message: Message) -> None:
        """Send in the order of the calls. `hang_up` can break off a send that is blocked."""
        first, self.started = not self.started, True
        last = "more_body" not in message
        worker = self._owner.worker
        lock = self._lock = self._lock or asyncio.Lock()
        await lock.acquire()  # Not `async with`, which costs fan-out two more coroutines a write.
        self.last_write = worker.now
        self.writer = task = asyncio.current_task(worker.loop)
        # Not always zero: before 3.13, a TaskGroup that failed in a handler adds to it.
        cancellations = task and task.cancelling()
        try:
            if self._complete or (self.gone and not last):
                return
            if first:
                headers = list(_STREAM_HEADERS)
                await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            self._complete = last
            await self._send(message)
        except asyncio.CancelledError:
            if not self._interrupted or task is None or task.uncancel() != cancellations:
                raise
        except OSError:
            if not (self.gone or self.ended):
                # Not from here: this task is the one that `on_gone` would cancel.
                worker.loop.call_soon(self._report_gone)
            self.gone = True
            self._mark_ended()
        finally:
            self.writer, self._interrupted = None, False
            lock.release()

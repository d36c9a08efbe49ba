"""A server's life on one event loop: start-up, what it holds, and shutdown."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import TYPE_CHECKING, Any

from merganser.cluster.base import Cluster
from merganser.errors import TOO_MANY_REQUESTS, RefusalError, busy
from merganser.runtime.hub import Hub
from merganser.runtime.publisher import Publisher
from merganser.runtime.sessions import Sessions
from merganser.runtime.tasks import Tasks
from merganser.runtime.threads import ThreadPool

if TYPE_CHECKING:
    from merganser.runtime.run import Run
    from merganser.runtime.service import Service

logger = logging.getLogger("merganser")

Send = Callable[[bytes], Awaitable[None]]

# How long calls that were stopped at the deadline get to unwind and send their error.
_UNWIND_SECONDS = 1.0
_SHUTDOWN_POLL_SECONDS = 0.01
# granian's default --backpressure is 1024 connections, shared among the workers.
_STREAMS_NEAR_GRANIANS_DEFAULT = 200


class Worker:
    def __init__(self, service: "Service", shares_machine: bool, serves: bool = True) -> None:
        """`shares_machine`: whether other processes of this server may be running here.

        A worker that does not serve only publishes, and has no lifespan.
        """
        self.service = service
        self.limits = limits = service.limits
        self.loop = asyncio.get_running_loop()
        self.now = self.loop.time()
        """The time of the last sweep: close enough for deadlines, and free to read."""
        self.tick = min(
            1.0,
            *(getattr(limits, f) / 4 for f in limits.__struct_fields__ if f.endswith("_seconds")),
        )
        self.running: set[Run] = set()
        self.listening = 0
        """How many of those are subscriptions, which count as streams and not as calls."""
        self.draining = self.closed = self.warns_of_backpressure = False
        self.lifespan: Any = None
        self.cleanups = contextlib.ExitStack()
        self.channels: dict[bytes, Callable[[bytes, Send], Awaitable[None]]] = {}
        """Who serves other workers' requests, by their first byte."""
        self.hub = Hub(self.loop, limits, service.registry)
        self.sessions = Sessions(self)
        self.tasks = Tasks(self)
        self.threads = ThreadPool(self.loop, limits)
        self.sweepers: list[Callable[[float], None]] = [self.sessions.sweep, self.tasks.sweep]
        self.cluster: Cluster | None = service.make_cluster(self, shares_machine)
        self.id = "" if self.cluster is None else self.cluster.worker
        self._publisher = Publisher(self)
        self.publish = self._publisher.publish
        self._streams: set[Callable[[], object]] = set()
        self._background: set[asyncio.Task[Any]] = set()
        self._thread = threading.get_ident()
        self._deadline = 0.0
        self._started: asyncio.Future[None] = self.loop.create_future()
        self._closing = asyncio.Event()
        self._timer = self.loop.call_later(self.tick, self._sweep)
        # One task enters and leaves the lifespan, as cancel scopes inside it require.
        self._life = self.loop.create_task(self._live(serves))

    async def started(self) -> None:
        await asyncio.shield(self._started)

    def on_own_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = self.loop.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        return task

    def _sweep(self) -> None:
        self._timer = self.loop.call_later(self.tick, self._sweep)
        self.now = self.loop.time()
        for sweep in self.sweepers:
            sweep(self.now)

    # Admission

    def has_room(self) -> bool:
        return len(self.running) < self.limits.calls and not self.closed

    def admit(self, run: "Run") -> None:
        if self.closed:
            raise busy("The server is shutting down")
        limit = self.limits.calls
        if len(self.running) - self.listening > limit:
            raise busy(f"The server is running {limit} calls (Limits.calls)")
        if run.session is not None and not run.session.has_room():
            limit = self.limits.resumable_streams
            reason = f"The session has {limit} unfinished streams (Limits.resumable_streams)"
            raise RefusalError(TOO_MANY_REQUESTS, reason)

    @contextlib.contextmanager
    def open_stream(self, end: Callable[[], object]) -> Iterator[None]:
        """Count a stream that has no end of its own; `end` is called at shutdown."""
        if self.draining:
            raise busy("The server is shutting down")
        if len(self._streams) >= self.limits.streams:
            raise busy(f"The server has {self.limits.streams} open streams (Limits.streams)")
        if self.warns_of_backpressure and len(self._streams) >= _STREAMS_NEAR_GRANIANS_DEFAULT:
            self.warns_of_backpressure = False
            logger.warning(
                "%d streams are open. granian stops accepting at --backpressure connections "
                "(1024 / workers by default): raise it, or use `merganser serve`.",
                len(self._streams),
            )
        self._streams.add(end)
        try:
            yield
        finally:
            self._streams.discard(end)

    # As a member of the cluster

    async def serve(self, request: bytes, send: Send) -> None:
        await self.channels[request[:1]](request[1:], send)

    def hear(self, message: bytes) -> None:
        self._publisher.hear(message)

    def missed(self) -> None:
        self.hub.missed()

    # Start-up and shutdown

    async def _live(self, serves: bool) -> None:
        try:
            async with contextlib.AsyncExitStack() as stack:
                if self.cluster is not None:
                    await self.cluster.start()
                    stack.push_async_callback(self.cluster.close)
                if serves:
                    self.lifespan = await self.service.enter_lifespan(stack)
                self._started.set_result(None)
                # A loop that ends without telling us cancels this task. Close properly even so.
                with contextlib.suppress(asyncio.CancelledError):
                    await self._closing.wait()
                await self._wind_down()
        except Exception as error:
            if self._started.done():
                logger.exception("The server did not shut down cleanly")
            elif not serves:
                logger.error("Notifications were not published: %s", error)
            else:
                self._started.set_exception(error)
        finally:
            self.closed = True
            self._started.cancel()
            self._timer.cancel()
            self.threads.close()
            self.cleanups.close()

    def drain(self) -> None:
        """End the streams, and give the running calls their deadline."""
        if self.draining:
            return
        self.draining = True
        self._deadline = self.loop.time() + self.limits.shutdown_seconds
        self.loop.call_later(self.limits.shutdown_seconds, self._stop_calls)
        self.hub.flush()
        for session in self.sessions.by_id.values():
            session.fail_asks("The server is shutting down.")
        for end in list(self._streams):
            # After the listeners that the flush woke have sent what was pending.
            self.loop.call_soon(end)

    def _stop_calls(self) -> None:
        self.closed = True
        for run in list(self.running):
            run.stop(busy("The server shut down before the call finished"))
        # A stalled connection keeps the HTTP server from ever telling us to close.
        self.close_soon()

    async def _wind_down(self) -> None:
        self.drain()
        while self.running and self.loop.time() < self._deadline + _UNWIND_SECONDS:  # noqa: ASYNC110
            await asyncio.sleep(_SHUTDOWN_POLL_SECONDS)
        self.closed = True
        for session in list(self.sessions.by_id.values()):
            await self.sessions.close(session)
        if self._background:
            await asyncio.wait(self._background, timeout=_UNWIND_SECONDS)

    def close_soon(self) -> None:
        self._closing.set()

    async def close(self) -> None:
        self.close_soon()
        await self.until_closed()

    async def until_closed(self) -> None:
        await asyncio.shield(self._life)

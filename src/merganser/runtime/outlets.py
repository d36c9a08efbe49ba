"""The way back to a client, as the runtime sees it. Each transport provides its own."""

import asyncio
from collections.abc import Callable
from typing import Any, Protocol

from merganser.core.codec import Reply


class Outlet(Protocol):
    """Where one call's messages go."""

    streams: bool
    """Whether anything but the reply can get through."""

    async def emit(self, message: bytes, answer: asyncio.Future[Any] | None = None) -> None:
        """Send a notification, or an ask, which matters until its `answer` is done."""

    async def finish(self, reply: Reply | None) -> None:
        """Send the reply; None for a call that was cancelled."""


class Sink(Outlet, Protocol):
    """An outlet that is one connection, and takes messages already framed."""

    prefix: bytes
    suffix: bytes

    async def write(self, frames: bytes) -> None: ...


class EventSink(Sink, Protocol):
    """An HTTP response, which turns into a stream of events at the first write."""

    gone: bool
    on_gone: Callable[[], object] | None

    def hang_up(self) -> None:
        """Give the connection up, from any task, even in the middle of a write."""

    async def end(self) -> None: ...
    async def until_ended(self) -> None: ...


class _Nowhere:
    streams = False

    async def emit(self, message: bytes, answer: asyncio.Future[Any] | None = None) -> None:
        pass

    async def finish(self, reply: Reply | None) -> None:
        pass


NOWHERE: Outlet = _Nowhere()
"""For a message that gets no reply, or whose reply is returned rather than sent."""


class BatchOutlet:
    """Collects the replies of a batch's calls, to send them as one array."""

    def __init__(self, outlet: Outlet) -> None:
        self._outlet = outlet
        self._bodies: list[bytes] = []
        self.streams = outlet.streams

    async def emit(self, message: bytes, answer: asyncio.Future[Any] | None = None) -> None:
        await self._outlet.emit(message, answer)

    async def finish(self, reply: Reply | None) -> None:
        if reply is not None and reply.body:
            self._bodies.append(reply.body)

    async def send(self) -> None:
        array = b"[" + b",".join(self._bodies) + b"]"
        await self._outlet.finish(Reply(200, array) if self._bodies else Reply(202))

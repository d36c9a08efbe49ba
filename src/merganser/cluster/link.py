"""The forwarded calls between two workers, in both directions, over one ordered channel.

Each call has its own window, so a stalled reader stalls only its own sender.
"""

import asyncio
import contextvars
import itertools
import logging
import struct
from collections import deque
from collections.abc import AsyncGenerator, Callable

from merganser.cluster import wire
from merganser.cluster.base import Member, WorkerLostError
from merganser.limits import KIB

logger = logging.getLogger("merganser")

# What a call may have on its way and unread. Past it, `send` waits.
WINDOW_BYTES = 256 * KIB
# Large frames go in pieces, so that other calls pass between them.
PART_BYTES = 64 * KIB
# About what a queued frame costs beside its bytes. It makes tiny frames fill the window too.
_FRAME_OVERHEAD = 128
_NUMBER = struct.Struct("!Q")

# Never reused, so that a late packet of a broken link cannot match a call of the next.
_call_ids = itertools.count(1)


class _Call:
    """What has arrived for a call that this side made."""

    __slots__ = ("arrived", "error", "packets")

    def __init__(self) -> None:
        self.packets: deque[tuple[int, bytes]] = deque()
        self.error: Exception | None = None
        self.arrived = asyncio.Event()


class _Answer:
    """The frames of a call that this side serves."""

    task: asyncio.Task[None]

    def __init__(self, call_id: int, write: Callable[[bytes], None]) -> None:
        self._id = call_id
        self._write = write
        self._credit = WINDOW_BYTES
        self._waiting: deque[tuple[int, memoryview]] = deque()
        self._emptied = asyncio.Event()
        self._open = True

    async def send(self, frame: bytes) -> None:
        if not self._open:
            return
        # Queued whole, so that neither a second sender nor a cancellation can tear a frame.
        rest = memoryview(frame)
        while len(rest) > PART_BYTES:
            self._waiting.append((wire.PART, rest[:PART_BYTES]))
            rest = rest[PART_BYTES:]
        self._waiting.append((wire.FRAME, rest))
        self.grant(0)
        await self.drain()

    async def drain(self) -> None:
        if self._waiting:
            self._emptied.clear()
            await self._emptied.wait()

    def grant(self, credit: int) -> None:
        self._credit += credit
        while self._waiting and self._credit > 0:
            kind, piece = self._waiting.popleft()
            self._credit -= len(piece) + _FRAME_OVERHEAD
            self._write(wire.pack(kind, self._id, bytes(piece)))
        if not self._waiting:
            self._emptied.set()

    def close(self) -> None:
        self._open = False
        self._waiting.clear()
        self._emptied.set()


class Link:
    def __init__(self, member: Member, tasks: set[asyncio.Task[None]], wake: Callable[[], None]):
        """`tasks` holds the running `serve` calls. `wake` says there is something to `take`."""
        self._member = member
        self._tasks = tasks
        self._wake = wake
        self._outgoing: list[bytes] = []
        self._calls: dict[int, _Call] = {}
        self._answers: dict[int, _Answer] = {}
        self.newest_call = 0

    @property
    def idle(self) -> bool:
        return not (self._calls or self._answers or self._outgoing)

    def write(self, packet: bytes) -> None:
        self._outgoing.append(packet)
        if len(self._outgoing) == 1:
            self._wake()

    def take(self) -> bytes:
        batch = b"".join(self._outgoing)
        self._outgoing.clear()
        return batch

    async def call(self, request: bytes) -> AsyncGenerator[bytes, None]:
        call_id = self.newest_call = next(_call_ids)
        call = self._calls[call_id] = _Call()
        self.write(wire.pack(wire.REQUEST, call_id, request))
        pieces: list[bytes] = []
        read = 0
        try:
            while call.packets or call_id in self._calls:
                if not call.packets:
                    call.arrived.clear()
                    await call.arrived.wait()
                    continue
                kind, piece = call.packets.popleft()
                read += len(piece) + _FRAME_OVERHEAD
                if read >= WINDOW_BYTES // 2 and call_id in self._calls:
                    self.write(wire.pack(wire.CREDIT, call_id, _NUMBER.pack(read)))
                    read = 0
                pieces.append(piece)
                if kind == wire.FRAME:
                    yield b"".join(pieces)
                    pieces.clear()
            if call.error is not None:
                raise call.error
        finally:
            if self._calls.pop(call_id, None):
                self.write(wire.pack(wire.CANCEL, call_id))

    def receive(self, kind: int, call_id: int, payload: bytes) -> None:
        if kind in (wire.FRAME, wire.PART):
            if call := self._calls.get(call_id):
                call.packets.append((kind, payload))
                call.arrived.set()
        elif kind == wire.END:
            self._finish(call_id, None)
        elif kind == wire.REQUEST:
            new = self._answers[call_id] = _Answer(call_id, self.write)
            # A fresh context: the link's own may be that of the request that happened to open it.
            new.task = asyncio.create_task(
                self._serve(call_id, payload, new), context=contextvars.Context()
            )
            self._tasks.add(new.task)
            new.task.add_done_callback(self._tasks.discard)
        elif kind == wire.CREDIT:
            if answer := self._answers.get(call_id):
                answer.grant(*_NUMBER.unpack(payload))
        elif kind == wire.CANCEL:
            self._cancel(call_id)
        elif kind == wire.FAILED:
            self._finish(call_id, WorkerLostError("The worker did not finish the request"))
        elif kind == wire.AWAITING:
            self._disown(payload, self._answers, wire.FAILED)
        elif kind == wire.SERVING:
            self._disown(payload, self._calls, wire.CANCEL)

    def call_roll(self) -> None:
        """Name the open calls, so that the other side ends those that it has forgotten."""
        for kind, ids in ((wire.AWAITING, self._calls), (wire.SERVING, self._answers)):
            if ids:
                self.write(wire.pack(kind, 0, b"".join(map(_NUMBER.pack, ids))))

    def _disown(self, roll: bytes, known: dict[int, _Call] | dict[int, _Answer], kind: int) -> None:
        for (call_id,) in _NUMBER.iter_unpack(roll):
            if call_id not in known:
                self.write(wire.pack(kind, call_id))

    def refuse_after(self, call: int, error: type[Exception], reason: str) -> None:
        """Fail the calls newer than this one. Their requests have not reached the other side."""
        for call_id in [call_id for call_id in self._calls if call_id > call]:
            self._finish(call_id, error(reason))

    def end(self, reason: str) -> None:
        self._outgoing.clear()
        for call_id in list(self._calls):
            self._finish(call_id, WorkerLostError(reason))
        for call_id in list(self._answers):
            self._cancel(call_id)

    def _finish(self, call_id: int, error: Exception | None) -> None:
        if call := self._calls.pop(call_id, None):
            call.error = error
            call.arrived.set()

    def _cancel(self, call_id: int) -> None:
        if answer := self._answers.pop(call_id, None):
            answer.task.cancel()
            answer.close()

    async def _serve(self, call_id: int, request: bytes, answer: _Answer) -> None:
        outcome = wire.FAILED
        try:
            await self._member.serve(request, answer.send)
            await answer.drain()
            outcome = wire.END
        except Exception:
            logger.exception("A request from another worker failed")
        finally:
            answer.close()
            if self._answers.pop(call_id, None):
                self.write(wire.pack(outcome, call_id))

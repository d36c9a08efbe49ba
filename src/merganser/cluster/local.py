"""The workers of one machine, each connected to every other by a Unix socket.

A new worker listens first and then greets all that it finds, so that of any two at least one
finds the other.
"""

import asyncio
import contextlib
import logging
import os
import socket
import weakref
from collections.abc import AsyncGenerator, Coroutine
from typing import Any, cast

from merganser.cluster import wire
from merganser.cluster.base import Cluster, ClusterUnavailableError, Member, WorkerGoneError
from merganser.cluster.broadcasts import MOST_WAITING_BYTES, Outbox, tell
from merganser.cluster.directory import Directory, remove_directory
from merganser.cluster.link import Link
from merganser.cluster.secret import process_tree_key
from merganser.limits import MIB

__all__ = ["LocalCluster", "remove_directory"]

logger = logging.getLogger("merganser")

# How long a stalled worker can hold up another's start or close.
PATIENCE_SECONDS = 2.0
# What a stalled worker may leave unread before requests for it are refused: 16 largest bodies.
MOST_UNREAD_BYTES = 64 * MIB
# The pause after a failure to connect or accept, which keeps a lasting one from spinning.
_RETRY_SECONDS = 0.1

_sockets = weakref.WeakSet[socket.socket]()


def _release_sockets() -> None:
    """A forked child that kept them open would hide its parent's death from the other workers."""
    for inherited in _sockets:
        if inherited.fileno() >= 0:
            # Replaced and not closed, since the child's copy of the loop still owns the number.
            with open(os.devnull) as nothing:
                os.dup2(nothing.fileno(), inherited.fileno(), inheritable=False)
    _sockets.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_sockets)


class _Peer(asyncio.Protocol):
    """One connection. Two workers that start together may have two, and each sends on one."""

    transport: asyncio.Transport

    def __init__(self, cluster: "LocalCluster", worker: str | None) -> None:
        """`worker` is known beforehand only to the side that connects."""
        self._cluster = cluster
        self._loop = asyncio.get_running_loop()
        self._buffer = bytearray()
        self._dropped = self._said_goodbye = False
        self.worker = worker
        self.link = Link(cluster._member, cluster._tasks, self._flush_soon)
        self.greeted = asyncio.Event()
        self.closed = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._cluster._connections.add(self)
        if self.worker is not None:
            self._greet(self.worker)

    def _greet(self, worker: str) -> None:
        self.worker = worker
        self._cluster._peers.setdefault(worker, self)
        self.link.write(wire.pack(wire.HELLO, 0, self._cluster.worker.encode()))

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        packets, end = wire.unpack(self._buffer)
        del self._buffer[:end]
        for kind, call, payload in packets:
            if kind < wire.BROADCAST:
                self.link.receive(kind, call, payload)
            elif kind == wire.HELLO:
                if self.worker is None:
                    self._greet(payload.decode())
                elif self._cluster._started:  # Until now, it broadcast without us.
                    tell(self._cluster._member, wire.MISSED)
                self.greeted.set()
            elif kind == wire.GOODBYE:
                self._said_goodbye = True
            else:
                tell(self._cluster._member, kind, payload)

    def _flush_soon(self) -> None:
        self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        if (batch := self.link.take()) and not self.transport.is_closing():
            self.transport.write(batch)

    def broadcast(self, batch: bytes) -> None:
        if self._dropped or self.transport.get_write_buffer_size() > MOST_WAITING_BYTES:
            self._dropped = True
        else:
            self.link.write(batch)
            self._flush()

    def resume_writing(self) -> None:
        if self._dropped:
            self._dropped = False
            self.link.write(wire.pack(wire.MISSED))

    def leave(self) -> None:
        self.resume_writing()
        self.link.write(wire.pack(wire.GOODBYE))
        self._flush()
        self.link.end("This worker is shutting down")
        self.transport.close()

    def connection_lost(self, error: Exception | None) -> None:
        cluster = self._cluster
        self.link.end(f"The link to worker {self.worker} broke")
        self.greeted.set()
        self.closed.set()
        cluster._connections.discard(self)
        if self.worker is None:
            return
        if cluster._peers.get(self.worker) is self:
            del cluster._peers[self.worker]
        if not self._said_goodbye and cluster._listener is not None:
            tell(cluster._member, wire.MISSED)
            cluster._spawn(cluster._reconnect(self.worker))


class LocalCluster(Cluster):
    def __init__(self, member: Member, namespace: str) -> None:
        super().__init__()
        self.keys = (process_tree_key(),)
        self._member = member
        self._namespace = namespace
        self._listener: socket.socket | None = None
        self._started = False
        self._outbox = Outbox()
        self._peers: dict[str, _Peer] = {}
        self._connections: set[_Peer] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        if hasattr(socket, "AF_UNIX"):
            try:
                self._directory = Directory(self._namespace)
                self._listener = self._directory.listen(self.worker)
            except OSError as error:
                # One worker on a read-only file system needs no socket, and should still serve.
                logger.warning("This worker cannot be reached by others (set TMPDIR): %s", error)
        if self._listener is not None:
            _sockets.add(self._listener)
            self._watch_listener()
            try:
                await self._greet_all()
            except BaseException:
                await self.close()
                raise
        self._started = True
        self._flush()

    async def _greet_all(self) -> None:
        found = []
        for worker in self._directory.workers():
            if worker != self.worker:
                with contextlib.suppress(WorkerGoneError):
                    found.append(await self._connect(worker))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(PATIENCE_SECONDS):
                for peer in found:
                    await peer.greeted.wait()

    def _watch_listener(self) -> None:
        if self._listener is not None:
            self._loop.add_reader(self._listener.fileno(), self._accept, self._listener)

    def _accept(self, listener: socket.socket) -> None:
        try:
            connection, _ = listener.accept()
        except OSError:  # Out of file descriptors, most likely.
            self._loop.remove_reader(listener.fileno())
            self._loop.call_later(_RETRY_SECONDS, self._watch_listener)
        else:
            adoption = self._spawn(self._adopt(connection, _Peer(self, None)))
            # A task that is cancelled before it starts never hands the socket to a transport.
            adoption.add_done_callback(
                lambda _: connection.close() if adoption.cancelled() else None
            )

    async def _adopt(self, connection: socket.socket, peer: _Peer) -> None:
        _sockets.add(connection)
        await self._loop.create_unix_connection(lambda: peer, sock=connection)

    async def _connect(self, worker: str) -> _Peer:
        if self._listener is None:
            raise WorkerGoneError(f"There is no worker {worker}")
        peer = _Peer(self, worker)
        await self._adopt(self._directory.connect(worker), peer)
        if self._started:  # Until now, we broadcast without it.
            peer.link.write(wire.pack(wire.MISSED))
        return peer

    async def _reconnect(self, worker: str) -> None:
        """Mend a link that broke, or else remove the dead worker's socket."""
        with contextlib.suppress(WorkerGoneError):
            while worker not in self._peers:
                await asyncio.sleep(_RETRY_SECONDS)
                with contextlib.suppress(ClusterUnavailableError):
                    await self._connect(worker)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def close(self) -> None:
        listener, self._listener = self._listener, None
        if listener is None:
            return
        self._directory.remove(self.worker)
        self._loop.remove_reader(listener.fileno())
        listener.close()
        self._flush()
        for task in self._tasks:
            task.cancel()
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(PATIENCE_SECONDS):
                    while leaving := list(self._connections):
                        for peer in leaving:
                            peer.leave()
                        for peer in leaving:
                            await peer.closed.wait()
                    if self._tasks:
                        await asyncio.wait(self._tasks)
        finally:
            for peer in list(self._connections):
                peer.transport.abort()
            self._directory.tidy()

    async def forward(self, worker: str, request: bytes) -> AsyncGenerator[bytes, None]:
        peer = self._peers.get(worker) or await self._connect(worker)
        if peer.transport.is_closing():
            raise WorkerGoneError(f"Worker {worker} has left")
        if peer.transport.get_write_buffer_size() > MOST_UNREAD_BYTES:
            raise ClusterUnavailableError(f"Worker {worker} has stopped reading")
        async with contextlib.aclosing(peer.link.call(request)) as frames:
            async for frame in frames:
                yield frame

    def broadcast(self, message: bytes) -> None:
        if not self._started:
            self._outbox.add(message)
        elif self._peers:
            if not self._outbox:
                self._loop.call_soon(self._flush)
            self._outbox.add(message)

    def _flush(self) -> None:
        if batch := self._outbox.take():
            for worker, peer in self._peers.items():
                if worker != self.worker and not peer.transport.is_closing():
                    peer.broadcast(batch)

    async def store(self, key: str, value: bytes, seconds: float) -> None:
        """On one machine, nothing outlives its worker."""

    async def load(self, key: str) -> bytes | None:
        return None

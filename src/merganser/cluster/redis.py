"""Workers on any number of machines, joined by Redis or Valkey pub/sub.

Each subscribes to a channel of its own and to one that all share. A message is its sender's id
followed by packets. Redis delivers in order or drops the connection, so every loss is known to
one end: a receiver that reconnects has missed broadcasts, and a sender that does says MISSED.
"""

import asyncio
import contextlib
import logging
import math
import os
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from typing import Any
from urllib.parse import quote

from merganser.cluster import wire
from merganser.cluster.base import (
    WORKER_ID_LENGTH,
    Cluster,
    ClusterUnavailableError,
    Member,
    WorkerGoneError,
)
from merganser.cluster.broadcasts import Outbox, tell
from merganser.cluster.link import Link
from merganser.cluster.redis_connection import Command, RedisConnection

logger = logging.getLogger("merganser")

# Silence is counted in beats, not seconds, so that a worker whose loop stalled blames no one else.
BEAT_SECONDS = 1.0
# Beats without a word before Redis is given up, or a worker with which calls are open.
REDIS_SILENT_BEATS = 3
WORKER_SILENT_BEATS = 5
# How long a worker without a subscription is waited for before it counts as gone.
GRACE_SECONDS = 4.0
# The pause between attempts to reach Redis or such a worker. Well under the grace.
RETRY_SECONDS = 0.1
# Enough for a name lookup, TLS and a password across a slow network.
CONNECT_SECONDS = 3.0
# How long `close` tries to send what is pending.
CLOSE_SECONDS = 2.0
# A new worker that finds no key gives the running ones this long to put theirs back.
KEY_WAIT_SECONDS = 3 * RETRY_SECONDS
# A bad token is tried against every key, and each loss of Redis's data may add one.
MOST_KEYS = 16
_KEY_BYTES = 32


class _Peer(Link):
    silent_beats = 0
    # The newest call whose request was handed to Redis, and the newest that had a subscriber.
    sent = delivered = 0


class RedisCluster(Cluster):
    def __init__(self, member: Member, namespace: str, url: str) -> None:
        super().__init__()
        self._member = member
        self._namespace = namespace
        self._url = url
        self._id = self.worker.encode()
        self._outbox = Outbox()
        self._peers: dict[str, _Peer] = {}
        self._fell_silent: set[str] = set()
        self._queries: list[tuple[Sequence[Command], asyncio.Future[list[Any]]]] = []
        self._serving: set[asyncio.Task[None]] = set()
        self._life: asyncio.Task[None] | None = None
        self._work = asyncio.Event()
        self._beat_due = asyncio.Event()
        self._outage: str | None = "The cluster has not started"
        self._leaving = False

    # Joining, staying and leaving

    async def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._redis = RedisConnection(self._url)
        # Channels ignore the database number, so it is part of the name.
        self._prefix = f"merganser:{wire.VERSION}:{self._redis.db}:{quote(self._namespace)}"
        self._everyone = f"{self._prefix}:all"
        try:
            await self._connect()
        except BaseException as error:
            await self._redis.close()
            if isinstance(error, Exception):
                raise ClusterUnavailableError(self._redis.explain(error)) from None
            raise
        self._life = self._loop.create_task(self._live())

    def _name_of(self, worker: str) -> str:
        """Its channel, and the key that exists while it lives."""
        return f"{self._prefix}:worker:{worker}"

    async def _connect(self) -> None:
        async with asyncio.timeout(CONNECT_SECONDS):
            await self._redis.open(self._everyone, self._name_of(self.worker))
            if not self.keys:
                await self._adopt_key()
            await self._check_in(self._execute)
        self._connected_at = self._loop.time()
        self._beats_unheard = self._beats_unanswered = 0
        self._outage = None

    async def _adopt_key(self) -> None:
        name = f"{self._prefix}:key"
        (key,) = await self._execute(("GET", name))
        if key is None:
            await asyncio.sleep(KEY_WAIT_SECONDS)
            _, key = await self._execute(("SET", name, os.urandom(_KEY_BYTES), "NX"), ("GET", name))
        self.keys = (key,)

    async def _check_in(self, execute: Callable[..., Awaitable[list[Any]]]) -> None:
        """Show that we live, put our key back in case Redis lost it, and learn the others'."""
        own_name, all_keys = self._name_of(self.worker), f"{self._prefix}:keys"
        *_, added, keys = await execute(
            ("SET", own_name, 1, "PX", int(GRACE_SECONDS * 1000)),
            ("PUBLISH", own_name, self._id),
            ("SET", f"{self._prefix}:key", self.keys[0], "NX"),
            ("SADD", all_keys, self.keys[0]),
            ("SMEMBERS", all_keys),
        )
        self.keys = tuple(dict.fromkeys([self.keys[0], *keys, *self.keys]))[:MOST_KEYS]
        if added:
            await execute(("PUBLISH", self._everyone, self._id + wire.pack(wire.HELLO)))

    async def _live(self) -> None:
        while True:
            try:
                async with asyncio.TaskGroup() as group:
                    for job in (self._write, self._read, self._beat, self._watch):
                        group.create_task(job())
            except Exception as error:
                self._fail_all(self._redis.explain(error))
                logger.warning("%s", self._outage)
            while self._outage is not None:
                await self._redis.close()
                await asyncio.sleep(RETRY_SECONDS)
                try:
                    await self._connect()
                except Exception as error:
                    self._outage = self._redis.explain(error)
            logger.info("Redis is available again")
            tell(self._member, wire.MISSED)

    def _fail_all(self, reason: str) -> None:
        self._outage = reason
        for worker, peer in list(self._peers.items()):
            peer.refuse_after(peer.sent, ClusterUnavailableError, reason)
            self._drop(worker, reason)
        for _, answer in self._queries:
            if not answer.done():
                answer.set_exception(ClusterUnavailableError(reason))
        self._queries = []

    async def _beat(self) -> None:
        while True:
            await self._beat_due.wait()
            self._beat_due.clear()
            if not self._leaving:
                await self._check_in(self._query)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(BEAT_SECONDS)
            if max(self._beats_unheard, self._beats_unanswered) >= REDIS_SILENT_BEATS:
                raise TimeoutError
            self._beats_unheard += 1
            self._beats_unanswered += 1
            self._beat_due.set()
            for worker, peer in list(self._peers.items()):
                peer.silent_beats += 1
                if peer.idle:
                    del self._peers[worker]
                elif peer.silent_beats > WORKER_SILENT_BEATS:
                    self._fell_silent.add(worker)
                    self._drop(worker, f"Worker {worker} has stopped answering")
                else:
                    peer.call_roll()

    async def close(self) -> None:
        life, self._life = self._life, None
        if life is None:
            return
        self._leaving = True
        try:
            async with asyncio.timeout(CLOSE_SECONDS):
                while self._outage is not None and self._outbox:  # noqa: ASYNC110
                    await asyncio.sleep(RETRY_SECONDS)
                await self._query(
                    ("PUBLISH", self._everyone, self._id + wire.pack(wire.GOODBYE)),
                    ("DEL", self._name_of(self.worker)),
                )
        except (TimeoutError, ClusterUnavailableError):
            pass  # The others find out by themselves.
        finally:
            while life.cancel():  # A TaskGroup that is failing just now swallows the first.
                await asyncio.wait([life], timeout=RETRY_SECONDS)
            self._fail_all("This worker is shutting down")
            await self._redis.close()
        if self._outbox:
            logger.warning("The last notifications of this process did not reach Redis")
        if self._serving:
            await asyncio.wait(self._serving, timeout=CLOSE_SECONDS)

    # Traffic

    def _peer(self, worker: str) -> _Peer:
        if worker not in self._peers:
            self._peers[worker] = _Peer(self._member, self._serving, self._work.set)
        return self._peers[worker]

    def _drop(self, worker: str, reason: str) -> None:
        if peer := self._peers.pop(worker, None):
            peer.end(reason)

    async def _read(self) -> None:
        while True:
            message = await self._redis.receive()
            self._beats_unheard = 0
            try:
                sender = message[:WORKER_ID_LENGTH].decode()
                packets, _ = wire.unpack(message, WORKER_ID_LENGTH)
            except ValueError as error:
                logger.warning("Ignored a foreign message on a Redis channel: %s", error)
                continue
            for kind, call, payload in packets:
                if kind < wire.BROADCAST:
                    peer = self._peer(sender)
                    peer.silent_beats = 0
                    peer.receive(kind, call, payload)
                elif sender == self.worker:
                    break
                elif kind == wire.HELLO:  # It brings a new key.
                    self._beat_due.set()
                elif kind == wire.GOODBYE:
                    self._drop(sender, f"Worker {sender} has shut down")
                else:
                    tell(self._member, kind, payload)

    async def _write(self) -> None:
        while True:
            self._work.clear()
            await self._send_pending()
            await self._work.wait()

    async def _send_pending(self) -> None:
        """All that has gathered since the last round trip goes in the next."""
        commands: list[Command] = []
        addressed = []
        for worker, peer in self._peers.items():
            if batch := peer.take():
                peer.sent = peer.newest_call
                addressed.append((worker, peer))
                commands.append(("PUBLISH", self._name_of(worker), self._id + batch))
        if broadcasts := self._outbox.take():
            commands.append(("PUBLISH", self._everyone, self._id + broadcasts))
        published, queries = len(commands), list(self._queries)
        for query, _ in queries:
            commands += query
        if not commands:
            return
        try:
            replies = await self._redis.execute(commands)
            _raise_refusal(replies[:published])
        except BaseException:
            self._outbox.dropped |= bool(broadcasts)
            raise
        self._beats_unanswered = 0
        for (worker, peer), subscribers in zip(addressed, replies, strict=False):
            if subscribers:
                peer.delivered = peer.sent
            elif self._peers.get(worker) is peer:
                peer.refuse_after(peer.delivered, WorkerGoneError, f"There is no worker {worker}")
                self._drop(worker, f"Worker {worker} has died or lost Redis")
        del self._queries[: len(queries)]
        start = published
        for query, answer in queries:
            if not answer.done():
                answer.set_result(replies[start : start + len(query)])
            start += len(query)

    async def _execute(self, *commands: Command) -> list[Any]:
        """Only while connecting. Afterwards the connection is the writer's: use `_query`."""
        return _raise_refusal(await self._redis.execute(commands))

    async def _query(self, *commands: Command) -> list[Any]:
        self._require_redis()
        answer: asyncio.Future[list[Any]] = self._loop.create_future()
        self._queries.append((commands, answer))
        self._work.set()
        return _raise_refusal(await answer)

    def _require_redis(self) -> None:
        if self._outage is not None:
            raise ClusterUnavailableError(self._outage)

    # The interface

    async def forward(self, worker: str, request: bytes) -> AsyncGenerator[bytes, None]:
        if worker in self._fell_silent:
            # The subscription of a machine that vanished lingers for minutes. Its key does not.
            if await self._query(("EXISTS", self._name_of(worker))) == [1]:
                self._fell_silent.discard(worker)
            elif self._settled():
                raise WorkerGoneError(f"Worker {worker} has stopped answering")
        while True:
            self._require_redis()
            try:
                async with contextlib.aclosing(self._peer(worker).call(request)) as frames:
                    async for frame in frames:
                        yield frame
                return
            except WorkerGoneError:
                # No one received the request, so to send it again is not to repeat it.
                if not await self._comes_back(worker):
                    raise

    async def _comes_back(self, worker: str) -> bool:
        """Wait for a worker without a subscription, as long as it may just be reconnecting."""
        name = self._name_of(worker)
        deadline = self._loop.time() + 2 * GRACE_SECONDS
        while self._loop.time() < deadline:
            subscribed, lived_lately = await self._query(
                ("PUBLISH", name, self._id), ("EXISTS", name)
            )
            if subscribed or (self._settled() and not lived_lately):
                return bool(subscribed)
            await asyncio.sleep(RETRY_SECONDS)
        raise ClusterUnavailableError(f"Worker {worker} cannot keep its subscription to Redis")

    def _settled(self) -> bool:
        """While our connection is new, Redis may be too, and know nothing of who lives."""
        return self._loop.time() > self._connected_at + GRACE_SECONDS

    def broadcast(self, message: bytes) -> None:
        self._outbox.add(message)
        self._work.set()

    async def store(self, key: str, value: bytes, seconds: float) -> None:
        self._require_redis()
        milliseconds = max(math.ceil(seconds * 1000), 1)
        await self._query(("SET", f"{self._prefix}:stored:{key}", value, "PX", milliseconds))

    async def load(self, key: str) -> bytes | None:
        self._require_redis()
        values: list[bytes | None] = await self._query(("GET", f"{self._prefix}:stored:{key}"))
        return values[0]


def _raise_refusal(replies: list[Any]) -> list[Any]:
    for reply in replies:
        if isinstance(reply, Exception):
            raise ClusterUnavailableError(f"Redis refused a command: {reply}")
    return replies

"""A worker's two connections to Redis: one for commands and one for its subscriptions.

These are redis-py's bare connections. Its client retries commands and resubscribes by itself,
which would run a forwarded call twice and hide the loss of messages.
"""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from merganser.cluster.base import ClusterUnavailableError

try:
    from redis.asyncio.connection import Connection, parse_url
    from redis.exceptions import RedisError, ResponseError
except ImportError as error:
    raise ImportError("A Redis URL needs the redis package: install the `redis` extra") from error

Command = tuple[str | bytes | int, ...]

# TLS closes in a round trip, which a Redis that hangs never completes.
_DISCONNECT_SECONDS = 0.2

# Whatever the URL says, replies keep one shape, and silence is timed by the cluster.
_FIXED_OPTIONS = {
    "protocol": 2,
    "decode_responses": False,
    "socket_timeout": None,
    "health_check_interval": 0,
}


class RedisConnection:
    def __init__(self, url: str) -> None:
        try:
            options: dict[str, Any] = {**parse_url(url), **_FIXED_OPTIONS}
            if url.count("@") > urlsplit(url).netloc.count("@"):
                raise ValueError  # Part of a password would be taken for the address.
            options.pop("max_connections", None)
            kind = options.pop("connection_class", Connection)
            self._commands: Connection = kind(**options)
            self._subscriptions: Connection = kind(**options)
        except (ValueError, TypeError, RedisError):
            # The cause is left out, since it may quote the password.
            raise ClusterUnavailableError(
                "The Redis URL is not valid. Expected redis://[[user]:password@]host[:port][/db], "
                "rediss://... or unix://..., with special characters percent-encoded and only "
                "options that redis-py knows."
            ) from None
        self.db: int = options.get("db", 0)
        self._password: str | None = options.get("password")
        host, port = options.get("host", "localhost"), options.get("port", 6379)
        self._address = options.get("path") or f"{host}:{port}"

    def explain(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        cause = str(error) or ("no answer" if isinstance(error, TimeoutError) else repr(error))
        if self._password:
            cause = cause.replace(self._password, "***")
        return f"Redis at {self._address} is unavailable: {cause}"

    async def open(self, *channels: str) -> None:
        for connection in (self._commands, self._subscriptions):
            await connection.connect()  # type: ignore[no-untyped-call]
        await self._subscriptions.send_command("SUBSCRIBE", *channels)
        for _ in channels:
            await self._subscriptions.read_response()

    async def execute(self, commands: Sequence[Command]) -> list[Any]:
        """In one round trip. A command that Redis refuses has an exception for its reply."""
        await self._commands.send_packed_command(self._commands.pack_commands(commands))
        replies = []
        for _ in commands:
            try:
                replies.append(await self._commands.read_response())
            except ResponseError as refusal:
                replies.append(refusal)
        return replies

    async def receive(self) -> bytes:
        """The next message on any of the channels."""
        reply: list[bytes] = await self._subscriptions.read_response()
        return reply[2]

    async def close(self) -> None:
        for connection in (self._commands, self._subscriptions):
            with contextlib.suppress(RedisError, OSError):
                async with asyncio.timeout(_DISCONNECT_SECONDS):
                    await connection.disconnect()

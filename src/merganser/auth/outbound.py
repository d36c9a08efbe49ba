"""Requests for a JSON object, bounded in size, time and number. This module needs httpx2."""

import asyncio
import base64
import functools
import ssl
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote

import httpx2
import msgspec

from merganser.auth.trust import decode_object, is_loopback

# Tokens and profiles are a few KiB, and some tens with hundreds of groups.
MOST_BYTES = 64 * 1024
# Strangers can cause these requests, and each holds a socket.
MOST_AT_ONCE = 100

# Nothing is decompressed, so the limit on size holds.
_HEADERS = {"accept": "application/json", "accept-encoding": "identity", "user-agent": "merganser"}


class UnreachableError(Exception):
    """There was no usable answer. The message holds no secret."""


class Answer(NamedTuple):
    status: int
    body: dict[str, Any]
    """Empty if the status is not 200 and the body is no JSON object."""
    headers: Mapping[str, str]


class Outbound:
    """Follows no redirect. Any loop may use it, since it keeps no connection."""

    def __init__(self, timeout: float, most_bytes: int = MOST_BYTES) -> None:
        self._timeout, self._most_bytes = timeout, most_bytes
        self._under_way = 0

    async def request(
        self,
        url: str,
        *,
        form: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        address: str | None = None,
    ) -> Answer:
        """A POST if there is a form. With `address`, connect there and nowhere else."""
        if self._under_way >= MOST_AT_ONCE:
            raise UnreachableError(f"{MOST_AT_ONCE} requests are under way")
        self._under_way += 1
        try:
            async with asyncio.timeout(self._timeout):
                return await self._exchange(url, form, {**_HEADERS, **(headers or {})}, address)
        except TimeoutError:
            raise UnreachableError(f"no answer came in {self._timeout:g} s") from None
        except httpx2.LocalProtocolError:
            # Its message quotes the header, which may hold a token.
            raise UnreachableError("the request is not valid HTTP") from None
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError, UnicodeError) as error:
            raise UnreachableError(str(error) or type(error).__name__) from None
        finally:
            self._under_way -= 1

    async def _exchange(
        self, url: str, form: Mapping[str, str] | None, headers: dict[str, str], address: str | None
    ) -> Answer:
        target, extensions = httpx2.URL(url), {}
        if address is not None:
            headers["host"] = target.netloc.decode()
            extensions["sni_hostname"] = target.raw_host.decode()
            target = target.copy_with(host=address)
        may_use_proxy = address is None and not is_loopback(url)
        trust = await asyncio.to_thread(certificates)
        method, body = "GET" if form is None else "POST", bytearray()
        async with (
            httpx2.AsyncClient(verify=trust, trust_env=may_use_proxy, timeout=None) as client,
            client.stream(
                method, target, data=form, headers=headers, extensions=extensions
            ) as response,
        ):
            assert isinstance(response.stream, httpx2.AsyncByteStream)
            async for chunk in response.stream:
                body += chunk
                if len(body) > self._most_bytes:
                    break
        if len(body) > self._most_bytes:
            raise UnreachableError(f"the answer is larger than {self._most_bytes} bytes")
        try:
            return Answer(response.status_code, decode_object(bytes(body)), response.headers)
        except (ValueError, msgspec.DecodeError):
            if response.status_code == 200:
                raise UnreachableError("the answer is not a JSON object") from None
            return Answer(response.status_code, {}, response.headers)


@functools.cache
def certificates() -> ssl.SSLContext:
    return ssl.create_default_context()


def basic_credentials(client_id: str, client_secret: str) -> dict[str, str]:
    """RFC 6749 has each part percent-encoded first."""
    pair = f"{quote(client_id, safe='')}:{quote(client_secret, safe='')}"
    return {"authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"}

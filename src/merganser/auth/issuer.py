"""Blocking requests to an OAuth issuer, for its metadata and its keys."""

import time
import urllib.request
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit

import msgspec

from merganser.auth.trust import check_url, decode_object, is_loopback

# Real key sets are a few KiB, and some tens with certificate chains.
MOST_BYTES = 1024 * 1024


def discover_jwks_url(issuer: str, deadline: float) -> str:
    """Try RFC 8414's address, then OpenID Connect's two, as MCP clients do."""
    parts = urlsplit(issuer)
    origin, path = f"{parts.scheme}://{parts.netloc}", parts.path.rstrip("/")
    urls = (
        f"{origin}/.well-known/oauth-authorization-server{path}",
        f"{origin}/.well-known/openid-configuration{path}",
        f"{origin}{path}/.well-known/openid-configuration",
    )
    problems = []
    for url in dict.fromkeys(urls):
        try:
            metadata = get_object(url, deadline)
            if metadata.get("issuer") != issuer:
                raise ValueError(f"it is about the issuer {metadata.get('issuer')!r}")
            if not isinstance(metadata.get("jwks_uri"), str):
                raise ValueError("it has no jwks_uri")
            return check_url(metadata["jwks_uri"])
        except (ValueError, msgspec.DecodeError) as error:
            problems.append(f"{url}: {error}")
    raise ValueError("; ".join(problems))


def get_object(url: str, deadline: float) -> dict[str, Any]:
    # Some firewalls turn away urllib's own name.
    headers = {"accept": "application/json", "user-agent": "merganser"}
    proxies = urllib.request.ProxyHandler({} if is_loopback(url) else None)
    opener = urllib.request.build_opener(proxies, _SafeRedirects)
    request = urllib.request.Request(url, headers=headers)
    body = bytearray()
    try:
        with opener.open(request, timeout=_seconds_left(deadline)) as response:
            while chunk := response.read1(MOST_BYTES):
                body += chunk
                if len(body) > MOST_BYTES:
                    raise ValueError(f"the answer is larger than {MOST_BYTES} bytes")
                _seconds_left(deadline)
    except HTTPError as error:
        error.close()
        raise ValueError(f"the answer is HTTP {error.code}") from None
    return decode_object(bytes(body))


class _SafeRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(
        self, req: urllib.request.Request, fp: Any, code: int, msg: str, headers: Any, newurl: str
    ) -> urllib.request.Request | None:
        # urllib would read a redirect's body, of any size.
        fp.close()
        return super().redirect_request(req, fp, code, msg, headers, check_url(newurl))


def _seconds_left(deadline: float) -> float:
    left = deadline - time.monotonic()
    if left <= 0:
        raise TimeoutError("timed out")
    return left

"""Which servers may be believed about keys and tokens, and how much they may say."""

import ipaddress
from typing import Any
from urllib.parse import urlsplit

import msgspec

from merganser.core.codec import exceeds_depth

# Real documents nest four levels, and msgspec recurses once per level.
MOST_DEPTH = 32


def check_url(url: str) -> str:
    """Whoever can change the keys on their way here can forge any token."""
    scheme = urlsplit(url).scheme
    if not (scheme == "https" or (scheme == "http" and is_loopback(url))):
        raise ValueError(f"{url!r} must be an https URL; http is for loopback only")
    return url


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def decode_object(body: bytes) -> dict[str, Any]:
    if exceeds_depth(body, MOST_DEPTH):
        raise ValueError(f"the answer nests deeper than {MOST_DEPTH} levels")
    return msgspec.json.decode(body, type=dict[str, Any])

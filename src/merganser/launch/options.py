from collections.abc import Iterable
from os import PathLike
from typing import TypedDict


class ServeOptions(TypedDict, total=False):
    """The options of `merganser serve` and of `mcp.run`."""

    host: str
    port: int
    workers: int
    redis: str | None
    reload: bool
    scopes: Iterable[str] | str | None
    ssl_certificate: str | PathLike[str] | None
    ssl_keyfile: str | PathLike[str] | None
    ssl_keyfile_password: str | None
    ssl_protocol_min: str | None
    ssl_ca: str | PathLike[str] | None
    ssl_crl: Iterable[str | PathLike[str]]
    ssl_client_verify: bool


class LaunchError(Exception):
    """The server cannot start. The message is all that the user needs to see."""

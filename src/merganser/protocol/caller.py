"""What is known of a caller: what authentication says, and its session."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Protocol, Self

from merganser.protocol.revisions import Revision

_CLIENT_INFO_LENGTH = 256


def scope_set(scopes: Iterable[str] | str | None) -> frozenset[str]:
    """A string is OAuth's space-separated list, never an iterable of letters."""
    return frozenset(scopes.split() if isinstance(scopes, str) else scopes or ())


def read_scopes(scopes: Iterable[str] | str | None) -> frozenset[str]:
    """Those that something demands, and that a refusal may so name in a header."""
    for scope in (found := scope_set(scopes)):
        # These are RFC 6749's rules, and they keep a scope from breaking out of its header.
        if not (scope and scope.isascii() and scope.isprintable()) or set(scope) & set(' "\\'):
            raise ValueError(f"{scope!r} is not a valid OAuth scope")
    return found


@dataclass(frozen=True, slots=True, init=False)
class AuthResult:
    """A caller, or a refusal. Immutable, since verifiers hand one object to many requests.

    Attributes:
        allowed: False refuses the request with 401.
        scopes: What the caller may use. None given means none granted.
        subject: Who it is. Sessions, tasks and request state are bound to this.
        expires_at: The Unix time at which the caller's streams end.
        claims: Whatever else the verifier knows.
        reason: Why it was refused. The client sees this.
        provider_token: Behind an `OAuthProxy`, the user's access token at the identity provider.
    """

    allowed: bool
    scopes: frozenset[str]
    subject: str | None
    expires_at: float | None
    claims: Mapping[str, Any] | None = field(repr=False, hash=False)
    reason: str
    provider_token: str | None = field(repr=False, compare=False)

    def __init__(
        self,
        allowed: bool = True,
        scopes: Iterable[str] | str | None = None,
        *,
        subject: str | None = None,
        expires_at: float | None = None,
        claims: Mapping[str, Any] | None = None,
        reason: str = "",
        provider_token: str | None = None,
    ) -> None:
        # Otherwise `AuthResult("bad token")` would let the caller in.
        if allowed is not True and allowed is not False:
            raise TypeError(f"`allowed` must be True or False, not {type(allowed).__name__}")
        put = object.__setattr__
        put(self, "allowed", allowed)
        put(self, "scopes", scope_set(scopes))
        put(self, "subject", subject)
        put(self, "expires_at", expires_at)
        put(self, "claims", claims)
        put(self, "reason", reason)
        put(self, "provider_token", provider_token)

    @classmethod
    def deny(cls, reason: str = "") -> Self:
        """Refuse the request. The client sees `reason`."""
        return cls(False, reason=reason)


ANONYMOUS = AuthResult()


class SessionInfo(Protocol):
    """A session, as its handlers see it.

    Attributes:
        client_info: The `name` and `version` that the client gave, if any.
        recovered: Whether it came back after a restart, a move or a time out of memory.
    """

    id: str
    revision: Revision
    client_info: dict[str, str] | None
    recovered: bool

    @property
    def state(self) -> SimpleNamespace:
        """Yours to set attributes on. With Redis, those that JSON can hold outlive the worker."""

    @state.setter
    def state(self, state: SimpleNamespace) -> None: ...


def name_and_version(declared: object) -> dict[str, str] | None:
    if not isinstance(declared, dict) or not isinstance(declared.get("name"), str):
        return None
    fields = ("name", "version")
    return {field: str(declared.get(field) or "")[:_CLIENT_INFO_LENGTH] for field in fields}

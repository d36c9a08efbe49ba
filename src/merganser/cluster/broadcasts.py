"""Broadcasts on their way out and in. Whoever drops one says so with a MISSED packet."""

import logging

from merganser.cluster import wire
from merganser.cluster.base import Member
from merganser.limits import MIB

logger = logging.getLogger("merganser")

# Twice a default event ring, and well under the 32 MiB at which Redis drops a subscriber.
MOST_WAITING_BYTES = 8 * MIB


class Outbox:
    def __init__(self) -> None:
        self._packets = bytearray()
        self.dropped = False

    def __bool__(self) -> bool:
        return bool(self._packets) or self.dropped

    def add(self, message: bytes) -> None:
        if self.dropped or len(self._packets) + len(message) > MOST_WAITING_BYTES:
            self.dropped = True
        else:
            self._packets += wire.pack(wire.BROADCAST, 0, message)

    def take(self) -> bytes:
        batch = bytes(self._packets) + (wire.pack(wire.MISSED) if self.dropped else b"")
        self._packets.clear()
        self.dropped = False
        return batch


def tell(member: Member, kind: int, message: bytes = b"") -> None:
    """Hand over a BROADCAST or MISSED packet. A member's bug must not break the link."""
    try:
        if kind == wire.BROADCAST:
            member.hear(message)
        else:
            member.missed()
    except Exception:
        logger.exception("A broadcast from another worker could not be delivered")

"""Ids of sessions and tasks. Each is unguessable, and names the worker that holds its object."""

import os

from merganser.protocol.tokens import Signer

_RANDOM_BYTES = 16


def new_id(signer: Signer, kind: bytes, worker: str) -> str:
    return signer.seal(os.urandom(_RANDOM_BYTES) + worker.encode(), kind)


def owner_of(signer: Signer, kind: bytes, id: str) -> str | None:
    payload = signer.open(id, kind)
    return None if payload is None else payload[_RANDOM_BYTES:].decode()

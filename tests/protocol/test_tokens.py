import re
import string

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from merganser.protocol.tokens import Signer

signer = Signer(lambda: [b"key"])


@settings(derandomize=True, deadline=None)
@given(st.binary(), st.binary())
def test_a_token_opens_with_its_binding_alone(payload, binding):
    token = signer.seal(payload, binding)
    assert re.fullmatch(r"1\.[\w-]*\.[\w-]{24}", token, re.ASCII)
    assert signer.open(token, binding) == payload
    assert signer.open(token, binding + b"\0") is None


def test_no_other_spelling_opens():
    token = signer.seal(b"load", b"alice")
    variants = {
        token[:at] + character + token[at + dropped :]
        for at in range(len(token) + 1)
        for character in ["", *string.printable, "é", "\ud800"]
        for dropped in (0, 1)
    }
    assert [text for text in variants if signer.open(text, b"alice") is not None] == [token]


@pytest.mark.parametrize("token", ["", ".", "..", "1", "1.", "1..", "1.é.é"])
def test_junk_does_not_open(token):
    assert signer.open(token, b"") is None


def test_bytes_cannot_move_between_binding_and_token():
    token = signer.seal(b"load", b"alice1.")
    assert signer.open("1." + token, b"alice") is None


def test_keys_rotate():
    keys = [b"old"]
    rotating = Signer(lambda: keys)
    old = rotating.seal(b"a", b"")
    keys.insert(0, b"new")
    new = rotating.seal(b"b", b"")
    assert (rotating.open(old, b""), rotating.open(new, b"")) == (b"a", b"b")
    keys.pop()
    assert (rotating.open(old, b""), rotating.open(new, b"")) == (None, b"b")

"""Each path through the Cython code, many times over, must leave references and memory level."""

import asyncio
import gc
import json
import sys
import tracemalloc
import weakref
from contextlib import suppress
from types import MappingProxyType, SimpleNamespace

import msgspec
import psutil
import pytest

from merganser.core import codec
from merganser.core.request import Request, lone_request
from merganser.core.ring import Cursor, Framing, Ring
from merganser.core.router import Route, Router
from merganser.core.tool import CompiledTool
from merganser.errors import MCPError, RefusalError, ResultError
from merganser.limits import MIB, Limits
from merganser.protocol.mirrors import Mirror
from merganser.protocol.revisions import NEWEST, REVISIONS

ROUNDS = 1_000
META = {
    "io.modelcontextprotocol/protocolVersion": NEWEST.version,
    "io.modelcontextprotocol/clientCapabilities": {},
}
VALUE = {"answer": ["a \u2028 b"]}


def assert_level(action, *watched):
    """The smallest object has 16 bytes, so even one lost each round breaks the bound."""

    def measure():
        for _ in range(ROUNDS):
            action()
        gc.collect()
        return tracemalloc.get_traced_memory()[0], [sys.getrefcount(item) for item in watched]

    gc.freeze()  # Collecting then skips the test run's own objects.
    tracemalloc.start()
    try:
        bytes_before, counts_before = measure()
        bytes_after, counts_after = measure()
    finally:
        tracemalloc.stop()
        gc.unfreeze()
    assert counts_after == counts_before
    assert bytes_after - bytes_before < 8 * ROUNDS


def test_the_check_sees_both_kinds_of_leak():
    kept = []
    with pytest.raises(AssertionError):
        assert_level(lambda: kept.append(object()))
    slots = iter(range(2 * ROUNDS))
    with pytest.raises(AssertionError):
        assert_level(lambda: kept.__setitem__(next(slots), VALUE), VALUE)


class Tool(CompiledTool):
    def __init__(self, function, is_async=False, **attributes):
        self.function, self.is_async, self.plain = function, is_async, True
        self.decode = msgspec.json.Decoder(dict[str, int]).decode
        self.recover = lambda raw: {}
        self.mirrors, self.scopes, self.content_types = (), frozenset(), (set,)
        self.explain = lambda value, error: "it has the wrong type"
        for name, value in attributes.items():
            setattr(self, name, value)


class Arguments(msgspec.Struct):
    a: list[int]


def fail(**_):
    raise ValueError("planned")


async def finish(**_):
    return VALUE


async def suspend(**_):
    await asyncio.sleep(0)


async def fail_later(**_):
    fail()


TOOLS = {
    "value": Tool(lambda **_: VALUE),
    "struct": Tool(lambda a: VALUE, decode=msgspec.json.Decoder(Arguments).decode),
    "text": Tool(lambda **_: "text"),
    "content": Tool(lambda **_: [VALUE, set()]),
    "unencodable": Tool(lambda **_: [VALUE, object()]),
    "wrong": Tool(lambda **_: VALUE, check=msgspec.json.Decoder(int).decode),
    "mirrored": Tool(lambda **_: VALUE, mirrors=(Mirror("Mcp-Param-A", ("a",)),)),
    "fail": Tool(fail),
    "finish": Tool(finish, True),
    "suspend": Tool(suspend, True),
    "fail_later": Tool(fail_later, True),
}
ROUTES = {
    "tools/call": Route(None, name_field="name", tools=TOOLS),
    "tools/list": Route(None, page=lambda revision, cursor: b"{}"),
}
router = Router(ROUTES, ROUTES, b"}", Limits())


def message(method="tools/call", id=1, **params):
    params = {"_meta": META, "arguments": {"a": 1}, **params}
    return json.dumps({"jsonrpc": "2.0", "id": id, "method": method, "params": params}).encode()


def answer(body, request):
    """The reply's status, or else the name of what was left for the runtime."""
    routed = router.route(body, request)
    if isinstance(routed, list):
        return "batch"
    reply = routed if isinstance(routed, codec.Reply) else routed.start_on_loop()
    if reply is not None:
        return reply.status
    if routed.coroutine is not None:
        routed.coroutine.close()
        return "suspended"
    if routed.raised is not None:
        return type(routed.raised)
    return "returned" if routed.started else "unstarted"


@pytest.mark.parametrize(
    ("body", "outcome"),
    [
        (message(name="value"), 200),
        (message(name="value", id="text"), 200),
        (message(name="value", arguments={"a": "recovered"}), 200),
        (message(name="value", _meta=None), 200),
        (message(name="struct", arguments={"a": [1]}), 200),
        (message(name="text", id=2.0), 200),
        (message(name="finish"), 200),
        (message("tools/list"), 200),
        (b"\xef\xbb\xbf" + message(name="value", id="\ud800"), 200),
        (message(name="content"), "returned"),
        (message(name="suspend"), "suspended"),
        (message(name="unknown"), "unstarted"),
        (message(name="unencodable"), ResultError),
        (message(name="wrong"), ResultError),
        (message(name="fail"), ValueError),
        (message(name="fail_later"), ValueError),
        (b'{"jsonrpc":"2.0","method":"notifications/initialized"}', "unstarted"),
        (b"[%b]" % message(), "batch"),
        (message("unknown"), 404),
        (message(id=[]), 400),
        (message(_meta=7), 400),
        (message()[:-1], 400),
        (b"[" * 200, 400),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_routing_and_calling(body, outcome):
    request = Request()
    request.session = SimpleNamespace(revision=REVISIONS["2025-03-26"])
    assert answer(body, request) == outcome
    watched = (body, request, VALUE, NEWEST, request.session, *TOOLS.values(), *ROUTES.values())
    assert_level(lambda: answer(body, request), *watched)


@pytest.mark.parametrize(("sent", "status"), [(b"1", 200), (b"2", 400)])
def test_headers(sent, status):
    body = message(name="mirrored")
    pairs = [
        (b"mcp-protocol-version", NEWEST.version.encode()),
        ("Mcp-Method", " tools/call "),
        (b"mcp-name", b"mirrored"),
        (b"mcp-param-a", sent),
        (b"content-length", b"%d" % len(body)),
        *[(b"accept", b"*/*")] * 2,
    ]
    assert answer(body, Request(pairs)) == status
    assert_level(lambda: answer(body, Request(pairs)), body, pairs, *pairs, pairs[2][1])


@pytest.mark.parametrize("kind", [dict, MappingProxyType])
def test_headers_from_a_mapping(kind):
    body, name = message(name="value"), "".join(["val", "ue"])
    headers = kind(
        {"MCP-Protocol-Version": NEWEST.version, "Mcp-Method": "tools/call", "Mcp-Name": name}
    )
    assert answer(body, lone_request(headers)) == 200
    assert_level(lambda: answer(body, lone_request(headers)), headers, name)


def test_the_codec():
    encoded = codec.encode(VALUE)
    refusal = RefusalError(429, "Slow down", VALUE, {"retry-after": "1"})

    def use():
        codec.one_line(codec.quote(encoded))
        codec.encode(["\ud800", VALUE])
        codec.error_reply(MCPError(1, "message", VALUE), encoded)
        reply = codec.error_reply(refusal)
        return reply.headers, reply._asgi_start(), repr(reply)

    assert_level(use, encoded, VALUE, refusal, refusal.headers)


def test_the_ring():
    head, kept = b'{"event":1', Ring(100)

    def use():
        ring = Ring(100)
        cursors, framing = [Cursor(ring), Cursor(kept)], Framing(head, head, head, head)
        ring.append(1, head, head)
        kept.append(2, head, head)
        assert framing.drain(cursors, 2, 1_000)
        with suppress(ValueError):
            ring.append(3, head * 100, head)
        with suppress(TypeError):
            framing.drain([*cursors, head], 2, 1_000)

    assert_level(use, head, kept)


def test_a_dropped_ring_frees_its_buffer():
    """It comes from malloc, where tracemalloc does not look."""
    event, process = b"x" * MIB, psutil.Process()
    before = process.memory_info().rss
    for _ in range(256):
        Ring(2 * MIB).append(1, event, b"")
    assert process.memory_info().rss - before < 100 * MIB


def test_a_cycle_through_a_call_and_its_request_is_collected():
    class View:
        pass

    request = Request()
    request.view = view = View()
    view.call = router.route(message(name="value"), request)
    alive = weakref.ref(view)
    del request, view
    gc.collect()
    assert alive() is None

"""The HTTP rules, and the router's refusals, under each HTTP server."""

import codecs
import contextlib
import json

import pytest

from tests.support.deployments import deploy
from tests.support.wire import LEGACY, MODERN, REVISIONS, Wire, connect_raw, message, text_of

ADD = message("tools/call", {"name": "add", "arguments": {"a": 1, "b": 2}})
CLEAN = json.dumps(ADD).encode()


@pytest.fixture
def wire(any_runner):
    with Wire(any_runner.url) as opened:
        yield opened


def refusal(response):
    return response.status, response.reply()["error"]["code"]


def test_a_result_carries_its_type_and_the_servers_name(wire):
    response = wire.post(ADD)
    assert response.headers["content-type"] == "application/json"
    assert response.reply() == {
        "jsonrpc": "2.0",
        "id": ADD["id"],
        "result": {
            "content": [{"type": "text", "text": "3"}],
            "structuredContent": 3,
            "resultType": "complete",
            "_meta": {
                "io.modelcontextprotocol/serverInfo": {"name": "test-app", "version": "1.2.3"}
            },
        },
    }


def test_requests_as_real_clients_send_them(wire):
    pretty = json.dumps(ADD, indent=2).replace("\n", "\r\n").encode()
    responses = [
        wire.post(ADD, path="/mcp/"),
        wire.post(ADD, path="/mcp?trace=1"),
        *(wire.post(ADD, {"accept": accept}) for accept in ("application/json", "*/*", None)),
        wire.post(ADD, {"mcp-session-id": "left-over"}),
        wire.post(ADD, {"host": "LOCALHOST:1"}),
        wire.post(ADD, {"host": "[::1]:1"}),
        wire.post(ADD, {"x-name": "Zoë".encode()}),
        wire.post(ADD, body=codecs.BOM_UTF8 + CLEAN),
        wire.post(ADD, body=pretty),
        wire.post(ADD, body=iter([CLEAN[:10], CLEAN[10:]])),
        wire.post(ADD | {"id": float(ADD["id"])}),
    ]
    assert [text_of(response.reply()) for response in responses] == ["3"] * len(responses)


def test_a_client_that_takes_no_stream_gets_json_even_with_progress(wire):
    params = {"name": "steps", "arguments": {"total": 2}}
    response = wire.send("tools/call", params, {"progressToken": 1}, {"accept": "*/*"})
    assert not response.is_stream
    assert text_of(response.reply()) == "done"


@pytest.mark.parametrize("id", [0, -1, 2**70, "", "a\nb\u2028", "null"])
def test_an_id_comes_back_as_it_was(server, id):
    with Wire(server.url) as wire:
        assert wire.post(ADD | {"id": id}).reply()["id"] == id


def test_malformed_messages(wire):
    bodies = {
        b" ": -32700,
        b"{oops": -32700,
        CLEAN[:-1]: -32700,
        CLEAN.replace(b"add", b"\xff"): -32700,
        b'{"jsonrpc":"2.0","id":1,"method":"x","params":5, oops': -32700,
        b"5": -32600,
        b"[]": -32600,
        b"[" + CLEAN + b"]": -32600,
        CLEAN.replace(b'"2.0"', b'"1.0"'): -32600,
        json.dumps(ADD | {"id": None}).encode(): -32600,
        json.dumps(ADD | {"id": 1.5}).encode(): -32600,
        json.dumps(ADD | {"method": 5}).encode(): -32600,
        json.dumps(ADD | {"params": []}).encode(): -32600,
        json.dumps(ADD | {"params": {"name": "add"}}).encode(): -32602,
        b"[" * 1_000_000: -32600,
    }
    for body, code in bodies.items():
        assert refusal(wire.post(ADD, body=body)) == (400, code), body[:80]


def test_each_protocol_error_has_its_status(wire):
    for wrong in ({"mcp-name": "sub"}, {"mcp-name": None}, {"mcp-method": "tools/list"}):
        assert refusal(wire.post(ADD, wrong)) == (400, -32020)
    assert refusal(wire.post(ADD, {"mcp-protocol-version": None})) == (400, -32020)
    assert refusal(wire.start("in_region", region="a")) == (400, -32020)
    assert refusal(wire.send("no/such")) == (404, -32601)
    assert refusal(wire.send("ping")) == (404, -32601)
    assert refusal(wire.start("nothing")) == (200, -32602)

    future = CLEAN.replace(MODERN.encode(), b"2099-01-01")
    response = wire.post(ADD, {"mcp-protocol-version": "2099-01-01"}, body=future)
    error = response.reply()["error"]
    assert (response.status, error["code"]) == (400, -32022)
    assert error["data"] == {"supported": list(REVISIONS), "requested": "2099-01-01"}

    wire.capabilities = {}
    assert refusal(wire.start("ask_name")) == (400, -32021)


def test_other_methods_and_paths(wire):
    for method in ("GET", "DELETE", "PUT"):
        assert refusal(wire.http(method)) == (405, -32600)
    assert "The MCP endpoint is /mcp" in wire.post(ADD, path="/sse").reply()["error"]["message"]
    assert wire.http("GET", path="/health").reply() == {"status": "ok"}
    assert wire.http("GET", path="/.well-known/oauth-protected-resource/mcp").status == 404
    assert wire.post({"jsonrpc": "2.0", "method": "notifications/x"}).status == 202


def test_a_websocket_is_refused(any_runner):
    upgrade = (
        b"GET /mcp HTTP/1.1\r\nhost: localhost\r\nconnection: upgrade\r\nupgrade: websocket\r\n"
        b"sec-websocket-version: 13\r\nsec-websocket-key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
    )
    with connect_raw(any_runner, upgrade) as connection:
        assert connection.recv(100).split()[1] in (b"403", b"405")


@pytest.mark.parametrize(
    "origin",
    ["https://evil.test", "null", "", "http://localhost.evil.test", "http://é.test".encode()],
)
def test_a_foreign_origin_is_refused(wire, origin):
    response = wire.post(ADD, {"origin": origin})
    assert response.status == 403
    assert "allowed_origins" in response.reply()["error"]["message"]


def test_a_foreign_host_is_refused_with_the_setting_to_change(wire):
    for host in ("mcp.example.test", "localhost.evil.test", "evil.test@localhost"):
        response = wire.post(ADD, {"host": host})
        assert response.status == 403
        assert "allowed_hosts" in response.reply()["error"]["message"]


def test_cors_comes_before_authentication(wire):
    origin = {"origin": "http://localhost:6274"}
    wanted = {"access-control-request-headers": "mcp-param-a", "authorization": "Bearer runtime"}
    preflight = wire.http("OPTIONS", headers=origin | wanted)
    assert preflight.status == 204
    assert preflight.headers["access-control-allow-headers"] == "mcp-param-a"
    streamed = wire.message("tools/call", {"name": "steps", "arguments": {"total": 1}})
    streamed["params"]["_meta"]["progressToken"] = 1
    for response in (preflight, wire.post(ADD, origin), wire.post(streamed, origin)):
        assert response.headers.get_all("access-control-allow-origin") == [origin["origin"]]
        assert "Mcp-Session-Id" in response.headers["access-control-expose-headers"]


def test_allowed_hosts_and_origins_come_from_the_environment():
    env = {
        "MERGANSER_ALLOWED_HOSTS": "mcp.example.test, *.inner.test",
        "MERGANSER_ALLOWED_ORIGINS": "https://app.example.test,tools.test",
    }
    statuses = {
        ("host", "mcp.example.test:443"): 200,
        ("host", "a.inner.test"): 200,
        ("host", "localhost"): 200,
        ("host", "badinner.test"): 403,
        ("origin", "https://app.example.test"): 200,
        ("origin", "http://tools.test:3000"): 200,
        ("origin", "http://app.example.test"): 403,
        ("origin", "https://app.example.test:8443"): 403,
        ("origin", "http://localhost"): 403,
    }
    with deploy(env=env) as server, Wire(server.url) as wire:
        assert {header: wire.post(ADD, dict([header])).status for header in statuses} == statuses


def test_a_declared_length_over_the_limit_is_refused_before_the_body(any_runner):
    head = b"POST /mcp HTTP/1.1\r\nhost: localhost\r\ncontent-length: 10000000000\r\n\r\n"
    with connect_raw(any_runner, head) as connection:
        assert connection.recv(1000).startswith(b"HTTP/1.1 413")


def test_a_chunked_body_over_the_limit_is_refused(any_runner):
    head = b"POST /mcp HTTP/1.1\r\nhost: localhost\r\ntransfer-encoding: chunked\r\n\r\n"
    with connect_raw(any_runner, head) as connection:
        with contextlib.suppress(ConnectionError):
            connection.sendall(b"400001\r\n" + b" " * 0x400001 + b"\r\n")
        assert connection.recv(1000).startswith(b"HTTP/1.1 413")


def test_a_large_argument_arrives_whole(wire):
    text = "é" * 500_000
    assert text_of(wire.call("echo", text=text)) == text


@pytest.mark.parametrize("revision", [MODERN, LEGACY])
def test_a_stream_has_one_message_to_a_line(server, revision):
    params = {"name": "chatter", "arguments": {"text": "a\u2028b\u2029\x85\r\n"}}
    with Wire(server.url, revision) as wire:
        response = wire.send("tools/call", params, {"io.modelcontextprotocol/logLevel": "info"})
        assert response.headers["x-accel-buffering"] == "no"
        text = response.raw.read().decode()
    assert text.splitlines() == text.split("\n")[:-1]
    messages = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]
    assert messages[0]["params"]["data"] == text_of(messages[1]) == params["arguments"]["text"]


def test_logs_are_sent_only_if_a_stateless_request_asks(server):
    with Wire(server.url) as wire:
        assert len(wire.start("chatter").rest()) == 1


def test_granians_rust_tasks_are_refused():
    with deploy("asgi", options=["--task-impl", "rust"]) as server, Wire(server.url) as wire:
        reply = wire.post(ADD).reply()
        if "falling back to asyncio" in server.log:  # granian has them only on Python 3.11
            assert text_of(reply) == "3"
        else:
            assert "--task-impl rust" in reply["error"]["message"]

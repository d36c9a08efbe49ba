"""A real server process as an OAuth resource server, with a local issuer."""

import asyncio
import json
import time

import httpx2
import pytest
from mcp import Client
from mcp.client.oauth import BrowserAuth

from tests.support.issuer import Issuer
from tests.support.servers import serve

APP = "tests.auth.guarded_app:mcp"
STATELESS, SESSIONS = "2026-07-28", "2025-11-25"
METAL = {"name": "metal", "value": "g"}
ADMIN_ONLY = [
    ("tools/call", {"name": "purge"}),
    ("tools/call", {"name": "rebuild"}),
    ("resources/read", {"uri": "vault://index"}),
    ("resources/read", {"uri": "vault://boxes/gold"}),
    ("prompts/get", {"name": "audit", "arguments": {"metal": "gold"}}),
    ("completion/complete", {"ref": {"type": "ref/prompt", "name": "audit"}, "argument": METAL}),
    (
        "completion/complete",
        {"ref": {"type": "ref/resource", "uri": "vault://boxes/{metal}"}, "argument": METAL},
    ),
]


@pytest.fixture(scope="module")
def issuer():
    with Issuer() as running:
        yield running


@pytest.fixture(scope="module", params=[1, 2], ids=["one-worker", "two-workers"])
def server(issuer, request):
    with serve(APP, "--workers", request.param, env={"TEST_ISSUER": issuer.url}) as running:
        yield running
        assert "Traceback" not in running.log
        assert "eyJ" not in running.log, "every JWT starts so"


@pytest.fixture
def connect(server, issuer):
    """Each request gets a new connection, so with two workers about half are forwarded."""
    with httpx2.Client(headers={"connection": "close"}, trust_env=False) as http:
        yield lambda scope="read", **claims: Caller(
            http, server.url, issuer.mint(server.url, scope, **claims)
        )


class Caller:
    """Plain HTTP, for what the official client hides or would never send."""

    def __init__(self, http, url, token):
        self.http, self.url, self.token, self.session = http, url, token, None

    def send(self, verb, message=None, headers=None, stream=False):
        headers = {"accept": "application/json, text/event-stream", **(headers or {})}
        if self.token:
            headers["authorization"] = f"Bearer {self.token}"
        if self.session:
            headers |= {"mcp-session-id": self.session, "mcp-protocol-version": SESSIONS}
        request = self.http.build_request(verb, self.url, json=message, headers=headers)
        return self.http.send(request, stream=stream)

    def call(self, method, stream=False, **params):
        headers, meta = {}, {"progressToken": 1}
        if not self.session:
            meta["io.modelcontextprotocol/protocolVersion"] = STATELESS
            meta["io.modelcontextprotocol/clientCapabilities"] = {"elicitation": {"form": {}}}
            headers = {"mcp-protocol-version": STATELESS, "mcp-method": method}
            if name := params.get("name") or params.get("uri"):
                headers["mcp-name"] = name
        message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": {**params, "_meta": meta}}
        return self.send("POST", message, headers, stream)

    def speaking(self, version):
        if version == SESSIONS:
            client = {"name": "test", "version": "1"}
            params = {"protocolVersion": version, "capabilities": {}, "clientInfo": client}
            message = {"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": params}
            self.session = self.send("POST", message).headers["mcp-session-id"]
            self.send("POST", {"jsonrpc": "2.0", "method": "notifications/initialized"})
        return self


def last_message(response):
    if "event-stream" not in response.headers["content-type"]:
        return response.json()
    lines = response.read().decode().splitlines()
    return json.loads([line[5:] for line in lines if line.startswith("data:")][-1])


def assert_needs_admin(response):
    assert response.status_code == 403
    assert response.headers["content-type"] == "application/json"
    challenge = response.headers["www-authenticate"]
    assert 'error="insufficient_scope"' in challenge
    assert 'scope="admin read"' in challenge
    assert "resource_metadata=" in challenge


@pytest.mark.parametrize(("mode", "version"), [("auto", STATELESS), ("legacy", SESSIONS)])
async def test_the_official_client_signs_in_and_steps_up(server, issuer, mode, version):
    issuer.granted_scopes.clear()

    async def browse(url):
        async with httpx2.AsyncClient(follow_redirects=True, trust_env=False) as browser:
            (await browser.get(url)).raise_for_status()

    async with asyncio.TaskGroup() as tabs:

        async def open_url(url):
            tabs.create_task(browse(url))

        auth = BrowserAuth("test", open_url=open_url)
        async with Client(server.url, auth=auth, mode=mode) as client:
            assert client.protocol_version == version
            assert (await client.call_tool("whoami")).content[0].text == "alice"
            assert issuer.granted_scopes == [{"read"}]
            assert (await client.call_tool("purge")).content[0].text == "purged"
            assert (await client.read_resource("vault://boxes/gold")).contents[0].text == "gold"
            assert (await client.call_tool("whoami")).content[0].text == "alice"
    assert issuer.granted_scopes == [{"read"}, {"read", "admin"}]


def test_a_stranger_is_pointed_at_the_metadata(server, issuer, connect):
    stranger = connect()
    stranger.token = None
    response = stranger.call("tools/list")
    metadata_url = f"{server.origin}/.well-known/oauth-protected-resource/mcp"
    challenge = response.headers["www-authenticate"]
    assert response.status_code == 401
    assert challenge.startswith("Bearer ")
    assert f'resource_metadata="{metadata_url}"' in challenge
    assert "error=" not in challenge
    metadata = stranger.http.get(metadata_url).json()
    assert (metadata["resource"], metadata["authorization_servers"]) == (server.url, [issuer.url])


@pytest.mark.parametrize("claims", [{"aud": "another"}, {"iss": "another"}, {"seconds": -1}])
def test_a_bad_token_is_401(connect, claims):
    response = connect(**claims).call("tools/list")
    assert response.status_code == 401
    assert 'error="invalid_token"' in response.headers["www-authenticate"]


def test_a_token_in_the_query_does_not_count(connect):
    caller = connect()
    caller.url, caller.token = f"{caller.url}?access_token={caller.token}", None
    assert caller.call("tools/list").status_code == 401


@pytest.mark.parametrize("version", [STATELESS, SESSIONS])
def test_scopes_guard_every_kind_of_item(connect, version):
    reader, admin = connect().speaking(version), connect("admin").speaking(version)
    for method, params in ADMIN_ONLY:
        assert_needs_admin(reader.call(method, **params))
        result = last_message(admin.call(method, **params))["result"]
        assert not result.get("isError"), result
    assert "purge" in [tool["name"] for tool in reader.call("tools/list").json()["result"]["tools"]]


@pytest.mark.parametrize("uri", ["vault://index", "vault://boxes/gold"])
def test_scopes_guard_subscriptions(connect, uri):
    assert_needs_admin(connect().speaking(SESSIONS).call("resources/subscribe", uri=uri))
    admin = connect("admin").speaking(SESSIONS)
    assert admin.call("resources/subscribe", uri=uri).json()["result"] == {}

    wanted = {"resourceSubscriptions": [uri]}
    assert_needs_admin(connect().call("subscriptions/listen", notifications=wanted))
    stream = connect("admin").call("subscriptions/listen", stream=True, notifications=wanted)
    first = next(line for line in stream.iter_lines() if line.startswith("data:"))
    stream.close()
    assert json.loads(first[5:])["params"]["notifications"] == wanted


def test_a_session_serves_its_principal_alone(connect):
    alice = connect().speaking(SESSIONS)
    renewed, bob, stranger = connect(jti="2"), connect(sub="bob"), connect()
    renewed.session = bob.session = stranger.session = alice.session
    stranger.token = None
    for _ in range(4):
        for caller, status in ((bob, 404), (stranger, 401)):
            assert caller.call("tools/call", name="whoami").status_code == status
            assert caller.send("GET").status_code == status
            assert caller.send("DELETE").status_code == status
        assert renewed.call("ping").json()["result"] == {}
    assert alice.send("DELETE").is_success
    assert alice.call("ping").status_code == 404


def test_each_request_of_a_session_has_its_own_tokens_scopes(connect):
    admin, reader = connect("admin").speaking(SESSIONS), connect()
    reader.session = admin.session
    assert admin.call("tools/call", name="purge").status_code == 200
    assert_needs_admin(reader.call("tools/call", name="purge"))


def test_request_state_serves_its_principal_alone(connect):
    state = connect().call("tools/call", name="confirm").json()["result"]["requestState"]
    answers = {"sure": {"action": "accept", "content": {"sure": True}}}
    retry = {"name": "confirm", "requestState": state, "inputResponses": answers}
    assert connect(sub="bob").call("tools/call", **retry).json()["error"]["code"] == -32602
    result = connect(jti="2").call("tools/call", **retry).json()["result"]
    assert result["content"][0]["text"] == "accept"


def test_streams_end_when_their_token_expires(connect):
    expiry = time.time() + 1.5
    stateless, session = connect(exp=expiry), connect(exp=expiry).speaking(SESSIONS)
    wanted = {"toolsListChanged": True}
    listening = stateless.call("subscriptions/listen", stream=True, notifications=wanted)
    getting = session.send("GET", stream=True)
    assert (listening.status_code, getting.status_code) == (200, 200)
    getting.read()
    assert time.time() >= expiry
    assert last_message(listening)["error"]["code"] == 401
    assert session.send("GET").status_code == 401


def test_an_issuer_that_is_down_is_503():
    with (
        Issuer() as issuer,
        serve(APP, env={"TEST_ISSUER": issuer.url}) as server,
        httpx2.Client(trust_env=False) as http,
    ):
        issuer.routes["/jwks"] = lambda _: (500, {})
        response = Caller(http, server.url, issuer.mint(server.url)).call("tools/list")
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")
        assert issuer.url in server.log

"""The peers' ways to say who may call what."""

import time

import httpx2
import jwt
import pytest
from starlette.responses import PlainTextResponse

from merganser.compat import fastmcp, sdk
from merganser.testing import Client
from tests.support.peer import Peer

SECRET = "a secret of more than thirty-two bytes"
TOKENS = {
    "reader": {"client_id": "ada", "scopes": ["read"]},
    "writer": {"client_id": "bob", "scopes": ["read", "write"]},
    "nobody": {"client_id": "eve", "scopes": []},
    "expired": {"client_id": "old", "scopes": ["read"], "expires_at": 1},
}


def caller(url, mode, token):
    peer = Peer(url, mode)
    if token:
        peer.http.headers["Authorization"] = f"Bearer {token}"
    return peer


def status(url, token):
    with caller(url, "auto", token) as peer:
        return peer.post("tools/call", name="who", arguments={}).status_code


def test_the_sdks_token_verifier(host, mode):
    class Verifier:
        async def verify_token(self, token):
            return sdk.AccessToken(token=token, **TOKENS[token]) if token in TOKENS else None

    auth = sdk.AuthSettings(
        issuer_url="https://issuer.example",
        resource_server_url="https://shop.example/mcp",
        required_scopes=["read"],
    )
    server = sdk.MCPServer("shop", token_verifier=Verifier(), auth=auth)

    @server.tool()
    def who() -> str:
        return sdk.get_access_token().client_id

    url = host(server.streamable_http_app())
    statuses = [status(url, token) for token in (None, "forged", "expired", "nobody", "reader")]
    assert statuses == [401, 401, 401, 403, 200]
    with caller(url, mode, "reader") as peer:
        assert peer.text("who") == "ada"
        found = peer.http.get(url.replace("/mcp", "/.well-known/oauth-protected-resource/mcp"))
    assert found.json()["authorization_servers"] == ["https://issuer.example/"]


@pytest.mark.parametrize("is_mounted", [False, True])
def test_fastmcps_checks_hide_and_refuse(host, mode, is_mounted):
    server = fastmcp.FastMCP("shop", auth=fastmcp.StaticTokenVerifier(TOKENS, ["read"]))
    owner, deleted = fastmcp.FastMCP("child") if is_mounted else server, []

    @owner.tool
    def who() -> str:
        return f"{fastmcp.get_access_token().client_id} {fastmcp.get_http_headers()['x-shop']}"

    @owner.tool(auth=fastmcp.require_scopes("write"))
    def delete() -> None:
        deleted.append(fastmcp.get_access_token().client_id)

    if is_mounted:
        server.mount(owner)
    url = host(server.http_app())
    assert [status(url, token) for token in (None, "forged", "expired", "nobody")] == [401] * 4
    for token, offered in (("reader", ["who"]), ("writer", ["who", "delete"])):
        with caller(url, mode, token) as peer:
            peer.http.headers["X-Shop"] = "7"
            assert [t["name"] for t in peer.request("tools/list")["result"]["tools"]] == offered
            assert peer.text("who") == f"{TOKENS[token]['client_id']} 7"
            peer.call("delete")
    assert deleted == ["bob"]


def test_fastmcps_jwt_verifier(host):
    expected = {"issuer": "https://issuer.example", "audience": "shop"}
    verifier = fastmcp.JWTVerifier(public_key=SECRET, algorithm="HS256", **expected)
    server = fastmcp.FastMCP("shop", auth=verifier)
    server.tool(name="who")(lambda: "you")
    url = host(server.http_app())
    good = {"iss": expected["issuer"], "aud": "shop", "sub": "ada", "exp": time.time() + 600}
    assert status(url, jwt.encode(good, SECRET)) == 200
    for change in ({"iss": "https://other.example"}, {"aud": "other"}, {"exp": 1}):
        assert status(url, jwt.encode(good | change, SECRET)) == 401
    assert status(url, jwt.encode(good, SECRET[::-1])) == 401
    assert status(url, jwt.encode(good, None, "none")) == 401


def test_a_subclass_that_guards_call_tool_is_obeyed(connect, mode):
    class Guarded(sdk.MCPServer):
        async def call_tool(self, name, arguments, *rest):
            if name == "delete":
                raise sdk.ToolError("Read only")
            return await super().call_tool(name, arguments, *rest)

    server = Guarded("shop")
    server.tool("who")(lambda: "you")
    server.tool("delete")(lambda: "deleted")
    peer = connect(server.streamable_http_app(), mode)
    assert (peer.text("who"), peer.text("delete")) == ("you", "Read only")


@pytest.mark.parametrize("protection", [True, False])
def test_fastmcps_origin_check_covers_routes(host, protection):
    server = fastmcp.FastMCP("shop")
    server.custom_route("/hook", ["POST"])(lambda request: PlainTextResponse("ran"))
    origin = host(server.http_app(host_origin_protection=protection)).removesuffix("/mcp")
    with httpx2.Client(base_url=origin, trust_env=False) as http:
        sent = ({}, {"Origin": origin}, {"Origin": "https://other.example"})
        statuses = [http.post("/hook", headers=headers).status_code for headers in sent]
    assert statuses == [200, 200, 403 if protection else 200]


@pytest.mark.parametrize("kind", [sdk.FastMCP, sdk.MCPServer, fastmcp.FastMCP])
@pytest.mark.parametrize(("scopes", "text"), [("admin", "fixed"), (None, "from the template")])
def test_a_resource_that_some_see_comes_before_a_template(kind, scopes, text):
    server = kind("shop")

    @server.resource("notes://admin", visible=lambda auth: "admin" in auth.scopes)
    def fixed() -> str:
        return "fixed"

    @server.resource("notes://{name}")
    def template(name: str) -> str:
        return "from the template"

    with Client(server, scopes=scopes) as client:
        assert client.read_resource("notes://admin").contents[0].text == text

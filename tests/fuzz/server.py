"""The server under the fuzzer, and a good request for each of its paths. No handler ever fails."""

from typing import Annotated, Literal

import msgspec

from merganser import Context, MCPServer
from merganser.protocol.revisions import NEWEST

mcp = MCPServer("fuzzed")


class Database(msgspec.Struct):
    zone: Annotated[str, msgspec.Meta(extra_json_schema={"x-mcp-header": "Zone"})]
    tags: list[str] = []


class Confirmation(msgspec.Struct):
    sure: bool


@mcp.tool
def add(a: int, b: int) -> int:
    return a % 1_000 + b % 1_000


@mcp.tool
async def echo(text: str) -> str:
    return text


@mcp.tool
def query(db: Database) -> Database:
    return db


@mcp.tool
async def confirm(ctx: Context) -> str:
    return (await ctx.elicit("Sure?", Confirmation, key="sure")).action


@mcp.tool(scopes=["admin"])
def purge() -> str:
    raise AssertionError("No caller has this scope")


@mcp.resource("files://{repo}/{+path}{?limit}")
def file(repo: str, path: str, limit: int = 5) -> str:
    return path


@mcp.prompt
def greet(tone: Literal["warm", "cold"]) -> str:
    return tone


def request(method, **params):
    meta = {
        "io.modelcontextprotocol/protocolVersion": NEWEST.version,
        "io.modelcontextprotocol/clientCapabilities": {"elicitation": {"form": {}}},
        "io.modelcontextprotocol/logLevel": "info",
        "progressToken": 1,
    }
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": {**params, "_meta": meta}}


ANSWERS = {"sure": {"action": "accept", "content": {"sure": True}}}
MESSAGES = [
    request("tools/call", name="add", arguments={"a": 1, "b": 2}),
    request("tools/call", name="echo", arguments={"text": 'a "b"\n'}),
    request("tools/call", name="query", arguments={"db": {"zone": "eu", "tags": ["a"]}}),
    request("tools/call", name="confirm"),
    request("tools/call", name="confirm", inputResponses=ANSWERS),
    request("tools/call", name="confirm", inputResponses=ANSWERS, requestState="1.e30.forged"),
    request("tools/call", name="purge"),
    request("tools/list"),
    request("resources/templates/list", cursor="1"),
    request("resources/read", uri="files://a/b%20c/d?limit=3"),
    request("prompts/get", name="greet", arguments={"tone": "warm"}),
    request(
        "completion/complete",
        ref={"type": "ref/prompt", "name": "greet"},
        argument={"name": "tone", "value": "w"},
    ),
    request("server/discover"),
    request("tasks/get", taskId="1.e30.forged"),
    request("subscriptions/listen", notifications={"toolsListChanged": True}),
    {"jsonrpc": "2.0", "id": "a", "method": "initialize", "params": {"protocolVersion": "1"}},
    {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}},
    {"jsonrpc": "2.0", "id": 1, "result": {}},
    [request("tools/list"), {"jsonrpc": "2.0", "id": 2, "method": "ping"}],
]


def headers_for(message):
    """What a client would send with the message, as far as its shape allows."""
    headers = {"mcp-protocol-version": NEWEST.version}
    if isinstance(message, dict) and isinstance(params := message.get("params"), dict):
        headers["mcp-method"] = str(message.get("method"))
        headers["mcp-name"] = str(params.get("name") or params.get("uri") or params.get("taskId"))
        headers["mcp-param-zone"] = "eu"
    return headers

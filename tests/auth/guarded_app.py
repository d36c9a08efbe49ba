"""A server that takes the tokens of the issuer that TEST_ISSUER names."""

import os
import sys
from typing import Literal

import msgspec

from merganser import Context, JWTVerifier, MCPServer

port = sys.argv[sys.argv.index("--port") + 1]
verifier = JWTVerifier(
    issuer=os.environ["TEST_ISSUER"],
    audience=f"http://127.0.0.1:{port}/mcp",
    scopes_supported=["read"],
)
mcp = MCPServer("guarded", auth=verifier)


class Confirmation(msgspec.Struct):
    sure: bool


@mcp.tool(scopes=["read"])
async def whoami(ctx: Context) -> str:
    return ctx.auth.subject


@mcp.tool(scopes=["admin"])
async def purge() -> str:
    return "purged"


@mcp.tool(scopes=["admin"])
async def rebuild(ctx: Context) -> str:
    await ctx.report_progress(1)
    return "rebuilt"


@mcp.tool
async def confirm(ctx: Context) -> str:
    return (await ctx.elicit("Sure?", Confirmation, key="sure")).action


@mcp.resource("vault://index", scopes=["admin"])
def index() -> str:
    return "gold, silver"


@mcp.resource("vault://boxes/{metal}", scopes=["admin"])
def box(metal: Literal["gold", "silver"]) -> str:
    return metal


@mcp.prompt(scopes=["admin"])
def audit(metal: Literal["gold", "silver"]) -> str:
    return f"Count the {metal}"

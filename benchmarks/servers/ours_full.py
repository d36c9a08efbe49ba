"""Merganser with what the stream, worker, growth and soak runs need."""

import asyncio
import os
from dataclasses import dataclass

from benchmarks.servers import work
from merganser import Context, MCPServer, ToolError

mcp = MCPServer("bench", "1.0.0")
mcp.tool(work.add)
mcp.tool(work.add_sync)


@mcp.resource(work.FEED)
async def feed() -> str:
    return "news"


@mcp.tool
async def burst(count: int) -> int:
    for _ in range(count):
        mcp.notify_resource_updated(work.FEED)
    return count


@mcp.tool
async def pid() -> int:
    return os.getpid()


@mcp.tool
async def length(text: str) -> int:
    return len(text)


@mcp.tool
async def add_tools(count: int) -> int:
    for n in range(count):
        mcp.tool(f"add_{n}")(work.add)
    return count


@mcp.tool
async def add_templates(count: int) -> int:
    async def item(key: str) -> str:
        return key

    for n in range(count):
        mcp.resource_template(f"bench://shelf{n}/{{key}}", name=f"shelf{n}")(item)
    return count


@mcp.tool
async def refuse() -> str:
    raise ToolError("Refused.")


@mcp.tool
async def crash() -> str:
    raise RuntimeError("On purpose")


@mcp.tool
async def report(seconds: float, ctx: Context) -> str:
    await ctx.report_progress(1, 2)
    await asyncio.sleep(seconds)
    return "done"


@dataclass
class Confirmation:
    sure: bool


@mcp.tool
async def confirm(ctx: Context) -> str:
    return (await ctx.elicit("Sure?", Confirmation)).action

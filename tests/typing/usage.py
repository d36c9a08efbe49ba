"""Never run, only checked. An ignore that is not needed is an error, so each proves a refusal."""

# pyright: reportUnnecessaryTypeIgnoreComment=true

from typing import Any, assert_type

import msgspec

from merganser import (
    AuthResult,
    Call,
    Context,
    MCPServer,
    MCPView,
    Next,
    prompt,
    resource,
    resource_template,
    tool,
)
from merganser.otel import OpenTelemetry
from merganser.schema import Tool
from merganser.testing import AsyncClient, Client, ToolResult

mcp = MCPServer("typed")
mcp.middleware(OpenTelemetry())


class Sure(msgspec.Struct):
    sure: bool


@mcp.tool
def bare(a: int) -> int:
    return a


@mcp.tool("name", scopes=["write"])
async def with_options(a: int) -> str:
    return str(a)


@mcp.prompt
def greet(name: str) -> str:
    return name


@mcp.resource("notes://{id}")
async def note(id: int) -> bytes:
    return bytes(id)


@greet.completion("name")
def names(typed: str) -> list[str]:
    return [typed]


@mcp.middleware
async def passes(call: Call, next: Next) -> dict[str, Any]:
    return await next(call)


async def functions_keep_their_signatures() -> None:
    assert_type(bare(1), int)
    assert_type(await with_options(a=1), str)
    assert_type(greet(name="a"), str)
    assert_type(await note(1), bytes)
    assert_type(names("a"), list[str])
    bare("a")  # type: ignore[arg-type]
    await with_options()  # type: ignore[call-arg]
    greet(1)  # type: ignore[arg-type]
    await note("a")  # type: ignore[arg-type]
    mcp.tool(scope="write")  # type: ignore[call-overload]


class View(MCPView):
    name = "typed"
    sse = True

    async def authenticate(self) -> AuthResult:
        return AuthResult(subject=self.request.get_header("x-user"))

    @tool
    def bare(self, a: int) -> int:
        return a

    @tool(description="Described.", scopes=["write"])
    async def with_options(self, a: int) -> str:
        return str(a)

    @prompt
    def greet(self, name: str) -> str:
        return name

    @resource("notes://all")
    def notes(self) -> str:
        return ""

    @resource_template("notes://{id}")
    async def note(self, id: int) -> bytes:
        return bytes(id)

    @note.completion("id")
    def ids(self, typed: str) -> list[str]:
        return [typed]


async def methods_keep_their_signatures(view: View) -> None:
    assert_type(view.bare(1), int)
    assert_type(await view.with_options(a=1), str)
    assert_type(view.ids("a"), list[str])
    view.bare("a")  # type: ignore[arg-type]


async def elicit_gives_the_type(ctx: Context) -> None:
    answer = await ctx.elicit("Sure?", Sure)
    assert_type(answer.data, Sure | None)
    if answer.action == "accept":
        assert_type(answer.data, Sure)
    blocking = ctx.sync.elicit("Sure?", Sure)
    if blocking.action == "accept":
        assert_type(blocking.data, Sure)
    assert_type(ctx.sync.elicit("Sure?", {"type": "object"}).data, dict[str, Any] | None)
    assert_type(ctx.sync.sample("Hi").text, str)
    ctx.sync.report_progress("half")  # type: ignore[arg-type]


async def clients() -> None:
    with Client(View, scopes=["write"], answers=["decline"]) as client:
        assert_type(client.call_tool("bare", {"a": 1}), ToolResult)
        client.call_tool(1)  # type: ignore[arg-type]
    async with AsyncClient(mcp, revision="2025-11-25") as other:
        assert_type(await other.list_tools(), list[Tool])

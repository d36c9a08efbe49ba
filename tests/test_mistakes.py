"""A newcomer's mistakes get a message that names the cure, and never pass in silence."""

import contextlib
from dataclasses import dataclass

import pytest

from merganser import Context, MCPServer, ResourceNotFoundError
from merganser.testing import Client


@dataclass
class Confirmation:
    sure: bool


@contextlib.asynccontextmanager
async def lifespan():
    yield "open"


@pytest.fixture
def mcp():
    return MCPServer("newcomer", lifespan=lifespan, debug=True)


def test_an_answer_cannot_pass_for_a_yes(mcp):
    @mcp.tool
    async def as_truth(ctx: Context) -> str:
        return "deleted" if await ctx.elicit("Delete?", Confirmation) else "kept"

    @mcp.tool
    def never_awaited(ctx: Context) -> str:
        return "deleted" if ctx.elicit("Delete?", Confirmation) else "kept"

    with Client(mcp, answers=["decline", {"sure": False}]) as client:
        for _ in range(2):
            assert "look at its .action and .data" in client.call_tool("as_truth").text
        assert "call ctx.sync.elicit" in client.call_tool("never_awaited").text


def test_text_in_place_of_a_total(mcp):
    @mcp.tool
    async def work(ctx: Context):
        await ctx.report_progress(1, "Working")

    with Client(mcp) as client:
        assert "give text as message=" in client.call_tool("work").text


def test_a_client_inside_an_answer(mcp):
    @mcp.tool
    async def ask(ctx: Context) -> str:
        return (await ctx.elicit("Sure?", Confirmation)).action

    with (
        Client(mcp) as other,
        Client(mcp, answers=lambda *_: other.list_tools()) as client,
        pytest.raises(RuntimeError, match=r"use asyncio\.to_thread"),
    ):
        client.call_tool("ask")


def test_tools_and_resources_can_share_a_look_up_and_a_typed_context(mcp):
    @mcp.tool
    @mcp.resource("notes://{name}")
    def note(name: str, ctx: Context[str]) -> str:
        raise ResourceNotFoundError(f"No {name} in the {ctx.lifespan} store")

    with Client(mcp) as client:
        assert client.call_tool("note", {"name": "a"}).text == "No a in the open store"


@pytest.mark.parametrize(
    ("mistake", "cure"),
    [
        (lambda mcp: MCPServer.tool(len), "Make a server first"),
        (lambda mcp: mcp.prompt(lambda city: city).completion(len), "Name the argument"),
        (lambda mcp: mcp.tool(lambda ctx: 1), "'ctx': annotate it: with Context"),
        (lambda mcp: mcp.add_tool(len, scope="a"), "did you mean 'scopes'"),
        (
            lambda mcp: mcp.add_tool(lambda: 1, "one", annotations={"read_only_hint": True}),
            "did you mean 'readOnlyHint'",
        ),
        (lambda mcp: MCPServer("a", auth={"token": "admin"}), "StaticTokens"),
        (lambda mcp: MCPServer("a", limits={"threads": 3}), "must be a Limits"),
        (lambda mcp: MCPServer("a", lifespan=lifespan()), "leave out its parentheses"),
    ],
)
def test_mistakes_at_registration(mcp, mistake, cure):
    with pytest.raises(TypeError, match=cure):
        mistake(mcp)


def test_a_description_in_place_of_a_name(mcp, caplog):
    mcp.add_tool(lambda: 1, "Adds two numbers", annotations={"vendor/cost": 1})
    assert "Clients may refuse the tool name 'Adds two numbers'" in caplog.text

import os
import subprocess
import textwrap

import pytest

from tests.support.preloaded import python

APP = '''
import os
from typing import Annotated, Literal

import msgspec

from merganser import Context, Image, MCPServer, ToolError

print("importing\\n", end="")  # One write, which two workers cannot interleave.
mcp = MCPServer("my shop", "1.2")


class Order(msgspec.Struct):
    sure: bool
    count: Annotated[int, msgspec.Meta(ge=1)]
    code: str = "none"


@mcp.tool
def ship(zip: str, count: int = 1, tags: list[str] | None = None) -> dict:
    """Send a parcel.

    It takes a week.
    """
    print("shipping")
    return {"zip": zip, "count": count, "tags": tags}


@mcp.tool
async def order(ctx: Context) -> dict:
    answer = await ctx.elicit("Order?", Order)
    return {"action": answer.action, "data": answer.data}


@mcp.tool(task="required")
async def consult(ctx: Context) -> str:
    return (await ctx.sample("Any advice?")).text


@mcp.tool
async def work(ctx: Context) -> list:
    await ctx.report_progress(1, 2, "Half")
    await ctx.info("working")
    return [Image(b"data", "image/png")]


@mcp.tool
def fail() -> str:
    raise ToolError("Sold out.")


@mcp.tool(scopes=["admin"])
def where() -> str:
    return os.getcwd()


@mcp.resource("items://{id}")
def item(id: int) -> str:
    return "item"


@mcp.prompt
def greet(tone: Literal["warm", "cold"] = "warm") -> str:
    return tone
'''


@pytest.fixture
def project(tmp_path):
    directory = tmp_path / "it's a project"
    directory.mkdir()
    (directory / "app.py").write_text(APP)
    return directory


@pytest.fixture
def write(project):
    def write(name, source):
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_text(textwrap.dedent(source))

    return write


@pytest.fixture
def merganser(project):
    def run(*words, input="", env=None, cwd=project):
        return subprocess.run(
            [*python(), "-P", "-m", "merganser", *map(str, words)],
            cwd=cwd,
            env=os.environ | (env or {}),
            input=input,
            capture_output=True,
            text=True,
            timeout=60,
        )

    return run

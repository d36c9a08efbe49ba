"""Each of the peers' ways to serve, in a migrated script, under the official client."""

import contextlib
import os
import subprocess
import sys

import httpx2
import mcp
import pytest
from mcp.client.sse import sse_client

from tests.support.preloaded import python
from tests.support.servers import free_port, is_listening, wait_until

pytestmark = pytest.mark.anyio

SCRIPT = """\
import asyncio, contextlib, os

import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import PlainTextResponse
from starlette.routing import Mount

from {module} import Context, {cls}

PORT = int(os.environ.get("PORT", 0))


@contextlib.asynccontextmanager
async def lifespan(server):
    yield {{"db": "open"}}


mcp = {cls}("shop", lifespan=lifespan{keywords})


@mcp.tool()
async def database(ctx: Context) -> str:
    await ctx.report_progress(1, 2)
    return ctx.request_context.lifespan_context["db"]


@mcp.custom_route("/ping", methods=["GET"])
async def ping(request):
    return PlainTextResponse("pong")


if __name__ == "__main__":
    {serving}
"""
PEERS = {
    "sdk1": {"module": "mcp.server.fastmcp", "cls": "FastMCP", "keywords": ", port=PORT"},
    "sdk2": {"module": "mcp.server.mcpserver", "cls": "MCPServer", "keywords": ""},
    "fastmcp": {"module": "fastmcp", "cls": "FastMCP", "keywords": ""},
}
IN_STARLETTE = "uvicorn.run(Starlette(routes=[Mount('/api', {})], lifespan={}), port=PORT)"
OVER_HTTP = [
    ("sdk1", "mcp.run('streamable-http')", "/mcp"),
    ("sdk1", "mcp.settings.sse_path = '/events/sse'; mcp.run(transport='sse')", "/events/sse"),
    ("sdk1", "uvicorn.run(mcp.sse_app(), port=PORT)", "/sse"),
    ("sdk1", IN_STARLETTE.format("mcp.sse_app()", None), "/api/sse"),
    (
        "sdk1",
        IN_STARLETTE.format("mcp.streamable_http_app()", "lambda _: mcp.session_manager.run()"),
        "/api/mcp",
    ),
    ("sdk2", "mcp.run('streamable-http', port=PORT, streamable_http_path='/v1')", "/v1"),
    ("sdk2", "mcp.run('streamable-http', port=PORT, workers=2)", "/mcp"),
    ("sdk2", "asyncio.run(mcp.run_sse_async(port=PORT))", "/sse"),
    ("sdk2", "uvicorn.run(mcp.streamable_http_app(stateless_http=True), port=PORT)", "/mcp"),
    ("fastmcp", "mcp.run('http', port=PORT, path='/v1', show_banner=False)", "/v1"),
    ("fastmcp", "mcp.run(transport='sse', port=PORT)", "/sse"),
    ("fastmcp", "asyncio.run(mcp.run_async('streamable-http', port=PORT))", "/mcp"),
    ("fastmcp", "mcp.run('http', port=PORT, middleware=[Middleware(CORSMiddleware)])", "/mcp"),
    (
        "fastmcp",
        "app = mcp.http_app(path='/v1'); " + IN_STARLETTE.format("app", "app.lifespan"),
        "/api/v1",
    ),
]


@pytest.fixture
def migrated(tmp_path):
    def migrated(peer, serving):
        script = tmp_path / "server.py"
        script.write_text(SCRIPT.format(**PEERS[peer], serving=serving))
        subprocess.run([*python(), "-m", "merganser", "migrate", script], check=True)
        assert "merganser.compat" in script.read_text()
        return str(script)

    return migrated


@contextlib.contextmanager
def running(script):
    port = free_port()
    with subprocess.Popen([*python(), script], env=os.environ | {"PORT": str(port)}) as process:
        try:
            wait_until(lambda: process.poll() is not None or is_listening(port), 60)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


async def assert_serves(transport):
    steps = []

    async def on_progress(progress, total, message):
        steps.append((progress, total))

    async with mcp.Client(transport) as client:
        result = await client.call_tool("database", {}, progress_callback=on_progress)
    assert (result.structured_content, steps) == ({"result": "open"}, [(1, 2)])


@pytest.mark.parametrize(("peer", "serving", "path"), OVER_HTTP)
async def test_over_http(migrated, peer, serving, path):
    with running(migrated(peer, serving)) as origin:
        await assert_serves(sse_client(origin + path) if path.endswith("/sse") else origin + path)
        prefix = "/api" if path.startswith("/api") else ""
        async with httpx2.AsyncClient(trust_env=False) as http:
            assert (await http.get(f"{origin}{prefix}/ping")).text == "pong"


@pytest.mark.parametrize(
    ("peer", "serving"),
    [
        ("sdk1", "mcp.run()"),
        ("sdk2", "asyncio.run(mcp.run_stdio_async())"),
        ("fastmcp", "mcp.run(transport='stdio')"),
    ],
)
async def test_over_stdio(migrated, peer, serving):
    script = migrated(peer, serving)
    await assert_serves(mcp.StdioServerParameters(command=sys.executable, args=[script]))


def test_our_command_line_takes_a_migrated_script(migrated):
    script = migrated("fastmcp", "mcp.run()\nchild = FastMCP('child')\nmcp.mount(child)")
    command = [*python(), "-m", "merganser", "call", script, "database"]
    assert "open" in subprocess.check_output(command, text=True)


def test_the_variables_of_serve_apply(migrated, tmp_path):
    env = {"MERGANSER_WORKERS": "2", "MERGANSER_ACCESS_LOG": "1", "PORT": str(port := free_port())}
    command = [sys.executable, migrated("sdk2", "mcp.run('streamable-http', port=PORT)")]
    log = tmp_path / "log"
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=os.environ | env, stderr=output) as process,
    ):
        try:
            wait_until(lambda: process.poll() or "2 workers" in log.read_text(), 60)
            wait_until(lambda: is_listening(port))
            httpx2.get(f"http://127.0.0.1:{port}/ping", trust_env=False)
            wait_until(lambda: "Z INFO merganser.access method=GET" in log.read_text())
        finally:
            process.terminate()


def test_the_types_that_middleware_needs_are_loaded_before_the_first_call():
    script = """if True:
        import asyncio, sys
        from merganser.compat.fastmcp import FastMCP, Middleware

        async def main(**settings):
            async with FastMCP("shop", **settings)._http_lifespan():
                print("mcp.types" in sys.modules)

        asyncio.run(main())
        asyncio.run(main(middleware=[Middleware()]))
    """
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"False", b"True"]

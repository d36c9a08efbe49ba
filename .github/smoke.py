"""Checks an installed wheel on any platform: its files, and one call over each transport."""

import importlib.machinery
import json
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
import urllib.request
from pathlib import Path

import merganser
from merganser.core import router

APP = """
from merganser import MCPServer

mcp = MCPServer("smoke")

@mcp.tool
async def add(a: int, b: int) -> int:
    return a + b
"""
META = {
    "io.modelcontextprotocol/protocolVersion": "2026-07-28",
    "io.modelcontextprotocol/clientCapabilities": {},
}
PARAMS = {"name": "add", "arguments": {"a": 2, "b": 3}, "_meta": META}
BODY = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": PARAMS}).encode()
HEADERS = {
    "Accept": "application/json, text/event-stream",
    "Content-Type": "application/json",
    "MCP-Protocol-Version": "2026-07-28",
    "Mcp-Method": "tools/call",
    "Mcp-Name": "add",
}
SERVE = [str(Path(sysconfig.get_path("scripts"), "merganser")), "serve", "app.py"]
SECONDS = 60


def check_files() -> None:
    package = Path(merganser.__file__).resolve().parent
    assert package.is_relative_to(Path(sysconfig.get_path("platlib")).resolve()), package
    assert router.__file__.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES))
    assert (package / "py.typed").exists()
    assert (package / "core" / "router.pyi").exists()


def directly(directory: str) -> bytes:
    namespace = {}
    exec(APP, namespace)
    return namespace["mcp"].handle_bytes(BODY, HEADERS).body


def over_stdio(directory: str) -> bytes:
    command = [*SERVE, "--stdio"]
    return subprocess.check_output(command, input=BODY + b"\n", cwd=directory, timeout=SECONDS)


def over_http(directory: str) -> bytes:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    request = urllib.request.Request(f"http://127.0.0.1:{port}/mcp", BODY, HEADERS)
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + SECONDS
    server = subprocess.Popen([*SERVE, "--port", str(port)], cwd=directory)
    try:
        while True:
            try:
                with without_proxy.open(request, timeout=SECONDS) as response:
                    return response.read()
            except OSError:
                if server.poll() is not None or time.monotonic() > deadline:
                    raise
                time.sleep(0.1)
    finally:
        server.terminate()
        server.wait(SECONDS)


if __name__ == "__main__":
    check_files()
    # On Windows a worker that is still exiting holds its directory.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        Path(directory, "app.py").write_text(APP)
        for call in (directly, over_stdio, over_http):
            reply = json.loads(call(directory))
            assert reply["result"]["structuredContent"] == 5, (call.__name__, reply)
    print(f"The wheel works on Python {sys.version.split()[0]}")

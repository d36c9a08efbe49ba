"""How each server is started. Each function gives a context manager of a `Process`."""

import contextlib
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks import peers
from benchmarks.processes import SERVER_CORE, Process, free_port
from benchmarks.servers.work import tools
from benchmarks.wire import ADD, LIST, LOOK_UP
from merganser import Limits, MCPServer
from merganser.launch.supervisor import granian_settings

MODULES = {
    None: "benchmarks.servers.ours",
    peers.SDK: "benchmarks.servers.peer_sdk",
    peers.FASTMCP: "benchmarks.servers.peer_fastmcp",
    peers.UTILS: "benchmarks.servers.peer_utils",
}
_QUIET_FASTMCP = {"FASTMCP_LOG_ENABLED": "false", "FASTMCP_TELEMETRY_MODE": "off"}


def ours(work="add", *arguments, module="ours", **env):
    port = free_port()
    program = Path(sys.executable).with_name("merganser")
    command = [program, "serve", f"benchmarks.servers.{module}:mcp", "--port", port, *arguments]
    return Process(command, {"BENCH_WORK": work, **env}, port=port)


def ours_full(*arguments):
    return ours("add", *arguments, module="ours_full")


def ours_on_rsgi(work):
    return _on_granian(None, f"{MODULES[None]}:mcp", {"BENCH_WORK": work}, interface="rsgi")


def _on_granian(peer, target, env, **changes):
    port = free_port()
    settings = pickle.dumps(granian_settings(Limits()) | changes).hex()
    command = [peers.python(peer), "-m", "benchmarks.servers.on_granian", target, port]
    return Process(command, {"BENCH_GRANIAN": settings, **env}, port=port)


def _our_reply(work):
    if work == "redis":  # The same reply, with no Redis to ask.

        def look_up(key: str) -> str:
            return "value"

        functions, request = {"look_up": look_up}, LOOK_UP
    else:
        functions, request = tools(work, sync=True), LIST if work == "list" else ADD
    mcp = MCPServer("bench", "1.0.0")
    for name, function in functions.items():
        mcp.tool(name)(function)
    return mcp.handle_bytes(request.body(), request.headers).body


@contextlib.contextmanager
def bare(work, app="asgi", **env):
    with tempfile.NamedTemporaryFile() as reply:
        reply.write(_our_reply(work))
        reply.flush()
        env |= {"BENCH_WORK": work, "BENCH_REPLY": reply.name}
        interface = "rsgi" if app == "rsgi" else "asginl"
        with _on_granian(
            None, f"benchmarks.servers.bare:{app}", env, interface=interface
        ) as server:
            yield server


def asgi_peer(work, peer, host="uvicorn", **env):
    target, env = f"{MODULES[peer]}:app", {"BENCH_WORK": work, **_QUIET_FASTMCP, **env}
    if host == "granian":
        return _on_granian(peer, target, env)
    port = free_port()
    flags = "--loop uvloop --http httptools --ws none --log-level error --timeout-keep-alive 600"
    savings = "--no-access-log --no-proxy-headers --no-server-header --no-date-header"
    command = [peers.python(peer), "-m", "uvicorn", target, "--port", port]
    return Process([*command, *flags.split(), *savings.split()], env, port=port)


def flask_peer(work, threads=4):
    target, env = f"{MODULES[peers.UTILS]}:app", {"BENCH_WORK": work}
    return _on_granian(peers.UTILS, target, env, interface="wsgi", blocking_threads=threads)


def typescript_peer(work):
    # Node looks for packages beside the script.
    source = Path(__file__).parent / "servers" / "peer_typescript.mjs"
    script, port = shutil.copy(source, peers.home(peers.TYPESCRIPT)), free_port()
    command = ["node", script, port]
    return Process(command, {"BENCH_WORK": work, "NODE_ENV": "production"}, port=port)


@contextlib.contextmanager
def redis(core=SERVER_CORE):
    port = free_port()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""]
    with Process(command, port=port, core=core) as server:
        server.url = f"redis://127.0.0.1:{port}"
        yield server

"""What is one caller's never reaches another."""

import asyncio
import json

import httpx2
import psutil
import pytest

from merganser import AuthResult, MCPError, MCPServer
from merganser.gateway import proxy
from merganser.testing import AsyncClient, Client
from tests.gateway import upstream
from tests.support.peer import Peer
from tests.support.preloaded import python
from tests.support.servers import wait_until

STATELESS, SESSION = ERAS = ("2026-07-28", "2025-11-25")
COMMAND = [*python(), upstream.__file__]


@pytest.fixture(params=["http", "stdio"])
def address(request, behind):
    where = {"url": behind.url} if request.param == "http" else {"command": COMMAND}
    return where | {"startup_timeout": 60}


def logs(client):
    return [n.params["data"] for n in client.notifications if n.method == "notifications/message"]


@pytest.mark.parametrize("era", ERAS)
async def test_asks_logs_and_state(address, era):
    server, both_asked = proxy(**address, revision=SESSION), asyncio.Barrier(2)

    async def visit(name):
        async def answer(method, params):
            if method == "elicitation/create":
                assert params["message"] == f"Name {name}?"
                await both_asked.wait()
                return {"name": name}
            return name if method == "sampling/createMessage" else [f"file:///{name}"]

        async with AsyncClient(server, revision=era, subject=name, answers=answer) as client:
            await client.call_tool("remember", {"word": name})
            told = await client.call_tool("interview", {"label": name})
            assert told.text == f"{name} {name} file:///{name}"
            await client.call_tool("steps", {"label": name, "pause": 0.02})
            assert logs(client) == [name, name]
            assert json.loads((await client.call_tool("remember")).text) == [name]

    await asyncio.gather(visit("ann"), visit("bob"))


@pytest.mark.parametrize("options", [{}, {"revision": SESSION, "shared": True}])
async def test_a_shared_pipe_drops_the_logs_that_it_cannot_place(options):
    server = proxy(command=COMMAND, startup_timeout=60, **options)
    async with AsyncClient(server) as ann, AsyncClient(server) as bob:
        slow = asyncio.create_task(
            ann.call_tool("steps", {"label": "a", "count": 9, "pause": 0.05})
        )
        await ann.wait_for("notifications/message")
        await bob.call_tool("steps", {"label": "b"})
        await slow
        assert (set(logs(ann)), set(logs(bob)) - {"b"}) == ({"a"}, set())
        assert [n.params["message"] for n in bob.notifications if "progress" in n.method] == [
            "b"
        ] * 2


async def test_a_shared_pipe_refuses_an_ask_that_it_cannot_place():
    server = proxy(command=COMMAND, revision=SESSION, shared=True, startup_timeout=60)
    async with AsyncClient(server) as ann, AsyncClient(server) as bob:
        slow = asyncio.create_task(ann.call_tool("steps", {"count": 999, "pause": 0.05}))
        await ann.wait_for("notifications/progress")
        assert "cannot tell which" in (await bob.call_tool("interview")).text
        slow.cancel()


def test_an_anonymous_stateless_call_has_a_session_to_itself(behind, host):
    with Peer(host(proxy(behind.url, revision=SESSION)), "auto") as peer:
        assert [peer.text("remember", word=word) for word in "ab"] == ['["a"]', '["b"]']


@pytest.mark.parametrize("era", ERAS)
def test_the_token_stays_and_headers_depend_on_the_caller(behind, host, era):
    server = proxy(
        behind.url,
        revision=era,
        headers=lambda auth: {"X-User": auth.subject or "gateway"},
        auth=lambda request: AuthResult(subject=request.headers["x-name"]),
    )
    url = host(server)
    for name in ("ann", "bob"):
        with Peer(url, "auto") as peer:
            peer.http.headers = httpx2.Headers(
                {
                    **peer.http.headers,
                    "authorization": "Bearer hush",
                    "cookie": "hush",
                    "x-name": name,
                }
            )
            seen = peer.text("about")
        assert json.loads(seen)["headers"]["x-user"] == name
        assert "hush" not in seen


def test_lists_survive_a_function_that_needs_a_caller(behind, caplog):
    server = proxy(behind.url, headers=lambda auth: {"X-User": auth.subject.upper()})
    with Client(server, subject="ann") as client:
        assert client.call_tool("about").value["headers"]["x-user"] == "ANN"
    assert "failed for an anonymous caller" in caplog.text


def test_a_command_gets_only_its_environment(monkeypatch):
    monkeypatch.setenv("GATEWAY_SECRET", "hush")
    with Client(proxy(command=COMMAND, env={"GIVEN": "1"}, startup_timeout=60)) as client:
        env = client.call_tool("about").value["env"]
    assert (env["GIVEN"], "PATH" in env, "GATEWAY_SECRET" in env) == ("1", True, False)


def test_a_process_ends_with_its_session_and_is_not_handed_on():
    server = proxy(command=COMMAND, revision=SESSION, startup_timeout=60)
    with Client(server):
        with Client(server, revision=SESSION) as first:
            first.call_tool("remember", {"word": "a"})
            pid = json.loads(first.call_tool("about").text)["pid"]
        with Client(server, revision=SESSION) as second:
            assert second.call_tool("remember").text == "[]"
        wait_until(lambda: not psutil.pid_exists(pid))


async def test_callers_are_bounded(behind):
    server = proxy(behind.url, revision=SESSION, max_callers=1)
    async with AsyncClient(server, subject="a") as ann, AsyncClient(server, subject="b") as bob:
        slow = asyncio.create_task(ann.call_tool("steps", {"count": 999, "pause": 0.02}))
        await ann.wait_for("notifications/progress")
        assert "max_callers" in (await bob.call_tool("remember")).text
        slow.cancel()
        async with asyncio.timeout(10):
            while (await bob.call_tool("remember")).is_error:  # noqa: ASYNC110
                await asyncio.sleep(0.02)


def test_a_held_call_is_taken_up_once_and_by_its_caller(behind, host):
    server = proxy(
        behind.url, revision=SESSION, auth=lambda request: AuthResult(subject=request.authorization)
    )
    with Peer(host(server), "auto") as peer:
        peer.http.headers["authorization"] = "ann"
        asked = peer.call("interview")["result"]
        retry = {
            "name": "interview",
            "arguments": {},
            "requestState": asked["requestState"],
            "inputResponses": {
                key: {"action": "accept", "content": {"name": "a"}}
                for key in asked["inputRequests"]
            },
        }
        peer.http.headers["authorization"] = "bob"
        assert "another request, caller" in peer.request("tools/call", **retry)["error"]["message"]
        peer.http.headers["authorization"] = "ann"
        assert len(peer.request("tools/call", **retry)["result"]["inputRequests"]) == 2
        assert "no longer open" in peer.request("tools/call", **retry)["error"]["message"]


def test_a_mounts_scopes_apply(behind):
    front = MCPServer("front")
    front.mount(proxy(behind.url), "up", scopes=["up"], include=["add"])
    with Client(front, scopes=["up"]) as allowed, Client(front, subject="other") as other:
        assert [tool.name for tool in allowed.list_tools()] == ["up_add"]
        assert allowed.call_tool("up_add", {"a": 1, "b": 1}).value == 2
        with pytest.raises(MCPError, match="scope"):
            other.call_tool("up_add", {"a": 1, "b": 1})

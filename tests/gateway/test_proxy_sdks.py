"""Servers on the official SDKs, behind a proxy."""

import shutil
import subprocess
from pathlib import Path

import pytest

from merganser.gateway import proxy
from merganser.testing import Client
from tests.support.needs import need_program
from tests.support.preloaded import LIBRARIES, python
from tests.support.servers import free_port, is_listening, wait_until

SERVERS = Path(__file__).with_name("sdks")
STATELESS, SESSION = ERAS = ("2026-07-28", "2025-11-25")


def command_for(script, directory):
    if script.endswith(".py"):
        return [*python(LIBRARIES), SERVERS / script]
    # Node looks for packages beside the script.
    shutil.copytree(SERVERS, directory, dirs_exist_ok=True)
    (directory / "node_modules").symlink_to(Path(need_program("conformance")).parents[1])
    return [need_program("node"), directory / script]


def try_everything(server, era):
    with Client(server, revision=era, answers=lambda method, params: {"name": "Ada"}) as client:
        assert [tool.name for tool in client.list_tools()] == ["add", "fail", "ask"]
        added = client.request("tools/call", {"name": "add", "arguments": {"a": 2, "b": 3}})
        assert added["structuredContent"] == {"result": 5}
        assert client.wait_for("notifications/progress").params["total"] == 2
        failed = client.call_tool("fail")
        assert (failed.is_error, failed.text[-2:]) == (True, "No")
        assert client.call_tool("ask").text == "Hello Ada"
        assert client.read_resource("notes://page/a").contents[0].text == "page a"
        assert client.get_prompt("greet", {"name": "Ada"}).messages[0].content.text == "Greet Ada"
        assert client.complete("greet", "name", "A").values == ["Ada"]


@pytest.mark.parametrize(
    ("script", "revisions"),
    [
        ("on_python.py", ERAS),
        ("on_typescript_1.mjs", [None]),
        # Its handler keeps no sessions, so it can ask only on the stateless revision.
        ("on_typescript_2.mjs", [STATELESS]),
    ],
)
def test_over_http(script, revisions, tmp_path):
    port = free_port()
    with subprocess.Popen([*command_for(script, tmp_path), str(port)]) as process:
        try:
            wait_until(lambda: is_listening(port), 60)
            for revision in revisions:
                for era in ERAS:
                    url = f"http://127.0.0.1:{port}/mcp"
                    try_everything(proxy(url, revision=revision, startup_timeout=60), era)
        finally:
            process.kill()


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize(
    ("script", "revision"),
    [
        ("on_python.py", None),
        ("on_python.py", SESSION),
        ("on_typescript_1.mjs", None),
        ("on_typescript_2.mjs", None),
        ("on_typescript_2.mjs", SESSION),
    ],
)
def test_over_stdio(script, revision, era, tmp_path):
    command = command_for(script, tmp_path)
    try_everything(proxy(command=command, revision=revision, startup_timeout=60), era)

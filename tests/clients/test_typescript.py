"""The official TypeScript client and the Inspector's command line. `make node-tools` gets them."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.needs import need_program
from tests.support.servers import serve


@pytest.mark.parametrize("flavour", ["auto", "legacy", "v1"])
def test_the_official_client(server, flavour):
    done = subprocess.run(
        [need_program("node"), "--input-type=module", "-", server.url, flavour],
        input=Path(__file__).with_name("smoke.mjs").read_text(),
        cwd=Path(need_program("conformance")).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {
        "hasSession": flavour != "auto",
        "firstTool": "add",
        "sum": "5",
        "point": {"x": 2, "y": 1},
        "steps": "done",
        "progress": [1, 2, 3],
        "asked": "Name Ada",
        "resource": "# Notes",
    }


def test_the_inspector_walks_through_the_demo(tmp_path):
    inspector = need_program("mcp-inspector")
    with serve("merganser.demo:mcp") as demo:

        def run(method, *arguments):
            command = [inspector, "--cli", demo.url, "--method", method, *arguments]
            env = os.environ | {"HOME": str(tmp_path)}
            return subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)

        def inspect(method, *arguments):
            done = run(method, *arguments)
            assert done.returncode == 0, done.stderr
            return json.loads(done.stdout)

        def call(tool, *arguments):
            return inspect("tools/call", "--tool-name", tool, *arguments)["content"][0]["text"]

        def read(uri):
            return inspect("resources/read", "--uri", uri)["contents"][0]["text"]

        tools = [tool["name"] for tool in inspect("tools/list", "--strict")["tools"]]
        assert tools[:2] == ["add", "admin_test"]
        assert call("add", "--tool-arg", "a=10", "b=20") == "30"
        assert call("test_notification", "--tool-arg", "message=Hi") == "Notification sent"
        assert run("tools/call", "--tool-name", "admin_test").returncode != 0
        admin = call("admin_test", "--header", "Authorization: Bearer admin-token")
        assert json.loads(admin)["authorized"] is True
        assert read("test://hello") == "Hello from MCP resource"
        assert json.loads(read("users:///123")) == {"id": "123", "name": "Test User"}
        prompt = inspect("prompts/get", "--prompt-name", "test_prompt", "--prompt-args", "name=Ada")
        assert prompt["messages"][0]["content"]["text"] == "Hello Ada"

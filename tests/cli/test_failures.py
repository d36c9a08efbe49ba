"""A server that cannot start says why, once."""

import socket
from pathlib import Path

import pytest

import merganser as package
from tests.support.servers import free_port

HTTP = ["serve", "--port", 0]
every_way = pytest.mark.parametrize(
    "command",
    [HTTP, [*HTTP, "--workers", 2], ["serve", "--stdio"], ["list"]],
    ids=["http", "workers", "stdio", "list"],
)


def assert_one_error(done, message):
    stdout, stderr = (text.replace("importing\n", "") for text in (done.stdout, done.stderr))
    assert (done.returncode, stdout) == (1, ""), stderr
    assert stderr.startswith("Error: ")
    assert "\nError: " not in stderr
    assert message in stderr
    assert str(Path(package.__file__).parent) not in stderr


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("absent.py", "There is no file absent.py"),
        ("absent:mcp", "There is no module 'absent'"),
        ("app.py:server", "has no 'server'. It has: mcp"),
        ("app:ship", "is a function"),
        ("json", "has no MCPServer"),
        ("two.py", "two.py:a or two.py:b"),
        ("view.py", "authorize is never called"),
        ("./notes.txt", "not a Python file"),
    ],
)
def test_a_wrong_target(merganser, write, target, message):
    write("two.py", "from merganser import MCPServer\na, b = MCPServer('a'), MCPServer('b')")
    write("view.py", "from merganser import MCPView\nclass V(MCPView):\n def authorize(s): ...")
    write("notes.txt", "")
    assert_one_error(merganser("serve", target, "--stdio"), message)


@every_way
@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import absent", "No module named 'absent'"),
        ("raise SystemExit('Set KEY')", "exited while it was imported: Set KEY"),
        (
            """
            from merganser import MCPServer

            async def lifespan():
                raise OSError("no database")
                yield

            mcp = MCPServer("x", lifespan=lifespan)
            """,
            "OSError: no database",
        ),
    ],
    ids=["import", "exit", "lifespan"],
)
def test_broken_code(merganser, write, command, source, message):
    write("broken.py", source)
    assert_one_error(merganser(*command, "broken.py"), message)


@every_way
def test_redis_is_unreachable(merganser, command):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        url = f"redis://:hunter2@{address}"
        option = ["--redis", url] if "serve" in command else []
        done = merganser(
            *command, "app.py", *option, env={"MERGANSER_REDIS_URL": "" if option else url}
        )
    assert_one_error(done, f"Redis at {address} is unavailable")
    assert "hunter2" not in done.stderr


@pytest.mark.parametrize("workers", [1, 2])
def test_a_busy_port(merganser, workers):
    with socket.create_server(("127.0.0.1", 0), reuse_port=hasattr(socket, "SO_REUSEPORT")) as held:
        port = held.getsockname()[1]
        done = merganser("serve", "app.py", "--port", port, "--workers", workers)
    assert_one_error(done, f"Port {port} is in use")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--stdio"], "for HTTP, not stdio: port"),
        (["--scopes", "admin"], "an option of stdio"),
        (["--ssl-certificate", "app.py"], "needs both"),
        (["--ssl-certificate", "app.py", "--ssl-keyfile", "app.py"], "Cannot use app.py"),
    ],
)
def test_wrong_options(merganser, options, message):
    assert_one_error(merganser("serve", "app.py", "--port", free_port(), *options), message)

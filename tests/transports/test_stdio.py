import contextlib
import json
import os
import subprocess
import sys

import pytest

from tests.support.servers import ROOT
from tests.support.stdio import SERVE, call, lines, piped
from tests.support.wire import LEGACY, initialize, message, notification, text_of

RUN = [sys.executable, "-m", "tests.support.app"]


def run(data, command=RUN, env=None, **limits):
    env = os.environ | {"TEST_LIMITS": json.dumps(limits)} | (env or {})
    done = subprocess.run(command, input=data, capture_output=True, cwd=ROOT, env=env, timeout=60)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.decode().splitlines()], done.stderr.decode()


@pytest.fixture
def pipe(tmp_path):
    with piped(tmp_path) as opened:
        yield opened


def test_calls_already_read_are_answered_before_exit():
    calls = [call("sleep", seconds=0.2), *(call("echo", text=str(n)) for n in range(20_000))]
    replies, _ = run(lines(*calls).removesuffix(b"\n"))
    texts = {reply["id"]: text_of(reply) for reply in replies}
    assert len(replies) == len(calls)
    assert [texts[sent["id"]] for sent in calls] == ["slept", *map(str, range(20_000))]


def test_input_from_a_file(tmp_path):
    (tmp_path / "calls").write_bytes(lines(call("add", a=1, b=2)))
    with (tmp_path / "calls").open("rb") as file:
        assert text_of(json.loads(subprocess.check_output(RUN, stdin=file, cwd=ROOT))) == "3"


def test_a_call_that_outlasts_the_deadline_gets_an_error():
    (reply,), _ = run(lines(call("sleep", seconds=60)), shutdown_seconds=0.2)
    assert "shut down before" in reply["error"]["message"]


def test_blank_broken_and_overlong_lines():
    add = json.dumps(call("add", a=1, b=2)).encode()
    data = lines(
        b"\xef\xbb\xbf" + add + b"\r", b"", b" \r", b"{oops", b"x" * 2001, b"x" * 10**6, add
    )
    replies, _ = run(data, stdio_line_bytes=2000)
    errors = [reply["error"] for reply in replies if "error" in reply]
    assert [error["code"] for error in errors] == [-32700, -32600, -32600]
    assert all("Limits.stdio_line_bytes" in error["message"] for error in errors[1:])
    assert [text_of(reply) for reply in replies if "result" in reply] == ["3", "3"]


def test_nothing_but_mcp_reaches_stdout(tmp_path):
    script = tmp_path / "loud.py"
    script.write_text(
        "print('from an import')\nfrom tests.support.app import mcp\n"
        "if __name__ == '__main__': mcp.run()"
    )
    env = {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": ""}
    for command in ([*SERVE, str(script)], [sys.executable, script]):
        replies, stderr = run(lines(call("noisy"), call("echo", text="a\u2028b")), command, env)
        assert sorted(map(text_of, replies)) == ["a\u2028b", "done"]
        assert {"from an import", "from the tool", "from a child ''"} <= set(stderr.splitlines())


def test_stdio_imports_neither_granian_nor_an_extra():
    command = [sys.executable, "-X", "importtime", "-m", "merganser", "demo", "--stdio"]
    (reply,), report = run(lines(call("add", a=1, b=2)), command)
    imported = {line.split("|")[-1].strip().split(".")[0] for line in report.splitlines()}
    assert text_of(reply) == "3"
    assert "msgspec" in imported
    assert not imported & {"granian", "redis", "jwt", "opentelemetry", "pydantic"}


def test_scopes_come_from_a_flag_or_the_environment():
    demo, data = [*SERVE, "merganser.demo:mcp"], lines(call("admin_test"))
    assert "needs the scope admin" in run(data, demo)[0][0]["error"]["message"]
    assert "result" in run(data, [*demo, "--scopes", "read admin"])[0][0]
    assert "result" in run(data, demo, {"MERGANSER_STDIO_SCOPES": "admin"})[0][0]


def test_a_session_may_be_pipelined_behind_its_initialize():
    counts = [call("count", LEGACY) for _ in range(3)]
    replies, _ = run(lines(initialize(LEGACY), notification("notifications/initialized"), *counts))
    assert [text_of(reply) for reply in replies[1:]] == ["1", "2", "3"]


def test_a_batch():
    old = "2025-03-26"
    replies, _ = run(lines(initialize(old), [call("echo", old, text=text) for text in "ab"]))
    assert sorted(map(text_of, replies[1])) == ["a", "b"]


@pytest.mark.parametrize("revision", ["2026-07-28", LEGACY])
def test_cancellation(pipe, revision):
    if revision == LEGACY:
        pipe.send(initialize(LEGACY))
        pipe.next()
    slow = call("sleep", revision, seconds=60, tag="slow")
    pipe.send(slow, notification("notifications/cancelled", requestId=slow["id"]))
    pipe.journal.wait_for("slow cancelled")
    pipe.send(call("add", revision, a=1, b=2))
    pipe.process.stdin.close()
    assert [text_of(reply) for reply in iter(pipe.next, None)] == ["3"]


def test_subscriptions_end_by_cancellation_or_with_the_input(pipe):
    wanted = {"notifications": {"resourceSubscriptions": ["notes://a"]}}
    first, second = (message("subscriptions/listen", wanted) for _ in range(2))
    pipe.send(first, second)
    assert "acknowledged" in pipe.next()["method"]
    assert "acknowledged" in pipe.next()["method"]
    pipe.send(notification("notifications/cancelled", requestId=first["id"]))
    pipe.send(touch := call("touch", uris=["notes://a"]))
    pipe.process.stdin.close()
    rest = [found for found in iter(pipe.next, None) if found.get("id") != touch["id"]]
    assert list(rest[0]["params"]["_meta"].values()) == [second["id"]]
    assert rest[1]["id"] == second["id"]
    assert rest[2:] == [notification("notifications/cancelled", requestId=second["id"])]


def test_sigterm_lets_a_call_finish_and_closes_the_lifespan(pipe):
    pipe.send(call("sleep", seconds=0.3, tag="slow"))
    pipe.journal.wait_for("slow started")
    pipe.process.terminate()
    assert text_of(pipe.next()) == "slept"
    assert pipe.process.wait(10) == 0
    assert pipe.journal.count("lifespan closed") == 1


def test_the_server_exits_when_nobody_reads_it(pipe):
    pipe.process.stdout.close()
    with contextlib.suppress(BrokenPipeError):
        pipe.send(call("add", a=1, b=2))
    assert pipe.process.wait(10) == 0


def test_sigterm_ends_a_server_whose_reader_has_stalled(tmp_path):
    with piped(tmp_path, shutdown_seconds=0.1) as pipe:
        pipe.send(call("literal", source="'x' * 3_000_000"))
        assert pipe.process.stdout.read(1)
        pipe.process.terminate()
        assert pipe.process.wait(10) == 0
        assert pipe.journal.count("lifespan closed") == 1


def test_pipes_that_the_parent_made_non_blocking(tmp_path):
    """Node does this to its own, and a wrapper such as npx passes them on."""
    script = "import os; os.set_blocking(0, False); os.set_blocking(1, False); import runpy; "
    script += "runpy.run_module('tests.support.app', run_name='__main__')"
    with piped(tmp_path, [sys.executable, "-c", script]) as pipe:
        for size in (1, 3_000_000, 1):
            pipe.send(call("literal", source=f"'x' * {size}"))
            assert len(text_of(pipe.next())) == size

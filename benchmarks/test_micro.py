"""Dispatch and the codec, for pytest-benchmark."""

from dataclasses import asdict

import msgspec
import pytest

from benchmarks.servers import work
from benchmarks.wire import ADD, LIST, ROWS, call
from merganser import MCPServer
from merganser.core import codec

VALUES = {"small": work.Row(1, "one", 1.5, True), "rows": work.make_table()}


def serving(name):
    mcp = MCPServer("bench", "1.0.0")
    for tool, function in work.tools(name, sync=True).items():
        mcp.tool(tool)(function)
    return mcp


@pytest.mark.benchmark(group="dispatch")
class TestDispatch:
    @pytest.mark.parametrize("name", ["add", "rows", "list"])
    def test_handle_bytes(self, benchmark, name):
        request = {"add": ADD, "rows": ROWS, "list": LIST}[name]
        request.check(benchmark(serving(name).handle_bytes, request.body(), request.headers).body)

    def test_handle_message(self, benchmark):
        message = msgspec.json.decode(ADD.body())
        response = benchmark(serving("add").handle_message, message, ADD.headers)
        ADD.check(msgspec.json.encode(response))

    def test_bad_arguments(self, benchmark):
        request = call("add", None, a="two", b=3)
        reply = benchmark(serving("add").handle_bytes, request.body(), request.headers)
        assert msgspec.json.decode(reply.body)["result"]["isError"]

    def test_malformed_json(self, benchmark):
        assert benchmark(serving("add").handle_bytes, ADD.body()[:-1], ADD.headers).status == 400


@pytest.mark.benchmark(group="codec")
@pytest.mark.parametrize("value", VALUES.values(), ids=VALUES)
class TestCodec:
    def test_encode(self, benchmark, value):
        assert msgspec.json.decode(benchmark(codec.encode, value)) == asdict(value)

    def test_quote(self, benchmark, value):
        json = codec.encode(value)
        assert msgspec.json.decode(benchmark(codec.quote, json)) == json.decode()

    def test_depth_check(self, benchmark, value):
        assert not benchmark(codec.exceeds_depth, codec.encode(value), 128)

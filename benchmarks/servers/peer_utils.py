"""mcp-utils-msgspec in Flask, with msgspec in place of Flask's slower JSON."""

import gc

import msgspec
from flask import Flask, Response, request
from mcp_utils.core import MCPServer

from benchmarks.servers import work

mcp = MCPServer("bench", "1.0.0")
for name, function in work.tools(sync=True).items():
    mcp.tool(name)(function)

app = Flask(__name__)


def handle_bytes(body, http_headers):
    response = mcp.handle_message(msgspec.json.decode(body), http_headers=http_headers)
    return msgspec.json.encode(response)


@app.post("/mcp")
def endpoint():
    return Response(handle_bytes(request.get_data(), request.headers), mimetype="application/json")


gc.freeze()  # as `merganser serve` does

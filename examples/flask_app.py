"""A server inside Flask. Run it with `flask --app examples.flask_app run`."""

from flask import Flask, Response, abort, request

from merganser import MCPServer

ALLOWED_ORIGINS = {"http://localhost:6274"}

mcp = MCPServer("units", "1.0.0")
app = Flask(__name__)
app.config["TRUSTED_HOSTS"] = ["localhost", "127.0.0.1"]
app.config["MAX_CONTENT_LENGTH"] = mcp.limits.body_bytes


@mcp.tool
def to_fahrenheit(celsius: float) -> float:
    """Convert a temperature."""
    return celsius * 9 / 5 + 32


@mcp.tool
def my_address() -> str:
    """Say where the call came from."""
    # A `def` tool runs on Flask's own thread, so `request` and `g` work as in a view.
    return request.remote_addr or "unknown"


@app.post("/mcp")
def endpoint() -> Response:
    if request.origin is not None and request.origin not in ALLOWED_ORIGINS:
        abort(403)
    reply = mcp.handle_bytes(request.get_data(), dict(request.headers))
    return Response(reply.body, reply.status, reply.headers)

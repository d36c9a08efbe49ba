"""State without sessions: one tool hands out a handle, and the others take it.

Run it with `flask --app examples.flask_handles run`. The carts live in this process; with several
workers, keep them in a database.
"""

import secrets
import threading
from collections import Counter

from flask import Flask, Response, abort, request

from merganser import MCPServer, ToolError

MOST_CARTS = 1_000

mcp = MCPServer("shop", "1.0.0")
app = Flask(__name__)
app.config["TRUSTED_HOSTS"] = ["localhost", "127.0.0.1"]
app.config["MAX_CONTENT_LENGTH"] = mcp.limits.body_bytes

carts: dict[str, Counter[str]] = {}
lock = threading.Lock()


def find(cart: str) -> Counter[str]:
    if cart not in carts:
        raise ToolError("That cart is gone. Call open_cart for a new one.")
    return carts[cart]


@mcp.tool
def open_cart() -> str:
    """Start a cart, and return the handle that the other tools take."""
    # Whoever has the handle has the cart, so it must not be guessable.
    handle = secrets.token_urlsafe()
    with lock:
        if len(carts) >= MOST_CARTS:
            del carts[next(iter(carts))]
        carts[handle] = Counter()
    return handle


@mcp.tool
def add_item(cart: str, item: str) -> int:
    """Put one item in a cart, and return how many of it there are."""
    with lock:
        items = find(cart)
        items[item] += 1
        return items[item]


@mcp.tool
def check_out(cart: str) -> dict[str, int]:
    """Close a cart, and return what was in it."""
    with lock:
        items = find(cart)
        del carts[cart]
    return dict(items)


@app.post("/mcp")
def endpoint() -> Response:
    if request.origin is not None:  # No web page is a client of this server.
        abort(403)
    reply = mcp.handle_bytes(request.get_data(), dict(request.headers))
    return Response(reply.body, reply.status, reply.headers)

"""Merganser with default settings. Run as a module, it serves stdio."""

import os

from benchmarks.servers import work
from merganser import MCPServer

auth = None
if token := os.environ.get("BENCH_TOKEN"):
    from merganser import StaticTokens

    auth = StaticTokens({token: ["add"]})
elif issuer := os.environ.get("BENCH_ISSUER"):
    from merganser import JWTVerifier

    auth = JWTVerifier(issuer=issuer, audience=f"{issuer}/mcp", jwks_url=f"{issuer}/jwks")

mcp = MCPServer("bench", "1.0.0", auth=auth)
for name, function in work.tools().items():
    mcp.tool(name, scopes=["add"] if auth else [])(function)


def handle_bytes(body, http_headers):
    return mcp.handle_bytes(body, http_headers).body


if __name__ == "__main__":
    mcp.run()

"""The same `add`, in the class style."""

from merganser import MCPView, tool


class Adder(MCPView):
    name = "bench"
    version = "1.0.0"

    @tool()
    async def add(self, a: int, b: int) -> int:
        """Add two numbers."""
        return a + b


mcp = Adder.as_server()

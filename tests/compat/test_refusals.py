"""What a migrated server asks for and we cannot honour is an error that names the alternative."""

import re

import pydantic
import pytest

from merganser import RateLimit
from merganser.compat import fastmcp, sdk, table
from merganser.compat.shared.schemas import with_references_inlined
from merganser.testing import Client

SERVERS = [sdk.FastMCP, sdk.MCPServer, fastmcp.FastMCP]
on_each_server = pytest.mark.parametrize("server", SERVERS, ids=["sdk1", "sdk2", "fastmcp"])


@on_each_server
def test_a_constructor_keyword_that_cannot_be_honoured(server):
    for keyword, advice in table.REFUSED_KEYWORDS["__init__"].items():
        with pytest.raises(TypeError, match=f"{keyword}= has no equivalent.*{re.escape(advice)}"):
            server("shop", **{keyword: object()})
        assert server("shop", **{keyword: None}).name == "shop"


@on_each_server
def test_a_misspelt_keyword(server):
    with pytest.raises(TypeError, match="stateles_http"):
        server("shop", stateles_http=True)
    with pytest.raises(TypeError, match="prot"):
        server("shop").run("streamable-http", prot=1)
    with pytest.raises(TypeError, match="descripton"):
        server("shop").tool("one", descripton="a")(lambda: 1)


@on_each_server
def test_keywords_that_make_no_difference_are_accepted(server):
    keywords = {"dependencies": ["pandas"], "log_level": None, "json_response": True}
    assert server("shop", **keywords).dependencies == ["pandas"]


@on_each_server
def test_a_private_method_that_would_never_be_called(server):
    class Mixin:
        async def _mcp_call_tool(self, name, arguments): ...

    with pytest.raises(TypeError, match=r"Mixin\._mcp_call_tool would never be called"):
        type("Guarded", (Mixin, server), {})
    with pytest.raises(TypeError, match="Setting _setup_handlers has no equivalent"):
        server("shop")._setup_handlers = print
    with pytest.raises(AttributeError, match=r"_mcp_server\.request_handlers has no equivalent"):
        server("shop")._mcp_server.request_handlers.clear()


@pytest.mark.parametrize("method", table.REFUSED_METHODS)
def test_a_method_that_has_no_equivalent(method):
    with pytest.raises(TypeError, match=re.escape(table.REFUSED_METHODS[method])):
        getattr(fastmcp.FastMCP("shop"), method)(object())


def test_an_authorization_server_is_not_taken_for_a_verifier():
    class Provider:
        async def verify_token(self, token): ...
        async def authorize(self, client, params): ...

    with pytest.raises(TypeError, match="OAuthProxy"):
        fastmcp.FastMCP("shop", auth=Provider())


def test_every_moved_name_is_there():
    for module, names in table.MOVED.items():
        ours = sdk if table.target(module) == table.SDK else fastmcp
        assert [name for name in names if not hasattr(ours, name)] == [], module


def test_middleware_that_is_added_in_the_other_frameworks_way():
    server = fastmcp.FastMCP("shop")
    with pytest.raises(TypeError, match=r"RateLimit .* mcp\.middleware\(\)"):
        server.add_middleware(RateLimit(1))
    with pytest.raises(TypeError, match=r"mcp\.add_middleware\(\)"):
        server.middleware(fastmcp.Middleware())


def test_copies_of_a_model_do_not_multiply():
    model = pydantic.create_model("Leaf", number=int)
    for depth in range(30):
        model = pydantic.create_model(f"Level{depth}", left=model, right=model)
    assert len(with_references_inlined(model.model_json_schema())["$defs"]) == 30


@on_each_server
def test_an_error_that_is_its_own_cause(server):
    mcp = server("shop", log_level=None)

    @mcp.tool()
    async def decline() -> str:
        error = fastmcp.ToolError("Sold out")
        raise error from error

    with Client(mcp) as client:
        assert client.call_tool("decline").text.endswith("Sold out")

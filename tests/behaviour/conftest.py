"""One suite through the official client, over every transport and both eras."""

import pytest
from mcp import Client, StdioServerParameters, types

from tests.support.preloaded import python
from tests.support.servers import ROOT

COMMAND = [*python(), "-m", "tests.support.app"]
STDIO = StdioServerParameters(command=COMMAND[0], args=COMMAND[1:], cwd=ROOT)


async def elicit(context, params):
    content = None if params.mode == "url" else {"name": "Ada"}
    return types.ElicitResult(action="accept", content=content)


async def sample(context, params):
    content = types.TextContent(text="Hello")
    return types.CreateMessageResult(role="assistant", content=content, model="scripted")


async def list_roots(context):
    return types.ListRootsResult(roots=[types.Root(uri="file:///project")])


@pytest.fixture(params=["auto", "legacy"])
def mode(request):
    return request.param


@pytest.fixture(params=["merganser", "rsgi", "workers", "redis", "stdio"])
def connect(request, use, mode):
    target = STDIO if request.param == "stdio" else use(request.param).url
    callbacks = {
        "elicitation_callback": elicit,
        "sampling_callback": sample,
        "list_roots_callback": list_roots,
    }
    return lambda **options: Client(target, mode=mode, **callbacks | options)

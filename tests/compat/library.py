"""A program for mcp-utils-msgspec. Only the two merganser imports would differ there."""

import enum
from typing import Any, Literal

import msgspec

from merganser import MCPServer
from merganser.schema import (
    BlobResourceContents,
    CallToolResult,
    CompletionValues,
    EmbeddedResource,
    GetPromptResult,
    ImageContent,
    InputRequiredResult,
    MCPErrorResponse,
    MCPRequest,
    Message,
    ReadResourceResult,
    ResourceLink,
    Role,
    TextContent,
    TextResourceContents,
)

mcp = MCPServer(
    name="library", version="2.1", instructions="Lend.", cache_ttl_ms=5000, cache_scope="public"
)


def respond(message, headers=None):
    """What a host would send."""
    response = mcp.handle_message(message, http_headers=headers)
    if response is None:
        return {"status": 202}
    status = response.http_status_code if isinstance(response, MCPErrorResponse) else 200
    kind = type(getattr(response, "result", response)).__name__
    return {"status": status, "kind": kind, **msgspec.to_builtins(response)}


class Book(msgspec.Struct):
    title: str
    year: int = 2000


class Cover(enum.Enum):
    HARD = "hard"
    SOFT = "soft"


@mcp.tool()
def lend(title: str, days: int = 14, note: str | None = None) -> dict[str, Any]:
    """Lend a book."""
    return {"title": title, "days": days, "note": note}


@mcp.tool("echo")
def give_back(value):
    return value


@mcp.tool(name="newest")
def find_newest() -> Book:
    return Book("Emma", 1815)


@mcp.tool()
def total(pages: list[int], unit: Literal["page", "leaf"] = "page") -> int:
    return sum(pages)


@mcp.tool()
def display() -> CallToolResult:
    return CallToolResult(
        content=[
            TextContent(text="Cover"),
            ImageContent(data="AAAA", mime_type="image/png"),
            ResourceLink(uri="shelf://hours", name="hours"),
            EmbeddedResource(resource=TextResourceContents(uri="shelf://note", text="Shh")),
        ],
        structured_content={"shown": 4},
    )


@mcp.tool()
def refuse() -> CallToolResult:
    return CallToolResult(content=[TextContent(text="Closed")], is_error=True)


@mcp.tool()
def fail() -> str:
    raise ValueError("No such card")


@mcp.tool()
def kinds(book: Book, cover: Cover) -> str:
    return f"{type(book).__name__} {type(cover).__name__}"


def ask_once(request, method, params):
    if "inputResponses" not in request.params:
        question = {"method": method, "params": params}
        return InputRequiredResult(inputRequests={"q": question}, requestState="step-1")
    return f"{request.params['inputResponses']['q']} {request.params['requestState']}"


@mcp.tool()
def ask(method: str, params: dict, *, _mcp_request: MCPRequest) -> str | InputRequiredResult:
    return ask_once(_mcp_request, method, params)


@mcp.tool()
def who(*, _mcp_request: MCPRequest) -> dict[str, object] | InputRequiredResult:
    return msgspec.to_builtins(_mcp_request)


@mcp.prompt()
def review(title: str, tone: str = "kind") -> GetPromptResult:
    """Review a book."""
    text = TextContent(text=f"A {tone} review of {title}")
    return GetPromptResult(messages=[Message(role=Role.USER, content=text)], description="Review")


@review.completion("title")
def titles(typed):
    return [f"{typed}{number}" for number in range(150 if typed == "many" else 2)]


@review.completion("tone")
def tones(typed):
    return CompletionValues(values=["kind"], total=7, has_more=True)


@mcp.prompt(name="nearby")
def nearby_prompt(*, _mcp_request: MCPRequest) -> GetPromptResult | InputRequiredResult:
    answer = ask_once(_mcp_request, "roots/list", {})
    if isinstance(answer, InputRequiredResult):
        return answer
    return GetPromptResult(messages=[Message(Role.ASSISTANT, TextContent(answer))])


@mcp.resource("shelf://hours")
def hours() -> dict:
    """When we open."""
    return {"opens": 9}


@mcp.resource(path="shelf://motto", name="words")
def motto() -> str:
    return "Read on"


@mcp.resource("shelf://stamp")
def stamp() -> bytes:
    return b"\x00\xff"


@mcp.resource("shelf://scan")
def scan():
    return BlobResourceContents(uri="shelf://scan", blob="AAAA", mime_type="image/png")


@mcp.resource("shelf://whole")
def whole() -> ReadResourceResult:
    return ReadResourceResult(contents=[TextResourceContents(uri="shelf://part", text="One")])


@mcp.resource("shelf://nearby")
def nearby(*, _mcp_request: MCPRequest):
    return ask_once(_mcp_request, "roots/list", {})


@mcp.resource_template("books://{author}/{title}")
def book(author: str, title: str) -> dict:
    return {"author": author, "title": title}

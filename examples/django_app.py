"""A server inside Django, which says who is calling.

Run it with `STAFF_TOKEN=... python examples/django_app.py runserver`.
"""

import os
import secrets

from django.conf import settings
from django.core.management import execute_from_command_line
from django.http import HttpRequest, HttpResponse, HttpResponseForbidden
from django.urls import path
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.http import require_POST

from merganser import AuthResult, Context, MCPServer

mcp = MCPServer("office", "1.0.0")


@mcp.tool
def opening_hours() -> str:
    """When the office is open."""
    return "9 to 5"


@mcp.tool(scopes=["staff"])
def unlock_door(ctx: Context) -> str:
    """Open the side door."""
    return f"Unlocked for {ctx.auth.subject}"


def caller(request: HttpRequest) -> AuthResult:
    given, token = request.headers.get("Authorization"), os.environ.get("STAFF_TOKEN")
    if given is None:
        return AuthResult()
    if token and secrets.compare_digest(given.encode(), f"Bearer {token}".encode()):
        return AuthResult(subject="reception", scopes=["staff"])
    return AuthResult.deny("the token is not valid")


# MCP clients have no CSRF token. The Origin check keeps web pages out instead.
@csrf_exempt
@require_POST
def endpoint(request: HttpRequest) -> HttpResponse:
    if "Origin" in request.headers:
        return HttpResponseForbidden()
    reply = mcp.handle_bytes(request.body, request.headers, auth=caller(request))
    return HttpResponse(reply.body, status=reply.status, headers=reply.headers)


urlpatterns = [path("mcp", endpoint)]

if __name__ == "__main__":
    settings.configure(
        ALLOWED_HOSTS=["localhost", "127.0.0.1"],
        MIDDLEWARE=["django.middleware.common.CommonMiddleware"],
        ROOT_URLCONF=__name__,
        SECRET_KEY=secrets.token_urlsafe(),
    )
    execute_from_command_line()

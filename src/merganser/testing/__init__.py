"""Clients for tests. They talk to a server in memory, through its real router."""

from merganser.testing.blocking import Client
from merganser.testing.client import AsyncClient
from merganser.testing.results import Notification, ToolResult

__all__ = ["AsyncClient", "Client", "Notification", "ToolResult"]

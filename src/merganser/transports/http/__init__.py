"""Streamable HTTP: an ASGI application, and an RSGI adapter around it."""

"""The ways in: HTTP (ASGI and RSGI), stdio and direct calls."""

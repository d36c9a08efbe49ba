"""An issue tracker on SQLite, served over MCP."""

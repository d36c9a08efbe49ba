"""The rules of the protocol, as plain functions and tables. No asyncio here."""

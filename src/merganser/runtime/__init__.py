"""What happens while a server runs: calls, asks, sessions, streams and tasks."""

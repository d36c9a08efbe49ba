"""Deployment settings from MERGANSER_* variables. An argument in the code comes first."""

import os


def text(name: str) -> str | None:
    return os.environ.get(f"MERGANSER_{name}", "").strip() or None


def items(name: str) -> list[str] | None:
    """A list, separated by commas or spaces."""
    found = text(name)
    return None if found is None else found.replace(",", " ").split()


def flag(name: str) -> bool:
    found = (text(name) or "0").lower()
    if found not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError(f"MERGANSER_{name} must be 1 or 0, not {found!r}")
    return found in ("1", "true", "yes", "on")

"""Tests that need something from outside skip without it, except in CI."""

import os
import shutil

import pytest


def missing(reason):
    if os.environ.get("MERGANSER_STRICT_TESTS"):
        pytest.fail(f"{reason} (MERGANSER_STRICT_TESTS forbids skipping)", pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def need_program(name):
    # Debian puts servers such as nginx outside an ordinary user's PATH.
    path = shutil.which(name) or shutil.which(name, path="/usr/sbin")
    return path or missing(f"{name} is not installed")

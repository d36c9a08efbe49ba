"""A real server process on pipes."""

import contextlib
import json
import os
import subprocess
import sys

from tests.support.deployments import APP, Journal
from tests.support.servers import ROOT
from tests.support.wire import message

SERVE = [sys.executable, "-m", "merganser", "serve", "--stdio"]


def call(tool, revision="2026-07-28", /, **arguments):
    return message("tools/call", {"name": tool, "arguments": arguments}, revision)


def lines(*messages):
    return b"".join(
        (m if isinstance(m, bytes) else json.dumps(m).encode()) + b"\n" for m in messages
    )


class Pipe:
    def __init__(self, process, journal):
        self.process, self.journal = process, journal

    def send(self, *messages):
        self.process.stdin.write(lines(*messages))
        self.process.stdin.flush()

    def next(self):
        return json.loads(self.process.stdout.readline() or "null")


@contextlib.contextmanager
def piped(directory, command=(*SERVE, APP), **limits):
    journal = Journal(directory / "journal")
    env = os.environ | {"TEST_JOURNAL": str(journal.path), "TEST_LIMITS": json.dumps(limits)}
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, env=env, **streams) as process:
        try:
            yield Pipe(process, journal)
        finally:
            process.kill()

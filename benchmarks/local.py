"""With no network: calls over stdio, and calls in process."""

import contextlib
import json
import select
import time

from benchmarks import peers
from benchmarks.contenders import MODULES
from benchmarks.processes import Process, Stopwatch
from benchmarks.wire import ADD, FIRST_ID, TIMEOUT_SECONDS

# Few enough to fit in a pipe, so that writing never blocks.
_IN_FLIGHT = 100
_ID = str(FIRST_ID).encode()


def _read(process):
    output = process.popen.stdout
    if select.select([output], [], [], TIMEOUT_SECONDS)[0] and (data := output.read(1 << 20)):
        return data
    raise process.failure("The process gave no answer")


@contextlib.contextmanager
def _stdio(peer):
    """Gives the server and its first reply."""
    command = [peers.python(peer), "-m", MODULES[peer]]
    with Process(command, {"PYTHONDONTWRITEBYTECODE": ""}, piped=True) as server:
        server.popen.stdin.write(ADD.body() + b"\n")
        reply = b""
        while not reply.endswith(b"\n"):
            reply += _read(server)
        ADD.check(reply)
        yield server, reply[:-1]
        server.popen.stdin.close()


@contextlib.contextmanager
def stdio_start(peer, options):
    def measure():
        start = time.perf_counter()
        with _stdio(peer):
            return {"ms": (time.perf_counter() - start) * 1000}

    measure()  # Writes the bytecode files.
    yield measure


@contextlib.contextmanager
def stdio_calls(peer, options):
    request = (ADD.body() + b"\n").replace(_ID, b"%d")

    def measure():
        due, rest, next_id = set(), b"", FIRST_ID + 1
        watch = Stopwatch(server)
        while (sending := watch.seconds < options.seconds) or due:
            if sending:
                ids = range(next_id, next_id + _IN_FLIGHT - len(due))
                next_id = ids.stop
                due.update(expected % n for n in ids)
                server.popen.stdin.write(b"".join(request % n for n in ids))
            *lines, rest = (rest + _read(server)).split(b"\n")
            if not due.issuperset(lines):
                raise server.failure(f"Wrong answer under load: {set(lines) - due}"[:300])
            due.difference_update(lines)
        return {"calls/s": (next_id - FIRST_ID - 1) / watch.seconds, **watch.cpu_shares()}

    with _stdio(peer) as (server, reply):
        expected = reply.replace(_ID, b"%d")
        yield measure


@contextlib.contextmanager
def in_process(peer, entry, options):
    command = [peers.python(peer), "-m", "benchmarks.servers.in_process", MODULES[peer], entry]
    command += [ADD.body().decode(), json.dumps(ADD.headers), options.seconds / 2]

    def measure():
        with Process(command, {"BENCH_WORK": "threaded"}, piped=True) as process:
            output = b""
            while output.count(b"\n") < 2:
                output += _read(process)
        microseconds, reply = output.splitlines()
        ADD.check(reply)
        return {"calls/s": 1e6 / float(microseconds), "µs a call": float(microseconds)}

    yield measure

"""Real server processes on free loopback ports."""

import contextlib
import os
import signal
import socket
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.preloaded import start_module

ROOT = Path(__file__).parents[2]
COMMANDS = {
    "merganser": ["merganser", "serve"],
    "rsgi": ["granian"],
    "asgi": ["granian", "--interface", "asgi"],
    "uvicorn": ["uvicorn"],
    "gunicorn": ["gunicorn", "--no-control-socket"],
}


def free_port():
    """A port that no other process is given for a minute, though a server may bind it.

    It is left in TIME_WAIT, which keeps it from all but those that name it with SO_REUSEADDR.
    """
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()):
            listener.accept()[0].close()
        return listener.getsockname()[1]


def wait_until(condition, seconds=15):
    deadline, cpu = time.monotonic() + seconds, time.thread_time()
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        # A costly condition must not take the processor from what it waits for.
        time.sleep(min(0.02 + 4 * (time.thread_time() - cpu), 0.25))
        cpu = time.thread_time()
    return value


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Server:
    def __init__(self, process, port, log):
        self.process, self.port, self._log = process, port, log
        self.origin = f"http://127.0.0.1:{port}"
        self.url = f"{self.origin}/mcp"

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def workers(self):
        """The processes that listen on the port."""
        parent = psutil.Process(self.process.pid)
        listening = []
        for process in parent.children() or [parent]:
            with contextlib.suppress(psutil.NoSuchProcess):
                if any(c.status == "LISTEN" for c in process.net_connections("tcp4")):
                    listening.append(process)
        return listening

    def kill(self):
        """As when its machine is lost: the workers too."""
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        wait_until(lambda: not is_listening(self.port))

    def stop(self):
        self.process.terminate()
        return self.process.wait(30)


@contextlib.contextmanager
def serve(target, *options, runner="merganser", env=None, cwd=ROOT, port=None):
    """Serve `module:name`. The options are the runner's own."""
    port = port or free_port()
    options = [str(option) for option in options]
    address = ["--bind", f"127.0.0.1:{port}"] if runner == "gunicorn" else ["--port", str(port)]
    words = [*COMMANDS[runner], target, *address, *options]
    workers = int(options[options.index("--workers") + 1]) if "--workers" in options else 1
    with tempfile.TemporaryDirectory() as directory:
        log = Path(directory, "log")
        with log.open("wb") as output:
            process = start_module(words, cwd=cwd, env=env or {}, output=output)
        server = Server(process, port, log)

        def ready():
            assert process.poll() is None, server.log
            return is_listening(port) and (workers == 1 or len(server.workers()) == workers)

        try:
            wait_until(ready, 60)
            yield server
        finally:
            try:
                server.stop()
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()

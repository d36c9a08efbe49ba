"""The ways to deploy a server. Each gives something with a `url` and a `port`."""

import contextlib
import json
import subprocess
import tempfile
from pathlib import Path

from tests.support.needs import need_program
from tests.support.redis_server import RedisServer
from tests.support.servers import Server, free_port, is_listening, serve, wait_until

APP = "tests.support.app:mcp"
WORKERS = {"merganser": 1, "rsgi": 1, "asgi": 1, "uvicorn": 1, "workers": 2, "redis": 2}

NGINX = """
daemon off;
master_process off;
pid nginx.pid;
events {}
http {
  access_log off;
  client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path fastcgi;
  uwsgi_temp_path uwsgi; scgi_temp_path scgi;
  client_max_body_size 8m;
  upstream mcp { UPSTREAMS }
  server {
    listen 127.0.0.1:PORT;
    location / {
      proxy_pass http://mcp;
      proxy_http_version 1.1;
      proxy_set_header Host $http_host;
    }
  }
}
"""


class Journal:
    """What the test app says that it has run."""

    def __init__(self, path):
        self.path = path
        path.touch()

    def count(self, event):
        return self.path.read_text().splitlines().count(event)

    def wait_for(self, event):
        wait_until(lambda: self.count(event))


@contextlib.contextmanager
def round_robin(servers):
    port = free_port()
    upstreams = " ".join(f"server 127.0.0.1:{server.port};" for server in servers)
    with tempfile.TemporaryDirectory() as directory:
        settings, log = Path(directory, "nginx.conf"), Path(directory, "log")
        settings.write_text(NGINX.replace("UPSTREAMS", upstreams).replace("PORT", str(port)))
        command = [need_program("nginx"), "-p", directory, "-c", settings, "-e", log]
        with subprocess.Popen(command) as process:
            try:
                wait_until(lambda: is_listening(port))
                yield Server(process, port, log)
            finally:
                process.terminate()


@contextlib.contextmanager
def deploy(kind="merganser", target=APP, options=(), env=None, **limits):
    with contextlib.ExitStack() as stack:
        journal = Journal(Path(stack.enter_context(tempfile.TemporaryDirectory()), "journal"))
        env = {"TEST_LIMITS": json.dumps(limits), "TEST_JOURNAL": str(journal.path), **(env or {})}
        if kind == "redis":
            redis = stack.enter_context(RedisServer())
            machines = [
                stack.enter_context(serve(target, "--redis", redis.url, env=env)) for _ in range(2)
            ]
            server = stack.enter_context(round_robin(machines))
            server.redis, server.machines = redis, machines
        elif kind == "workers":
            server = stack.enter_context(serve(target, "--workers", 2, env=env))
        else:
            server = stack.enter_context(serve(target, *options, runner=kind, env=env))
        server.kind, server.journal, server.worker_count = kind, journal, WORKERS[kind]
        yield server
